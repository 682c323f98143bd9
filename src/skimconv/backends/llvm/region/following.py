"""Follows a stream's frames: takes the pixels that moved into the held frame, and flags them.

A map is [samples, channels, pixels] with any strides, in elements. A task is `chunk` pixels of one
sample. A frame of few channels goes by vectors of pixels, and any other by vectors of channels
where those are adjacent. Arithmetic is float32 or float64.
"""

import functools
import operator
from array import array
from collections.abc import Iterator

import torch
from torch import Tensor

from skimconv.backends.llvm import rows
from skimconv.backends.llvm.region.flags import WORD
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core import memory
from skimconv.core.cache import Cache
from skimconv.core.layout import TensorSpec, spec_of
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import Launch, kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.target import current_machine
from skimconv.jit.types import I8, I64, TYPE_OF, Type
from skimconv.jit.values import Value, intrinsic, minimum, where

FEW_CHANNELS = 4  # which first layers take in either layout


class _Map:
    def __init__(self, b: Builder, name: str, DTYPE: Type) -> None:
        self._start = b.pointer(name, DTYPE)
        strides = b.integers(f"{name}_sample {name}_channel {name}_pixel")
        self._sample, self.channel, self._pixel = strides

    def at(self, sample: Value, pixel: Value, channel: Value | int) -> Pointer:
        return self._start + (sample * self._sample + pixel * self._pixel + self.channel * channel)


def is_beyond(new: Value, old: Value, limit: Value) -> Value:
    """NaN on either side is beyond every limit."""
    return ~((intrinsic("fabs", new - old) <= limit) | (new == old))


def _channels(b: Builder, count: Value, lanes: int, *maps: _Map) -> Iterator[tuple[Value, int]]:
    """Use with `for`: the first channel and the width of pieces that may overlap."""
    adjacent = count >= lanes
    for each in maps:
        adjacent = adjacent & (each.channel == 1)
    with b.when(adjacent), b.span(0, count, lanes) as first:
        yield minimum(first, count - lanes), lanes
    with b.when(~adjacent), b.loop(count) as channel:
        yield channel, 1


@kernel
def follow_pixels(b: Builder, DTYPE: Type, FEW: int, PLANAR: bool) -> None:
    """With `FEW` channels, both maps are `PLANAR` or both are dense and channels-last."""
    x, held, changed = _Map(b, "x", DTYPE), _Map(b, "held", DTYPE), b.pointer("changed", I8)
    limit, lanes = b.pointer("limit", DTYPE.widened)[0], b.lanes(DTYPE)
    channels, pixels, chunk, chunks = b.integers("channels pixels chunk chunks")

    count = b.variable(0)

    def by_vector(pixel: Value) -> None:
        places = [
            [
                m.at(sample, pixel, n) if PLANAR else m.at(sample, pixel, 0) + n * lanes
                for m in (x, held)
            ]
            for n in range(FEW)
        ]
        pairs = [(new.load(0, lanes), old.load(0, lanes)) for new, old in places]
        beyond = [is_beyond(new, old, limit) for new, old in pairs]
        moved = functools.reduce(operator.or_, beyond)
        flags.store(pixel, moved.to(I8))
        with b.when(moved.any()):
            spread = [moved] * FEW
            if not PLANAR and FEW > 1:
                beyond += beyond[: -FEW % 2]
                both = [
                    beyond[n].shuffle(range(2 * lanes), beyond[n + 1]) for n in range(0, FEW, 2)
                ]
                own = (both[0].shuffle(range(n, FEW * lanes, FEW), both[-1]) for n in range(FEW))
                flags.store(pixel, (moved := functools.reduce(operator.or_, own)).to(I8))
                starts = range(0, FEW * lanes, lanes)
                spread = [moved.shuffle([(at + n) // FEW for n in range(lanes)]) for at in starts]
            count.set(count + intrinsic("ctpop", moved.lane_bits()))
            for (_, target), (new, old), is_taken in zip(places, pairs, spread, strict=True):
                target.store(0, where(is_taken, new, old))

    with b.tasks() as task:
        sample, first = task // chunks, task % chunks * chunk
        flags, stop = changed + sample * pixels, minimum(first + chunk, pixels)
        rest = stop - (stop - first) % lanes if FEW else first
        if FEW:
            with b.span(first, rest, lanes) as pixel:
                by_vector(pixel)
        with b.span(rest, stop) as pixel:
            beyond = b.variable(0)
            for channel, width in _channels(b, channels, lanes, x, held):
                new, old = (each.at(sample, pixel, channel).load(0, width) for each in (x, held))
                beyond.set(beyond | is_beyond(new, old, limit).lane_bits())
            flags[pixel] = (beyond != 0).to(I8)
            with b.when(beyond != 0):
                count += 1
                for channel, width in _channels(b, channels, lanes, x, held):
                    held.at(sample, pixel, channel).copy_from(x.at(sample, pixel, channel), width)
    b.pointer("count", I64).take(count)


def _are_flat(x: TensorSpec) -> bool:
    """Whether its pixels lie evenly."""
    return len(rows.merged(rows.extents(x.shape, [x])[2:], 1)) == 1


def _prepared(x: Tensor, held: Tensor, threshold: float) -> tuple[Launch, int]:
    maps = {"x": x.flatten(2), "held": held.flatten(2)}
    (samples, channels, pixels), strides = maps["x"].shape, {m.stride()[1:] for m in maps.values()}
    is_planar = all(pixel == 1 for _, pixel in strides)
    few = channels if channels <= FEW_CHANNELS and (is_planar or strides == {(1, channels)}) else 0
    tasks = ceil_div(rows.task_count(x.numel(), current_machine()), samples)
    chunk = WORD * ceil_div(pixels, WORD * tasks)
    launch = follow_pixels(TYPE_OF[x.dtype], few, is_planar and few > 0).prepare(
        limit=x.new_full((1,), threshold, dtype=memory.wide_dtype(x)),
        pixels=pixels,
        channels=channels,
        chunk=chunk,
        chunks=ceil_div(pixels, chunk),
        **{
            f"{name}_{axis}": stride
            for name, flat in maps.items()
            for axis, stride in zip(("sample", "channel", "pixel"), flat.stride(), strict=True)
        },
    )
    return launch, samples * ceil_div(pixels, chunk)


_launches: Cache[object, tuple[Launch, int]] = Cache(256)


def follow(x: Tensor, held: Tensor, threshold: float) -> tuple[Tensor, int]:
    """The flags of the pixels that moved, and their count. `held` is dense."""
    key = (shape := x.shape), x.stride(), held.stride(), x.dtype, threshold, current_machine()
    if (found := _launches.get(key)) is None:
        if not _are_flat(spec_of(x)):
            return follow(torch.empty_like(held).copy_(x), held, threshold)
        found = _launches.put(key, _prepared(x, held, threshold))
    changed, count = x.new_empty((shape[0], 1, *shape[2:]), dtype=torch.bool), array("q", [0])
    found[0](found[1], x=x, held=held, changed=changed, count=count)
    return changed, count[0]
