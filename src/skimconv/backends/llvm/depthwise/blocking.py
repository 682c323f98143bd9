"""Cuts a depthwise convolution into boxes that fit L2, and its last axis into runs of taps."""

import math
from typing import Any, NamedTuple

import numpy as np

from skimconv.backends.llvm import tiling
from skimconv.backends.llvm.depthwise.boxes import BOX_FIELDS
from skimconv.backends.llvm.depthwise.sliding_kernel import TILE, Slide
from skimconv.backends.llvm.depthwise.stencil_kernel import TOGETHER, Stencil
from skimconv.backends.llvm.taps import zero_row
from skimconv.core.layout import TensorSpec
from skimconv.core.machine import Machine
from skimconv.geometry import Axis, Geometry, SlidingAxis
from skimconv.geometry.pooling import Integers
from skimconv.jit.tables import Table, linked, table

_BOX_SHARE = 3 / 8  # of L2
_MASKED_SIDE = 32  # small boxes, so that many are empty
_LONGEST_PIECE = 256  # pixels of a line, unless its taps span more
_BLOCK_VECTORS = 8  # of adjacent channels: runs of a few cache lines, which prefetch well
_COPY_PRODUCTS = 32  # moving an element in and out takes as long as this many multiply-adds
_STENCIL_KERNEL, _STENCIL_TAPS = 7, 128  # beyond these, arithmetic outweighs a copy
_SLIDES_BEYOND = 5  # and from here on, where every pixel is wanted and meets every tap
_STENCIL_PIXELS = 4  # their sums, partners and sources fill the 16 registers of AVX2
_FILTER_ELEMENTS = 2560  # of a block's weights, which stay in L1 beside their sums
_MANY_POSITIONS = 512
_AHEAD_BYTES = 2048
# A whole map of more than four L2s waits for memory: longer runs and prefetches matter more there.
_FAR_SHARE, _FAR_FILTER_ELEMENTS, _FAR_AHEAD_BYTES = 4, 10240, 16384


class _Line(NamedTuple):
    """The last axis. Pixels count from the first that any tap meets, which is `origin`."""

    slide: Slide
    origin: int
    span: int  # of one position's taps
    phases: list[int]
    runs: list[tuple[int, int, int]]
    tap_order: list[int]


def _line(axis: Axis, transposed: bool, longest_run: int) -> _Line:
    legs = [phase.legs[0] for phase in Geometry((axis,), transposed=transposed).phases()]
    step, reach, phases = legs[0].step, abs(legs[0].reach), axis.stride if transposed else 1
    starts, order = [0], list[int]()
    runs: list[tuple[int, int, int]] = []
    for leg in legs:
        met = sorted((leg.origin + n * leg.reach, tap) for n, tap in enumerate(leg.taps))
        length = tiling.ceil_div(len(met), tiling.ceil_div(len(met), longest_run)) if met else 1
        runs += [
            (met[first][0], len(order) + first, min(length, len(met) - first))
            for first in range(0, len(met), length)
        ]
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


def _extents(
    geometry: Geometry, budget: int, boxes_wanted: int, longest: int
) -> tuple[list[int], bool]:
    """A box's targets along the outer axes, and whether it reads at most `budget` lines.

    Halving stops before the lines that neighbours share would outnumber a box's own.
    """
    axes, transposed = geometry.axes[:-1], geometry.transposed
    extents = [min(axis.output, max(longest, 2 * axis.window)) for axis in axes]
    while True:
        lines = math.prod(_sources(a, transposed, e) for a, e in zip(axes, extents, strict=True))
        boxes = math.prod(tiling.ceil_div(a.output, e) for a, e in zip(axes, extents, strict=True))
        if lines <= budget and boxes >= boxes_wanted:
            return extents, True
        room = [extent / axis.window for axis, extent in zip(axes, extents, strict=True)]
        if max(room, default=0) < 4:
            return extents, lines <= budget
        widest = room.index(max(room))
        extents[widest] = tiling.ceil_div(extents[widest], 2)


class Blocking(NamedTuple):
    tasks: int
    parts: int
    block_channels: int
    arguments: dict[str, Any]


class Operands(NamedTuple):
    source: TensorSpec
    target: TensorSpec
    partner: TensorSpec
    geometry: Geometry
    lanes: int
    mask: tuple[int, ...]  # the spatial shape that a mask would have

    def task_count(self, threads: int) -> int:
        products = math.prod(self.target.shape) * (self.geometry.taps + _COPY_PRODUCTS)
        return tiling.task_count(products, threads)

    def blocks(self, vectors: int) -> int:
        return tiling.ceil_div(self.target.shape[1], vectors * self.lanes)


def _shared(
    operands: Operands,
    extents: list[int],
    vectors: int,
    pieces: int,
    tasks: int,
    line_size: int | None,
    tap_order: list[int],
) -> tuple[Blocking, int]:
    """Boxes, tasks and filters; and the size of a box's source in lines of `line_size`.

    Without a `line_size`, lines are found in the source itself and not in scratch.
    """
    source, target, partner, geometry, lanes, _ = operands
    last, packed_stride = geometry.axes[-1], line_size or 0
    sides: list[int | Table] = []
    places = target.shape[0] * pieces
    weight_stride, mask_stride = last.kernel * lanes, operands.mask[-1]
    for dim in range(geometry.rank, 1, -1):
        axis = geometry.axes[dim - 2]
        outer = _outer(axis, geometry.transposed)
        boxes = _boxes(outer, axis.input, extents[dim - 2])
        taps = np.stack([outer.first, outer.sources, outer.tap * weight_stride], 1)
        sides += [len(boxes), table(boxes), table(taps)]
        sides += [outer.source_step, outer.tap_step * weight_stride]
        sides += [source.strides[dim] if line_size is None else packed_stride]
        sides += [source.strides[dim], target.strides[dim], partner.strides[dim], mask_stride]
        packed_stride *= int(boxes[:, 3].max())
        weight_stride = weight_stride * axis.kernel
        mask_stride = mask_stride * operands.mask[dim - 2]
        places *= len(boxes)
    blocks, outer_taps = operands.blocks(vectors), geometry.taps // last.kernel
    task_places = tiling.ceil_div(places, tiling.ceil_div(tasks, blocks))
    parts = tiling.ceil_div(places, task_places)
    arguments = {
        "sides": linked(sides),
        "rank": geometry.rank - 1,
        "extents": geometry.rank * BOX_FIELDS,
        "tap_lines": outer_taps,
        "tap_weights": outer_taps,
        "tap_flags": outer_taps,
        "mask_sample": mask_stride,
        "tap_order": table(np.add.outer(np.arange(outer_taps) * last.kernel, tap_order)),
        "taps": geometry.taps,
        "channels": target.shape[1],
        "block_vectors": vectors,
        "weights": vectors * (geometry.taps + 1) * lanes,
        "totals": vectors * (geometry.taps + 1) * lanes,
        "places": places,
        "task_places": task_places,
        "pieces": pieces,
        "source_size": last.input,
        "target_size": last.output,
    }
    return Blocking(blocks * parts, parts, vectors * lanes, arguments), packed_stride


def packed(operands: Operands, masked: bool, machine: Machine) -> tuple[Slide, Blocking]:
    """For the kernels that copy each box."""
    source, target, _, geometry, lanes, _ = operands
    last, threads = geometry.axes[-1], machine.threads
    tasks = operands.task_count(threads)
    line = _line(last, geometry.transposed, machine.registers - TILE - 1)
    step, _, phases, _ = line.slide
    positions = tiling.ceil_div(last.output, phases)
    longest = max(_MASKED_SIDE if masked else _LONGEST_PIECE, 4 * line.span // step)
    piece = tiling.ceil_div(positions, tiling.ceil_div(positions, longest) * TILE) * TILE
    pieces = tiling.ceil_div(positions, piece)
    rest = last.input - line.origin - (pieces - 1) * piece * step
    # An odd number of vectors spreads a column over the cache's sets.
    width = max((piece - 1) * step + line.span, piece * step, rest) | 1

    vectors = min(operands.blocks(1), 2 if source.is_planar else _BLOCK_VECTORS)
    side = _MASKED_SIDE // 2 if masked else max(geometry.output_shape)
    while True:
        budget = int(_BOX_SHARE * machine.l2_bytes) // (width * vectors * machine.vector_bytes)
        others = target.shape[0] * operands.blocks(vectors) * pieces
        extents, fits = _extents(
            geometry, budget, tiling.ceil_div(min(tasks, 4 * threads), others), side
        )
        if fits or vectors == 1:
            break
        vectors //= 2

    line_size, line_pitch = vectors * width * lanes, (piece * phases + 1) * lanes
    made, box_size = _shared(operands, extents, vectors, pieces, tasks, line_size, line.tap_order)
    made.arguments.update(
        phases=table(line.phases),
        runs=table(line.runs),
        piece=piece,
        origin=line.origin,
        source_pitch=width * lanes,
        line_pitch=line_pitch,
        packed=box_size,
        line=vectors * line_pitch,
    )
    return line.slide, made


def suits_stencil(operands: Operands, is_masked: bool) -> bool:
    source, target, partner, geometry, lanes, _ = operands
    last, channels = geometry.axes[-1], target.shape[1]
    return (
        all(
            each.shape[1] == channels and each.strides[1] == 1 for each in (source, target, partner)
        )
        and channels >= lanes
        and last.kernel <= (_STENCIL_KERNEL if is_masked or last.stride > 1 else _SLIDES_BEYOND)
        and geometry.taps <= _STENCIL_TAPS
        and last.stride <= _STENCIL_PIXELS
    )


def _stencil(axis: Axis, transposed: bool) -> tuple[Stencil, int]:
    """Also the first source pixel that the first tile meets."""
    stride, dilation = axis.stride, axis.dilation
    pixels = _STENCIL_PIXELS // stride * stride if transposed else _STENCIL_PIXELS
    met = []
    for tap in range(axis.kernel):
        shift = tap * dilation - axis.before
        if transposed:
            met.append(
                [(r, (r - shift) // stride) for r in range(pixels) if (r - shift) % stride == 0]
            )
        else:
            met.append([(r, r * stride + shift) for r in range(pixels)])
    sources = sorted({at for pairs in met for _, at in pairs})
    taps = tuple(tuple((r, sources.index(at)) for r, at in pairs) for pairs in met)
    advance = pixels // stride if transposed else pixels * stride
    return Stencil(pixels, advance, tuple(at - sources[0] for at in sources), taps), sources[0]


def stencil(operands: Operands, is_masked: bool, machine: Machine) -> tuple[Stencil, Blocking]:
    """For the kernels that read channels-last memory as it is."""
    source, target, _, geometry, lanes, _ = operands
    last, threads = geometry.axes[-1], machine.threads
    tasks = operands.task_count(threads)
    shape, origin = _stencil(last, geometry.transposed)
    largest = max(source.elements, target.elements) * source.dtype.itemsize
    is_far = not is_masked and largest > _FAR_SHARE * machine.l2_bytes
    # Few places are shared out by channels, so that weights are packed and sums stored only once.
    positions = math.prod(target.shape) // target.shape[1]
    fewest_blocks = (
        1 if positions > _MANY_POSITIONS else min(threads, operands.blocks(_BLOCK_VECTORS))
    )
    filter_elements = _FAR_FILTER_ELEMENTS if is_far else _FILTER_ELEMENTS
    fitting = max(filter_elements // (geometry.taps * lanes), 2)
    blocks = max(operands.blocks(fitting), fewest_blocks)
    vectors = tiling.ceil_div(operands.blocks(TOGETHER), blocks) * TOGETHER
    tasks = min(tasks, max(positions // _MANY_POSITIONS, 1) * max(blocks, threads))
    if tasks > 1:  # so that no thread waits for another's last
        tasks += -tasks % math.lcm(operands.blocks(vectors), threads)
    tiles = tiling.ceil_div(last.output, shape.pixels)
    piece_tiles = tiling.ceil_div(tiles, tiling.ceil_div(last.output, _LONGEST_PIECE))
    pieces = tiling.ceil_div(tiles, piece_tiles)
    pixel_bytes = min(vectors * lanes, target.shape[1]) * source.dtype.itemsize
    budget = int(2 * _BOX_SHARE * machine.l2_bytes) // (piece_tiles * shape.advance * pixel_bytes)
    wanted = tiling.ceil_div(tasks, target.shape[0] * operands.blocks(vectors) * pieces)
    extents, _ = _extents(geometry, budget, wanted, max(geometry.output_shape))
    made, _ = _shared(operands, extents, vectors, pieces, tasks, None, list(range(last.kernel)))
    ahead = _FAR_AHEAD_BYTES if is_far else _AHEAD_BYTES
    made.arguments.update(
        zeros=zero_row(source),
        dump=target.shape[1],
        piece_tiles=piece_tiles,
        origin=origin,
        tiles_ahead=tiling.ceil_div(ahead, shape.pixels * pixel_bytes),
        addresses=geometry.taps // last.kernel * (len(shape.sources) + 3),
    )
    return shape, made
