"""Run one case, and hold what a run found."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from benchmarks.case import Case, Mean, Target, Work
from benchmarks.machine import Machine
from benchmarks.probe import Probe, probe
from benchmarks.timing import Budget, Timing, race


@dataclass(frozen=True)
class Result:
    case: Case
    peer: Timing
    ours: Timing
    work: Work
    limit_seconds: float
    probe: Probe | None

    @property
    def ratio(self) -> float:
        return self.peer.median / self.ours.median

    @property
    def share(self) -> float:
        """Our speed as a share of the hardware's limit."""
        return self.limit_seconds / self.ours.median

    @property
    def of_allowed(self) -> float:
        """Our time over what the must's ratio allows, or over the peer's without a must."""
        must, peer = self.case.must, self.peer.median
        return self.ours.median / (must.allowed_seconds(peer) if must else peer)

    @property
    def met(self) -> str:
        """The highest target reached: "goal", "must" or "no"; "-" for a case without a must."""
        return _met(self.case.must, self.case.goal, self.ratio, self.share, self.ours.median)


@dataclass(frozen=True)
class MeanResult:
    """The geometric mean over those of its cases that were timed."""

    row: str
    mean: Mean
    cases: int
    ratio: float
    share: float

    @property
    def met(self) -> str:
        return _met(self.mean.must, self.mean.goal, self.ratio, self.share)


def _met(must: Target | None, goal: Target | None, *measured: float) -> str:
    if must is None:
        return "-"
    if not must.is_met(*measured):
        return "no"
    return "goal" if goal and goal.is_met(*measured) else "must"


def means(results: Iterable[Result]) -> list[MeanResult]:
    members: dict[tuple[str, Mean], list[Result]] = {}
    for result in results:
        if result.case.mean:
            members.setdefault((result.case.row, result.case.mean), []).append(result)
    return [
        MeanResult(
            row,
            mean,
            len(group),
            statistics.geometric_mean(result.ratio for result in group),
            statistics.geometric_mean(result.share for result in group),
        )
        for (row, mean), group in members.items()
    ]


@dataclass(frozen=True)
class Run:
    command: str
    machine: Machine
    import_seconds: float | None
    results: list[Result] = field(default_factory=list)
    # Cases that have no time, by name, with the reason.
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


def measure(case: Case, machine: Machine, budget: Budget, *, probed: bool) -> Result:
    case, workload = case.judged_with(machine.dot_products), case.workload
    work = workload.work(workload.draw(0))
    peer, ours = race(workload, budget)
    first_calls = probe(workload, ours.layout) if probed else None
    return Result(case, peer, ours, work, machine.limit_seconds(work), first_calls)
