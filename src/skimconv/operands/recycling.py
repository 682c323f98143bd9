"""Hands out the memory of results that nobody refers to any more.

The C library returns large blocks to the system, and faulting them in again takes about as long as
a depthwise layer's work. So the storages of recent results are remembered, and one that only this
module still holds serves the next result of exactly its size. A size not seen before forgets them
all, so a program whose sizes keep changing keeps almost nothing.
"""

import os
import sys
import threading
from typing import NamedTuple

import torch
from torch import UntypedStorage

LEAST_BYTES = 1 << 20  # smaller blocks seldom leave the C library, and would not repay the search
_MOST_OF_ONE_SIZE = 64
_MOST_SIZES = 1024


def _allowance() -> int:
    given = os.environ.get("SKIMCONV_KEEP_MB", "")
    if given.isdecimal():
        return int(given) << 20
    if given:
        raise ValueError(f"SKIMCONV_KEEP_MB is {given!r}, but must be a whole number of megabytes")
    if not hasattr(os, "sysconf"):
        return 0
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 16, 1 << 30)


class _Kept(NamedTuple):
    storage: UntypedStorage
    address: int

    def holders(self) -> tuple[int, int]:
        """Tensors hold a storage in C++, and whoever asked a tensor for it in Python."""
        return torch._C._storage_Use_Count(self.storage._cdata), sys.getrefcount(self.storage)

    def is_as_it_was(self, size: int) -> bool:
        """Not resized, moved to shared memory, lent to a lazy clone, or frozen by NumPy."""
        storage = self.storage
        is_own = storage.resizable() and not storage.is_shared()
        return is_own and storage.nbytes() == size and storage.data_ptr() == self.address


_UNUSED = _Kept(torch.empty(1, device="cpu").untyped_storage(), 0).holders()


class Recycler:
    def __init__(self, allowance: int) -> None:
        self._allowance, self._lock = allowance, threading.Lock()
        self._kept: dict[int, list[_Kept]] = {}  # by size, the latest last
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
                if kept[number].holders() == _UNUSED:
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
            if len(kept) < _MOST_OF_ONE_SIZE and self.kept_bytes + size <= self._allowance:
                kept.append(_Kept(storage, storage.data_ptr()))
        finally:
            self._lock.release()


recycler = Recycler(_allowance())
