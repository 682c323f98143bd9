"""How regions, the pixels of a map that are needed or have changed, cross a node.

None stands for all pixels. A region whose count stays on the device never passes for empty or for
full; its kernels leave early by themselves.
"""

import functools
import operator
from collections.abc import Sequence

from torch import Tensor

from skimconv.compiler.footprints import Reach, footprint
from skimconv.compiler.graph import Node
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


def union(regions: Sequence[Region | None]) -> Region | None:
    parts = {id(each): each for each in regions if each is not None}
    if None in regions:
        return None
    first, *others = parts.values()
    if not others:
        return first
    return widened(type(first)(functools.reduce(operator.or_, (e.flags for e in parts.values()))))


class Crossing:
    """Takes a region from one of a node's inputs to its output, or `backward`."""

    def __init__(self, node: Node, number: int, kind: type[Region], backward: bool) -> None:
        self.input, reach = node.inputs[number], footprint(node, number)
        self._is_global, self._growth = reach is Reach.ALL, None
        if not isinstance(reach, Reach):
            spans = [axis.readers() if backward else axis.windows() for axis in reach]
            self._growth = kind.growth((node.output if backward else self.input).mask_shape, spans)

    def __call__(self, region: Region | None) -> Region | None:
        if self._is_global or (region := widened(region)) is None:
            return None
        if self._growth is None or (flags := self._growth(region.flags)) is region.flags:
            return region
        return widened(type(region)(flags))


def crossings(node: Node, kind: type[Region], backward: bool) -> list[Crossing]:
    """For the inputs that are not constant."""
    numbers = [number for number, x in enumerate(node.inputs) if x.constant is None]
    return [Crossing(node, number, kind, backward) for number in numbers]
