"""A model's pooling, interpolation, padding and pixel shuffle."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm import rows
from skimconv.backends.llvm.plan import ApplyPlan, Work
from skimconv.backends.llvm.resample.kernel import resample, resample_planes
from skimconv.backends.llvm.rows import Extent
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core import operations
from skimconv.core.cache import lazy
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost
from skimconv.core.problem import Apply
from skimconv.core.region import Region
from skimconv.geometry.resampling import Taps, padding_taps, pooling_taps, single_taps
from skimconv.jit.kernel import Launch
from skimconv.jit.tables import table

_MOST_TAPS = 1024  # of a window, which one lane adds up
_MOST_OVERLAP = 256  # taps for each input; beyond it, pooling axis by axis is far faster
_MOST_TOGETHER = 4  # vectors of channels that share a walk over the taps
_SCALAR_TAP_CYCLES, _LINE_CYCLES = 4.0, 100.0
_LONGEST_AXIS = 1 << 20  # whose tables are a few times its size
_MOST_ENTRIES = 4 * _LONGEST_AXIS  # of the table of one axis's windows


class _Recipe(NamedTuple):
    mode: str
    axes: list[Taps]  # whose sources are offsets in the input
    channels: Extent

    @property
    def taps(self) -> list[int]:
        """Of all outputs, along each axis."""
        return [int(axis.counts.sum()) for axis in self.axes]

    @property
    def listed(self) -> int:
        """The most input lines that an output line meets."""
        return math.prod(axis.sources.shape[1] for axis in self.axes[:-1])


def _unchecked_recipe(problem: Apply) -> _Recipe | None:
    operation, x, out = problem.operation, problem.inputs[0], problem.out
    sizes, spread = [*zip(x.shape[2:], out.shape[2:], strict=False)], 1
    if max((max(each) for each in sizes), default=math.inf) > _LONGEST_AXIS:
        return None
    match operation:
        case operations.Pooled(pooling, average):
            if any(a.output * a.windows().count.max() > _MOST_ENTRIES for a in pooling.axes):
                return None
            mode, axes = "average" if average else "max", [*map(pooling_taps, pooling.axes)]
            if pooling.divisor is not None:
                for number, axis in enumerate(axes):
                    axis.weights[:] = 1 if number else pooling.divisor
        case operations.Interpolation():
            real = np.float64 if x.dtype == torch.float64 else np.float32
            axes = [taps for axis in operation.axes if (taps := axis.taps(real)) is not None]
            mode = "copy" if operation.axes[0].method.startswith("nearest") else "weighted"
        case operations.Padding(before, padding_mode):
            padded = zip(sizes, before, strict=True)
            mode, axes = "copy", [padding_taps(*size, at, padding_mode) for size, at in padded]
        case operations.PixelShuffle(factor):
            mode, axes = "copy", [single_taps(np.arange(size) // factor) for _, size in sizes]
            spread = factor * factor
        case _:
            return None
    if len(axes) < len(sizes):
        return None
    axes = [a._replace(sources=a.sources * s) for a, s in zip(axes, x.strides[2:], strict=True)]
    if isinstance(operation, operations.PixelShuffle):
        for axis, channels in zip(axes, (operation.factor, 1), strict=True):
            axis.sources[:, 0] += np.arange(len(axis.counts)) % factor * channels * x.strides[1]
    return _Recipe(mode, axes, Extent(out.shape[1], (x.strides[1] * spread, out.strides[1])))


def _recipe(problem: Apply) -> _Recipe | None:
    if (recipe := _unchecked_recipe(problem)) is None:
        return None
    pixels = max(math.prod(each.shape[2:]) for each in (problem.inputs[0], problem.out))
    is_small = recipe.listed * recipe.axes[-1].sources.shape[1] <= _MOST_TAPS
    return recipe if is_small and math.prod(recipe.taps) <= _MOST_OVERLAP * pixels else None


class _ByTables(ApplyPlan):
    reason = "by tables of taps"

    def __init__(self, problem: Apply, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.route = "pool" if isinstance(problem.operation, operations.Pooled) else "resample"

    def _tables(self, recipe: _Recipe, outer: Sequence[Extent]) -> dict[str, Any]:
        """The arguments for the recipe's axes, and before them the `outer` ones, which stay."""
        out, fields, taps, weights, start = self.problem.out, [], [], [], 0
        axes = [single_taps(np.arange(size) * strides[0]) for size, strides in outer] + recipe.axes
        strides = [each.strides[1] for each in outer] + [*out.strides[2:]]
        for axis, stride in zip(axes[::-1], strides[::-1], strict=True):
            taps.append(np.column_stack([axis.counts, axis.sources]).ravel())
            weights.append(np.column_stack([axis.counts, axis.weights]).ravel())
            fields.append([len(axis.counts), stride, start, 1 + axis.sources.shape[1]])
            start += len(taps[-1])
        wide = torch.promote_types(out.dtype, torch.float32)
        fill = {"fill": torch.zeros(1, dtype=wide, device="cpu")}
        return (fill if len(self.problem.inputs) == 1 else {}) | {
            "axes": table(fields),
            "taps": table(np.concatenate(taps)),
            "weights": torch.from_numpy(np.concatenate(weights)).to(wide),
            "rank": len(fields),
            "offsets": recipe.listed,
            "factors": recipe.listed,
        }

    @property
    def _batch(self) -> Extent:
        x, out = self.problem.inputs[0], self.problem.out
        return Extent(out.shape[0], (x.strides[0], out.strides[0]))


class Resample(_ByTables):
    name, prefers_planar = "resample", False

    @staticmethod
    def estimate(problem: Apply, machine: Machine) -> Cost | None:
        if (recipe := _recipe(problem)) is None:
            return None
        x, out, channels = problem.inputs[0], problem.out, recipe.channels
        lanes = rows.lanes_for(channels.size, machine, x)
        reading, writing = (
            rows.line_cycles(rows.access(x, n, [channels])[0].spacing, channels.size, lanes)
            for n in (0, 1)
        )
        each = math.prod(recipe.taps) * reading / 2 + math.prod(out.shape[2:]) * writing
        return rows.cost(machine, out.shape[0] * each)

    @lazy
    def _launch(self) -> Launch:
        x, recipe = self.problem.inputs[0], _recipe(self.problem)
        assert recipe is not None
        channels = recipe.channels
        (reading, x_step), (writing, out_step) = (rows.access(x, n, [channels]) for n in (0, 1))
        lanes = rows.lanes_for(channels.size, self.machine, x)
        is_adjacent = reading.spacing is writing.spacing is rows.Spacing.ADJACENT
        together = min(max(channels.size // lanes, 1), _MOST_TOGETHER) if is_adjacent else 1
        return resample(recipe.mode, reading, writing, lanes, together).prepare(
            x_step=x_step,
            out_step=out_step,
            channels=channels.size,
            **self._tables(recipe, [self._batch]),
        )

    def work(self, inputs: Sequence[Tensor], out: Tensor, region: Region | None) -> Iterator[Work]:
        pixels, elements = out.numel() // out.shape[1], 2 * self.problem.elements
        chunks, arguments = rows.shared_out(pixels, elements, self.machine, region)
        yield self._launch, chunks, arguments | {"x": inputs[0], "fill": inputs[-1], "out": out}


class ResamplePlanes(_ByTables):
    name, skips = "resample_planes", False

    @staticmethod
    def estimate(problem: Apply, machine: Machine) -> Cost | None:
        x, out = problem.inputs[0], problem.out
        if out.strides[-1:] != (1,) or (recipe := _recipe(problem)) is None:
            return None
        *outer, along = recipe.taps
        staged = min(
            math.prod(outer), math.prod(x.shape[2:-1]) * (recipe.listed if outer[1:] else 1)
        )
        combining = math.prod(outer) * rows.line_cycles(
            rows.Spacing.ADJACENT, out.shape[-1], machine.lanes(x.dtype)
        )
        each = (
            staged * along * _SCALAR_TAP_CYCLES
            + combining
            + math.prod(out.shape[2:-1]) * _LINE_CYCLES
        )
        return Cost.flat(rows.cost(machine, math.prod(out.shape[:2]) * each).whole)

    @lazy
    def _launch(self) -> tuple[Launch, int]:
        out, recipe = self.problem.out, _recipe(self.problem)
        assert recipe is not None
        lines, pitch = math.prod(out.shape[:-1]), out.shape[-1] + -out.shape[-1] % 16
        chunk = ceil_div(lines, rows.task_count(2 * self.problem.elements, self.machine))
        writing, step = rows.access(out, 0, [Extent(out.shape[-1], (1,))])
        slots = 2 * recipe.listed
        launch = resample_planes(recipe.mode, writing).prepare(
            out_step=step,
            lines=lines,
            chunk=chunk,
            slots=slots,
            pitch=pitch,
            staged=slots * pitch,
            divisors=pitch,
            held=slots,
            used=slots,
            **self._tables(recipe, [self._batch, recipe.channels]),
        )
        return launch, ceil_div(lines, chunk)

    def work(self, inputs: Sequence[Tensor], out: Tensor, region: Region | None) -> Iterator[Work]:
        yield *self._launch, {"x": inputs[0], "fill": inputs[-1], "out": out}
