"""Fresh tensors. Once arithmetic is skipped, faulting in a large output is most of a call."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from skimconv.operands.layout import strides_of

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
    tensor = like.new_empty_strided(shape, strides_of(shape, channels_last), dtype=dtype)
    if sys.platform == "linux" and tensor.nbytes >= _HUGE_PAGES_FROM_BYTES and tensor.is_cpu:
        _madvise(*_whole_pages(tensor), mmap.MADV_HUGEPAGE)  # a third of the time to fault in
    return tensor


def zeros(
    like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    tensor = empty(like, shape, channels_last, dtype)
    return tensor if _is_fresh(tensor) and _zero_lazily(tensor) else tensor.zero_()


def wide_dtype(like: Tensor) -> torch.dtype:
    """The dtype that sums of such elements are kept in."""
    return torch.promote_types(like.dtype, torch.float32)


def _is_fresh(tensor: Tensor) -> bool:
    return tensor.nbytes >= _ALWAYS_FRESH_BYTES and tensor.is_cpu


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
