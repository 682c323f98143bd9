"""Reductions, softmax, and layer, group and instance norm."""

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from skimconv.backends.llvm import rows
from skimconv.backends.llvm.matrix.product import row_stride
from skimconv.backends.llvm.normalise import kernel
from skimconv.backends.llvm.plan import ApplyPlan, Work, as_links
from skimconv.backends.llvm.region.chained import ChainedRegion
from skimconv.backends.llvm.region.growth import Growth
from skimconv.backends.llvm.rows import Extent
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core.cache import lazy
from skimconv.core.machine import Machine
from skimconv.core.memory import wide_dtype
from skimconv.core.operations import GroupScaling, Normalisation, Reduction, is_per_pixel
from skimconv.core.plan import Cost
from skimconv.core.problem import Apply
from skimconv.core.region import Region
from skimconv.geometry import Spans
from skimconv.jit.kernel import Launch
from skimconv.jit.links import Link
from skimconv.jit.types import TYPE_OF

_LANES_CYCLES = 20.0  # to reduce a vector's
_SPAN = 256  # elements of a line that are one row of `softmax_across`


class _Split(NamedTuple):
    """With the strides of the input and of the result."""

    kept: list[Extent]
    reduced: Extent


def _split(problem: Apply) -> _Split | None:
    """None unless the reduced axes lie as one."""
    x, operation = problem.inputs[0], problem.operation
    if isinstance(operation, GroupScaling):
        dims = tuple(range(2, len(x.shape)))
    elif isinstance(operation, (Reduction, Normalisation)):
        dims = operation.dims if isinstance(operation, Reduction) else (operation.dim,)
    else:
        return None
    axes = rows.extents(x.shape, (x, problem.out))
    reduced = rows.merged(sorted((axes[d] for d in dims), key=lambda axis: -axis.strides[0]), 2)
    kept = [axis for dim, axis in enumerate(axes) if dim not in dims]
    return _Split(kept, reduced[0]) if len(reduced) == 1 else None


def _cycles(problem: Apply, machine: Machine, line: Extent) -> float:
    """Of one pass over the input."""
    x = problem.inputs[0]
    spacing, lanes = rows.access(x, 0, [line])[0].spacing, rows.lanes_for(line.size, machine, x)
    return x.elements / line.size * rows.line_cycles(spacing, line.size, lanes)


class AlongRows(ApplyPlan):
    name, route, reason = "along_rows", "norm", "along one axis"

    @staticmethod
    def estimate(problem: Apply, machine: Machine) -> Cost | None:
        operation, x = problem.operation, problem.inputs[0]
        if not isinstance(operation, (Reduction, Normalisation)) or not (split := _split(problem)):
            return None
        if operation.kind.endswith("softmax") and x.dtype == torch.float64:
            return None
        each = _cycles(problem, machine, split.reduced) + _LANES_CYCLES * rows.size_of(split.kept)
        return rows.cost(machine, each * (1 if isinstance(operation, Reduction) else 2))

    @lazy
    def _launch(self) -> tuple[Launch, int]:
        problem, operation, split = self.problem, self.problem.operation, _split(self.problem)
        assert isinstance(operation, (Reduction, Normalisation))
        assert split is not None
        (x, x_step), (out, out_step) = (
            rows.access(spec, number, [split.reduced])
            for number, spec in enumerate((problem.inputs[0], problem.out))
        )
        lanes = rows.lanes_for(split.reduced.size, self.machine, problem.out)
        launch = kernel.along_rows(operation.kind, x, out, lanes).prepare(
            x_step=x_step,
            out_step=out_step,
            length=split.reduced.size,
            eps=array("d", [getattr(operation, "eps", 0)]),
            **rows.describe_rows(rows.merged(split.kept, 2)),
        )
        return launch, rows.size_of(split.kept)

    def work(self, inputs: Sequence[Tensor], out: Tensor, region: Region | None) -> Iterator[Work]:
        (launch, count), (x, weight, bias, *_) = self._launch, (*inputs, None, None)
        region = region if is_per_pixel(self.problem.operation) else None
        chunks, arguments = rows.shared_out(count, 2 * self.problem.elements, self.machine, region)
        yield launch, chunks, arguments | {"x": x, "weight": weight, "bias": bias, "out": out}


class SoftmaxAcross(ApplyPlan):
    """For few classes, or a planar map."""

    name, route, reason, skips = "softmax_across", "norm", "along one axis", False

    @staticmethod
    def _line(split: _Split) -> tuple[Extent, list[Extent]]:
        """The kept axis that fills the lanes, and the others."""
        *others, line = rows.merged(sorted(split.kept, key=lambda axis: -axis.strides[0]), 2)
        return line, others

    @classmethod
    def estimate(cls, problem: Apply, machine: Machine) -> Cost | None:
        operation, x = problem.operation, problem.inputs[0]
        if not (isinstance(operation, Normalisation) and operation.kind.endswith("softmax")):
            return None
        split = _split(problem)
        if split is None or split.reduced.size > kernel.RUN or x.dtype == torch.float64:
            return None
        cycles = 2 * _cycles(problem, machine, cls._line(split)[0])
        return Cost.flat(rows.cost(machine, cycles).whole)

    @lazy
    def _launch(self) -> tuple[Launch, int]:
        problem, operation, split = self.problem, self.problem.operation, _split(self.problem)
        assert isinstance(operation, Normalisation)
        assert split is not None
        (line, others), (depth, (x_term, out_term)) = self._line(split), split.reduced
        (x, x_step), (out, out_step) = (
            rows.access(spec, number, [line])
            for number, spec in enumerate((problem.inputs[0], problem.out))
        )
        lanes = rows.lanes_for(line.size, self.machine, problem.out)
        axes = [Extent(size, (*strides, 0)) for size, strides in others]
        axes.append(Extent(ceil_div(line.size, _SPAN), (0, 0, _SPAN)))
        tasks = rows.task_count(2 * problem.elements, self.machine)
        tasks, chunks = rows.in_chunks(rows.size_of(axes), tasks)
        steps = {"x_step": x_step, "out_step": out_step, "x_term": x_term, "out_term": out_term}
        sizes = {"length": line.size, "span": _SPAN, "depth": depth, "terms": depth * lanes}
        variant = kernel.softmax_across(operation.kind, x, out, lanes)
        return variant.prepare(**steps | sizes | chunks, **rows.describe_rows(axes)), tasks

    def work(self, inputs: Sequence[Tensor], out: Tensor, region: Region | None) -> Iterator[Work]:
        yield *self._launch, {"x": inputs[0], "out": out}


class _Launches(NamedTuple):
    reducing: Launch
    runs: int
    finishing: Launch
    finishing_tasks: int
    partial_size: int


class AcrossRows(ApplyPlan):
    name, route, reason, skips = "across_rows", "norm", "over the whole map", False

    @staticmethod
    def _line(problem: Apply, split: _Split) -> int:
        """Which of the kept axes fills the lanes."""
        if isinstance(problem.operation, GroupScaling):
            return 1
        order = [(axis.size == 1, axis.strides[0]) for axis in split.kept]
        return order.index(min(order))

    @classmethod
    def estimate(cls, problem: Apply, machine: Machine) -> Cost | None:
        if isinstance(problem.operation, Normalisation) or not (split := _split(problem)):
            return None
        if not split.kept:
            return None
        line = split.kept[cls._line(problem, split)]
        return Cost.flat(rows.cost(machine, _cycles(problem, machine, line)).whole)

    @lazy
    def _launches(self) -> _Launches:
        problem, operation, split = self.problem, self.problem.operation, _split(self.problem)
        assert split is not None
        x, out, (depth, (step, _)) = problem.inputs[0], problem.out, split.reduced
        line = split.kept.pop(self._line(problem, split))
        kind = operation.kind if isinstance(operation, Reduction) else "moments"
        lanes, runs = rows.lanes_for(line.size, self.machine, x), ceil_div(depth, kernel.RUN)
        pitch = ceil_div(line.size, lanes) * lanes
        size = run_size = pitch * (3 if kind == "moments" else 1)
        first, second = [Extent(runs, (kernel.RUN * step, run_size, kernel.RUN))], list[Extent]()
        size *= runs
        for count, (in_x, in_out) in split.kept[::-1]:
            first.insert(0, Extent(count, (in_x, size, 0)))
            second.insert(0, Extent(count, (size, in_out)))
            size *= count
        sizes = {"length": line.size, "pitch": pitch, "depth": depth}
        access, x_step = rows.access(x, 0, [line])
        reducing = kernel.reduce_runs(kind, access, lanes).prepare(
            x_step=x_step, step=step, **sizes, **rows.describe_rows(first)
        )
        if isinstance(operation, GroupScaling):
            variant = kernel.finish_groups(TYPE_OF[out.dtype], lanes, operation.as_moments)
            finishing = variant.prepare(
                width=line.size // operation.groups,
                out_sample=out.strides[0],
                out_step=out.strides[1],
                eps=array("d", [operation.eps]),
                means=pitch,
                squares=pitch,
                **sizes,
            )
            return _Launches(reducing, rows.size_of(first), finishing, x.shape[0], size)
        access, out_step = rows.access(out, 1, [line])
        finishing = kernel.finish_runs(kind, access, lanes).prepare(
            out_step=out_step, **sizes, **rows.describe_rows(rows.merged(second, 2))
        )
        tasks, arguments = rows.in_chunks(rows.size_of(second), rows.task_count(size, self.machine))
        return _Launches(reducing, rows.size_of(first), finishing.fixing(**arguments), tasks, size)

    def work(self, inputs: Sequence[Tensor], out: Tensor, region: Region | None) -> Iterator[Work]:
        return self._work(inputs, out, None)

    def updates(
        self, inputs: Sequence[Tensor], out: Tensor, changed: Region
    ) -> Sequence[Link] | None:
        """For the global pooling of a channels-last map, whose runs are stretches of its pixels."""
        x, (batch, channels, *spatial) = self.problem.inputs[0], self.problem.out.shape
        if batch != x.shape[0] or channels == 1 or math.prod(spatial) > 1 or not row_stride(x):
            return None
        assert isinstance(changed, ChainedRegion)
        shape = batch, math.prod(x.shape[2:])
        runs = Growth(shape, [Spans.tiles(shape[1], kernel.RUN)])

        def work() -> Iterator[Work]:
            yield from self._work(inputs, out, changed.reshaped(shape).grown(runs))

        return as_links(work(), changed)

    def _work(self, inputs: Sequence[Tensor], out: Tensor, runs: Region | None) -> Iterator[Work]:
        made, (x, weight, bias, *_) = self._launches, (*inputs, None, None)
        partial = out.new_empty(made.partial_size, dtype=wide_dtype(out))
        tensors = {"x": x, "weight": weight, "bias": bias, "partial": partial, "out": out}
        tasks, arguments = rows.shared_out(made.runs, inputs[0].numel(), self.machine, runs)
        yield made.reducing, tasks, tensors | arguments
        yield made.finishing, made.finishing_tasks, tensors
