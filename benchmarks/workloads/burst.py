"""Calls too short to time alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from benchmarks.case import Call, Layout, Trial, Work, Workload


@dataclass(frozen=True)
class Burst(Workload):
    """`calls` calls in a row, each with a draw of its own.

    A lone call starts with cold caches, which slows both sides alike and pulls the ratio towards 1.
    """

    single: Workload
    calls: int

    def draw(self, seed: int) -> tuple[Any, ...]:
        return tuple(self.single.draw(seed * self.calls + call) for call in range(self.calls))

    def prepare(self, layout: Layout) -> Trial:
        def repeated(call: Call) -> Call:
            return lambda draws: tuple(output for drawn in draws for output in call(drawn))

        trial = self.single.prepare(layout)
        return Trial(*map(repeated, (trial.ours, trial.peer, trial.expected or trial.peer)))

    def work(self, drawn: tuple[Any, ...]) -> Work:
        return sum(map(self.single.work, drawn), Work())

    @property
    def memory_allowance(self) -> int:
        return self.single.memory_allowance
