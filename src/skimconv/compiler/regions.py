"""Regions, the pixels of a map that are needed or have changed, and how they cross a node.

A region whose count stays on the device has a `share` of None, so it never passes for empty or for
full. Its kernels then leave early by themselves.
"""

import enum
import functools
import operator
from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor

from skimconv.backends.engines import Engine, Rows
from skimconv.compiler.graph import Node

Region: TypeAlias = Rows | None  # None is everything

NEVER_WAITING = ("triton", "timed")  # the backends whose counts stay on the device

_NEARLY_FULL = 0.95  # from here on, listing and growing cost as much as they save


class Mode(enum.Enum):
    WHOLE = enum.auto()
    MASKED = enum.auto()  # steps get regions
    STREAM = enum.auto()  # and every value outlives the call


def exact_region(flags: Tensor | None, engine: Engine) -> Region:
    if flags is None or flags.is_meta or not flags.numel():
        return None
    rows: Rows = engine.rows.ActiveRows(flags)
    return None if rows.share == 1 else rows


def is_empty(region: Region) -> bool:
    return region is not None and region.share == 0


def widened(region: Region) -> Region:
    return None if region is None or (region.share or 0) >= _NEARLY_FULL else region


def union(regions: Sequence[Region], engine: Engine) -> Region:
    parts = {id(each): each.flags for each in regions if each is not None}
    if None in regions:
        return None
    if len(parts) == 1:
        return regions[0]
    return widened(engine.rows.ActiveRows(functools.reduce(operator.or_, parts.values())))


class Crossing:
    """Takes a region from a node's first input to its output, or `backward`."""

    def __init__(self, node: Node, engine: Engine, backward: bool) -> None:
        self._is_global, self._rows, self._growth = node.is_global, engine.rows.ActiveRows, None
        if (windows := node.windows) is not None:
            spans = [axis.readers() if backward else axis.windows() for axis in windows]
            source = node.output if backward else node.inputs[0]
            self._growth = engine.grow.Growth(source.mask_shape, spans)

    def __call__(self, region: Region) -> Region:
        if self._is_global or (region := widened(region)) is None:
            return None
        if self._growth is None or (flags := self._growth(region.flags)) is region.flags:
            return region
        return widened(self._rows(flags))
