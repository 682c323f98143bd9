"""Where a row's taps fall: the GPU's reading of `geometry.Walk`."""

from typing import NamedTuple

import triton
import triton.language as tl

from skimconv.backends.triton.kernels.maps import Map, Numbers, offsets, unravel


class Walk(NamedTuple):
    """On each axis, row `r` and tap `t` read `origin + r * step + t * reach`."""

    rows: Numbers
    taps: Numbers
    sizes: Numbers  # of the input
    origins: Numbers
    steps: Numbers
    reaches: Numbers
    PADDING: tl.constexpr


@triton.jit
def source_of(walk: Walk, place: Numbers, taps: Numbers) -> Numbers:
    """The place that is read. Only with zeros for padding can it lie outside the input."""
    source = (place[0],)
    for axis in tl.static_range(len(walk.rows)):
        at = walk.origins[axis] + place[axis + 1] * walk.steps[axis]
        at = at + taps[axis] * walk.reaches[axis]
        if walk.PADDING == "reflect":
            at = walk.sizes[axis] - 1 - tl.abs(walk.sizes[axis] - 1 - tl.abs(at))
        elif walk.PADDING == "replicate":
            at = tl.minimum(tl.maximum(at, 0), walk.sizes[axis] - 1)
        elif walk.PADDING == "circular":
            at = (at + walk.sizes[axis]) % walk.sizes[axis]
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
    x: Map, walk: Walk, place: Numbers, tap: tl.tensor, channel: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """What the rows at `place` meet at these taps and channels; 0 on padding."""
    source = source_of(walk, place, unravel(tap, walk.taps[1:]))
    return tl.load(x.start + offsets(x, source, channel), inside(valid, source, walk.sizes, -1), 0)
