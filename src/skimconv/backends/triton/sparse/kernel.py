"""Convolution of sparse input as implicit matrix products, and with a pruned weight.

    out[target, k] = bias[k] + sum over (tap, c) of x[table[target, tap], c] * weight[k, tap, c]

A tile of targets goes through only the taps that one of them has, and is stored once.
"""

import triton
import triton.language as tl

from skimconv.backends.triton.epilogue import biased
from skimconv.backends.triton.maps import part_of, run, unravel, whole_vectors, widened, zero_sums
from skimconv.backends.triton.products import multiply_add
from skimconv.backends.triton.pruned.kernel import Entries
from skimconv.backends.triton.sparse.neighbour_kernels import (
    Neighbours,
    listed,
    sources_of,
    tile_rows,
)


@triton.jit(do_not_specialize=["targets", "groups", "inputs", "outputs"])
def sparse_conv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    neighbours: Neighbours,
    targets: tl.tensor,
    groups: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    VECTOR: tl.constexpr,
    PRECISION: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`inputs` and `outputs` are of one group, and `VECTOR` divides both."""
    inputs, outputs = whole_vectors(inputs, VECTOR), whole_vectors(outputs, VECTOR)
    tile, group, panel = unravel(tl.program_id(0), (groups, tl.cdiv(outputs, OUTPUTS)))
    row, is_row = tile_rows(neighbours, tile, targets)
    output, steps = run(panel, OUTPUTS, tl.int64)[None, :], tl.cdiv(inputs, STEP)
    k, sums = group * outputs + output, zero_sums(x, neighbours.ROWS, OUTPUTS)
    for step in range(tl.load(neighbours.counts + tile) * steps):
        tap, c = (
            listed(neighbours, tile, neighbours.taps, step // steps),
            run(step % steps, STEP, tl.int32),
        )
        source = sources_of(neighbours, row, tap, is_row)
        is_read = (source >= 0) & (c < inputs)[None, :]
        patch = tl.load(x + (source * groups + group) * inputs + c[None, :], is_read, 0)
        is_weight = (c < inputs)[:, None] & (output < outputs)
        matrix = tl.load(weight + (k * neighbours.taps + tap) * inputs + c[:, None], is_weight, 0)
        sums = multiply_add(patch, matrix, sums, PRECISION)
    sums = biased(sums, bias, k, output < outputs)
    tl.store(out + row * (groups * outputs) + k, sums, is_row & (output < outputs))


@triton.jit(do_not_specialize=["targets", "groups", "inputs", "outputs", "parts"])
def sparse_weight_gradient(
    x: tl.tensor,
    grad: tl.tensor,
    partial: tl.tensor,
    neighbours: Neighbours,
    targets: tl.tensor,
    groups: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    parts: tl.tensor,
    VECTOR: tl.constexpr,
    PRECISION: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """As `partial` [parts, K, taps, inputs] to add up, in square tiles of a tap's matrix."""
    inputs, outputs = whole_vectors(inputs, VECTOR), whole_vectors(outputs, VECTOR)
    sizes = neighbours.taps, groups, tl.cdiv(outputs, OUTPUTS), tl.cdiv(inputs, OUTPUTS)
    part, tap, group, panel, strip = unravel(tl.program_id(0), sizes)
    output, c = run(panel, OUTPUTS, tl.int64), run(strip, OUTPUTS, tl.int64)[None, :]
    k, sums = group * outputs + output, zero_sums(x, OUTPUTS, OUTPUTS)
    first, stop = part_of(tl.load(neighbours.counts + tap), part, parts)
    for number in range(first, stop):
        tile = listed(neighbours, tap, tl.cdiv(targets, neighbours.ROWS), number)
        row, is_row = tile_rows(neighbours, tile, targets)
        source = sources_of(neighbours, row, tap, is_row)
        patch = tl.load(x + (source * groups + group) * inputs + c, (source >= 0) & (c < inputs), 0)
        is_given = (source >= 0) & (output < outputs)[None, :]
        arriving = tl.load(grad + row * (groups * outputs) + k[None, :], is_given, 0)
        sums = multiply_add(tl.trans(arriving), patch, sums, PRECISION)
    line = (part.to(tl.int64) * groups * outputs + k[:, None]) * neighbours.taps + tap
    tl.store(partial + line * inputs + c, sums, (output < outputs)[:, None] & (c < inputs))


@triton.jit(do_not_specialize=["targets", "inputs", "outputs"])
def sparse_pruned(
    x: tl.tensor,
    values: tl.tensor,
    entries: Entries,
    bias: tl.tensor,
    out: tl.tensor,
    neighbours: Neighbours,
    targets: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    ENTRIES: tl.constexpr,
) -> None:
    tile, k = unravel(tl.program_id(0), (outputs,))
    row, is_row = tile_rows(neighbours, tile, targets)
    sums, stop = zero_sums(x, neighbours.ROWS, ENTRIES), tl.load(entries.starts + k + 1)
    for first in range(tl.load(entries.starts + k), stop, ENTRIES):
        entry = first + tl.arange(0, ENTRIES)[None, :]
        exists = entry < stop
        source = sources_of(
            neighbours, row, tl.load(entries.taps + entry, exists, 0), is_row & exists
        )
        met = tl.load(
            x + source * inputs + tl.load(entries.inputs + entry, exists, 0), source >= 0, 0
        )
        factor = tl.load(values + tl.load(entries.numbers + entry, exists, 0), exists, 0)
        sums += widened(met) * widened(factor)
    tl.store(
        out + row * outputs + k, biased(tl.sum(sums, 1, keep_dims=True), bias, k, True), is_row
    )


@triton.jit(do_not_specialize=["targets", "inputs", "outputs", "entry_count", "parts"])
def sparse_pruned_gradient(
    x: tl.tensor,
    grad: tl.tensor,
    entries: tl.tensor,
    partial: tl.tensor,
    neighbours: Neighbours,
    targets: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    entry_count: tl.tensor,
    parts: tl.tensor,
    ENTRIES: tl.constexpr,
) -> None:
    """Of the values, as `partial` to add up. `entries` are rows of outputs, inputs and taps."""
    part, block = unravel(tl.program_id(0), (tl.cdiv(entry_count, ENTRIES),))
    entry = run(block, ENTRIES, tl.int64)[None, :]
    exists = entry < entry_count
    k, c = tl.load(entries + entry, exists, 0), tl.load(entries + entry_count + entry, exists, 0)
    tap = tl.load(entries + entry_count + entry_count + entry, exists, 0)
    sums = zero_sums(x, neighbours.ROWS, ENTRIES)
    first, stop = part_of(tl.cdiv(targets, neighbours.ROWS), part, parts)
    for tile in range(first, stop):
        row, is_row = tile_rows(neighbours, tile, targets)
        source = sources_of(neighbours, row, tap, is_row & exists)
        met = widened(tl.load(x + source * inputs + c, source >= 0, 0))
        sums += met * widened(tl.load(grad + row * outputs + k, source >= 0, 0))
    at = part.to(tl.int64) * entry_count + entry
    tl.store(partial + at, tl.sum(sums, 0, keep_dims=True), exists)


@triton.jit(do_not_specialize=["targets"])
def sparse_depthwise(
    x: tl.tensor,
    weight: tl.tensor,
    winners: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    neighbours: Neighbours,
    targets: tl.tensor,
    channels: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """out[target, c] = bias[c] + sum over taps of x[source, c] * weight[tap, c].

    Without a weight it is a plain sum. With `winners` it is a maximum's gradient: a source counts
    where its winner is the target.
    """
    tile, block = unravel(tl.program_id(0), (tl.cdiv(channels, CHANNELS),))
    row, is_row = tile_rows(neighbours, tile, targets)
    c, sums = run(block, CHANNELS, tl.int64)[None, :], zero_sums(x, neighbours.ROWS, CHANNELS)
    for number in range(tl.load(neighbours.counts + tile)):
        tap = listed(neighbours, tile, neighbours.taps, number).to(tl.int64)
        source = sources_of(neighbours, row, tap, is_row)
        at, is_read = source * channels + c, (source >= 0) & (c < channels)
        value = widened(tl.load(x + at, is_read, 0))
        if weight is not None:
            value *= widened(tl.load(weight + tap * channels + c, c < channels, 0))
        if winners is not None:
            value = tl.where(tl.load(winners + at, is_read, -1) == row, value, 0)
        sums += value
    tl.store(out + row * channels + c, biased(sums, bias, c, c < channels), is_row & (c < channels))


@triton.jit(do_not_specialize=["targets", "parts"])
def sparse_depthwise_gradient(
    x: tl.tensor,
    grad: tl.tensor,
    partial: tl.tensor,
    neighbours: Neighbours,
    targets: tl.tensor,
    channels: tl.tensor,
    parts: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """Of the weight, as `partial` [parts, taps, channels] to add up."""
    part, tap, block = unravel(tl.program_id(0), (neighbours.taps, tl.cdiv(channels, CHANNELS)))
    c, sums = run(block, CHANNELS, tl.int64)[None, :], zero_sums(x, neighbours.ROWS, CHANNELS)
    first, stop = part_of(tl.load(neighbours.counts + tap), part, parts)
    for number in range(first, stop):
        tile = listed(neighbours, tap, tl.cdiv(targets, neighbours.ROWS), number)
        row, is_row = tile_rows(neighbours, tile, targets)
        source = sources_of(neighbours, row, tap, is_row)
        is_read = (source >= 0) & (c < channels)
        met = widened(tl.load(x + source * channels + c, is_read, 0))
        sums += met * widened(tl.load(grad + row * channels + c, is_read, 0))
    at = (part.to(tl.int64) * neighbours.taps + tap) * channels + c
    tl.store(partial + at, tl.sum(sums, 0, keep_dims=True), c < channels)


@triton.jit(do_not_specialize=["targets"])
def sparse_max(
    x: tl.tensor,
    out: tl.tensor,
    winners: tl.tensor,
    neighbours: Neighbours,
    targets: tl.tensor,
    channels: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """The first of equal maxima or of NaNs wins. A target without sources gets 0 and -1."""
    tile, block = unravel(tl.program_id(0), (tl.cdiv(channels, CHANNELS),))
    row, is_row = tile_rows(neighbours, tile, targets)
    c, best = run(block, CHANNELS, tl.int64)[None, :], zero_sums(x, neighbours.ROWS, CHANNELS)
    winner = tl.full(best.shape, -1, tl.int32)
    for number in range(tl.load(neighbours.counts + tile)):
        tap = listed(neighbours, tile, neighbours.taps, number)
        source = sources_of(neighbours, row, tap, is_row)
        is_read = (source >= 0) & (c < channels)
        value = widened(tl.load(x + source * channels + c, is_read, 0))
        wins = is_read & ((winner < 0) | (~(value <= best) & (best == best)))
        best, winner = tl.where(wins, value, best), tl.where(wins, source.to(tl.int32), winner)
    tl.store(out + row * channels + c, best, is_row & (c < channels))
    tl.store(winners + row * channels + c, winner, is_row & (c < channels))
