"""Per-channel work over a neighbour map: depthwise convolution, pooling and their gradients."""

import triton
import triton.language as tl

from skimconv.backends.triton.kernels.epilogue import biased
from skimconv.backends.triton.kernels.maps import part_of, run, unravel, widened, zero_sums
from skimconv.backends.triton.kernels.sites import Neighbours, listed, sources_of, tile_rows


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
