"""How regions cross a node where Python takes them from each to the next, as on a GPU.

None stands for all positions. A region whose count stays on the device never passes for empty or
for full; its kernels leave early by themselves.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from skimconv.compiler.footprints import Flat, Move, Shape, Spread, computed_inputs, crossing
from skimconv.compiler.graph import Node, Value
from skimconv.core.region import Region

_NEARLY_FULL = 0.95  # from here on, listing and growing cost as much as they save


def exact_region(flags: Tensor | None, kind: type[Region]) -> Region | None:
    if flags is None or flags.is_meta or not flags.numel():
        return None
    return None if (region := kind(flags)).share == 1 else region


def is_empty(region: Region | None) -> bool:
    return region is not None and region.share == 0


def widened(region: Region | None) -> Region | None:
    return None if region is None or (region.share or 0) >= _NEARLY_FULL else region


def of_pixels(region: Region | None, value: Value) -> Region | None:
    """As plans take it."""
    is_mask = region is not None and value.is_map and region.flags.shape == value.mask_shape
    return region if is_mask else None


def union(regions: Sequence[Region | None]) -> Region | None:
    parts = {id(each): each for each in regions if each is not None}
    if None in regions:
        return None
    first, *others = parts.values()
    if not others:
        return first
    return widened(type(first)(functools.reduce(operator.or_, (e.flags for e in parts.values()))))


def _function(move: Move, kind: type[Region]) -> Callable[[Tensor], Tensor]:
    if isinstance(move, Flat):
        return lambda flags: flags if flags.shape == move.shape else flags.view(move.shape)
    if not isinstance(move, Spread):
        return lambda flags: flags.permute(move.order).contiguous()
    axes = zip(move.shape, move.spans, strict=True)
    moved = [*itertools.dropwhile(lambda axis: axis[1].is_identity(axis[0]), axes)]
    sizes = [size for size, _ in moved]
    shape = math.prod(move.shape) // math.prod(sizes), 1, *sizes
    growth = kind.growth(shape, [spans for _, spans in moved])
    return lambda flags: growth(flags.view(shape)).view(move.target)


class Crossing:
    def __init__(self, moves: Sequence[Move], kind: type[Region]) -> None:
        self._is_global = any(isinstance(m, Spread) and math.prod(m.target) == 1 for m in moves)
        self._functions = [] if self._is_global else [_function(each, kind) for each in moves]

    def __call__(self, region: Region | None) -> Region | None:
        if self._is_global or (region := widened(region)) is None:
            return None
        flags = region.flags
        for function in self._functions:
            flags = function(flags)
        return region if flags is region.flags else widened(type(region)(flags))


def crossings(
    node: Node, grains: Mapping[Value, Shape], kind: type[Region], back: bool
) -> list[tuple[Value, Crossing]]:
    """For the inputs that are not constant."""
    numbers = computed_inputs(node)
    return [(node.inputs[n], Crossing(crossing(node, n, grains, back), kind)) for n in numbers]
