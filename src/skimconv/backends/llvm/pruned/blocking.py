"""Chooses the tiles of a pruned convolution, and lays out their patches."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from skimconv.backends.llvm.pruned.kernel import Shape, partial_sums
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.backends.llvm.transpose import adjacent_from
from skimconv.core.layout import TensorSpec, span
from skimconv.geometry import Leg, Phase
from skimconv.geometry.pooling import Integers
from skimconv.jit.tables import linked, table

# Rows by columns. Up to 14 sums leave AVX2 a register for the value, and 7 divides common maps.
_TILES = ((2, 7), (3, 4), (1, 14), (1, 8), (1, 7), (2, 2), (1, 4), (1, 1))
_CACHED_BYTES = 4 << 20  # prefetching a smaller tensor costs up to a tenth, and gains nothing
_VISIT_CYCLES, _COPY_CYCLES = 1.5, 3.0  # for each vector


class ImageTiling(NamedTuple):
    """`extents` positions along each leg. Along the last they may be `spread` apart."""

    extents: tuple[int, ...]
    spread: int
    tiles: int
    slots: int
    is_box: bool  # slots are a box around the tile; otherwise a copy of the tile for each tap

    @property
    def positions(self) -> int:
        return math.prod(self.extents)


def side(leg: Leg, extent: int) -> tuple[Integers, Integers, Integers]:
    """One axis of a box of slots: their coordinates, and each position's and tap's share of it."""
    positions, taps = np.arange(extent) * leg.step, np.arange(len(leg.taps)) * leg.reach
    low = taps.min(initial=0)
    length = positions[-1] + taps.max(initial=0) - low + 1
    if length <= extent * len(taps):
        return np.arange(length) + low, positions, taps - low
    return np.add.outer(taps, positions).ravel(), np.arange(extent), np.arange(len(taps)) * extent


def cycles(tiling: ImageTiling, lanes: int, inputs: int, outputs: int, entries: int) -> float:
    """On one thread: loads bound the products, and four cycles pass from one sum to the next."""
    chain = 4 / partial_sums(tiling.positions)
    per_entry = max((tiling.positions + 2) / 2, chain) + _VISIT_CYCLES * tiling.positions / 16
    copies = inputs * tiling.slots + outputs * tiling.positions
    return ceil_div(tiling.tiles, lanes) * (entries * per_entry + copies * _COPY_CYCLES + 1000)


@functools.lru_cache(maxsize=1024)
def choose_tiling(
    phase: Phase,
    batch: int,
    lanes: int,
    is_flat: bool,
    inputs: int,
    outputs: int,
    entries: int,
    taps: int,
) -> ImageTiling:
    """`is_flat` asks for lanes that are adjacent positions, which needs no transposing."""
    sizes, options = [len(leg.rows) for leg in phase.legs], []
    for height, width in _TILES:
        extents = (*[1] * len(sizes), height, width)[-len(sizes) :]
        if math.prod(extents) < height * width or any(map(int.__gt__, extents, sizes)):
            continue
        counts = [ceil_div(size, extent) for size, extent in zip(sizes, extents, strict=True)]
        if is_flat:
            counts[-1] = ceil_div(sizes[-1], width * lanes) * lanes
        box = math.prod(
            min(
                (extent - 1) * leg.step + (len(leg.taps) - 1) * abs(leg.reach) + 1,
                extent * len(leg.taps),
            )
            for leg, extent in zip(phase.legs, extents, strict=True)
        )
        copies = max(taps, 1) * height * width
        is_box = not is_flat and taps > 0 and box <= 2 * copies
        spread = lanes if is_flat else 1
        options.append(
            ImageTiling(
                extents, spread, batch * math.prod(counts), box if is_box else copies, is_box
            )
        )
    return min(options, key=lambda tiling: cycles(tiling, lanes, inputs, outputs, entries))


def grid(sides: list[Integers]) -> Integers:
    return np.stack(np.meshgrid(*sides, indexing="ij"), -1).reshape(-1, len(sides))


class Slots(NamedTuple):
    """Coordinates from a tile's corner, in outputs for `tile` and in inputs for `patch`."""

    tile: Integers
    patch: Integers
    of_taps: Integers  # the patch's slot for each tap in use, at the tile's first position
    shape: Shape


def slots_of(phase: Phase, tiling: ImageTiling, shifts: Integers) -> Slots:
    tile = grid([np.arange(extent) for extent in tiling.extents]) * tiling.spread
    steps, reaches = np.array([(leg.step, leg.reach) for leg in phase.legs]).T
    width = tiling.extents[-1]
    if not tiling.is_box:
        patch = ((shifts * reaches)[:, None] + tile * steps).reshape(-1, len(steps))
        shape = Shape(tuple(range(len(tile))), width, width)
        return Slots(tile, patch, np.arange(len(shifts)) * len(tile), shape)
    coordinates, positions, taps = zip(*map(side, phase.legs, tiling.extents), strict=True)
    patch_width = len(coordinates[-1]) if (np.diff(coordinates[-1]) == 1).all() else width
    pitches = np.cumprod([1, *(len(each) for each in coordinates[:0:-1])])[::-1]
    of_taps = np.stack([own[along] for own, along in zip(taps, shifts.T, strict=True)], 1)
    shape = Shape(tuple((grid(list(positions)) @ pitches).tolist()), width, patch_width)
    return Slots(tile, grid(list(coordinates)), of_taps @ pitches, shape)


def describe_groups(phase: Phase, batch: int, tiling: ImageTiling, lanes: int) -> dict[str, Any]:
    """The arguments of `Groups` but for `listed` and `tiles`."""
    tables = []
    for size, extent in zip(
        [batch, *(len(leg.rows) for leg in phase.legs)], (1, *tiling.extents), strict=True
    ):
        own_from = np.arange(0, size, extent)
        tables.append(table(np.stack([np.minimum(own_from, size - extent), own_from], 1)))
    if tiling.spread > 1:
        size, length = len(phase.legs[-1].rows), tiling.extents[-1] * tiling.spread
        own_from = np.arange(0, size, length)
        starts = np.add.outer(np.minimum(own_from, max(size - length, 0)), np.arange(tiling.spread))
        tables[-1] = table(np.stack([starts.ravel(), own_from.repeat(tiling.spread)], 1))
    corners = linked([entry for each in tables[::-1] for entry in (len(each) // 2, each)])
    axes = len(tables)
    return {
        "corners": corners,
        "axes": axes,
        "corner": axes * lanes,
        "own_from": axes * lanes,
    }


def describe_patch(
    name: str,
    tensor: TensorSpec,
    steps: Sequence[int],
    shifts: Integers,
    positions: int,
    lanes: int,
) -> dict[str, Any]:
    """The arguments of a `Patch` at `corner * steps + shifts` along the spatial axes.

    The next group, which is prefetched, lies about a vector of tiles of `positions` further on.
    """
    shape, strides, dtype = tensor
    sides = [(1, shape[0], strides[0]), *zip(steps, shape[2:], strides[2:], strict=True)]
    is_cached = span(shape, strides) * dtype.itemsize < _CACHED_BYTES
    offsets = shifts @ np.array(strides[2:])
    slots = np.column_stack([shifts[:, ::-1], offsets * 0, adjacent_from(offsets), offsets])
    return {
        f"{name}_sides": table(sides[::-1]),
        f"{name}_slots": table(slots),
        f"{name}_slot_count": len(shifts),
        f"{name}_channel": strides[1],
        f"{name}_span": span(shape, strides),
        f"{name}_ahead": 0 if is_cached else positions * lanes * math.prod(steps) * strides[-1],
        f"{name}_room": 2 * len(sides) * lanes,
        f"{name}_offsets": len(shifts) * lanes,
        f"{name}_counts": len(shifts) * lanes,
    }
