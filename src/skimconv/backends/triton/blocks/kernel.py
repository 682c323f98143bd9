"""Copies between boxes of a tensor and a stack of them. A *cell* is a position of the stack.

`corners` is contiguous int64 [blocks, 1 + rank]. For a scatter the cells are sorted by the pixel
that they land on, so that one lane takes all of a pixel's, in order, and stores once.
"""

import triton
import triton.language as tl

from skimconv.backends.triton.maps import (
    Map,
    Numbers,
    as_channels,
    as_positions,
    offsets,
    run,
    unravel,
    whole_vectors,
    widened,
)


@triton.jit
def _landing(corners: tl.tensor, cell: Numbers, sizes: Numbers, valid: tl.tensor) -> Numbers:
    """The place in the tensor, and whether it is one. `sizes` begins with the batch."""
    corner, place, is_inside = corners + cell[0] * len(sizes), (), valid
    for axis in tl.static_range(len(sizes)):
        at = tl.load(corner + axis, valid, 0)
        if axis > 0:
            at += cell[axis]
        place, is_inside = place + (at,), is_inside & (at >= 0) & (at < sizes[axis])
    return place, is_inside


@triton.jit
def _tile(x: Map, channels: tl.tensor, POSITIONS: tl.constexpr, CHANNELS: tl.constexpr) -> Numbers:
    channels = whole_vectors(channels, x.VECTOR)
    tile, block = unravel(tl.program_id(0), (tl.cdiv(channels, CHANNELS),))
    channel = as_channels(run(block, CHANNELS, tl.int64), x.PLANAR)
    return as_positions(run(tile, POSITIONS, tl.int64), x.PLANAR), channel, channel < channels


@triton.jit(do_not_specialize=["cells", "channels"])
def gather_blocks(
    x: Map,
    stack: Map,
    corners: tl.tensor,
    sizes: Numbers,
    extents: Numbers,
    cells: tl.tensor,
    channels: tl.tensor,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    number, channel, is_channel = _tile(x, channels, POSITIONS, CHANNELS)
    cell = unravel(number, extents)
    place, is_inside = _landing(corners, cell, sizes, number < cells)
    value = tl.load(x.start + offsets(x, place, channel), is_inside & is_channel, 0)
    tl.store(stack.start + offsets(stack, cell, channel), value, (number < cells) & is_channel)


@triton.jit(do_not_specialize=["cells"])
def number_pixels(
    pixels: tl.tensor,
    corners: tl.tensor,
    sizes: Numbers,
    extents: Numbers,
    cells: tl.tensor,
    POSITIONS: tl.constexpr,
) -> None:
    """The row-major number of the pixel that each cell lands on, or -1."""
    number = run(tl.program_id(0), POSITIONS, tl.int64)
    place, is_inside = _landing(corners, unravel(number, extents), sizes, number < cells)
    pixel = place[0]
    for axis in tl.static_range(1, len(sizes)):
        pixel = pixel * sizes[axis] + place[axis]
    tl.store(pixels + number, tl.where(is_inside, pixel, -1), number < cells)


@triton.jit(do_not_specialize=["cells", "channels"])
def scatter_blocks(
    stack: Map,
    base: Map,
    pixels: tl.tensor,
    order: tl.tensor,
    sizes: Numbers,
    extents: Numbers,
    cells: tl.tensor,
    channels: tl.tensor,
    ADDS: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """`pixels` ascend, and `order` has their cells."""
    index, channel, is_channel = _tile(base, channels, POSITIONS, CHANNELS)
    pixel = tl.load(pixels + index, index < cells, -1)
    previous = tl.load(pixels + index - 1, (index > 0) & (index < cells), -1)
    is_pending = (pixel >= 0) & (pixel != previous)
    target = base.start + offsets(base, unravel(pixel, sizes[1:]), channel)
    valid = is_pending & is_channel
    total = widened(tl.load(target, valid & ADDS, 0))
    while tl.max(is_pending.to(tl.int32)) > 0:
        cell = unravel(tl.load(order + index, is_pending, 0), extents)
        value = tl.load(stack.start + offsets(stack, cell, channel), is_pending & is_channel, 0)
        total = tl.where(is_pending, total + widened(value) if ADDS else widened(value), total)
        index += 1
        is_pending &= tl.load(pixels + index, is_pending & (index < cells), -1) == pixel
    tl.store(target, total, valid)
