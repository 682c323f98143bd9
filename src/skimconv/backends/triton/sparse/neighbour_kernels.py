"""Builds a neighbour map: for each target site and tap, the source's row or -1.

Sources are found by bisecting their sorted keys. Targets are then sorted by a signature of the taps
that they have, so that a tile of them can leave out every tap that none of its rows has.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from skimconv.backends.triton.maps import Numbers, run, unravel


class Axes(NamedTuple):
    """The fields of `geometry.Axis`, and the direction."""

    input: Numbers
    output: Numbers
    kernel: Numbers
    stride: Numbers
    dilation: Numbers
    before: Numbers
    TRANSPOSED: tl.constexpr


@triton.jit
def _source_key(axes: Axes, place: Numbers, tap: Numbers, valid: tl.tensor) -> Numbers:
    key = place[0]
    for axis in tl.static_range(len(axes.input)):
        shift = tap[axis] * axes.dilation[axis] - axes.before[axis]
        if axes.TRANSPOSED:
            at = (place[axis + 1] - shift) // axes.stride[axis]
            valid = valid & (at * axes.stride[axis] + shift == place[axis + 1])
        else:
            at = place[axis + 1] * axes.stride[axis] + shift
        key, valid = key * axes.input[axis] + at, valid & (at >= 0) & (at < axes.input[axis])
    return key, valid


@triton.jit(do_not_specialize=["targets", "sources", "taps", "halvings"])
def find_neighbours(
    target_keys: tl.tensor,
    source_keys: tl.tensor,
    source_rows: tl.tensor,
    kernel_taps: tl.tensor,
    table: tl.tensor,
    signatures: tl.tensor,
    axes: Axes,
    targets: tl.tensor,
    sources: tl.tensor,
    taps: tl.tensor,
    halvings: tl.tensor,
    ROWS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """`source_keys` ascend. `source_rows` and `kernel_taps` are None where they would count up."""
    row = run(tl.program_id(0), ROWS, tl.int64)[:, None]
    place = unravel(tl.load(target_keys + row, row < targets, 0), axes.output)
    signature = tl.full((ROWS, 1), 0, tl.int64)
    for block in range(tl.cdiv(taps, TAPS)):
        tap = run(block, TAPS, tl.int64)[None, :]
        flat = tap if kernel_taps is None else tl.load(kernel_taps + tap, tap < taps, 0)
        is_entry = (row < targets) & (tap < taps)
        key, valid = _source_key(axes, place, unravel(flat, axes.kernel[1:]), is_entry)
        found = tl.full((ROWS, TAPS), 0, tl.int32)  # the last source whose key is not greater
        valid &= found < sources  # the interpreter cannot broadcast a comparison of scalars
        for halving in range(halvings):
            probe = found + (1 << (halvings - 1 - halving))
            is_probed = valid & (probe < sources)
            is_reached = is_probed & (tl.load(source_keys + probe, is_probed, 0) <= key)
            found = tl.where(is_reached, probe, found)
        valid &= tl.load(source_keys + found, valid, 0) == key
        if source_rows is not None:
            found = tl.load(source_rows + found, valid, 0).to(tl.int32)
        tl.store(table + row * taps + tap, tl.where(valid, found, -1), is_entry)
        bit = tap * 62 // tl.maximum(taps, 62)  # of many taps, neighbours share one
        signature += tl.sum(valid.to(tl.int64) << bit, 1, keep_dims=True)
    tl.store(signatures + row, signature, row < targets)


@triton.jit(do_not_specialize=["targets", "taps"])
def list_taps(
    table: tl.tensor,
    order: tl.tensor,
    used: tl.tensor,
    used_counts: tl.tensor,
    is_used: tl.tensor,
    targets: tl.tensor,
    taps: tl.tensor,
    ROWS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """The taps of each tile of the ordered rows, as lists and as flags, both [tiles, taps]."""
    tile = tl.program_id(0).to(tl.int64)
    index = run(tile, ROWS, tl.int64)[:, None]
    row, count = tl.load(order + index, index < targets, 0), tl.full((), 0, tl.int32)
    for block in range(tl.cdiv(taps, TAPS)):
        tap = run(block, TAPS, tl.int32)
        is_entry = (index < targets) & (tap < taps)[None, :]
        has = tl.max(tl.load(table + row * taps + tap[None, :], is_entry, -1), 0) >= 0
        tl.store(is_used + tile * taps + tap, has, tap < taps)
        tl.store(used + tile * taps + (count - 1 + tl.cumsum(has.to(tl.int32), 0)), tap, has)
        count += tl.sum(has.to(tl.int32))
    tl.store(used_counts + tile, count)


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
