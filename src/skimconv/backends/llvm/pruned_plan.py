"""Chooses tiles for a pruned convolution, and packs its pattern in the order of the kernel's loops."""

import functools
import itertools
import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from skimconv.backends.llvm.jit.kernel import table
from skimconv.backends.llvm.kernels.pruned import Shape
from skimconv.backends.llvm.plan import ceil_div
from skimconv.geometry import Geometry, Leg, Walk
from skimconv.geometry.pooling import Integers
from skimconv.operands.layout import Form, span
from skimconv.operands.pattern import Pattern

# Rows by columns. Up to 14 sums leave AVX2 a register for the value, and 7 divides common maps.
_TILES = ((2, 7), (3, 4), (1, 14), (1, 8), (1, 7), (2, 2), (1, 4), (1, 1))
_BLOCK_BYTES = 24 << 10  # of patches, in L1
_LARGEST_BLOCK_BYTES = 128 << 10  # in L2, for patterns so sparse that visits would dominate
_ENTRIES_PER_VISIT = 6
_SLICE_BYTES = 192 << 10  # of a slice's tiles, in L2
_VISIT_CYCLES, _COPY_CYCLES = 1.5, 3.0  # for each vector


class Entries(NamedTuple):
    """The non-zeros that a walk uses."""

    order: Integers  # their places among the values
    outputs: Integers
    inputs: Integers
    taps: Integers  # numbers of rows of `shifts`
    shifts: Integers  # [taps in use, rank]: each one's number along each leg


def entries_of(pattern: Pattern, geometry: Geometry, walk: Walk) -> Entries:
    channels, flat = np.divmod(pattern.positions.numpy(), geometry.taps)
    first, second = np.divmod(channels, pattern.shape[1])
    second += first // (pattern.shape[0] // geometry.groups) * pattern.shape[1]
    used, taps = _distinct(flat, geometry.taps)
    coordinates = np.stack(np.unravel_index(used, pattern.shape[2:]), 1)
    starts, steps = np.array([(leg.taps.start, leg.taps.step) for leg in walk.legs]).T
    shifts, off_phase = np.divmod(coordinates - starts, steps)
    in_walk = ((shifts >= 0) & (off_phase == 0)).all(1)
    order = np.flatnonzero(in_walk[taps])
    outputs, inputs = (second, first) if geometry.transposed else (first, second)
    renumbered = np.cumsum(in_walk) - 1
    return Entries(order, outputs[order], inputs[order], renumbered[taps[order]], shifts[in_walk])


def _distinct(numbers: Integers, limit: int) -> tuple[Integers, Integers]:
    """Like `np.unique` with the inverse, without sorting where the numbers are small."""
    if limit > len(numbers):
        return np.unique(numbers, return_inverse=True)
    occurs = np.bincount(numbers, minlength=limit) > 0
    return np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[numbers]


class Tiling(NamedTuple):
    """`extents` positions along each leg. Along the last they may be `spread` apart."""

    extents: tuple[int, ...]
    spread: int
    tiles: int
    slots: int
    is_box: bool  # slots are a box around the tile; otherwise a copy of the tile for each tap

    @property
    def positions(self) -> int:
        return math.prod(self.extents)


def _side(leg: Leg, extent: int) -> tuple[Integers, Integers, Integers]:
    """One axis of a box of slots: their coordinates, and each position's and tap's share of it."""
    positions, taps = np.arange(extent) * leg.step, np.arange(len(leg.taps)) * leg.reach
    low = taps.min(initial=0)
    length = positions[-1] + taps.max(initial=0) - low + 1
    if length <= extent * len(taps):
        return np.arange(length) + low, positions, taps - low
    return np.add.outer(taps, positions).ravel(), np.arange(extent), np.arange(len(taps)) * extent


def cycles(tiling: Tiling, lanes: int, inputs: int, outputs: int, entries: int) -> float:
    """On one thread: loads bound the products, and four cycles pass from one sum to the next."""
    per_entry = max((tiling.positions + 2) / 2, 4) + _VISIT_CYCLES * tiling.positions / 16
    copies = inputs * tiling.slots + outputs * tiling.positions
    return ceil_div(tiling.tiles, lanes) * (entries * per_entry + copies * _COPY_CYCLES + 1000)


@functools.lru_cache(maxsize=1024)
def choose_tiling(
    walk: Walk,
    batch: int,
    lanes: int,
    is_flat: bool,
    inputs: int,
    outputs: int,
    entries: int,
    taps: int,
) -> Tiling:
    """`is_flat` asks for lanes that are adjacent positions, which needs no transposing."""
    sizes, options = [len(leg.rows) for leg in walk.legs], []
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
            for leg, extent in zip(walk.legs, extents, strict=True)
        )
        copies = max(taps, 1) * height * width
        is_box = not is_flat and taps > 0 and box <= 2 * copies
        spread = lanes if is_flat else 1
        options.append(
            Tiling(extents, spread, batch * math.prod(counts), box if is_box else copies, is_box)
        )
    return min(options, key=lambda tiling: cycles(tiling, lanes, inputs, outputs, entries))


def _grid(sides: list[Integers]) -> Integers:
    return np.stack(np.meshgrid(*sides, indexing="ij"), -1).reshape(-1, len(sides))


class Slots(NamedTuple):
    """Coordinates from a tile's corner, in outputs for `tile` and in inputs for `patch`."""

    tile: Integers
    patch: Integers
    of_taps: Integers  # the patch's slot for each tap in use, at the tile's first position
    shape: Shape


def slots_of(walk: Walk, tiling: Tiling, shifts: Integers) -> Slots:
    tile = _grid([np.arange(extent) for extent in tiling.extents]) * tiling.spread
    steps, reaches = np.array([(leg.step, leg.reach) for leg in walk.legs]).T
    if not tiling.is_box:
        patch = ((shifts * reaches)[:, None] + tile * steps).reshape(-1, len(steps))
        shape = Shape(tuple(range(len(tile))), tiling.extents[-1])
        return Slots(tile, patch, np.arange(len(shifts)) * len(tile), shape)
    coordinates, positions, taps = zip(*map(_side, walk.legs, tiling.extents), strict=True)
    pitches = np.cumprod([1, *(len(side) for side in coordinates[:0:-1])])[::-1]
    of_taps = np.stack([side[along] for side, along in zip(taps, shifts.T, strict=True)], 1)
    shape = Shape(tuple((_grid(list(positions)) @ pitches).tolist()), tiling.extents[-1])
    return Slots(tile, _grid(list(coordinates)), of_taps @ pitches, shape)


def describe_groups(
    walk: Walk, batch: int, tiling: Tiling, lanes: int
) -> tuple[dict[str, Any], list["array[int]"]]:
    """The arguments of `Groups` but for `listed` and `tiles`, and the tables that they point to."""
    tables = []
    for size, extent in zip(
        [batch, *(len(leg.rows) for leg in walk.legs)], (1, *tiling.extents), strict=True
    ):
        own_from = np.arange(0, size, extent)
        tables.append(table(np.stack([np.minimum(own_from, size - extent), own_from], 1)))
    if tiling.spread > 1:
        starts = np.add.outer(
            np.arange(0, size, extent * tiling.spread), np.arange(tiling.spread)
        ).ravel()
        tables[-1] = table(np.stack([starts, starts], 1))
    corners = table([(len(each) // 2, each.buffer_info()[0]) for each in tables[::-1]])
    axes = len(tables)
    return {
        "corners": corners,
        "axes": axes,
        "corner": axes * lanes,
        "own_from": axes * lanes,
    }, tables


def describe_patch(
    name: str, tensor: Form, steps: Sequence[int], shifts: Integers, ahead: int, lanes: int
) -> dict[str, Any]:
    """The arguments of a `Patch` at `corner * steps + shifts` along the spatial axes."""
    shape, strides, _ = tensor
    sides = [(1, shape[0], strides[0]), *zip(steps, shape[2:], strides[2:], strict=True)]
    numbers = np.arange(len(shifts))
    ends = np.flatnonzero(
        np.diff(shifts @ np.array(strides[2:]), append=np.iinfo(np.int64).min // 2) != 1
    )
    adjacent = ends[np.searchsorted(ends, numbers)] - numbers + 1
    return {
        f"{name}_sides": table(sides[::-1]),
        f"{name}_slots": table(np.column_stack([shifts[:, ::-1], numbers * 0, adjacent])),
        f"{name}_slot_count": len(shifts),
        f"{name}_channel": strides[1],
        f"{name}_span": span(shape, strides),
        f"{name}_ahead": ahead * strides[-1],
        f"{name}_offsets": len(shifts) * lanes,
        f"{name}_counts": len(shifts) * lanes,
    }


def slice_count(outputs: int, tile_bytes: int, groups: int, threads: int) -> int:
    """Every slice copies the input again, so there are as few as fit L2 and keep threads level."""
    fewest = ceil_div(outputs * tile_bytes, _SLICE_BYTES)
    for slices in itertools.count(fewest):
        tasks = slices * groups
        if slices >= outputs or ceil_div(tasks, threads) * threads <= 1.07 * tasks + 0.01:
            break
    return min(slices, outputs)


def pack(
    entries: Entries, slots: Slots, inputs: int, outputs: int, slices: int, lanes: int, size: int
) -> dict[str, Any]:
    """The tables that the kernels walk, and the scratch that they need; `size` is an element's."""
    count, channel_bytes = len(entries.order), max(len(slots.patch), 1) * lanes * size
    wanted = _ENTRIES_PER_VISIT * inputs * outputs // max(count, 1)
    block = max(
        _BLOCK_BYTES // channel_bytes, min(wanted, _LARGEST_BLOCK_BYTES // channel_bytes), 1
    )
    block = min(block if block < lanes else (block + lanes // 4) // lanes * lanes, inputs)
    blocks = ceil_div(inputs, block)

    # Slices are level in non-zeros, and in copying, which costs an output channel a few more.
    work = np.cumsum(np.bincount(entries.outputs, minlength=outputs) + 8)
    cuts = np.unique([0, *np.searchsorted(work, work[-1] * np.arange(1, slices) / slices), outputs])
    slice_of = np.repeat(np.arange(len(cuts) - 1), np.diff(cuts))
    place = slice_of[entries.outputs] * blocks + entries.inputs // block
    key = place * outputs + entries.outputs
    order = np.argsort(key, kind="stable")
    key, place = key[order], place[order]
    visit_ends = np.flatnonzero(np.diff(key, append=-1)) + 1
    visit_places, visit_outputs = np.divmod(key[visit_ends - 1], outputs)
    block_ends = np.flatnonzero(np.diff(visit_places, append=-1)) + 1
    block_places = visit_places[block_ends - 1]
    first_inputs = block_places % blocks * block
    slice_starts = np.arange(len(cuts)) * blocks
    first_entries = np.searchsorted(place, slice_starts)
    visits = np.stack([visit_outputs - cuts[visit_places // blocks], visit_ends], 1)
    offsets = (
        (entries.inputs % block * len(slots.patch) + slots.of_taps[entries.taps]) * lanes * size
    )
    channels = np.minimum(inputs - first_inputs, block)
    return {
        "slices": table(
            np.stack([cuts, np.searchsorted(block_places, slice_starts), first_entries], 1)
        ),
        "blocks": table(
            np.stack([first_inputs, channels, np.append(0, block_ends)[:-1], block_ends], 1)
        ),
        "visits": _int32(np.vstack([[0, 0], visits])),
        "offsets": _int32(offsets[order]),
        "order": _int32(entries.order[order]),
        "patches": block * len(slots.patch) * lanes,
        "held": int(np.diff(cuts).max()) * len(slots.tile) * lanes,
        "packed": int(np.diff(first_entries).max()),
    }


def _int32(numbers: Integers) -> torch.Tensor:
    if numbers.max(initial=0) >= 2**31:
        raise ValueError(
            "weight has too many non-zeros or taps in use for the pruned kernel's tables"
        )
    return torch.from_numpy(np.ascontiguousarray(numbers, np.int32))
