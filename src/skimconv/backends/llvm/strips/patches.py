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

_SLOTS_AT_ONCE = 1 << 12  # whose arrays stay in cache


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


def _moves(phase: Phase, x: Strips, out: Strips, strips: Integers) -> tuple[Integers, ...]:
    """For consecutive strips: each move's slot, counted through all, its vector and its picks."""
    shifts, lanes = patch_of(phase, out.tile).shifts, x.lanes
    pixels = np.repeat(out.corners(strips), len(shifts), 2)
    for axis, leg in enumerate(phase.legs, 1):
        pixels[axis] = pixels[axis] * leg.step + leg.origin + shifts[:, axis - 1, None]
    strip, position, lane = x.places(pixels)
    vectors = np.where(x.holds(pixels), strip * x.positions + position, -1).reshape(-1, lanes)
    ordered = np.sort(vectors)
    slots, ranks = np.nonzero(np.diff(ordered, prepend=-1))
    own = ordered[slots, ranks]
    picks = np.where(vectors[slots] == own[:, None], lane.reshape(-1, lanes)[slots], -1)
    return slots + strips[0] * len(shifts), own, picks.astype(np.int8)


@functools.lru_cache(maxsize=1024)
def move_count(phase: Phase, x: Strips, out: Strips) -> int:
    """Of a typical strip."""
    return len(_moves(phase, x, out, np.array([out.count // 2]))[0])


@functools.lru_cache(maxsize=16)
def describe_moves(phase: Phase, x: Strips, out: Strips, words: int) -> dict[str, Any]:
    """For an input of so many `words`."""
    each = slot_count(phase, out.tile)
    chunks = np.array_split(
        np.arange(out.count), min(out.count * each // _SLOTS_AT_ONCE + 1, out.count)
    )
    slots, vectors, picks = map(
        np.concatenate, zip(*(_moves(phase, x, out, n) for n in chunks), strict=True)
    )
    strip, position = np.divmod(vectors, x.positions)
    every_slot = np.arange(out.count * each + 1)
    return {
        "first_moves": table(np.searchsorted(slots, every_slot)),
        "moves": table((strip * words * x.positions + position) * x.lanes),
        "picks": torch.from_numpy(picks),
    }
