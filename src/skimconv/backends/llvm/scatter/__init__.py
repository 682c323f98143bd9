"""A pruned convolution at the cost of the products that exist, with nothing to prepare."""

import functools
import math

from torch import Tensor

from skimconv.backends.adapters import ByAdjoint
from skimconv.backends.llvm import tiling
from skimconv.backends.llvm.scatter.kernel import Result, scatter
from skimconv.backends.torch.dense import delivered
from skimconv.backends.torch.epilogue import finished
from skimconv.core import memory
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Conv, ConvInputs, GradientInputs
from skimconv.core.region import Region
from skimconv.geometry import Geometry
from skimconv.jit import threads
from skimconv.jit.kernel import Launch
from skimconv.jit.tables import table
from skimconv.jit.target import Target, current_target
from skimconv.jit.types import TYPE_OF, Type
from skimconv.operands.pattern import Pattern

_CALLS_SECONDS = 90e-6
_PLACE_CYCLES, _PRODUCT_CYCLES, _ELEMENT_CYCLES = 230.0, 5.0, 0.7
_TRANSPOSE_CYCLES = 6.3  # for each element that is not planar


def _cycles(batch: int, entries: int, geometry: Geometry) -> float:
    axes = _plain(geometry).axes
    met = math.prod(min(tiling.ceil_div(a.input, a.stride), a.output) for a in axes)
    return batch * entries * (_PLACE_CYCLES + _PRODUCT_CYCLES * met)


def _cost(conv: Conv, machine: Machine) -> Cost | None:
    if conv.nonzeros is None or not conv.is_zero_padded:
        return None
    cycles = _cycles(conv.x.shape[0], conv.nonzeros, conv.geometry)
    cycles += _ELEMENT_CYCLES * conv.out.elements
    cycles += _TRANSPOSE_CYCLES * sum(t.elements for t in (conv.x, conv.out) if t.strides[-1] != 1)
    return Cost.flat(_CALLS_SECONDS + machine.seconds(cycles))


class Scatter(Plan[Conv, ConvInputs, Tensor]):
    name, solves, route, skips = "scatter", Conv, "pruned", False

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        return _cost(problem, machine)

    def run(self, inputs: ConvInputs, out: Tensor | None, region: Region | None) -> Tensor:
        (x, values, bias, pattern, residual, *_), conv = inputs, self.problem
        y = memory.zeros(x, conv.out.shape, False, memory.wide_dtype(x))
        result = Result.WIDE if conv.geometry.transposed else Result.NARROW
        _launch(result, x, y, values.contiguous(), pattern, conv.geometry)
        if bias is not None:
            y += bias.view(-1, *[1] * conv.geometry.rank)
        return delivered(finished(y, residual, conv.activation).to(x.dtype), conv, out, region)


class ScatterGradients(ByAdjoint):
    name, skips = "scatter", False

    @staticmethod
    def estimate_weight(conv: Conv, machine: Machine) -> Cost | None:
        return _cost(conv, machine)

    def of_weight(self, inputs: GradientInputs, region: Region | None) -> Tensor:
        grad, x, values, pattern = inputs
        sums = x.new_empty(len(values), dtype=memory.wide_dtype(x))
        _launch(Result.VALUES, x, grad, sums, pattern, self.problem.conv.geometry)
        return sums.to(x.dtype)


def _plain(geometry: Geometry) -> Geometry:
    return geometry.adjoint() if geometry.transposed else geometry


@functools.lru_cache(maxsize=256)
def _prepared(
    target: Target, dtype: Type, result: Result, geometry: Geometry, shape: tuple[int, ...]
) -> Launch:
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
    result: Result,
    x: Tensor,
    y: Tensor,
    values: Tensor,
    pattern: Pattern | None,
    geometry: Geometry,
) -> None:
    assert pattern is not None
    narrow, wide = (x, y) if geometry.transposed else (y, x)
    batch, entries = len(x), len(pattern.positions)
    worth = tiling.task_count(int(16 * _cycles(batch, entries, geometry)), threads.count())
    if result is Result.VALUES:
        dtype, tasks, parts = x.dtype, worth, worth
    else:  # every part goes through all the non-zeros, so there are few
        channels = (narrow if result is Result.NARROW else wide).shape[1]
        parts = min(tiling.ceil_div(min(worth, threads.count()), batch), channels)
        dtype, tasks = values.dtype, batch * parts
    _prepared(current_target(), TYPE_OF[dtype], result, _plain(geometry), pattern.shape)(
        tasks,
        narrow=narrow.contiguous(),
        wide=wide.contiguous(),
        values=values,
        positions=pattern.positions,
        entries=entries,
        batch=batch,
        parts=parts,
    )
