"""The two measured limits of the device in use: arithmetic and memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from benchmarks.case import Work
from benchmarks.devices import current, place
from benchmarks.timing import time_call

_COPY_ELEMENTS = 1 << 26  # 256 MiB each way, to get past the caches


@dataclass(frozen=True)
class Machine:
    device: str  # "cpu" or "cuda"
    description: str
    torch_version: str
    flops_per_second: float
    bytes_per_second: float  # read plus written
    dot_products: Sequence[str] = ()  # their types

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def name(self) -> str:
        return f"{self.description}, PyTorch {self.torch_version}"

    def limit_seconds(self, work: Work) -> float:
        return max(work.flops / self.flops_per_second, work.traffic / self.bytes_per_second)

    def __str__(self) -> str:
        peak = "FMA" if self.is_cpu else "matmul"
        return (
            f"{self.name}: "
            f"{peak} peak {self.flops_per_second / 1e9:.0f} GFLOP/s, "
            f"copy {self.bytes_per_second / 1e9:.1f} GB/s read plus written"
        )


def measure_machine() -> Machine:
    """A limit is the best that was seen, not a median."""
    device = current()
    names = device.kind, device.describe(), str(torch.__version__)
    return Machine(*names, _peak(), _copy_speed(), device.dot_products())


def _peak() -> float:
    compute, flops = current().peak_arithmetic()
    return flops / min(time_call(compute) for _ in range(15))


def _copy_speed() -> float:
    source, destination = place((torch.ones(_COPY_ELEMENTS), torch.ones(_COPY_ELEMENTS)))
    return 2 * source.nbytes / min(time_call(destination.copy_, source) for _ in range(5))
