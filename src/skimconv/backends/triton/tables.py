"""Small tables on a device, made once for each shape, so that a warm call copies nothing there."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor

T = TypeVar("T")

_MOST_KEPT = 1024

_lock = threading.Lock()
_kept: dict[tuple[Hashable, torch.device], Any] = {}
_in_graphs: dict[int, object] = {}  # a CUDA graph holds addresses, and may be replayed at any time


def table(numbers: ArrayLike, device: torch.device) -> Tensor:
    """The copy blocks, so the table is ready for every stream."""
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=torch.int64, device=device)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def kept(key: Hashable, device: torch.device, make: Callable[[], T]) -> T:
    found: T | None = _kept.get((key, device))
    if found is None:
        found = make()
        with _lock:
            if len(_kept) >= _MOST_KEPT:
                _forget()
            _kept[key, device] = found
    if is_capturing(device):
        _in_graphs[id(found)] = found
    return found


def _forget() -> None:
    """The allocator knows only of the stream that made a table, not of others that read it."""
    for device in {device for _, device in _kept if device.type == "cuda"}:
        torch.cuda.synchronize(device)
    _kept.clear()
