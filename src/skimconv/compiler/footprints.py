"""Which pixels of each input a node reads for a pixel of its result."""

import enum
from typing import TypeAlias

import numpy as np

from skimconv.compiler.graph import Convolution, Hold, InTurn, Node, Slice
from skimconv.core import operations
from skimconv.geometry import Axis, windows
from skimconv.geometry.windows import Ranges, Windows


class Reach(enum.Enum):
    PIXEL = enum.auto()  # the same one
    ALL = enum.auto()


Footprint: TypeAlias = Reach | Windows


def footprint(node: Node, number: int) -> Footprint:
    operation, x, y = node.operation, node.inputs[number], node.output
    if not (x.is_map and y.is_map):
        return Reach.ALL
    sizes = [*zip(x.shape[2:], y.shape[2:], strict=False)]
    match operation:
        case InTurn((first, *others)):
            is_local = all(is_pointwise(each) for each in others)
            if number >= len(first.inputs):
                return Reach.PIXEL if is_local else Reach.ALL
            return footprint(first, number) if is_local else Reach.ALL
        case Convolution():
            return Reach.PIXEL if number else windows.of_convolution(operation.geometry)
        case operations.Pooled():
            return operation.pooling.axes
        case operations.Interpolation():
            return tuple(axis.ranges() for axis in operation.axes)
        case operations.Padding(before, mode):
            axes = (Axis(*size, 1, 1, 1, at) for size, at in zip(sizes, before, strict=True))
            return tuple(windows.of_axis(axis, mode) for axis in axes)
        case operations.PixelShuffle(factor):
            return tuple(Ranges(old, at := np.arange(new) // factor, at) for old, new in sizes)
        case Slice(dim, start, step) if dim > 1:
            kept = [np.arange(new) for _, new in sizes]
            kept[dim - 2] = start + step * kept[dim - 2]
            return tuple(Ranges(old, at, at) for (old, _), at in zip(sizes, kept, strict=True))
    is_local = isinstance(operation, (Hold, Slice)) or operations.is_per_pixel(operation)
    return Reach.PIXEL if is_local and x.mask_shape == y.mask_shape else Reach.ALL


def is_pointwise(node: Node) -> bool:
    assert isinstance(node.operation, Convolution)
    axes = node.operation.geometry.axes
    return all((a.kernel, a.stride, a.before, a.input) == (1, 1, 0, a.output) for a in axes)


def is_global(node: Node) -> bool:
    """Whether no region passes through it."""
    computed = [number for number, x in enumerate(node.inputs) if x.constant is None]
    return all(footprint(node, number) is Reach.ALL for number in computed)
