"""Run one case, and hold what a run found."""

from __future__ import annotations

from dataclasses import dataclass, field

from benchmarks.case import Case, Work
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
    def met(self) -> str:
        """The highest target reached: "goal", "must" or "no"."""
        if not self.case.must.is_met(self.ratio, self.share):
            return "no"
        goal = self.case.goal
        return "goal" if goal and goal.is_met(self.ratio, self.share) else "must"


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
    workload = case.workload
    work = workload.work(workload.draw(0))
    peer, ours = race(workload, budget)
    first_calls = probe(workload, ours.layout) if probed else None
    return Result(case, peer, ours, work, machine.limit_seconds(work), first_calls)
