"""Reductions over a box for each position: pooling, its gradients, and growing a mask.

A box is any span of each axis, read from a table, which covers sliding and adaptive windows.
Gradients look back at the outputs that read an input, so nothing is added to memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from skimconv.backends.triton.maps import (
    Map,
    Numbers,
    as_channels,
    as_positions,
    dot,
    offsets,
    run,
    unravel,
    whole_vectors,
    widened,
    zero_sums,
)


class Boxes(NamedTuple):
    targets: Numbers  # the sizes of what is written
    sources: Numbers  # and of what is read
    spans: Numbers  # tables of (first, count) for each target
    steps: Numbers
    longest: Numbers
    cells: int  # their product
    RANK: tl.constexpr


@triton.jit
def _spans(boxes: Boxes, place: Numbers) -> Numbers:
    firsts, counts = (), ()
    for axis in tl.static_range(boxes.RANK):
        pair = boxes.spans[axis] + 2 * place[axis + 1].to(tl.int64)
        firsts = firsts + (tl.load(pair).to(place[0].dtype),)
        counts = counts + (tl.load(pair + 1).to(place[0].dtype),)
    return place[0], firsts, counts


@triton.jit
def _cell(boxes: Boxes, spans: Numbers, number: tl.tensor, valid: tl.tensor) -> Numbers:
    """The place of a box's cell, and whether it has that cell. A span may wrap round its axis."""
    sample, firsts, counts = spans
    within, source = unravel(number, boxes.longest[1:]), (sample,)
    for axis in tl.static_range(boxes.RANK):
        at = firsts[axis] + tl.cast(within[axis], sample.dtype) * boxes.steps[axis]
        source = source + (tl.where(at < boxes.sources[axis], at, at - boxes.sources[axis]),)
        valid = valid & (within[axis] < counts[axis])
    return source, valid


@triton.jit
def _tile(
    x: Map,
    boxes: Boxes,
    positions: tl.tensor,
    channels: tl.tensor,
    INDEX: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> Numbers:
    channels = whole_vectors(channels, x.VECTOR)
    tile, block = unravel(tl.program_id(0), (tl.cdiv(channels, CHANNELS),))
    number = as_positions(run(tile, POSITIONS, INDEX), x.PLANAR)
    channel = as_channels(run(block, CHANNELS, INDEX), x.PLANAR)
    return unravel(number, boxes.targets), channel, (number < positions) & (channel < channels)


@triton.jit
def _flat(place: Numbers, sizes: Numbers) -> tl.tensor:
    """The row-major index within a sample."""
    index = place[1]
    for axis in tl.static_range(1, len(sizes)):
        index = index * sizes[axis] + place[axis + 1]
    return index


@triton.jit
def _divided(value: tl.tensor, divisors: Numbers, place: Numbers, valid: tl.tensor) -> tl.tensor:
    """Rounded correctly, which `/` in float32 is not on NVIDIA's cards."""
    product = tl.load(divisors[0] + place[1], valid, 1)
    for axis in tl.static_range(1, len(divisors)):
        product *= tl.load(divisors[axis] + place[axis + 1], valid, 1)
    divisor = tl.broadcast_to(product.to(value.dtype), value.shape)
    return value / divisor if value.dtype == tl.float64 else tl.div_rn(value, divisor)


@triton.jit(do_not_specialize=["positions", "channels"])
def max_pool(
    x: Map,
    out: Map,
    indices: tl.tensor,
    boxes: Boxes,
    positions: tl.tensor,
    channels: tl.tensor,
    INDEX: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Of equal maxima the first wins; NaN beats all, and the last NaN wins. Empty boxes give -inf.

    `indices` has the strides of `out`, or is None.
    """
    place, channel, valid = _tile(x, boxes, positions, channels, INDEX, POSITIONS, CHANNELS)
    spans, winner = _spans(boxes, place), tl.full(valid.shape, -1, INDEX)
    best = zero_sums(x.start, valid.shape[0], valid.shape[1]) - float("inf")
    for number in range(boxes.cells):
        source, is_read = _cell(boxes, spans, number, valid)
        value = widened(tl.load(x.start + offsets(x, source, channel), is_read, 0))
        wins = is_read & ((value > best) | (value != value) | (winner < 0))
        best = tl.where(wins, value, best)
        winner = tl.where(wins, _flat(source, boxes.sources).to(INDEX), winner)
    at = offsets(out, place, channel)
    tl.store(out.start + at, best, valid)
    if indices is not None:
        tl.store(indices + at, winner, valid)


@triton.jit(do_not_specialize=["positions", "channels"])
def max_pool_gradient(
    x: Map,
    out: Map,
    indices: Map,
    boxes: Boxes,
    positions: tl.tensor,
    channels: tl.tensor,
    INDEX: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """`x` is the maxima's gradient, and the boxes hold each input's readers."""
    place, channel, valid = _tile(x, boxes, positions, channels, INDEX, POSITIONS, CHANNELS)
    spans, own = _spans(boxes, place), _flat(place, boxes.targets)
    total = zero_sums(x.start, valid.shape[0], valid.shape[1])
    for number in range(boxes.cells):
        source, is_read = _cell(boxes, spans, number, valid)
        winner = tl.load(indices.start + offsets(indices, source, channel), is_read, -1)
        value = widened(tl.load(x.start + offsets(x, source, channel), is_read, 0))
        total += tl.where(winner == own, value, 0)
    tl.store(out.start + offsets(out, place, channel), total, valid)


@triton.jit(do_not_specialize=["positions", "channels"])
def avg_pool(
    x: Map,
    out: Map,
    divisors: Numbers,
    boxes: Boxes,
    positions: tl.tensor,
    channels: tl.tensor,
    SPREADS: tl.constexpr,
    INDEX: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The sum over the target's divisor; or, for the gradient, each source `SPREADS` its share."""
    place, channel, valid = _tile(x, boxes, positions, channels, INDEX, POSITIONS, CHANNELS)
    spans, total = _spans(boxes, place), zero_sums(x.start, valid.shape[0], valid.shape[1])
    everywhere = place[0] >= 0
    for number in range(boxes.cells):
        source, is_cell = _cell(boxes, spans, number, everywhere)
        value = widened(tl.load(x.start + offsets(x, source, channel), valid & is_cell, 0))
        total += _divided(value, divisors, source, is_cell) if SPREADS else value
    if not SPREADS:
        total = _divided(total, divisors, place, everywhere)
    tl.store(out.start + offsets(out, place, channel), total, valid)


@triton.jit(do_not_specialize=["positions"])
def grow(
    flags: Map,
    grown: tl.tensor,
    boxes: Boxes,
    positions: tl.tensor,
    INDEX: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    """A position of the contiguous `grown` is set if any in its box is."""
    number = run(tl.program_id(0), POSITIONS, INDEX)
    spans, is_set = _spans(boxes, unravel(number, boxes.targets)), number < 0
    for cell in range(boxes.cells):
        source, is_read = _cell(boxes, spans, cell, number < positions)
        is_set |= tl.load(flags.start + dot(source, flags.strides), is_read, 0) != 0
    tl.store(grown + number, is_set, number < positions)
