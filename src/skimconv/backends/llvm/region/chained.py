"""Regions inside a chain: what is done with one is recorded, and happens in every later call."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm import rows
from skimconv.backends.llvm.region import LlvmRegion
from skimconv.backends.llvm.region.flags import WORD
from skimconv.backends.llvm.region.growth import Growth, Pass, passes, shared_lines, uncounted
from skimconv.backends.llvm.region.kernel import copy_flags, count_active, list_active
from skimconv.core.cache import lazy
from skimconv.core.plan import Algorithm, Choice, Cost, Plan
from skimconv.core.region import Region
from skimconv.geometry import Phase, Spans
from skimconv.jit.kernel import Launch
from skimconv.jit.links import Branch, Call, Counted, Deferred, Link, Option

_COUNTERS = 512  # in one block


class Recorder:
    """Gathers links, and owns the memory that the regions of one chain share."""

    def __init__(self) -> None:
        self.links: list[Link] = []
        self.forced = self.new_counter()  # while it is set, all that grows becomes full
        self._blocks: list[np.ndarray] = []
        self._used = 0
        self._list = torch.empty(0, dtype=torch.int64, device="cpu")

    @staticmethod
    def new_counter(count: int = 0) -> Tensor:
        return torch.from_numpy(np.full(1, count, np.int64))

    def total(self) -> Tensor:
        """A counter that `start` clears."""
        if (at := self._used % _COUNTERS) == 0:
            self._blocks.append(np.zeros(_COUNTERS, np.int64))
        self._used += 1
        return torch.from_numpy(self._blocks[-1][at : at + 1])

    def start(self) -> None:
        """Before each call: every region is empty until its link has run."""
        for block in self._blocks:
            block.fill(0)

    def list_of(self, size: int) -> Tensor:
        """Regions share it, so a list must be used before the next is made."""
        if size > len(self._list):
            self._list = self._list.new_empty(max(size, 2 * len(self._list)))
        return self._list

    def add(self, launch: Launch, tasks: int | Counted, **arguments: Any) -> None:
        self.links.append((launch.fixing(**arguments), tasks))

    def recorded(self, record: Callable[[], object]) -> list[Link]:
        """The links that it adds, and only those."""
        outer, self.links = self.links, []
        try:
            record()
            return self.links
        finally:
            self.links = outer

    def blank(self, shape: Sequence[int]) -> "ChainedRegion":
        size = math.prod(shape)
        flags = torch.from_numpy(np.zeros(size + WORD, np.bool_)[:size]).view(*shape)
        return ChainedRegion(self, flags, self.total(), {shape[-1]: _line_counts(flags)})

    def whether(self, counter: Tensor) -> "ChainedRegion":
        """One position, which is set if the counter is."""
        source = ChainedRegion(self, counter.view(torch.bool), counter, {8: counter})
        return source.spread(passes([8], [Spans(np.zeros(1, int), np.full(1, 8), 1)]))


def _line_counts(flags: Tensor) -> Tensor:
    return torch.from_numpy(np.zeros(flags.numel() // flags.shape[-1], np.int64))


class ChainedRegion(LlvmRegion):
    """It is read only by links that come after its own, in the same option or one inside it."""

    counts_on_host = False

    def __init__(
        self, recorder: Recorder, flags: Tensor, total: Tensor, counts: dict[int, Tensor]
    ) -> None:
        """`counts` are by the width of a line."""
        super().__init__(flags)
        self.recorder, self._total, self._by_width = recorder, total, counts
        self._count = total.numpy()

    @property
    def count(self) -> int:
        """In the latest call."""
        return int(self._count[0])

    def counted(self) -> Tensor:
        return self._total

    def now(self) -> LlvmRegion:
        """As it is in this call, for a plan that takes Python."""
        return LlvmRegion(self.flags if self.count else torch.zeros_like(self.flags))

    @lazy
    def _lines(self) -> tuple[int, dict[str, Any]]:
        size, width = self.flags.numel(), self.flags.shape[-1]
        tasks, lines = shared_lines(size // width, width)
        return tasks, lines | {"flags": self.flags, "size": size, "width": width}

    def _if_any(self, tasks: int) -> Counted:
        return Counted(self._total, self.flags.numel(), lambda _: (tasks, {}), "")

    def line_counts(self) -> Tensor:
        if (width := self.flags.shape[-1]) not in self._by_width:
            (tasks, lines), counts = self._lines, _line_counts(self.flags)
            self._by_width[width] = counts
            self.recorder.add(count_active().prepare(**lines, total=None, counts=counts), tasks)
        return self._by_width[width]

    def recount(self, tasks_of: "ChainedRegion | None" = None) -> None:
        """After its flags were written by other means; with `tasks_of`, only if that has any."""
        tasks, lines = self._lines
        launch = count_active().prepare(**lines, total=self._total, counts=self.line_counts())
        self.recorder.add(launch, tasks if tasks_of is None else tasks_of._if_any(tasks))

    def listed(self) -> Tensor:
        (tasks, lines), listed = self._lines, self.recorder.list_of(self.flags.numel())
        launch = list_active().prepare(**lines, counts=self.line_counts(), rows=listed)
        self.recorder.add(launch, self._if_any(tasks))
        return listed

    def reshaped(self, shape: Sequence[int]) -> "ChainedRegion":
        if self.flags.shape == tuple(shape):
            return self
        return ChainedRegion(self.recorder, self.flags.view(*shape), self._total, self._by_width)

    def alone(self) -> "ChainedRegion":
        """The same for one node, so that no other relies on what is derived in its branch."""
        counts = {self.flags.shape[-1]: self.line_counts()}
        return ChainedRegion(self.recorder, self.flags, self._total, counts)

    def permuted(self, order: Sequence[int]) -> "ChainedRegion":
        source = self.flags.permute(*order)
        result = self.recorder.blank(source.shape)
        strides = zip(source.stride(), result.flags.stride(), strict=True)
        axes = rows.describe_rows([*map(rows.Extent, source.shape, strides)])
        every = {"rows": None, "count": source.numel(), "chunk": source.numel()}
        launch = copy_flags().prepare(source=source, target=result.flags, **axes, **every)
        self.recorder.add(launch, self._if_any(1))
        result.recount(self)
        return result

    def spread(
        self, steps: Sequence[Pass], other: "ChainedRegion | None" = None
    ) -> "ChainedRegion":
        """Grown, with the positions of `other` too, and full while the recorder is `forced`."""
        return self._through(steps, other, self.recorder.forced)

    def grown(self, growth: Growth) -> "ChainedRegion":
        return self._through(growth.passes, None, None)

    def _through(
        self, steps: Sequence[Pass], other: "ChainedRegion | None", forced: Tensor | None
    ) -> "ChainedRegion":
        source = self
        for step in steps:
            target, is_joined = self.blank(step.shape), other is not None and step is steps[-1]
            added = other.arguments("other") if other and is_joined else uncounted("other")
            regions = source.arguments("source") | target.arguments("target") | added
            self.launch(step.launch, step.tasks, forced=forced, **regions)
            source = target
        return source

    def of(self, phase: Phase) -> Region:
        kept = [np.array(leg.rows) for leg in phase.legs]
        return self.grown(Growth(self.flags.shape, [Spans(at, at * 0 + 1, 1) for at in kept]))

    def blank(self, shape: Sequence[int]) -> "ChainedRegion":
        return self.recorder.blank(shape)

    def of_flags(self, flags: Tensor) -> "ChainedRegion":
        counts = {flags.shape[-1]: _line_counts(flags)}
        result = ChainedRegion(self.recorder, flags, self.recorder.total(), counts)
        result.recount()
        return result

    def arguments(self, name: str) -> dict[str, Any]:
        counts = self.line_counts()
        return {name: self.flags, f"{name}_counts": counts, f"{name}_total": self._total}

    def launch(self, launch: Launch, tasks: int, **arguments: Any) -> None:
        self.recorder.add(launch, tasks, **arguments)

    def among_own(self, links: Iterable[Link]) -> list[Link]:
        def record() -> None:
            for link in links:  # which adds links of its own meanwhile
                self.recorder.links.append(link)

        return self.recorder.recorded(record)

    def solve(self, choice: Choice[Any, Tensor], inputs: Any, out: Tensor) -> None:
        def option(algorithm: Algorithm, cost: Cost) -> Option:
            plan = choice.plan_of(algorithm)
            return self.option(plan, cost, inputs, lambda: self.launches_of(plan, inputs, out))

        options = [option(*each) for each in choice.costs.items()]
        self.recorder.links.append(Branch(self._total, options))

    def launches_of(self, plan: Plan[Any, Any, Any], inputs: Any, out: Tensor) -> Sequence[Link]:
        links = plan.launches(inputs, out, self)
        assert links is not None, f"{plan.name} takes Python"
        return links

    def alarm(self) -> Tensor:
        return self.recorder.total()

    def solve_if(
        self, alarm: Tensor, flags: Tensor, choice: Choice[Any, Tensor], inputs: Any, out: Tensor
    ) -> None:
        def make() -> list[Link]:
            solving = self.recorder.recorded(
                lambda: self.of_flags(flags).solve(choice, inputs, out)
            )
            return [*solving, Call(lambda: flags.numpy().fill(0))]

        self.recorder.links.append(Branch(alarm, [Option([Deferred(make)])]))

    def option(
        self, plan: Plan[Any, Any, Any], cost: Cost, inputs: Any, make: Callable[[], Sequence[Link]]
    ) -> Option:
        """What the plan counts its work by is derived now, before the branch."""
        terms = plan.terms(inputs, self)
        rates = [(r.counted(), cost.variable * weight / r.flags.numel()) for r, weight in terms]
        return Option([Deferred(make)], cost.fixed, rates)
