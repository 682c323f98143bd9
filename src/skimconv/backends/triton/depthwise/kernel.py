"""Depthwise convolution of any rank, in either layout, with any multiplier.

    out[row, k] = bias[k] + sum over (i, tap) of x[row + tap, k // M * I + i] * weight[k, i, tap]

A layer has I = 1 inputs and M outputs in each group, and its input gradient the reverse. Each lane
owns a *strip* of rows along one axis. It loads the line under the strip once, and slides a run of
that axis's taps over it in registers: 23 loads for 64 products, with 8 taps. The phase is of
strips, and of such runs. Padding is zeros.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from skimconv.backends.triton.epilogue import Epilogue, biased, finish
from skimconv.backends.triton.maps import (
    Map,
    Numbers,
    PhaseArgument,
    as_channels,
    as_positions,
    dot,
    inside,
    offsets,
    part_of,
    run,
    source_of,
    unravel,
    whole_vectors,
    widened,
    zero_sums,
)


class Slide(NamedTuple):
    """Row `r` of a strip and tap `t` meet cell `r * STEP + t * REACH` of its line."""

    rows: int  # on the whole axis
    taps: int  # likewise
    gap: int  # the coordinates from cell to cell
    tap_stride: int  # of the weight
    AXIS: tl.constexpr
    ROWS: tl.constexpr
    TAPS: tl.constexpr
    LAST_TAPS: tl.constexpr  # of the last run
    STEP: tl.constexpr
    REACH: tl.constexpr
    FIRST: tl.constexpr  # the lowest cell
    CELLS: tl.constexpr


@triton.jit
def _stored_rows(flags: Map, slide: Slide, strip: Numbers, valid: tl.tensor) -> Numbers:
    """For each row of the strips, whether it exists and is active; and whether any is."""
    found, is_any = (), valid & False
    for row in tl.static_range(slide.ROWS):
        is_row = valid & (strip[slide.AXIS + 1] * slide.ROWS + row < slide.rows)
        if flags is not None:
            at = dot(strip, flags.strides) + row * (flags.strides[slide.AXIS + 1] // slide.ROWS)
            is_row &= tl.load(flags.start + at, is_row, 0) != 0
        found, is_any = found + (is_row,), is_any | is_row
    return found, True if flags is None else tl.max(is_any.to(tl.int32)) > 0


@triton.jit
def _load_line(
    x: Map,
    phase: PhaseArgument,
    slide: Slide,
    source: Numbers,
    channel: tl.tensor,
    valid: tl.tensor,
) -> Numbers:
    valid, start = inside(valid, source, phase.sizes, slide.AXIS), offsets(x, source, channel)
    stride, line = whole_vectors(x.strides[slide.AXIS + 1], x.VECTOR), ()
    for cell in tl.static_range(slide.FIRST, slide.FIRST + slide.CELLS):
        shift = tl.cast(slide.gap, start.dtype) * cell
        at = source[slide.AXIS + 1] + shift
        is_read = valid & (at >= 0) & (at < phase.sizes[slide.AXIS])
        line = line + (widened(tl.load(x.start + (start + shift * stride), is_read, 0)),)
    return line


@triton.jit
def _weights_of(slide: Slide, tap: Numbers, T: tl.constexpr, channels: tl.tensor) -> tl.tensor:
    """How many tap `T` of a run has: one for each channel, or none beyond the kernel's end."""
    if slide.LAST_TAPS <= T:
        channels = tl.where(tap[slide.AXIS + 1] * slide.TAPS + T < slide.taps, channels, 0)
    return channels


@triton.jit
def _copies(tile: tl.tensor, COUNT: tl.constexpr) -> Numbers:
    """The interpreter of Triton 3.6 cannot multiply a tuple."""
    found = ()
    for _ in tl.static_range(COUNT):
        found = found + (tile,)
    return found


@triton.jit
def _row_stride(out: Map, slide: Slide) -> tl.tensor:
    """The map is of strips."""
    return whole_vectors(out.strides[slide.AXIS + 1] // slide.ROWS, out.VECTOR)


@triton.jit(do_not_specialize=["strips", "channels", "taps"])
def depthwise(
    x: Map,
    weight: Map,
    out: Map,
    flags: Map,
    epilogue: Epilogue,
    phase: PhaseArgument,
    slide: Slide,
    strips: tl.tensor,
    channels: tl.tensor,
    taps: tl.tensor,
    inputs: tl.tensor,
    multiplier: tl.tensor,
    INDEX: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """`weight` is a map whose samples are a group's inputs, and `taps` counts them too."""
    channels = whole_vectors(channels, out.VECTOR)
    tile, block = unravel(tl.program_id(0), (tl.cdiv(channels, CHANNELS),))
    number = as_positions(run(tile, POSITIONS, INDEX), x.PLANAR)
    k, strip = as_channels(run(block, CHANNELS, INDEX), x.PLANAR), unravel(number, phase.rows)
    stored, is_needed = _stored_rows(flags, slide, strip, number < strips)
    if is_needed:
        valid = (number < strips) & (k < channels)
        zero = biased(
            zero_sums(x.start, valid.shape[0], valid.shape[1]), epilogue.bias, k, k < channels
        )
        sums, tap_stride = _copies(zero, slide.ROWS), whole_vectors(slide.tap_stride, weight.VECTOR)
        for step in range(taps):
            tap = unravel(tl.cast(step, INDEX), phase.taps)
            channel = k if x.VECTOR > 1 else k // multiplier * inputs + tap[0]
            line = _load_line(x, phase, slide, source_of(phase, strip, tap[1:]), channel, valid)
            first = whole_vectors(dot(tap, weight.strides), weight.VECTOR) + k * weight.channel
            for t in tl.static_range(slide.TAPS):
                is_weight = k < _weights_of(slide, tap, t, channels)
                factor = widened(tl.load(weight.start + (first + t * tap_stride), is_weight, 0))
                added = ()
                for row in tl.static_range(slide.ROWS):
                    met = line[row * slide.STEP + t * slide.REACH - slide.FIRST]
                    total = sums[row] + met * factor
                    if t >= slide.LAST_TAPS:  # a weight of 0 would let in a NaN beyond the window
                        total = tl.where(is_weight, total, sums[row])
                    added = added + (total,)
                sums = added
        at, stride = offsets(out, strip, k), _row_stride(out, slide)
        for row in tl.static_range(slide.ROWS):
            finish(sums[row], epilogue, out.start, at, stored[row] & (k < channels))
            at += stride


@triton.jit(do_not_specialize=["strips", "channels", "taps", "parts", "part_stride"])
def depthwise_gradient(
    x: Map,
    grad: Map,
    partial: Map,
    flags: Map,
    phase: PhaseArgument,
    slide: Slide,
    strips: tl.tensor,
    channels: tl.tensor,
    taps: tl.tensor,
    inputs: tl.tensor,
    multiplier: tl.tensor,
    parts: tl.tensor,
    part_stride: tl.tensor,
    INDEX: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Of the weight, in `parts` to add up. Programs that share their operands are neighbours."""
    channels = whole_vectors(channels, grad.VECTOR)
    sizes = tl.cdiv(channels, CHANNELS), taps
    part, block, step = unravel(tl.cast(tl.program_id(0), INDEX), sizes)
    k, tap = as_channels(run(block, CHANNELS, INDEX), x.PLANAR), unravel(step, phase.taps)
    channel = k if x.VECTOR > 1 else k // multiplier * inputs + tap[0]
    zero = (
        zero_sums(x.start, CHANNELS, POSITIONS)
        if x.PLANAR
        else zero_sums(x.start, POSITIONS, CHANNELS)
    )
    sums, stride = (zero,) * slide.TAPS, _row_stride(grad, slide)
    first, stop = part_of(tl.cdiv(strips, POSITIONS), part, parts)
    for tile in range(first, stop):
        number = as_positions(run(tile, POSITIONS, INDEX), x.PLANAR)
        strip = unravel(number, phase.rows)
        stored, is_needed = _stored_rows(flags, slide, strip, number < strips)
        if is_needed:
            valid = (number < strips) & (k < channels)
            line = _load_line(x, phase, slide, source_of(phase, strip, tap[1:]), channel, valid)
            at = offsets(grad, strip, k)
            for row in tl.static_range(slide.ROWS):
                arriving = widened(tl.load(grad.start + at, stored[row] & (k < channels), 0))
                at += stride
                added = ()
                for t in tl.static_range(slide.TAPS):
                    met = line[row * slide.STEP + t * slide.REACH - slide.FIRST]
                    added = added + (sums[t] + met * arriving,)
                sums = added

    at = part.to(tl.int64) * part_stride + dot(tap, partial.strides) + k * partial.channel
    for t in tl.static_range(slide.TAPS):
        total = tl.sum(sums[t], 1 if x.PLANAR else 0, keep_dims=True)
        is_weight = k < _weights_of(slide, tap, t, channels)
        tl.store(partial.start + (at + t * slide.tap_stride), total, is_weight)
