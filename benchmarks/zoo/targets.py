"""A measured figure beside its must and its goal."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    measured: float
    must: float | None = None
    goal: float | None = None
    is_ceiling: bool = False  # then less is better
    is_judged: bool = True  # not where only a part of the workload ran
    decimals: int = 2

    @property
    def met(self) -> str:
        if self.must is None or not self.is_judged:
            return "-"
        return "goal" if self._reaches(self.goal) else "must" if self._reaches(self.must) else "no"

    def _reaches(self, bound: float | None) -> bool:
        if bound is None:
            return False
        return self.measured <= bound if self.is_ceiling else self.measured >= bound

    def cells(self) -> list[str]:
        bounds = ("-" if bound is None else f"{bound:.3g}" for bound in (self.must, self.goal))
        return [self.name, f"{self.measured:.{self.decimals}f}", *bounds, self.met]
