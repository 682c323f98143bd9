"""Regions, the pixels of a map that are needed or have changed, and how they cross a node."""

import functools
import operator
from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor

from skimconv.backends.llvm.grow import Growth
from skimconv.backends.llvm.rows import ActiveRows
from skimconv.models.graph import Node

Region: TypeAlias = ActiveRows | None  # None is everything

_NEARLY_FULL = 0.95  # from here on, listing and growing cost as much as they save


def region_of(flags: Tensor) -> Region:
    """Holds at least the pixels of `flags`."""
    return widened(ActiveRows(flags))


def widened(region: Region) -> Region:
    return None if region is None or region.share >= _NEARLY_FULL else region


def union(regions: Sequence[Region]) -> Region:
    parts = {id(each): each.flags for each in regions if each is not None}
    if None in regions:
        return None
    return (
        regions[0] if len(parts) == 1 else region_of(functools.reduce(operator.or_, parts.values()))
    )


class Crossing:
    """Takes a region from a node's first input to its output, or `backward`."""

    def __init__(self, node: Node, backward: bool) -> None:
        self._is_global, self._growth = node.is_global, None
        if (windows := node.windows) is not None:
            spans = [axis.readers() if backward else axis.windows() for axis in windows]
            self._growth = Growth((node.output if backward else node.inputs[0]).mask_shape, spans)

    def __call__(self, region: Region) -> Region:
        if self._is_global or (region := widened(region)) is None:
            return None
        if self._growth is None or (flags := self._growth(region.flags)) is region.flags:
            return region
        return region_of(flags)
