"""Chains of elementwise operations, and copies between layouts."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from skimconv.backends.llvm import functions, rows
from skimconv.backends.llvm.plan import ApplyPlan, Work
from skimconv.backends.llvm.pointwise.kernel import elementwise
from skimconv.backends.llvm.rows import Extent, Spacing
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core.cache import Cache, lazy
from skimconv.core.layout import spec_of
from skimconv.core.machine import Machine
from skimconv.core.operations import COPY, Formula
from skimconv.core.plan import Cost
from skimconv.core.problem import Apply
from skimconv.core.region import Region
from skimconv.jit.kernel import Launch
from skimconv.jit.target import current_machine

_MOST_LISTED = 4096  # elements of a row whose places stand in a table
_APART_BLOCK = 128  # elements, each in a cache line of its own
_EXACT_CYCLES, _SERIES_CYCLES = 1.0, 16.0  # for each vector of a step


class _Cut(NamedTuple):
    """The axes that number the rows, and those that a row spans."""

    rows: list[Extent]
    line: list[Extent]


class Elementwise(ApplyPlan):
    name, route, reason = "elementwise", "per-pixel", "no convolution before it can take it"

    @staticmethod
    def estimate(problem: Apply, machine: Machine) -> Cost | None:
        if not isinstance(formula := problem.operation, Formula):
            return None
        steps = [each.step for each in {*formula.steps()}]
        dtypes = {x.dtype for x in (*problem.inputs, problem.out)}
        dtypes |= {step for step in steps if isinstance(step, torch.dtype)}
        exact = [functions.is_exact(step) for step in steps]
        if torch.float64 in dtypes and (len(dtypes) > 1 or not all(exact)):
            return None
        each = sum(_EXACT_CYCLES if is_exact else _SERIES_CYCLES for is_exact in exact)
        vectors = problem.elements / machine.lanes(problem.out.dtype)
        per_vector = 4 + each * problem.out.elements / problem.elements
        cost = rows.cost(machine, vectors * per_vector)
        if len(problem.out.shape) < 3:
            return cost
        # Under a region a row is one pixel, however few its channels are, or far apart.
        channels, tensors = problem.out.shape[1], (*problem.inputs, problem.out)
        line = rows.extents(problem.out.shape, tensors)[1:2]
        lanes = rows.lanes_for(channels, machine, problem.out)
        spacings = [rows.access(x, n, line)[0].spacing for n, x in enumerate(tensors)]
        pixel = sum(rows.line_cycles(spacing, channels, lanes) for spacing in spacings)
        pixel += each * ceil_div(channels, lanes)
        return cost._replace(variable=machine.seconds(pixel * math.prod(problem.out.mask_shape)))

    def _cycles(self, cut: _Cut) -> float:
        length, tensors = rows.size_of(cut.line), (*self.problem.inputs, self.problem.out)
        lanes = rows.lanes_for(length, self.machine, self.problem.out)
        spacings = [rows.access(x, n, cut.line)[0].spacing for n, x in enumerate(tensors)]
        return rows.size_of(cut.rows) * sum(rows.line_cycles(s, length, lanes) for s in spacings)

    @lazy
    def _axes(self) -> list[Extent]:
        return rows.extents(self.problem.out.shape, (*self.problem.inputs, self.problem.out))

    @lazy
    def _whole(self) -> tuple[Launch, int, int]:
        """A row is one axis, or the few that lie innermost in the result."""
        in_order = sorted(self._axes, key=lambda axis: -axis.strides[-1])
        axes = rows.merged(in_order, len(self.problem.inputs) + 1)
        cuts = [_Cut(axes[:n] + axes[n + 1 :], [axes[n]]) for n in reversed(range(len(axes)))]
        joined = (_Cut(axes[:n], axes[n:]) for n in reversed(range(len(axes) - 1)))
        cuts += [cut for cut in joined if rows.size_of(cut.line) <= _MOST_LISTED]
        return self._prepared(min(cuts, key=self._cycles), is_whole=True)

    @lazy
    def _by_pixels(self) -> tuple[Launch, int, int]:
        batch, channels, *spatial = self._axes
        return self._prepared(_Cut([batch, *spatial], [channels]), is_whole=False)

    def _prepared(self, cut: _Cut, is_whole: bool) -> tuple[Launch, int, int]:
        """Also the number of rows, and the spans that each is cut into."""
        problem, count, length = self.problem, rows.size_of(cut.rows), rows.size_of(cut.line)
        assert isinstance(problem.operation, Formula)
        tensors = (*problem.inputs, problem.out)
        found = [rows.access(x, n, cut.line) for n, x in enumerate(tensors)]
        lanes, span = rows.lanes_for(length, self.machine, problem.out), length
        is_apart = any(each.spacing is Spacing.STRIDED for each, _ in found)
        if is_whole:
            tasks = rows.task_count(problem.elements, self.machine)
            spans = tasks if is_apart else ceil_div(tasks, count)
            span = ceil_div(length, spans * _APART_BLOCK) * _APART_BLOCK
        launch = elementwise(problem.operation, tuple(each for each, _ in found), lanes).prepare(
            length=length,
            span=span,
            spans=ceil_div(length, span),
            block=_APART_BLOCK if is_apart else span,
            **{f"tensor{n}_step": step for n, (_, step) in enumerate(found)},
            **rows.describe_rows(rows.merged(cut.rows, len(tensors))),
        )
        return launch, count, ceil_div(length, span)

    def work(self, inputs: Sequence[Tensor], out: Tensor, region: Region | None) -> Iterator[Work]:
        launch, count, spans = self._whole if region is None else self._by_pixels
        elements = self.problem.elements
        tasks, arguments = rows.shared_out(count, elements, self.machine, region, spans)
        tensors = {f"tensor{n}": x for n, x in enumerate((*inputs, out))}
        yield launch, tasks, arguments | tensors


_copies: Cache[object, Elementwise] = Cache(256)


def copy(source: Tensor, region: Region, target: Tensor) -> None:
    key = x, out, machine = spec_of(source), spec_of(target), current_machine()
    plan = _copies.obtain(key, lambda: Elementwise(Apply(COPY, (x,), out), machine))
    plan.run([source], target, region)
