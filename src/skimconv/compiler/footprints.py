"""Which positions of each input a node reads for a position of its result.

A region of a value is flags of its *grain*: its shape, with 1 for each axis along which all places
share a flag. That is a map's channels, wherever views have moved or split them.
"""

import enum
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from skimconv.compiler.graph import Convolution, Graph, Node, Rearrange, Reshape, Slice, Value
from skimconv.core import operations
from skimconv.core.operations import Hold
from skimconv.geometry import Axis, Spans, windows
from skimconv.geometry.windows import AxisWindows, Ranges

Shape: TypeAlias = tuple[int, ...]

_MOST_REPEATS = 16  # of each flag, where a reshape merges positions with channels


class Reach(enum.Enum):
    """Along one axis."""

    SAME = enum.auto()
    EVERY = enum.auto()


class Flat(NamedTuple):
    """The same flags in another shape."""

    shape: Shape


class Turn(NamedTuple):
    order: Shape


class Spread(NamedTuple):
    shape: Shape  # of the source
    spans: tuple[Spans, ...]  # for every axis

    @property
    def target(self) -> Shape:
        return tuple(len(each.first) for each in self.spans)


Move: TypeAlias = Flat | Turn | Spread


def _of_map(node: Node) -> tuple[AxisWindows, ...] | None:
    """For an operation with a window on each spatial axis."""
    operation, x, y = node.operation, node.inputs[0], node.output
    sizes = [*zip(x.shape[2:], y.shape[2:], strict=False)]
    match operation:
        case Convolution():
            return windows.of_convolution(operation.geometry)
        case operations.Pooled():
            return operation.pooling.axes
        case operations.Interpolation():
            return tuple(axis.ranges() for axis in operation.axes)
        case operations.Padding(before, mode):
            axes = (Axis(*size, 1, 1, 1, at) for size, at in zip(sizes, before, strict=True))
            return tuple(windows.of_axis(axis, mode) for axis in axes)
        case operations.PixelShuffle(factor):
            return tuple(Ranges(old, at := np.arange(new) // factor, at) for old, new in sizes)
    return None


def _reaches(node: Node, number: int) -> list[Reach | AxisWindows] | None:
    """For each axis of the result; None if all of it depends on all of this input."""
    first, x, y = node.parts[0], node.inputs[number], node.output
    operation, rank = first.operation, len(y.shape)
    if not (x.shape and y.shape) or 0 in (*x.shape, *y.shape) or len(x.shape) > rank:
        return None
    if not all(map(is_pointwise, node.parts[1:])):
        return None
    sizes = zip((1,) * (rank - len(x.shape)) + x.shape, y.shape, strict=True)
    found: list[Reach | AxisWindows] = [Reach.SAME if a == b else Reach.EVERY for a, b in sizes]
    mixed: Collection[int] = [1] if _is_by_pixels(node) else ()
    match operation:
        case _ if number == 0 and (spatial := _of_map(first)) is not None:
            found[2:] = spatial
        case Slice(dim, start, step):
            found[dim] = Ranges(x.shape[dim], at := start + step * np.arange(y.shape[dim]), at)
        case operations.Concatenation(dim):
            at = np.arange(y.shape[dim]) - sum(each.shape[dim] for each in node.inputs[:number])
            found[dim] = Ranges(x.shape[dim], at, at)
        case operations.Normalisation(dim=dim):
            mixed = [dim]
        case operations.GroupScaling():
            mixed = range(1, rank)
        case operations.Operator() if not (mixed and x.is_map and x.mask_shape == y.mask_shape):
            return None
    return [Reach.EVERY if dim in mixed else each for dim, each in enumerate(found)]


def _is_by_pixels(node: Node) -> bool:
    """Whether it computes all channels of a pixel together."""
    operation = node.operation
    if isinstance(operation, operations.Operator):
        return operation.is_per_pixel and node.output.is_map
    is_windowed = isinstance(
        operation,
        operations.Pooled | operations.Interpolation | operations.Padding | operations.PixelShuffle,
    )
    return node.output.is_map and (
        is_windowed or node.is_convolution or isinstance(operation, Hold)
    )


def is_pointwise(node: Node) -> bool:
    assert isinstance(node.operation, Convolution)
    axes = node.operation.geometry.axes
    return all((a.kernel, a.stride, a.before, a.input) == (1, 1, 0, a.output) for a in axes)


def is_global(node: Node) -> bool:
    """Whether no region of a map passes through it."""
    if isinstance(node.operation, Rearrange | Reshape):
        return False
    found = (_reaches(node, number) for number in computed_inputs(node))
    return all(each is None or all(axis is Reach.EVERY for axis in each[2:]) for each in found)


def computed_inputs(node: Node) -> list[int]:
    return [number for number, x in enumerate(node.inputs) if x.constant is None]


def _ones(value: Value) -> Shape:
    return (1,) * max(len(value.shape), 1)


class _Run(NamedTuple):
    """Adjacent axes that all share their flags, or none of which does, by contiguous strides."""

    is_shared: bool
    low: int
    high: int


def _reshaped(x: Value, grain: Shape, y: Value) -> tuple[Shape, Shape, Shape] | None:
    """The grain of `y`; and between both, one shape before and after flags are repeated."""
    runs: list[_Run] = []
    stride = 1
    for size, own in zip(x.shape[::-1], grain[::-1], strict=False):
        if runs and runs[-1].is_shared == (own == 1):
            runs[-1] = runs[-1]._replace(high=stride * size)
        elif size > 1:
            runs.append(_Run(own == 1, stride, stride * size))
        stride *= size
    edges = [math.prod(y.shape[dim:]) for dim in range(len(y.shape) + 1)]
    result, before, after = [*y.shape], list[int](), list[int]()
    for is_shared, low, high in runs:
        # An axis of y shares its flags if it is a whole factor of a run that does.
        inside, kept = [n for n in edges if is_shared and n % low == 0 == high % n], 1
        for dim, size in enumerate(y.shape):
            if edges[dim] in inside and edges[dim + 1] in inside:
                result[dim], kept = 1, kept * size
        before.insert(0, 1 if is_shared else high // low)
        after.insert(0, high // low // kept)
    if not before or math.prod(after) > _MOST_REPEATS * math.prod(before):
        return None
    return (*result,), (*before,), (*after,)


def grains_of(graph: Graph, by_pixels: Collection[Value] = ()) -> dict[Value, Shape]:
    """Those of the graph's inputs, and of the values `by_pixels`, are the shapes of their masks."""
    grains = {x: x.mask_shape if x.is_map else _ones(x) for x in graph.inputs}
    for node in graph.nodes:
        y = node.output
        is_masked = _is_by_pixels(node) or (y in by_pixels and y.is_map)
        grains[y] = y.mask_shape if is_masked else _grain(node, grains)
    return grains


def _grain(node: Node, grains: Mapping[Value, Shape]) -> Shape:
    operation, y, found = node.operation, node.output, [*_ones(node.output)]
    for number in computed_inputs(node) if y.shape and 0 not in y.shape else ():
        x, grain = node.inputs[number], grains[node.inputs[number]]
        if isinstance(operation, Rearrange):
            return tuple(1 if axis is None else grain[axis] for axis in operation.axes)
        if isinstance(operation, Reshape):
            return (_reshaped(x, grain, y) or [_ones(y)])[0]
        grain = (1,) * (len(y.shape) - len(grain)) + grain
        for dim, reach in enumerate(_reaches(node, number) or ()):
            is_batched = dim == 0 and isinstance(operation, operations.Concatenation)
            if reach is not Reach.EVERY and (grain[dim] > 1 or is_batched):
                found[dim] = y.shape[dim]
    return (*found,)


def _spread(source: Shape, target: Shape, axes: list[AxisWindows | None], back: bool) -> list[Move]:
    """An axis of None keeps its flags, or where its size changes joins and repeats them."""
    spans = []
    for old, new, axis in zip(*((target, source) if back else (source, target)), axes, strict=True):
        if axis is not None:
            spans.append(axis.readers() if back else axis.windows())
        elif old == new:
            spans.append(Spans.identity(new))
        else:
            spans.append(Spans(np.zeros(new, np.int64), np.full(new, old), 1))
    shape = target if back else source
    is_same = all(map(Spans.is_identity, spans, shape))
    return [Flat(shape)] if is_same else [Flat(shape), Spread(shape, (*spans,))]


def _plainly(source: Shape, target: Shape, back: bool = False) -> list[Move]:
    return _spread(source, target, [None] * len(source), back)


def _all_to_all(source: Shape, target: Shape) -> list[Move]:
    return [*_plainly(source, (1,) * len(source)), *_plainly((1,) * len(target), target)]


def regrained(source: Shape, target: Shape) -> list[Move]:
    """Between two grains of one value."""
    return _plainly(source, target)


def crossing(node: Node, number: int, grains: Mapping[Value, Shape], back: bool) -> list[Move]:
    """From the region of an input to that of the result, or `back`."""
    operation, x, y = node.operation, node.inputs[number], node.output
    source, target = grains[x], grains[y]
    start, end = (target, source) if back else (source, target)
    if math.prod(source) == 1 == math.prod(target):
        moves: list[Move] = []
    elif isinstance(operation, Rearrange) and 0 not in y.shape:
        kept = [axis for axis in operation.axes if axis is not None and source[axis] > 1]
        order = np.argsort(kept) if back else np.argsort(np.argsort(kept))
        long = Flat(tuple(size for size in start if size > 1))
        moves = [] if kept == sorted(kept) else [long, Turn((*map(int, order),))]
    elif isinstance(operation, Reshape) and (found := _reshaped(x, source, y)):
        moves = _plainly(found[1], found[2], back)
    elif isinstance(operation, Rearrange | Reshape) or not (reaches := _reaches(node, number)):
        moves = _all_to_all(start, end)
    else:
        moves = _along_axes(x, source, y, target, reaches, back)
    return [*moves, Flat(end)]


def _along_axes(
    x: Value, source: Shape, y: Value, target: Shape, reaches: list[Reach | AxisWindows], back: bool
) -> list[Move]:
    ones = (1,) * (len(target) - len(source))
    sizes = zip(ones + x.shape, source := ones + source, y.shape, target, reaches, strict=True)
    axes: list[AxisWindows | None] = []
    for old, flags_in, new, flags_out, reach in sizes:
        if not isinstance(reach, Reach) and (flags_in, flags_out) == (old, new):
            axes.append(reach)
        elif reach is Reach.SAME or 1 in (flags_in, flags_out):
            axes.append(None)
        else:
            axes.append(Ranges(flags_in, np.zeros(flags_out, np.int64), np.full(flags_out, old)))
    return _spread(source, target, axes, back)
