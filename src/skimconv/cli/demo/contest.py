"""Times workloads beside dense PyTorch, and compares their results."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

import skimconv as sc
from skimconv.cli.demo.scene import Scene
from skimconv.cli.display import fact_table

BACKEND = "llvm"

_ROUNDS = 3
_HEADINGS = (
    "PyTorch\nms",
    "optimize\nms",
    "skimconv\nms",
    "Speed-up",
    "Over\noptimize",
    "Largest\ndiff.",
    "Values\nup to",
)


@dataclass(frozen=True)
class Contest:
    """Two ways to the same tensors."""

    title: str
    description: str
    dense: Callable[[], Sequence[Tensor]]
    ours: Callable[[], Sequence[Tensor]]
    # Untimed: takes a dense result to the part of it that ours computes.
    select: Callable[[Tensor], Tensor] = lambda whole: whole
    # Our kernels with nothing skipped, where the workload is a model.
    optimized: Callable[[], object] | None = None


def largest(tensors: Iterable[Tensor]) -> float:
    """The largest magnitude: NaN if there is one, and 0 if there are no elements."""
    peaks = [tensor.detach().abs().max() for tensor in tensors if tensor.numel()]
    return float(torch.stack(peaks).max()) if peaks else 0.0


def show(builders: Sequence[Callable[[Scene], Contest]], scene: Scene, console: Console) -> None:
    console.print("\nOther ways to skip work", style="bold underline")
    table = Table("Workload", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in _HEADINGS:
        table.add_column(heading, justify="right", style="bold" if heading == "Speed-up" else "")
    facts = {}
    for build in builders:
        contest = build(scene)
        with console.status(f"Timing: {contest.title}"):
            table.add_row(contest.title, *_measured(contest))
        facts[contest.title] = contest.description
    facts["Times"] = f"medians of {_ROUNDS} interleaved runs, after one to warm up"
    console.print(fact_table(facts), table)


def _measured(contest: Contest) -> list[str]:
    with sc.backend(BACKEND):
        calls = [each for each in (contest.dense, contest.ours, contest.optimized) if each]
        dense, ours, *optimized = interleaved_medians(calls, _ROUNDS)
        expected = [contest.select(whole) for whole in contest.dense()]
        difference = largest(a - b for a, b in zip(contest.ours(), expected, strict=True))
    return [
        f"{dense * 1e3:.2f}",
        f"{optimized[0] * 1e3:.2f}" if optimized else "-",
        f"{ours * 1e3:.2f}",
        f"{dense / ours:.1f}x",
        f"{optimized[0] / ours:.1f}x" if optimized else "-",
        f"{difference:.2g}",
        f"{largest(expected):.3g}",
    ]


def speed_table(dense: float, optimized: float, skipping: Mapping[str, float]) -> Table:
    """From seconds. What is gained over `optimize` comes from skipping, not from faster kernels."""
    table = Table("Call", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in "Time", "Speed-up", "Over optimize":
        table.add_column(heading, justify="right", style="bold" if heading == "Speed-up" else "")
    rows = {"PyTorch, dense": dense, "sc.optimize, dense, into out=": optimized, **skipping}
    for call, seconds in rows.items():
        gains = (f"{other / seconds:.1f}x" for other in (dense, optimized))
        table.add_row(call, f"{seconds * 1e3:.2f} ms", *gains)
    return table


def interleaved_medians(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The median seconds of each call, after one untimed round that compiles and warms up.

    The calls take turns, so that a change in the machine's load or clock reaches them all alike.
    """
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + rounds):
        for call, seconds in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in samples]
