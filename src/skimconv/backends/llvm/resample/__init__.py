"""A model's pooling, interpolation, padding and pixel shuffle."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm import rows
from skimconv.backends.llvm.plan import ApplyPlan, Work
from skimconv.backends.llvm.resample.kernel import resample
from skimconv.backends.llvm.rows import Extent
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
_LONGEST_AXIS = 1 << 20  # whose tables are a few times its size


class _Recipe(NamedTuple):
    mode: str
    axes: list[Taps]  # whose sources are offsets in the input
    channels: Extent


def _recipe(problem: Apply) -> _Recipe | None:
    operation, x, out = problem.operation, problem.inputs[0], problem.out
    sizes, spread = [*zip(x.shape[2:], out.shape[2:], strict=False)], 1
    if max((max(each) for each in sizes), default=math.inf) > _LONGEST_AXIS:
        return None
    match operation:
        case operations.Pooled(pooling, average):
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


class Resample(ApplyPlan):
    name, reason, prefers_planar = "resample", "by tables of taps", False

    @staticmethod
    def estimate(problem: Apply, machine: Machine) -> Cost | None:
        if (recipe := _recipe(problem)) is None:
            return None
        x, out, channels = problem.inputs[0], problem.out, recipe.channels
        taps = out.shape[0] * math.prod(int(axis.counts.sum()) for axis in recipe.axes)
        most, pixels = math.prod(a.sources.shape[1] for a in recipe.axes), math.prod(out.mask_shape)
        if most > _MOST_TAPS or taps > _MOST_OVERLAP * max(math.prod(x.mask_shape), pixels):
            return None
        lanes = rows.lanes_for(channels.size, machine, x)
        reading, writing = (
            rows.line_cycles(rows.access(x, n, [channels])[0].spacing, channels.size, lanes)
            for n in (0, 1)
        )
        return rows.cost(machine, taps * reading / 2 + pixels * writing)

    def __init__(self, problem: Apply, machine: Machine) -> None:
        super().__init__(problem, machine)
        self.route = "pool" if isinstance(problem.operation, operations.Pooled) else "resample"

    @lazy
    def _launch(self) -> Launch:
        x, out, recipe = self.problem.inputs[0], self.problem.out, _recipe(self.problem)
        assert recipe is not None
        fields, taps, weights, start = [], [], [], 0
        for axis, stride in zip(recipe.axes[::-1], out.strides[:1:-1], strict=True):
            taps.append(np.column_stack([axis.counts, axis.sources]).ravel())
            weights.append(np.column_stack([axis.counts, axis.weights]).ravel())
            fields.append([len(axis.counts), stride, start, 1 + axis.sources.shape[1]])
            start += len(taps[-1])
        channels, wide = recipe.channels, torch.promote_types(x.dtype, torch.float32)
        (reading, x_step), (writing, out_step) = (rows.access(x, n, [channels]) for n in (0, 1))
        lanes = rows.lanes_for(channels.size, self.machine, x)
        is_adjacent = reading.spacing is writing.spacing is rows.Spacing.ADJACENT
        together = next(
            n for n in (4, 2, 1) if n == 1 or (is_adjacent and channels.size >= n * lanes)
        )
        listed = math.prod(axis.sources.shape[1] for axis in recipe.axes[:-1])
        return resample(recipe.mode, reading, writing, lanes, together).prepare(
            x_step=x_step,
            out_step=out_step,
            axes=table(fields),
            taps=table(np.concatenate(taps)),
            weights=torch.from_numpy(np.concatenate(weights)).to(wide),
            rank=len(fields),
            channels=channels.size,
            x_sample=x.strides[0],
            out_sample=out.strides[0],
            offsets=listed,
            factors=listed,
            **{"fill": torch.zeros(1, dtype=wide, device="cpu")}
            if len(self.problem.inputs) == 1
            else {},
        )

    def work(self, inputs: Sequence[Tensor], out: Tensor, region: Region | None) -> Iterator[Work]:
        share = 1 if region is None else region.share or 0
        tasks = rows.task_count(int(2 * self.problem.elements * share), self.machine)
        chunks, arguments = rows.shared_out(out.numel() // out.shape[1], tasks, region)
        yield self._launch, chunks, arguments | {"x": inputs[0], "fill": inputs[-1], "out": out}
