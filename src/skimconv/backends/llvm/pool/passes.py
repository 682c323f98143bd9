"""Cuts a pooling into passes over some axes each, and those into tasks."""

import math
from typing import NamedTuple

import numpy as np
import torch

from skimconv.backends.llvm import tiling
from skimconv.backends.llvm.pool.kernel import Reduction, Types, pool, unpool
from skimconv.core.checks import check_pooled_axes
from skimconv.core.problem import Pool
from skimconv.geometry import Pooling, Spans
from skimconv.geometry.pooling import Integers
from skimconv.jit import threads
from skimconv.jit.kernel import Launch
from skimconv.jit.tables import Table, linked, table
from skimconv.jit.types import TYPE_OF

_PIECE = 2048  # input elements of a line that are reduced together, in L1
_BAND = 1 << 16  # elements of a gradient that are cleared and then filled, in L2
_MOST_VECTOR_STRIDE = 3  # a vector of outputs loads this many vectors for each tap
_FEWEST_REGULAR = 8  # outputs with like windows, that are worth going by vectors
_PASS_COST = 8  # writing an element and reading it back, in taps
_TAP_PRODUCTS = 8  # the time of a tap in multiply-adds, for sizing tasks


class _Axis(NamedTuple):
    inputs: int
    spans: Spans
    divisors: Integers

    @property
    def outputs(self) -> int:
        return len(self.spans.first)


def _kept(size: int) -> _Axis:
    ones = np.ones(size, np.int64)
    return _Axis(size, Spans(np.arange(size, dtype=np.int64), ones, 1), ones)


def _axes(pooling: Pooling, reduction: Reduction) -> list[_Axis]:
    axes = []
    for axis in pooling.axes:
        divisors = axis.divisors() if pooling.divisor is None else np.ones(axis.output, np.int64)
        spreads = reduction is Reduction.SPREAD
        spans = axis.readers() if spreads else axis.windows()
        axes.append(_Axis(axis.output if spreads else axis.input, spans, divisors))
    return axes


def _groups(axes: list[_Axis], inner: int) -> list[range]:
    """Group the axes, from the last on, so that taps and intermediate results cost the least.

    Windows are boxes, so axes can be pooled one after another; that pays where they overlap.
    """
    best: list[tuple[float, list[range]]] = [(0, [])]  # for the first 0, 1, ... axes
    for stop in range(1, len(axes) + 1):
        options = []
        for start in range(stop):
            sizes = [a.inputs if n < start else a.outputs for n, a in enumerate(axes)]
            taps = [float(axis.spans.count.mean()) for axis in axes[start:stop]]
            if stop == len(axes):  # the line is reduced after the others, not with them
                along = taps[-1] if inner >= 8 else 8 * (taps[-1] + 1)  # in vectors, or scalars
                taps = [math.prod(taps[:-1]) * axes[-1].inputs / axes[-1].outputs + along]
            cost = math.prod(sizes) * (math.prod(taps) + _PASS_COST)
            options.append((cost + best[start][0], [range(start, stop), *best[start][1]]))
        best.append(min(options, key=lambda option: option[0]))
    return best[-1][1]


class Pass(NamedTuple):
    launch: Launch
    tasks: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    index_dtype: torch.dtype | None


def _pieces(line: _Axis, inner: int) -> tuple[int, Integers]:
    """The outputs in a piece of a line, and each piece's first input and number of inputs."""
    first, count, step = line.spans
    taps = int(count.max())
    # A piece also reduces the gaps of a dilated window, so it must cover at least as much itself.
    covered = max(_PIECE, (taps - 1) * (step - 1) * inner)
    piece = max(covered * line.outputs // (inner * line.inputs), min(4 * taps, 64), 1)
    starts = np.arange(0, line.outputs, piece)
    low = np.minimum.reduceat(np.where(count > 0, first, line.inputs), starts)
    high = np.maximum.reduceat(np.where(count > 0, first + (count - 1) * step + 1, 0), starts)
    return piece, np.stack([np.minimum(low, high), np.maximum(high - low, 0)], 1)


def _regular_run(line: _Axis) -> tuple[int, range]:
    """The stride and the outputs of the like windows around a line's middle; 0 if too few."""
    (first, count, _), middle = line.spans, line.outputs // 2
    stride = int(first[middle] - first[middle - 1])
    is_like = (count == count[middle]) & (line.divisors == line.divisors[middle])
    is_like &= first - first[middle] == (np.arange(line.outputs) - middle) * stride
    others = np.array([-1, *np.flatnonzero(~is_like), line.outputs])
    run = range(int(others[others < middle].max()) + 1, int(others[others > middle].min()))
    is_useful = 1 <= stride <= _MOST_VECTOR_STRIDE and len(run) >= _FEWEST_REGULAR
    return (stride, run) if is_useful else (0, range(0))


def _prepare(
    reduction: Reduction,
    types: Types,
    axes: list[_Axis],
    pooled: range,
    planes: int,
    inner: int,
    divisor: int,
) -> tuple[Launch, int]:
    """Pool the `pooled` axes. Later ones already are, and earlier ones join the planes."""
    pools_line = pooled.stop == len(axes)
    planes *= math.prod(axis.inputs for axis in axes[: pooled.start])
    if pools_line:
        outer, line = axes[pooled.start : -1], axes[-1]
        line_inputs, line_outputs = line.inputs, line.outputs
        piece, pieces = _pieces(line, inner)
    else:
        outer, line = axes[pooled.start : pooled.stop], _kept(1)
        line_inputs = line_outputs = inner * math.prod(axis.outputs for axis in axes[pooled.stop :])
        inner, piece, starts = 1, _PIECE, np.arange(0, line_inputs, _PIECE)
        pieces = np.stack([starts, np.minimum(line_inputs - starts, piece)], 1)
    sides: list[int | Table] = []
    stride = line_inputs * inner
    index_stride = math.prod(axis.inputs for axis in axes[pooled.start + len(outer) :])
    plane_stride = stride * math.prod(axis.inputs for axis in outer)
    for axis in (*outer[::-1], line):
        sides += [axis.outputs, stride, index_stride, axis.spans.step]
        sides += [table(np.stack(axis.spans[:2], 1)), table(axis.divisors)]
        stride, index_stride = stride * axis.inputs, index_stride * axis.inputs
    window = math.prod(max(int(axis.spans.count.max()), 1) for axis in outer)
    plane_lines = math.prod(axis.outputs for axis in outer)
    piece_count, held = planes * plane_lines * len(pieces), int(pieces[:, 1].max()) * inner
    tasks = tiling.task_count(
        piece_count * held * (window + _PASS_COST) * _TAP_PRODUCTS, threads.count()
    )
    task_pieces = tiling.ceil_div(piece_count, tasks)
    is_planar_line = pools_line and inner == 1 and reduction is not Reduction.SPREAD
    line_stride, regular = _regular_run(line) if is_planar_line else (0, range(0))
    launch = pool(reduction, types, pools_line, line_stride).prepare(
        regular_from=regular.start,
        regular_to=regular.stop,
        sides=linked(sides),
        pieces=table(pieces),
        rank=len(outer),
        plane_stride=plane_stride,
        plane_lines=plane_lines,
        line_outputs=line_outputs,
        inner=inner,
        divisor=divisor,
        piece=piece,
        line_pieces=len(pieces),
        piece_count=piece_count,
        task_pieces=task_pieces,
        offsets=window,
        line_indices=window,
        weights=window,
        held=held + line_stride,  # a vector of strided inputs ends past the last one used
        held_indices=held + line_stride,
    )
    return launch, tiling.ceil_div(piece_count, task_pieces)


def _planes_and_inner(problem: Pool) -> tuple[int, int]:
    batch, channels = problem.planes
    return (batch, channels) if problem.channels_last else (batch * channels, 1)


def of_pooling(problem: Pool) -> list[Pass]:
    """For all but the gradient of a maximum."""
    pooling, dtype, with_indices = problem.pooling, problem.dtype, problem.gives_indices
    reduction = Reduction.MEAN if problem.average else Reduction.MAX
    reduction = Reduction.SPREAD if problem.backward else reduction
    check_pooled_axes(pooling)
    axes, passes = _axes(pooling, reduction), []
    planes, inner = _planes_and_inner(problem)
    wide = torch.promote_types(dtype, torch.float32)
    # Indices as wide as the values share their comparisons' lanes.
    index_dtype = (
        torch.int32
        if wide.itemsize == 4 and math.prod(pooling.input_shape) < 2**31 - 1
        else torch.int64
    )
    has_empty_window = any(not axis.spans.count.all() for axis in axes)
    groups = [range(len(axes))] if with_indices and has_empty_window else _groups(axes, inner)
    source = dtype
    for pooled in groups:
        is_last = pooled.start == 0
        result = dtype if is_last else wide
        stored = None if not with_indices else torch.int64 if is_last else index_dtype
        types = Types(TYPE_OF[source], TYPE_OF[result])
        if stored is not None:
            types = types._replace(indices=TYPE_OF[index_dtype], index_out=TYPE_OF[stored])
        divisor = (pooling.divisor or 1) if is_last else 1
        launch, tasks = _prepare(reduction, types, axes, pooled, planes, inner, divisor)
        sizes = [axis.inputs if n < pooled.start else axis.outputs for n, axis in enumerate(axes)]
        passes.append(Pass(launch, tasks, (*problem.planes, *sizes), result, stored))
        source = result
    return passes


def of_max_gradient(problem: Pool) -> tuple[Launch, int]:
    pooling = problem.pooling
    planes, inner = _planes_and_inner(problem)
    axis, inputs, outputs = (
        pooling.axes[0],
        math.prod(pooling.input_shape),
        math.prod(pooling.output_shape),
    )
    # Outputs whose windows straddle two bands are visited by both, so those bands must be thick.
    fitting = max(_BAND * axis.input // (inputs * inner), 8 * axis.overlap, 1)
    thickness = min(fitting, tiling.ceil_div(axis.input * planes, threads.count()))
    bands = []
    for low in range(0, axis.input, thickness):
        high = min(low + thickness, axis.input)
        reaching = axis.outputs_of(range(low, high))
        seen = (reaching.start, reaching.stop) if reaching else (0, 0)
        bands.append(
            [n * (inputs // axis.input) for n in (low, high)]
            + [n * (outputs // axis.output) for n in seen]
        )
    total = planes * len(bands)
    tasks = tiling.task_count(
        planes * inner * (inputs + 8 * outputs) * _TAP_PRODUCTS, threads.count()
    )
    task_bands = tiling.ceil_div(total, tasks)
    launch = unpool(TYPE_OF[problem.dtype]).prepare(
        bands=table(bands),
        inputs=inputs,
        outputs=outputs,
        inner=inner,
        band_count=len(bands),
        count=total,
        task_bands=task_bands,
    )
    return launch, tiling.ceil_div(total, task_bands)
