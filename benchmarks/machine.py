"""This machine's two limits, measured on all of PyTorch's threads: arithmetic and memory."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from benchmarks.case import Work
from benchmarks.timing import time_call
from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.kernel import kernel
from skimconv.backends.llvm.jit.target import host_target
from skimconv.backends.llvm.jit.types import F32

_FMA_STEPS = 1 << 18  # about a millisecond for each task
_COPY_ELEMENTS = 1 << 26  # 256 MiB each way, to get past the caches


@dataclass(frozen=True)
class Machine:
    cpu: str
    threads: int
    torch_version: str
    flops_per_second: float
    bytes_per_second: float  # read plus written

    def limit_seconds(self, work: Work) -> float:
        return max(work.flops / self.flops_per_second, work.traffic / self.bytes_per_second)

    def __str__(self) -> str:
        return (
            f"{self.cpu}, {self.threads} threads, PyTorch {self.torch_version}: "
            f"FMA peak {self.flops_per_second / 1e9:.0f} GFLOP/s, "
            f"copy {self.bytes_per_second / 1e9:.1f} GB/s read plus written"
        )


def measure_machine() -> Machine:
    """A limit is the best that was seen, not a median."""
    target = host_target()
    cpu = f"{target.machine.cpu} ({target.name})"
    return Machine(cpu, torch.get_num_threads(), str(torch.__version__), _peak(), _copy_speed())


@kernel
def multiply_add(b: Builder, CHAINS: int) -> None:
    """sums[task, chain, lane] += steps * factor², by FMAs that touch only registers."""
    sums, factor, steps = b.pointer("sums", F32), b.pointer("factor", F32), b.integer("steps")
    LANES = b.lanes(F32)
    with b.tasks() as task:
        own = sums + task * (CHAINS * LANES)
        term = factor.load(0, LANES)
        chains = [b.variable(own.load(chain * LANES, LANES)) for chain in range(CHAINS)]
        with b.loop(steps):
            for total in chains:
                total.add_product(term, term)
        for chain, total in enumerate(chains):
            own.store(chain * LANES, total)


def _peak() -> float:
    target = host_target()
    chains = target.registers * 3 // 4  # enough to hide the latency, too few to spill
    sums = torch.zeros(16 * torch.get_num_threads(), chains, target.lanes(F32))
    launch = functools.partial(
        multiply_add(chains).launch,
        tasks=len(sums),
        sums=sums,
        factor=torch.ones(target.lanes(F32)),
        steps=_FMA_STEPS,
    )
    return 2 * sums.numel() * _FMA_STEPS / min(time_call(launch) for _ in range(15))


def _copy_speed() -> float:
    source, destination = torch.ones(_COPY_ELEMENTS), torch.ones(_COPY_ELEMENTS)
    return 2 * source.nbytes / min(time_call(destination.copy_, source) for _ in range(5))
