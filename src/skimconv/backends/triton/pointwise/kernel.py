"""Work on each pixel by itself, for all pixels or for a list of them."""

import triton
import triton.language as tl

from skimconv.backends.triton.epilogue import Epilogue, activate
from skimconv.backends.triton.maps import (
    Map,
    Numbers,
    as_channels,
    as_positions,
    listed_rows,
    offsets,
    row_count,
    run,
    unravel,
    whole_vectors,
    widened,
)


@triton.jit(do_not_specialize=["total", "channels"])
def affine(
    x: Map,
    residual: Map,
    out: Map,
    scale: tl.tensor,
    slopes: tl.tensor,
    epilogue: Epilogue,
    sizes: Numbers,
    listed: tl.tensor,
    counted: tl.tensor,
    total: tl.tensor,
    channels: tl.tensor,
    INDEX: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """out = activation(x * scale + bias + residual), or PReLU with `slopes`."""
    channels, count = whole_vectors(channels, out.VECTOR), row_count(counted, total, INDEX)
    blocks = tl.cdiv(channels, CHANNELS)
    for tile in range(tl.program_id(0), tl.cdiv(count, POSITIONS) * blocks, tl.num_programs(0)):
        index = as_positions(run(tile // blocks, POSITIONS, INDEX), out.PLANAR)
        channel = as_channels(run(tile % blocks, CHANNELS, INDEX), out.PLANAR)
        place, is_channel = unravel(listed_rows(listed, index, count), sizes), channel < channels
        valid = (index < count) & is_channel
        value = widened(tl.load(x.start + offsets(x, place, channel), valid, 0))
        if scale is not None:
            value *= tl.load(scale + channel, is_channel, 0)
            value += tl.load(epilogue.bias + channel, is_channel, 0)
        if residual is not None:
            value += widened(tl.load(residual.start + offsets(residual, place, channel), valid, 0))
        if slopes is not None:
            value = tl.where(value < 0, value * tl.load(slopes + channel, is_channel, 0), value)
        tl.store(out.start + offsets(out, place, channel), activate(value, epilogue), valid)


@triton.jit(do_not_specialize=["total", "channels"])
def hold(
    x: Map,
    held: Map,
    changed: tl.tensor,
    limit: tl.tensor,
    sizes: Numbers,
    listed: tl.tensor,
    counted: tl.tensor,
    total: tl.tensor,
    channels: tl.tensor,
    INDEX: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Copy to `held`, and set in `changed`, the pixels where a channel of `x` is beyond `limit`.

    NaN on either side is beyond every limit. Other bytes of `changed` are left as they are.
    """
    channels, count = whole_vectors(channels, x.VECTOR), row_count(counted, total, INDEX)
    for tile in range(tl.program_id(0), tl.cdiv(count, POSITIONS), tl.num_programs(0)):
        index = as_positions(run(tile, POSITIONS, INDEX), x.PLANAR)
        rows = listed_rows(listed, index, count)
        place, has_moved = unravel(rows, sizes), index < 0
        for block in range(tl.cdiv(channels, CHANNELS)):
            channel = as_channels(run(block, CHANNELS, INDEX), x.PLANAR)
            valid = (index < count) & (channel < channels)
            new = widened(tl.load(x.start + offsets(x, place, channel), valid, 0))
            old = widened(tl.load(held.start + offsets(held, place, channel), valid, 0))
            is_near = (tl.abs(new - old) <= tl.load(limit)) | (new == old)
            has_moved |= tl.min(is_near.to(tl.int32), 0 if x.PLANAR else 1, keep_dims=True) == 0
        tl.store(changed + rows, has_moved, has_moved)
        tl.debug_barrier()  # a pixel's old value may have been read by other threads too
        for block in range(tl.cdiv(channels, CHANNELS)):
            channel = as_channels(run(block, CHANNELS, INDEX), x.PLANAR)
            valid = has_moved & (channel < channels)
            taken = tl.load(x.start + offsets(x, place, channel), valid)
            tl.store(held.start + offsets(held, place, channel), taken, valid)


@triton.jit(do_not_specialize=["total", "channels"])
def measure(
    x: Map,
    held: Map,
    energies: tl.tensor,
    errors: tl.tensor,
    sizes: Numbers,
    listed: tl.tensor,
    counted: tl.tensor,
    total: tl.tensor,
    channels: tl.tensor,
    INDEX: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Each pixel's mean squares of `x`, or 0 if that is not finite, and of `x - held`."""
    channels, count = whole_vectors(channels, x.VECTOR), row_count(counted, total, INDEX)
    for tile in range(tl.program_id(0), tl.cdiv(count, POSITIONS), tl.num_programs(0)):
        index = as_positions(run(tile, POSITIONS, INDEX), x.PLANAR)
        rows = listed_rows(listed, index, count)
        place, energy = unravel(rows, sizes), tl.full(index.shape, 0, errors.dtype.element_ty)
        error = energy
        for block in range(tl.cdiv(channels, CHANNELS)):
            channel = as_channels(run(block, CHANNELS, INDEX), x.PLANAR)
            valid = (index < count) & (channel < channels)
            new = widened(tl.load(x.start + offsets(x, place, channel), valid, 0))
            move = new - widened(tl.load(held.start + offsets(held, place, channel), valid, 0))
            energy += tl.sum(new * new, 0 if x.PLANAR else 1, keep_dims=True)
            error += tl.sum(move * move, 0 if x.PLANAR else 1, keep_dims=True)
        energy = tl.where(energy < float("inf"), energy / channels, 0)
        tl.store(energies + rows, energy, index < count)
        tl.store(errors + rows, error / channels, index < count)
