"""An algorithm says what a problem would cost it, and prepares a plan, which runs many times."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from skimconv.core.cache import lazy
from skimconv.core.machine import Machine
from skimconv.core.problem import Problem
from skimconv.core.region import Region

if TYPE_CHECKING:
    from skimconv.jit.links import Link

P = TypeVar("P")
I = TypeVar("I")  # noqa: E741
R = TypeVar("R")


class Cost(NamedTuple):
    """Seconds: without a region, and with one `fixed + variable * plan.share(region)`."""

    whole: float
    fixed: float
    variable: float

    @classmethod
    def flat(cls, seconds: float) -> Cost:
        return cls(seconds, seconds, 0.0)

    def without_regions(self) -> Cost:
        """For a plan that must never be given one."""
        return self._replace(fixed=math.inf)

    def plus(self, seconds: float) -> Cost:
        return Cost(self.whole + seconds, self.fixed + seconds, self.variable)

    def at(self, share: float) -> float:
        return self.fixed + self.variable * share


class Algorithm(Protocol):
    """Usually a subclass of `Plan` itself, with a static `estimate`."""

    @property
    def name(self) -> str: ...

    @property
    def solves(self) -> type | tuple[type, ...]:
        """The kinds of problem that it is asked about."""

    def estimate(self, problem: Any, machine: Machine, /) -> Cost | None:
        """None where it does not apply."""

    def prepare(self, problem: Any, machine: Machine, /) -> Plan[Any, Any, Any]: ...


class Plan(Generic[P, I, R]):
    """Holds no tensor of any call, so layers and threads share it. Making one compiles nothing."""

    name: str
    solves: ClassVar[type | tuple[type, ...]]
    route, reason = "torch", ""  # for profiles
    skips = True  # whether it computes only the region
    spills = False  # whether a model may give it a region all the same, which it writes beyond
    mixes = False  # whether an input outside an output's window can spoil that output
    allocates = False  # whether it makes a result of its own, so that `out` costs a copy
    prefers_planar: bool | None = None  # maps, or else channels-last; None if either will do

    def __init__(self, problem: P, machine: Machine) -> None:
        self.problem, self.machine = problem, machine

    @classmethod
    def prepare(cls, problem: P, machine: Machine) -> Plan[P, I, R]:
        return cls(problem, machine)

    @classmethod
    def using(cls, *parts: Any) -> Algorithm:
        """For one that builds on others: `estimate` and the constructor get `parts` too."""
        return _Composed(cls, parts)

    def run(self, inputs: I, out: Tensor | None, region: Region | None) -> R:
        """Write the region of `out`, or of a fresh result that is 0 elsewhere.

        The tensors have the specs of the problem, and nothing here checks that.
        """
        raise NotImplementedError

    def launches(
        self, inputs: I, out: Tensor, region: Region | None = None
    ) -> Sequence[Link] | None:
        """A `run` on these very tensors, to join a model's chain; None if it takes Python.

        A region is one of that chain's.
        """
        return None

    def updates(self, inputs: I, out: Tensor, changed: Region) -> Sequence[Link] | None:
        """Launches that keep partial results, and renew those of the `changed` input pixels."""
        return None

    def terms(self, inputs: I, region: Region) -> Sequence[tuple[Region, float]]:
        """Up to two kinds of its own units of work, each with its weight."""
        return [(region, 1.0)]

    def share(self, inputs: I, region: Region) -> float:
        """Of its work, which is never less than that of the region's pixels."""
        return sum(weight * (units.share or 0.0) for units, weight in self.terms(inputs, region))


class _Composed:
    def __init__(self, kind: Any, parts: tuple[Any, ...]) -> None:
        self._kind, self._parts, self.solves = kind, parts, kind.solves
        self.name: str = kind.name.format(*parts)

    def estimate(self, problem: Any, machine: Machine) -> Cost | None:
        cost: Cost | None = self._kind.estimate(problem, machine, *self._parts)
        return cost

    def prepare(self, problem: Any, machine: Machine) -> Plan[Any, Any, Any]:
        plan: Plan[Any, Any, Any] = self._kind(problem, machine, *self._parts)
        plan.name = self.name
        return plan


def estimate(algorithm: Algorithm, problem: object, machine: Machine) -> Cost | None:
    return algorithm.estimate(problem, machine) if isinstance(problem, algorithm.solves) else None


class Choice(Generic[I, R]):
    """The algorithms that apply to a problem. Each call takes the cheapest for its region."""

    def __init__(
        self, problem: Problem[I, R], machine: Machine, algorithms: Iterable[Algorithm]
    ) -> None:
        self.problem, self.machine = problem, machine
        asked = (each for each in algorithms if isinstance(problem, each.solves))
        found = ((each, each.estimate(problem, machine)) for each in asked)
        self.costs = {each: cost for each, cost in found if cost is not None}
        self._plans: dict[Algorithm, Plan[Any, I, R]] = {}

    @property
    def seconds(self) -> float:
        """Of a call without a region."""
        return min((cost.whole for cost in self.costs.values()), default=math.inf)

    def plan_of(self, algorithm: Algorithm) -> Plan[Any, I, R]:
        if (plan := self._plans.get(algorithm)) is None:
            plan = self._plans[algorithm] = algorithm.prepare(self.problem, self.machine)
        return plan

    @lazy
    def whole(self) -> Plan[Any, I, R]:
        """The plan that is estimated best without a region."""
        return self.plan_of(min(self.costs, key=lambda each: self.costs[each].whole))

    def best_at(self, share: float) -> Algorithm:
        """For a region, were its pixels the units of work."""
        return min(self.costs, key=lambda each: self.costs[each].at(share))

    @lazy
    def _rivals(self) -> list[tuple[Algorithm, Cost]]:
        """Those that may win under some region: none starts above one whose time is flat."""
        rivals = []
        for algorithm, cost in sorted(self.costs.items(), key=lambda each: each[1].fixed):
            rivals.append((algorithm, cost))
            if not cost.variable:
                break
        return rivals

    @lazy
    def _unrivalled(self) -> Plan[Any, I, R] | None:
        """One that wins at every share, so that no mask need be counted."""
        best, cost = self._rivals[0]
        return None if cost.variable else self.plan_of(best)

    def choose(
        self, inputs: I, out: Tensor | None, region: Region | None
    ) -> tuple[Plan[Any, I, R], Region | None]:
        """The plan for this call, and the region to give it."""
        if region is None:
            return self.whole, None
        if (best := self._unrivalled) is not None:
            return best, region
        if (share := region.share or 0.0) == 1:
            return self.whole, None
        # A plan counts its own units only while the pixels' share leaves it a chance.
        rivals, least = self._rivals, math.inf
        for bound, number in sorted([(cost.at(share), n) for n, (_, cost) in enumerate(rivals)]):
            if best is not None and bound >= least:
                break
            plan, cost = self.plan_of(rivals[number][0]), rivals[number][1]
            seconds = cost.at(plan.share(inputs, region)) if len(rivals) > 1 else bound
            if best is None or seconds < least:
                best, least = plan, seconds
        assert best is not None
        return best, region

    def run(self, inputs: I, out: Tensor | None = None, region: Region | None = None) -> R:
        plan, region = self.choose(inputs, out, region)
        return plan.run(inputs, out, region)
