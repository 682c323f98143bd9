"""Interleaved timing of both sides, each in its faster layout."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.case import Call, Layout, Workload
from benchmarks.check import check_trial
from benchmarks.devices import current, place

# A layout whose best time is this many times another's cannot win, and stops using the budget.
HOPELESS = 1.5


@dataclass(frozen=True)
class Budget:
    """Rounds go on until `seconds` are spent, within the bounds on their number."""

    seconds: float
    min_rounds: int
    max_rounds: int

    def allows(self, rounds: int, spent: float) -> bool:
        return rounds < self.min_rounds or (rounds < self.max_rounds and spent < self.seconds)


@dataclass(frozen=True)
class Timing:
    layout: Layout
    seconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def time_call(call: Callable[..., object], *args: object) -> float:
    """Seconds for a call and for freeing its result, which a user pays for too."""
    return current().time_call(call, *args)


def race(workload: Workload, budget: Budget) -> tuple[Timing, Timing]:
    """The peer's timing and ours. The check of the results doubles as the warm-up."""
    trials = {layout: workload.prepare(layout) for layout in workload.layouts}
    for trial in trials.values():
        for seed in range(current().checks):
            drawn = place(workload.draw(seed))
            if seed == 0 or drawn is not None:
                check_trial(trial, drawn, workload.depth)

    peer = _Side({layout: trial.peer for layout, trial in trials.items()})
    ours = _Side({layout: trial.ours for layout, trial in trials.items()})
    rounds, spent = 0, 0.0
    while budget.allows(rounds, spent):
        rounds += 1
        for layout in workload.layouts:
            drawn = place(workload.draw(rounds * len(Layout) + workload.layouts.index(layout)))
            spent += peer.run(layout, drawn) + ours.run(layout, drawn)
        if rounds >= 2:  # one sample may be an accident
            peer.drop_hopeless_layouts()
            ours.drop_hopeless_layouts()
    return peer.fastest(), ours.fastest()


class _Side:
    """One implementation, in the layouts that may still turn out to be its fastest."""

    def __init__(self, calls: dict[Layout, Call]) -> None:
        self._calls = calls
        self._timings = {layout: Timing(layout) for layout in calls}

    def run(self, layout: Layout, drawn: Any) -> float:
        if layout not in self._timings:
            return 0.0
        seconds = time_call(self._calls[layout], drawn)
        self._timings[layout].seconds.append(seconds)
        return seconds

    def drop_hopeless_layouts(self) -> None:
        best = min(min(timing.seconds) for timing in self._timings.values())
        self._timings = {
            layout: timing
            for layout, timing in self._timings.items()
            if min(timing.seconds) <= HOPELESS * best
        }

    def fastest(self) -> Timing:
        return min(self._timings.values(), key=lambda timing: timing.median)
