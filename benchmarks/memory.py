"""The peak memory of a call, from Linux's own accounts or from a GPU's allocator."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

_PROCESS = Path("/proc/self")


class PeakMemory:
    """Watches this process, and so every allocator, from the moment it is made."""

    def __init__(self) -> None:
        _release_freed_memory()
        (_PROCESS / "clear_refs").write_text("5")  # resets the high-water mark
        self._start = _accounts()

    @staticmethod
    def is_supported() -> bool:
        return (_PROCESS / "clear_refs").exists()

    def beyond(self, outputs: Sequence[Tensor]) -> int:
        """The peak in bytes, less library code and `outputs`, which this overwrites."""
        end = _accounts()
        code = end["RssFile"] - self._start["RssFile"]
        # Pages of an output that were never written are not in the peak. Writing finds them.
        for output in outputs:
            output.detach().fill_(1)
        unwritten = _accounts()["RssAnon"] - end["RssAnon"]
        resident = sum(output.nbytes for output in outputs) - unwritten
        return max(end["VmHWM"] - self._start["VmRSS"] - code - resident, 0)

    def peak(self) -> int:
        """The peak in bytes, library code included."""
        return _accounts()["VmHWM"] - self._start["VmRSS"]

    def held(self) -> int:
        """The bytes that are still in use, less library code."""
        _release_freed_memory()
        return max(_accounts()["RssAnon"] - self._start["RssAnon"], 0)


class PeakDeviceMemory:
    """Watches PyTorch's allocator on the current GPU from the moment it is made."""

    def __init__(self) -> None:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        self._start = torch.cuda.memory_allocated()

    def beyond(self, outputs: Sequence[Tensor]) -> int:
        """The peak in bytes, less `outputs`."""
        kept = self._start + sum(output.nbytes for output in outputs)
        return max(torch.cuda.max_memory_allocated() - kept, 0)


def _release_freed_memory() -> None:
    gc.collect()
    # Freed pages that malloc has kept would be reused without showing.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _accounts() -> dict[str, int]:
    lines = (line.split() for line in (_PROCESS / "status").read_text().splitlines())
    return {line[0].rstrip(":"): int(line[1]) * 1024 for line in lines if line[-1] == "kB"}
