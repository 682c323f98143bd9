"""Addresses in an [N, C, *spatial] tensor of any rank and strides, and lists of its positions.

A *place* is a tuple (sample, *coordinates). A tile has positions on one axis and channels on the
other. Triton runs threads along a tile's last axis, so that one is the positions if the map is
planar, and otherwise the channels.

An argument that holds tuples must end in a constant field. Without one, Triton 3.6 loses the 1 of
an inner tuple such as (1, 8) on entering a loop.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

Numbers: TypeAlias = tl.tuple  # of tensors or integers, mostly one for each axis


class Map(NamedTuple):
    start: tl.tensor
    channel: int  # the stride
    strides: Numbers  # of a place
    VECTOR: tl.constexpr  # divides those strides, and the channels of a group
    PLANAR: tl.constexpr


@triton.jit
def unravel(number: tl.tensor, sizes: Numbers) -> Numbers:
    """Row-major coordinates. The first is unbounded, so there is one more than of `sizes`."""
    found = ()
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        outer = number // sizes[axis]
        found = (number - outer * sizes[axis],) + found
        number = outer
    return (number,) + found


@triton.jit
def dot(place: Numbers, strides: Numbers) -> tl.tensor:
    total = place[0] * strides[0]
    for axis in tl.static_range(1, len(place)):
        total = total + place[axis] * strides[axis]
    return total


@triton.jit
def offsets(x: Map, place: Numbers, channel: tl.tensor) -> tl.tensor:
    """The sum is not `dot`'s, since Triton 3.6 drops a hint on the result of a call."""
    pixel = place[0] * x.strides[0]
    for axis in tl.static_range(1, len(place)):
        pixel = pixel + place[axis] * x.strides[axis]
    if x.VECTOR > 1:
        pixel = tl.multiple_of(pixel, [x.VECTOR, x.VECTOR])
    return pixel + channel * x.channel


@triton.jit
def as_positions(numbers: tl.tensor, PLANAR: tl.constexpr) -> tl.tensor:
    return numbers[None, :] if PLANAR else numbers[:, None]


@triton.jit
def as_channels(numbers: tl.tensor, PLANAR: tl.constexpr) -> tl.tensor:
    return numbers[:, None] if PLANAR else numbers[None, :]


@triton.jit
def upright(tile: tl.tensor, PLANAR: tl.constexpr) -> tl.tensor:
    """Between a map's tile and one that is [positions, channels], either way."""
    return tl.trans(tile) if PLANAR else tile


@triton.jit
def run(number: tl.tensor, LENGTH: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    """The indices of the `number`-th run."""
    return tl.cast(number, INDEX) * LENGTH + tl.arange(0, LENGTH)


@triton.jit
def whole_vectors(count: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """`count`, which the compiler now knows to be a multiple of `VECTOR`."""
    return count // VECTOR * VECTOR


@triton.jit
def widened(value: tl.tensor) -> tl.tensor:
    return value if value.dtype == tl.float64 else value.to(tl.float32)


@triton.jit
def zero_sums(like: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr) -> tl.tensor:
    """For sums of what `like` points to."""
    return widened(tl.full((FIRST, SECOND), 0, like.dtype.element_ty))


@triton.jit
def row_count(counted: tl.tensor, total: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """How many rows are listed. Without a list, all."""
    return tl.cast(total if counted is None else tl.load(counted), INDEX)


@triton.jit
def listed_rows(listed: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The positions' row-major numbers; 0 past the end."""
    if listed is None:
        rows = tl.where(index < count, index, 0)
    else:
        rows = tl.load(listed + index, index < count, 0).to(index.dtype)
    return rows


@triton.jit
def part_of(count: tl.tensor, part: tl.tensor, parts: tl.tensor) -> Numbers:
    """The start and the end of one of nearly equal parts."""
    length = (count + parts - 1) // parts
    return part * length, tl.minimum(part * length + length, count)


class PhaseArgument(NamedTuple):
    """On each axis, row `r` and tap `t` read `origin + r * step + t * reach`."""

    rows: Numbers
    taps: Numbers
    sizes: Numbers  # of the input
    origins: Numbers
    steps: Numbers
    reaches: Numbers
    PADDING: tl.constexpr


@triton.jit
def source_of(phase: PhaseArgument, place: Numbers, taps: Numbers) -> Numbers:
    """The place that is read. Only with zeros for padding can it lie outside the input."""
    source = (place[0],)
    for axis in tl.static_range(len(phase.rows)):
        at = phase.origins[axis] + place[axis + 1] * phase.steps[axis]
        at = at + taps[axis] * phase.reaches[axis]
        if phase.PADDING == "reflect":
            at = phase.sizes[axis] - 1 - tl.abs(phase.sizes[axis] - 1 - tl.abs(at))
        elif phase.PADDING == "replicate":
            at = tl.minimum(tl.maximum(at, 0), phase.sizes[axis] - 1)
        elif phase.PADDING == "circular":
            at = (at + phase.sizes[axis]) % phase.sizes[axis]
        source = source + (at,)
    return source


@triton.jit
def inside(valid: tl.tensor, place: Numbers, sizes: Numbers, IGNORED: tl.constexpr) -> tl.tensor:
    """`valid`, where `place` is within `sizes` on every axis but the `IGNORED`."""
    for axis in tl.static_range(len(sizes)):
        if axis != IGNORED:
            valid = valid & (place[axis + 1] >= 0) & (place[axis + 1] < sizes[axis])
    return valid


@triton.jit
def load_taps(
    x: Map,
    phase: PhaseArgument,
    place: Numbers,
    tap: tl.tensor,
    channel: tl.tensor,
    valid: tl.tensor,
) -> tl.tensor:
    """What the rows at `place` meet at these taps and channels; 0 on padding."""
    source = source_of(phase, place, unravel(tap, phase.taps[1:]))
    return tl.load(x.start + offsets(x, source, channel), inside(valid, source, phase.sizes, -1), 0)
