"""Operands: exact values, every memory layout, and buffers between unreadable pages."""

import ctypes
import math
import mmap
import sys

import pytest
import torch

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def integers(*shape, dtype=torch.float32, most=3):
    """Non-zero whole numbers up to `most` in size: sums are exact, and no lost term hides."""
    signs = torch.randint(2, shape) * 2 - 1
    return (signs * torch.randint(1, most + 1, shape)).to(dtype)


def random_mask(*shape, share=0.5):
    """Booleans of which exactly that share, rounded up, is set."""
    count = math.prod(shape)
    return (torch.randperm(count) < math.ceil(share * count)).view(shape)


def channels_last(tensor):
    """At any rank, and with channels-last strides also on axes of size 1."""
    batch, channels, *spatial = tensor.shape
    return tensor.new_empty(batch, *spatial, channels).movedim(-1, 1).copy_(tensor)


def sliced(tensor):
    """Every other element of a larger tensor that is otherwise NaN, or set if it is a mask."""
    filler = math.nan if tensor.is_floating_point() else 1
    room = tensor.new_full([2 * size + 1 for size in tensor.shape], filler)
    return room[(slice(1, None, 2),) * tensor.ndim].copy_(tensor)


def sliced_channels_last(tensor):
    """Some channels of a wider channels-last buffer."""
    batch, channels, *spatial = tensor.shape
    room = tensor.new_full((batch, *spatial, channels + 3), math.nan)
    return room.movedim(-1, 1)[:, 1:-2].copy_(tensor)


def reversed_axes(tensor):
    """Column-major."""
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def negated(tensor):
    """A view whose memory holds the negated values, as `z.conj().imag` does."""
    return torch._neg_view(-tensor)


# Each keeps the values of a [N, C, *spatial] tensor.
LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "channels_last": channels_last,
    "sliced": sliced,
    "sliced_channels_last": sliced_channels_last,
    "reversed_axes": reversed_axes,
    "negated": negated,
}

GUARDED_SIDES = ("start", "end")


def _forbid(address, size):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.byref(ctypes.c_ulong())
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, before)
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def guarded(tensor, side):
    """A copy with the same strides whose `side` touches a page that kills whoever accesses it."""
    if not tensor.numel():
        return tensor
    count = 1 + sum((size - 1) * tensor.stride(axis) for axis, size in enumerate(tensor.shape))
    page, size = mmap.PAGESIZE, count * tensor.itemsize
    room = -(-size // page) * page
    memory = mmap.mmap(-1, page + room + page)
    memory[page : page + room] = b"\xff" * room  # NaN in every floating-point type
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in address, address + page + room:
        _forbid(ctypes.c_void_p(guard), ctypes.c_size_t(page))
    offset = {"start": page, "end": page + room - size}[side]
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=count, offset=offset)
    return flat.as_strided(tensor.shape, tensor.stride()).copy_(tensor)


def untouched(count, dtype):
    """A flat tensor of zeros that costs memory only where it is written."""
    if sys.platform == "win32":
        pytest.skip("needs memory that is committed on first use")
    try:
        memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        pytest.skip(f"cannot reserve {count} elements: {error}")
    return torch.frombuffer(memory, dtype=dtype)
