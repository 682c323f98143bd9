"""Launches the scatter kernel: a pruned convolution at the cost of the products that exist."""

import math

from torch import Tensor

from skimconv.backends.llvm import tiling
from skimconv.backends.llvm.scatter.kernel import Result, scatter
from skimconv.core import memory
from skimconv.geometry import Geometry
from skimconv.jit import threads
from skimconv.jit.kernel import Launch
from skimconv.jit.plans import planned
from skimconv.jit.tables import table
from skimconv.jit.types import TYPE_OF, Type
from skimconv.operands.pattern import Pattern


def cycles(batch: int, entries: int, geometry: Geometry) -> float:
    """About 60 to place a non-zero, and 3 for each product."""
    narrow = _plain(geometry)
    met = math.prod(min(tiling.ceil_div(a.input, a.stride), a.output) for a in narrow.axes)
    return batch * entries * (60 + 3 * met)


def _plain(geometry: Geometry) -> Geometry:
    return geometry.adjoint() if geometry.transposed else geometry


@planned
def _plan(dtype: Type, result: Result, geometry: Geometry, shape: tuple[int, ...]) -> Launch:
    return scatter(dtype, result).prepare(
        axes=table(geometry.axes[::-1]),
        rank=geometry.rank,
        steps=3 * geometry.rank,
        groups=geometry.groups,
        narrow_channels=shape[0],
        narrow_plane=math.prod(geometry.output_shape),
        wide_channels=shape[1] * geometry.groups,
        wide_plane=math.prod(geometry.input_shape),
    )


def _launch(
    result: Result, x: Tensor, y: Tensor, values: Tensor, pattern: Pattern, geometry: Geometry
) -> None:
    narrow, wide = (x, y) if geometry.transposed else (y, x)
    batch, entries = len(x), len(pattern.positions)
    worth = tiling.task_count(int(16 * cycles(batch, entries, geometry)), threads.count())
    if result is Result.VALUES:
        dtype, tasks, parts = x.dtype, worth, worth
    else:  # every part goes through all the non-zeros, so there are few
        channels = (narrow if result is Result.NARROW else wide).shape[1]
        parts = min(tiling.ceil_div(min(worth, threads.count()), batch), channels)
        dtype, tasks = values.dtype, batch * parts
    _plan(TYPE_OF[dtype], result, _plain(geometry), pattern.shape)(
        tasks,
        narrow=narrow.contiguous(),
        wide=wide.contiguous(),
        values=values,
        positions=pattern.positions,
        entries=entries,
        batch=batch,
        parts=parts,
    )


def conv(x: Tensor, values: Tensor, pattern: Pattern, geometry: Geometry, channels: int) -> Tensor:
    """The sums of products, channels-first and in float32 or float64."""
    shape = (len(x), channels, *geometry.output_shape)
    y = memory.zeros(x, shape, False, memory.wide_dtype(x))
    _launch(Result.WIDE if geometry.transposed else Result.NARROW, x, y, values, pattern, geometry)
    return y


def values_gradient(grad: Tensor, x: Tensor, pattern: Pattern, geometry: Geometry) -> Tensor:
    sums = x.new_empty(len(pattern.positions), dtype=memory.wide_dtype(x))
    _launch(Result.VALUES, x, grad, sums, pattern, geometry)
    return sums
