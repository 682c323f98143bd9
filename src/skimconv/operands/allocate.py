"""Fresh tensors. Once arithmetic is skipped, faulting in a large output is most of a call."""

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from skimconv.operands.layout import strides_of
from skimconv.operands.recycling import LEAST_BYTES, recycler

# From this size on, glibc maps new pages for each allocation; below, it reuses warm ones.
_ALWAYS_FRESH_BYTES = 32 << 20
_HUGE_PAGES_FROM_BYTES = 4 << 20

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def empty(
    like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """An uninitialised [N, C, *spatial] tensor on the device of `like`."""
    return _allocated(like, shape, channels_last, dtype)[0]


def zeros(
    like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    tensor, is_new = _allocated(like, shape, channels_last, dtype)
    is_unmapped = is_new and tensor.nbytes >= _ALWAYS_FRESH_BYTES
    return tensor if is_unmapped and _zero_lazily(tensor) else tensor.zero_()


def wide_dtype(like: Tensor) -> torch.dtype:
    """The dtype that sums of such elements are kept in."""
    return torch.promote_types(like.dtype, torch.float32)


def _allocated(
    like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None
) -> tuple[Tensor, bool]:
    """Also whether it is a large block that is new from the C library."""
    strides = strides_of(shape, channels_last)
    size = math.prod(shape) * (dtype or like.dtype).itemsize
    if not _is_plain_memory(like) or size < LEAST_BYTES:
        return like.new_empty_strided(shape, strides, dtype=dtype), False
    # With deterministic algorithms, PyTorch fills new memory so that reading it shows.
    if (
        not torch.are_deterministic_algorithms_enabled()
        and (storage := recycler.take(size)) is not None
    ):
        return like.new_empty(0, dtype=dtype).set_(storage, 0, shape, strides), False
    tensor = like.new_empty_strided(shape, strides, dtype=dtype)
    recycler.remember(tensor.untyped_storage())
    if sys.platform == "linux" and size >= _HUGE_PAGES_FROM_BYTES:
        _madvise(*_whole_pages(tensor), mmap.MADV_HUGEPAGE)  # a third of the time to fault in
    return tensor, True


def _is_plain_memory(like: Tensor) -> bool:
    """On the CPU, with nothing that traces or transforms what is made from it."""
    return (
        not torch.compiler.is_compiling()
        and like.is_cpu
        and type(like) in (Tensor, torch.nn.Parameter)
        and not (
            torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
        )
    )


def _whole_pages(tensor: Tensor) -> tuple[int, int]:
    """The address and the length of the pages that hold nothing but `tensor`."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    return start, (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE


def _zero_lazily(tensor: Tensor) -> bool:
    """Hand the pages back to Linux, which clears each on first use: one pass instead of two."""
    if sys.platform != "linux":
        return False
    start, length = _whole_pages(tensor)
    # An allocator that maps files or shared memory would keep the contents, and this mark.
    mark = ctypes.c_uint8.from_address(start)
    mark.value = 1
    if _madvise(start, length, mmap.MADV_DONTNEED) != 0 or mark.value != 0:
        return False
    ctypes.memset(tensor.data_ptr(), 0, start - tensor.data_ptr())
    ctypes.memset(start + length, 0, tensor.data_ptr() + tensor.nbytes - start - length)
    return True
