"""The CPU's arithmetic peak: a kernel of nothing but multiply-adds."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.target import host_target
from skimconv.jit.types import F32

_FMA_STEPS = 1 << 18  # about a millisecond for each task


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


def on_all_threads() -> tuple[Callable[[], object], int]:
    """A launch of the kernel, and its FLOPs."""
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
    return launch, 2 * sums.numel() * _FMA_STEPS


def cpu_name() -> str:
    target = host_target()
    return f"{target.cpu.name} ({target.name})"
