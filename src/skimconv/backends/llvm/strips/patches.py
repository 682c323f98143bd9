"""The input pixels that a tile meets, and the moves that bring them from strips to its slots."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from skimconv.backends.llvm.pruned.blocking import grid, side
from skimconv.core.strips import Strips
from skimconv.geometry import Phase
from skimconv.geometry.pooling import Integers
from skimconv.jit.tables import table


class Patch(NamedTuple):
    shifts: Integers  # [slot, axis], from the first tap of the tile's corner
    of_positions: tuple[int, ...]  # the slot of each, at the first tap
    of_taps: Integers  # likewise, at the first position


def slot_count(phase: Phase, tile: tuple[int, ...]) -> int:
    return math.prod(
        min((extent - 1) * leg.step + (len(leg.taps) - 1) * leg.reach + 1, extent * len(leg.taps))
        for leg, extent in zip(phase.legs, tile[1:], strict=True)
    )


@functools.lru_cache(maxsize=64)
def patch_of(phase: Phase, tile: tuple[int, ...]) -> Patch:
    shifts, positions, taps = zip(*map(side, phase.legs, tile[1:]), strict=True)
    pitches = np.cumprod([1, *(len(each) for each in shifts[:0:-1])])[::-1]
    return Patch(
        grid([*shifts]), (*(grid([*positions]) @ pitches).tolist(),), grid([*taps]) @ pitches
    )


@functools.lru_cache(maxsize=16)
def moves(phase: Phase, x: Strips, out: Strips, words: int) -> dict[str, Any]:
    """The tables that make patches, for an input of so many `words`."""
    shifts, lanes, corners = patch_of(phase, out.tile).shifts, x.lanes, out.corners()
    pixels = np.repeat(corners, len(shifts), 2)
    for axis, leg in enumerate(phase.legs, 1):
        pixels[axis] = pixels[axis] * leg.step + leg.origin + shifts[:, axis - 1, None]
    strip, position, lane = x.places(pixels)
    is_met = x.holds(pixels).reshape(-1, lanes)
    sources = ((strip * words * x.positions + position) * lanes).reshape(-1, lanes)
    # Lanes that meet nothing join another's move, so that each slot has at least one.
    sources = np.where(is_met, sources, (sources * is_met).max(1, keepdims=True))
    ordered = np.sort(sources)
    slots, ranks = np.nonzero(np.diff(ordered, prepend=-1))
    offsets = ordered[slots, ranks]
    is_taken = is_met[slots] & (sources[slots] == offsets[:, None])
    picks = np.where(is_taken, lane.reshape(-1, lanes)[slots], -1)
    return {
        "first_moves": table(np.searchsorted(slots, np.arange(out.count + 1) * len(shifts))),
        "moves": table(np.stack([offsets, slots % len(shifts) * lanes, ranks == 0], 1)),
        "picks": torch.from_numpy(picks.astype(np.int8)),
    }
