"""Cuts a depthwise convolution into boxes that fit L2, and its last axis into runs of taps."""

import math
from array import array
from typing import Any, NamedTuple

import numpy as np

from skimconv.backends.llvm import plan
from skimconv.backends.llvm.jit.kernel import table
from skimconv.backends.llvm.jit.target import Target
from skimconv.backends.llvm.kernels.boxes import BOX_FIELDS
from skimconv.backends.llvm.kernels.depthwise import TILE, Slide
from skimconv.geometry import Axis, Geometry, SlidingAxis
from skimconv.geometry.pooling import Integers
from skimconv.operands.layout import Form

_BOX_BYTES = 192 << 10
_MASKED_SIDE = 32  # small boxes, so that many are empty
_LONGEST_PIECE = 256  # pixels of a line, unless its taps span more
_BLOCK_VECTORS = 8  # of adjacent channels: runs of a few cache lines, which prefetch well
_COPY_PRODUCTS = 32  # moving an element in and out takes as long as this many multiply-adds


class _Line(NamedTuple):
    """The last axis. Pixels count from the first that any tap meets, which is `origin`."""

    slide: Slide
    origin: int
    span: int  # of one position's taps
    phases: list[int]
    runs: list[tuple[int, int, int]]
    tap_order: list[int]


def _line(axis: Axis, transposed: bool, longest_run: int) -> _Line:
    legs = [walk.legs[0] for walk in Geometry((axis,), transposed=transposed).walks()]
    step, reach, phases = legs[0].step, abs(legs[0].reach), axis.stride if transposed else 1
    starts, runs, order = [0], [], []
    for leg in legs:
        met = sorted((leg.origin + n * leg.reach, tap) for n, tap in enumerate(leg.taps))
        length = plan.ceil_div(len(met), plan.ceil_div(len(met), longest_run)) if met else 1
        for first in range(0, len(met), length):
            runs.append((met[first][0], len(order) + first, min(length, len(met) - first)))
        order += [tap for _, tap in met]
        starts.append(len(runs))
    starts += starts[-1:] * (phases - len(legs))
    origin = min([0, *(at for at, _, _ in runs)])
    span = max([1, *(at + (length - 1) * reach + 1 for at, _, length in runs)]) - origin
    lengths = tuple(sorted({length for _, _, length in runs}))
    order += sorted(set(range(axis.kernel)) - set(order))  # of phases that have no output
    runs = [(at - origin, weight, length) for at, weight, length in runs]
    return _Line(Slide(step, reach, phases, lengths), origin, span, starts, runs, order)


class _Outer(NamedTuple):
    """Another axis: for each target, its first source, their number, and the first one's tap."""

    first: Integers
    sources: Integers
    tap: Integers
    source_step: int
    tap_step: int


def _outer(axis: Axis, transposed: bool) -> _Outer:
    at = np.arange(axis.output)
    if not transposed:
        first, count, step = SlidingAxis(*axis, after=0).windows()
        return _Outer(first, count, (first - at * axis.stride + axis.before) // step, step, 1)
    first, count, step = SlidingAxis(*axis.swapped(), after=0).readers()
    tap = (at + axis.before - first * axis.stride) // axis.dilation
    return _Outer(first, count, tap, step, -step * axis.stride // axis.dilation)


def _boxes(outer: _Outer, size: int, extent: int) -> Integers:
    """`BOX_FIELDS` numbers for each. Together the boxes' own sources are all, each once."""
    starts, met = np.arange(0, len(outer.first), extent), outer.sources > 0
    ends = outer.first + (outer.sources - 1) * outer.source_step + 1
    low = np.minimum.reduceat(np.where(met, outer.first, size), starts)
    low = np.minimum.accumulate(low[::-1])[::-1]
    low[0] = 0
    own = np.diff(low, append=size)
    sources = np.maximum(np.maximum.reduceat(np.where(met, ends, 0), starts) - low, own)
    return np.stack([starts, np.minimum(len(outer.first) - starts, extent), low, sources, own], 1)


def _sources(axis: Axis, transposed: bool, extent: int) -> int:
    """About how many sources `extent` targets read."""
    reached = (
        (extent + axis.window) // axis.stride
        if transposed
        else (extent - 1) * axis.stride + axis.window
    )
    return min(reached, axis.input)


def _extents(geometry: Geometry, budget: int, boxes_wanted: int, longest: int) -> list[int] | None:
    """Targets along the outer axes of a box that reads at most `budget` lines, if it has more lines of its own than shared ones."""
    axes, transposed = geometry.axes[:-1], geometry.transposed
    extents = [min(axis.output, max(longest, 2 * axis.window)) for axis in axes]
    while True:
        lines = math.prod(_sources(a, transposed, e) for a, e in zip(axes, extents, strict=True))
        boxes = math.prod(plan.ceil_div(a.output, e) for a, e in zip(axes, extents, strict=True))
        if lines <= budget and boxes >= boxes_wanted:
            return extents
        room = [extent / axis.window for axis, extent in zip(axes, extents, strict=True)]
        if max(room, default=0) < 4:
            return extents if lines <= budget else None
        widest = room.index(max(room))
        extents[widest] = plan.ceil_div(extents[widest], 2)


class Plan(NamedTuple):
    slide: Slide
    tasks: int
    parts: int
    block_channels: int
    arguments: dict[str, Any]
    tables: list["array[int]"]  # that the arguments point to


def make(
    source: Form,
    target: Form,
    partner: Form,
    geometry: Geometry,
    masked: bool,
    machine: Target,
    threads: int,
) -> Plan:
    batch, channels, last = target.shape[0], target.shape[1], geometry.axes[-1]
    lanes = machine.vector_bytes // max(source.dtype.itemsize, 4)
    line = _line(last, geometry.transposed, machine.registers - TILE - 1)
    step, _, phases, _ = line.slide
    positions = plan.ceil_div(last.output, phases)
    longest = max(_MASKED_SIDE if masked else _LONGEST_PIECE, 4 * line.span // step)
    piece = plan.ceil_div(positions, plan.ceil_div(positions, longest) * TILE) * TILE
    pieces = plan.ceil_div(positions, piece)
    width = max(
        (piece - 1) * step + line.span,
        piece * step,
        last.input - line.origin - (pieces - 1) * piece * step,
    )
    width |= 1  # an odd number of vectors spreads a column over the cache's sets

    tasks = plan.task_count(math.prod(target.shape) * (geometry.taps + _COPY_PRODUCTS), threads)
    vectors = min(plan.ceil_div(channels, lanes), 2 if source.is_planar else _BLOCK_VECTORS)
    side = _MASKED_SIDE // 2 if masked else max(geometry.output_shape)
    while True:
        blocks = plan.ceil_div(channels, vectors * lanes)
        budget = _BOX_BYTES // (width * vectors * machine.vector_bytes)
        wanted = plan.ceil_div(min(tasks, 4 * threads), batch * blocks * pieces)
        extents = _extents(geometry, budget, wanted, side)
        if extents is not None or vectors == 1:
            break
        vectors //= 2
    if extents is None:
        extents = [min(axis.output, 4 * axis.window) for axis in geometry.axes[:-1]]

    sides, tables, places = [], [], batch * pieces
    packed_stride, weight_stride, mask_stride = (
        vectors * width * lanes,
        last.kernel * lanes,
        last.output,
    )
    for dim in range(geometry.rank, 1, -1):
        axis = geometry.axes[dim - 2]
        outer = _outer(axis, geometry.transposed)
        boxes = _boxes(outer, axis.input, extents[dim - 2])
        taps = np.stack([outer.first, outer.sources, outer.tap * weight_stride], 1)
        tables += [table(boxes), table(taps)]
        sides += [len(boxes), *(each.buffer_info()[0] for each in tables[-2:])]
        sides += [outer.source_step, outer.tap_step * weight_stride, packed_stride]
        sides += [source.strides[dim], target.strides[dim], partner.strides[dim], mask_stride]
        packed_stride *= int(boxes[:, 3].max())
        weight_stride, mask_stride = weight_stride * axis.kernel, mask_stride * axis.output
        places *= len(boxes)

    task_places = plan.ceil_div(places, plan.ceil_div(tasks, blocks))
    parts, line_pitch = plan.ceil_div(places, task_places), (piece * phases + 1) * lanes
    outer_taps = geometry.taps // last.kernel
    arguments = {
        "sides": table(sides),
        "rank": geometry.rank - 1,
        "tap_order": table(np.add.outer(np.arange(outer_taps) * last.kernel, line.tap_order)),
        "taps": geometry.taps,
        "phases": table(line.phases),
        "runs": table(line.runs),
        "channels": channels,
        "block_vectors": vectors,
        "places": places,
        "task_places": task_places,
        "pieces": pieces,
        "piece": piece,
        "origin": line.origin,
        "source_size": last.input,
        "target_size": last.output,
        "source_pitch": width * lanes,
        "line_pitch": line_pitch,
        "extents": geometry.rank * BOX_FIELDS,
        "tap_lines": outer_taps,
        "tap_weights": outer_taps,
        "packed": packed_stride,
        "line": vectors * line_pitch,
        "weights": vectors * geometry.taps * lanes,
    }
    return Plan(line.slide, blocks * parts, parts, vectors * lanes, arguments, tables)
