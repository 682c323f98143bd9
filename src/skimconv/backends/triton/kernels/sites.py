"""Reads a neighbour map. Features are contiguous [rows, channels]."""

from typing import NamedTuple

import triton
import triton.language as tl

from skimconv.backends.triton.kernels.maps import Numbers, run


class Neighbours(NamedTuple):
    table: tl.tensor  # int32 [targets, taps]: the source's row, or -1
    order: tl.tensor  # of the targets, which tiles take in turn
    lists: tl.tensor  # the taps of each tile; for a weight gradient, the tiles of each tap
    counts: tl.tensor  # of each list
    taps: int
    ROWS: tl.constexpr  # in a tile


@triton.jit
def tile_rows(neighbours: Neighbours, tile: tl.tensor, targets: tl.tensor) -> Numbers:
    """The targets of a tile as a column, and which of them exist."""
    index = run(tile, neighbours.ROWS, tl.int64)[:, None]
    return tl.load(neighbours.order + index, index < targets, 0), index < targets


@triton.jit
def listed(neighbours: Neighbours, owner: tl.tensor, pitch: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Entry `n` of a list."""
    return tl.load(neighbours.lists + (tl.cast(owner, tl.int64) * pitch + n))


@triton.jit
def sources_of(
    neighbours: Neighbours, row: tl.tensor, tap: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    return tl.load(neighbours.table + (row * neighbours.taps + tap), valid, -1).to(tl.int64)
