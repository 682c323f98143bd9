"""Convolution with a pruned weight: only the products that exist, without the matrix units.

    out[row, k] = bias[k] + sum over the entries e of k of x[row + tap[e], channel[e]] * values[e]

A tile is some entries by some rows, so threads run along the rows, as a planar map's memory does.
Padding is zeros.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from skimconv.backends.triton.epilogue import Epilogue, biased, finish
from skimconv.backends.triton.maps import (
    Map,
    PhaseArgument,
    listed_rows,
    load_taps,
    offsets,
    part_of,
    row_count,
    run,
    unravel,
    widened,
    zero_sums,
)


class Entries(NamedTuple):
    """A pattern's values that a phase uses, ascending by output channel."""

    starts: tl.tensor  # of each output channel, and the last one's end
    numbers: tl.tensor  # among the values
    outputs: tl.tensor
    inputs: tl.tensor
    taps: tl.tensor


@triton.jit(do_not_specialize=["total", "outputs"])
def pruned(
    x: Map,
    values: tl.tensor,
    entries: Entries,
    out: Map,
    epilogue: Epilogue,
    phase: PhaseArgument,
    listed: tl.tensor,
    counted: tl.tensor,
    total: tl.tensor,
    outputs: tl.tensor,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    count = row_count(counted, total, INDEX)
    for tile in range(tl.program_id(0), tl.cdiv(count, ROWS) * outputs, tl.num_programs(0)):
        index, k = run(tile // outputs, ROWS, INDEX)[None, :], tl.cast(tile % outputs, INDEX)
        place = unravel(listed_rows(listed, index, count), phase.rows)
        sums, stop = zero_sums(x.start, ENTRIES, ROWS), tl.load(entries.starts + k + 1)
        for first in range(tl.load(entries.starts + k), stop, ENTRIES):
            entry = first + tl.arange(0, ENTRIES)[:, None]
            exists = entry < stop
            tap = tl.load(entries.taps + entry, exists, 0).to(INDEX)
            channel = tl.load(entries.inputs + entry, exists, 0).to(INDEX)
            factor = tl.load(values + tl.load(entries.numbers + entry, exists, 0), exists, 0)
            sums += widened(load_taps(x, phase, place, tap, channel, exists)) * widened(factor)
        result = biased(tl.sum(sums, 0, keep_dims=True), epilogue.bias, k, True)
        finish(result, epilogue, out.start, offsets(out, place, k), index < count)


@triton.jit(do_not_specialize=["total", "entry_count", "value_count", "parts"])
def pruned_gradient(
    x: Map,
    grad: Map,
    entries: Entries,
    partial: tl.tensor,
    phase: PhaseArgument,
    listed: tl.tensor,
    counted: tl.tensor,
    total: tl.tensor,
    entry_count: tl.tensor,
    value_count: tl.tensor,
    parts: tl.tensor,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """Of the values, as `partial` [parts, values] to add up."""
    part, block = unravel(tl.program_id(0), (tl.cdiv(entry_count, ENTRIES),))
    entry = run(block, ENTRIES, tl.int64)[:, None]
    exists, count = entry < entry_count, row_count(counted, total, INDEX)
    k = tl.load(entries.outputs + entry, exists, 0).to(INDEX)
    tap = tl.load(entries.taps + entry, exists, 0).to(INDEX)
    channel = tl.load(entries.inputs + entry, exists, 0).to(INDEX)
    sums = zero_sums(x.start, ENTRIES, ROWS)
    first, stop = part_of(tl.cdiv(count, ROWS), part, parts)
    for step in range(first, stop):
        index = run(step, ROWS, INDEX)[None, :]
        place, valid = (
            unravel(listed_rows(listed, index, count), phase.rows),
            exists & (index < count),
        )
        arriving = tl.load(grad.start + offsets(grad, place, k), valid, 0)
        sums += widened(load_taps(x, phase, place, tap, channel, valid)) * widened(arriving)
    at = part.to(tl.int64) * value_count + tl.load(entries.numbers + entry, exists, 0)
    tl.store(partial + at, tl.sum(sums, 1, keep_dims=True), exists)
