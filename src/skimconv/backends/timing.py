"""What "auto" learns from a device: how long a call takes, and how much of a mask was active."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

_TRIALS = 3


def seconds(call: Callable[[], object], device: torch.device) -> float:
    """The best of a few calls, launching included, after one that compiles. It waits."""
    times = []
    for _ in range(1 + _TRIALS):
        _wait(device)
        started = time.perf_counter()
        call()
        _wait(device)
        times.append(time.perf_counter() - started)
    return min(times[1:])


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class LatestCount:
    """The last count that has arrived from the device. Neither method waits.

    A read may race with a copy, but a word arrives whole, and either value will do.
    """

    def __init__(self, first: int, like: Tensor) -> None:
        with torch.inference_mode(False):
            self._host = torch.empty(1, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
        self._word = self._host.numpy()
        self._word[0] = first

    def request(self, count: Tensor) -> None:
        self._host.copy_(count, non_blocking=True)

    def read(self) -> int:
        return int(self._word[0])
