"""Fresh tensors. Once arithmetic is skipped, faulting in a large output is most of a call."""

import ctypes
import math
import mmap
import os
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from skimconv.core import private, ram
from skimconv.core.layout import strides_of

# From this size on, glibc maps new pages for each allocation; below, it reuses warm ones.
ALWAYS_FRESH_BYTES = 32 << 20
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
    is_unmapped = is_new and tensor.nbytes >= ALWAYS_FRESH_BYTES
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
    tensor = mapped(like, shape, strides, dtype)
    recycler.remember(tensor.untyped_storage())
    return tensor, True


def mapped(
    like: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype | None
) -> Tensor:
    """New from the C library."""
    tensor = like.new_empty_strided(shape, strides, dtype=dtype)
    if sys.platform == "linux" and tensor.nbytes >= _HUGE_PAGES_FROM_BYTES:
        _madvise(*_whole_pages(tensor), mmap.MADV_HUGEPAGE)  # a third of the time to fault in
    return tensor


def may_recycle(like: Tensor) -> bool:
    is_filled = torch.are_deterministic_algorithms_enabled()
    return recycler.allowance > 0 and _is_plain_memory(like) and not is_filled


def _is_plain_memory(like: Tensor) -> bool:
    """On the CPU, with nothing that traces or transforms what is made from it."""
    return (
        not torch.compiler.is_compiling()
        and like.is_cpu
        and type(like) in (Tensor, torch.nn.Parameter)
        and not (private.dispatch_modes() or private.has_transforms())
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


LEAST_BYTES = 1 << 20  # smaller blocks seldom leave the C library, and would not repay the search
_MOST_OF_ONE_SIZE = 64
_MOST_SIZES = 1024


def _allowance() -> int:
    given = os.environ.get("SKIMCONV_KEEP_MB", "")
    if given.isdecimal():
        return int(given) << 20
    if given:
        raise ValueError(f"SKIMCONV_KEEP_MB is {given!r}, but must be a whole number of megabytes")
    return min(ram.usable_bytes() // 16, 1 << 30)


class Kept(NamedTuple):
    storage: UntypedStorage
    address: int

    @classmethod
    def of(cls, storage: UntypedStorage) -> "Kept":
        return cls(storage, storage.data_ptr())

    def is_unused(self) -> bool:
        return self.holders() == _UNUSED

    def holders(self) -> tuple[int | None, int]:
        """Tensors hold a storage in C++, and whoever asked a tensor for it in Python."""
        return private.storage_users(self.storage), sys.getrefcount(self.storage)

    def is_as_it_was(self, size: int) -> bool:
        """Not resized, moved to shared memory, lent to a lazy clone, or frozen by NumPy."""
        storage = self.storage
        is_own = storage.resizable() and not storage.is_shared()
        return is_own and storage.nbytes() == size and storage.data_ptr() == self.address


_UNUSED = Kept(torch.empty(1, device="cpu").untyped_storage(), 0).holders()


class Recycler:
    """Hands out the memory of results that nobody refers to any more.

    The C library returns large blocks to the system, and faulting them in again takes about as long
    as a depthwise layer's work. So the storages of recent results are remembered, and one that only
    this module still holds serves the next result of exactly its size. A size not seen before
    forgets them all, so a program whose sizes keep changing keeps almost nothing.
    """

    def __init__(self, allowance: int) -> None:
        self.allowance, self._lock = allowance, threading.Lock()
        self._kept: dict[int, list[Kept]] = {}  # by size, the latest last
        self._seen: set[int] = set()

    @property
    def kept_bytes(self) -> int:
        """In use or not."""
        return sum(size * len(kept) for size, kept in self._kept.items())

    def take(self, size: int) -> UntypedStorage | None:
        """Neither method waits for another thread, which after a fork would be for ever."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if size not in self._seen:
                self._seen = {size} if len(self._seen) >= _MOST_SIZES else self._seen | {size}
                self._kept.clear()
            kept = self._kept.get(size, [])
            for number in reversed(range(len(kept))):  # the latest is the likeliest in cache
                if kept[number].is_unused():
                    found = kept.pop(number)
                    if found.is_as_it_was(size):
                        kept.append(found)
                        return found.storage
            return None
        finally:
            self._lock.release()

    def remember(self, storage: UntypedStorage) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            kept = self._kept.setdefault(size := storage.nbytes(), [])
            if len(kept) < _MOST_OF_ONE_SIZE and self.kept_bytes + size <= self.allowance:
                kept.append(Kept.of(storage))
        finally:
            self._lock.release()


recycler = Recycler(0 if _UNUSED[0] is None else _allowance())
