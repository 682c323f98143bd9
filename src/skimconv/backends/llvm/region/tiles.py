"""Lets a kernel that goes along lines by tiles leave out those without an active pixel."""

from typing import Any

from skimconv.backends.llvm.region import LlvmRegion
from skimconv.backends.llvm.region.flags import Flags
from skimconv.backends.llvm.region.growth import Growth, uncounted
from skimconv.core.region import Region
from skimconv.geometry import Spans
from skimconv.jit.builder import Builder
from skimconv.jit.values import Value


def touched_tiles(region: Region, width: int) -> LlvmRegion:
    assert isinstance(region, LlvmRegion)
    if (key := ("tiles", width)) not in region.derived:
        shape = region.flags.shape
        region.derived[key] = region.grown(Growth(shape, [Spans.tiles(shape[-1], width)]))
    found = region.derived[key]
    assert isinstance(found, LlvmRegion)
    return found


def wanted_tiles(region: Region | None, width: int) -> dict[str, Any]:
    """The arguments of `Wanted`."""
    if region is None:
        return uncounted("wanted") | {"wanted_width": 0}
    tiles = touched_tiles(region, width)
    return tiles.arguments("wanted") | {"wanted_width": tiles.flags.shape[-1]}


class Wanted:
    def __init__(self, b: Builder) -> None:
        self._b, self._flags, self._width = b, Flags(b, "wanted"), b.integer("wanted_width")

    def has_line(self, line: Value) -> Value:
        return ~self._flags.data.is_given | self._flags.may_have(line)

    def has_tile(self, line: Value, number: Value) -> Value:
        found = self._b.variable(~self._flags.data.is_given)
        with self._b.when(self._flags.data.is_given):
            found.set(self._flags.data[line * self._width + number] != 0)
        return found.get()
