"""Depthwise convolution with a small kernel, straight from and to channels-last memory.

The sums are those of `depthwise`. Here memory is the limit, so nothing is copied: each tensor
streams through once, in order, while the next tile is prefetched.

    task: a block of channels by some boxes of positions
      target line, tile of a few pixels: list the address of each source pixel that it meets
        vector of channels, tap of the other axes: the taps along the line, unrolled

Borders are in the addresses: padding reads a row of zeros, and a pixel that is masked out or past
the line's end is written to a dump. The last vector of channels overlaps the one before it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from skimconv.backends.llvm.activation import activate
from skimconv.backends.llvm.depthwise.boxes import Box
from skimconv.backends.llvm.depthwise.lanes import Filters
from skimconv.core.activation import Activation
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import BOOL, I8, I64, Type
from skimconv.jit.values import Value, maximum, minimum, vector_of, where

TOGETHER = 2  # vectors of channels


class Stencil(NamedTuple):
    """A tile of `pixels` targets. The next tile's sources lie `advance` further on."""

    pixels: int
    advance: int
    sources: tuple[int, ...]  # from the first that the tile meets
    taps: tuple[tuple[tuple[int, int], ...], ...]  # for each, (target, number of its source)
    streams: bool = False  # the targets are aligned, and too many to stay in cache


class _Pixels:
    """A channels-last tensor argument."""

    def __init__(self, b: Builder, name: str, DTYPE: Type) -> None:
        self.data = b.pointer(name, DTYPE)
        self.sample, self.pixel = b.integer(f"{name}_sample"), b.integer(f"{name}_pixel")


class _Task:
    # Inside `places`:
    sample: Value
    piece: Value
    flags: Pointer  # the sample's mask
    _start: Pointer  # the box's first source line
    # From `list_sources`:
    _upcoming: Pointer

    def __init__(self, b: Builder, DTYPE: Type, STENCIL: Stencil) -> None:
        self.b, self.dtype, self.stencil, self.lanes = b, DTYPE, STENCIL, b.lanes(DTYPE)
        self.source, self.target = _Pixels(b, "source", DTYPE), _Pixels(b, "target", DTYPE)
        self.box, self.filters = Box(b), Filters(b, DTYPE, OVERLAPS=True, MULTIPLE=TOGETHER)
        self.zeros, self.dump = b.pointer("zeros", DTYPE).address, b.scratch("dump", DTYPE).address
        self._places, self._task_places = b.integers("places task_places")
        self.pieces, self.piece_tiles, self._origin = b.integers("pieces piece_tiles origin")
        self.source_size, self._target_size = b.integers("source_size target_size")
        self._ahead = b.integer("tiles_ahead")
        self.mask, self._mask_sample = b.pointer("mask", I8), b.integer("mask_sample")
        self._addresses = b.scratch("addresses", I64)
        self._line_size = -(-len(STENCIL.sources) // 4) * 4

    @contextmanager
    def places(self, part: Value) -> Iterator[None]:
        """A place is a box, and a piece of its lines."""
        first = part * self._task_places
        with self.b.span(first, minimum(first + self._task_places, self._places)) as place:
            self.sample, self.piece = self.box.move_to(place // self.pieces), place % self.pieces
            self._start = (
                self.source.data + self.sample * self.source.sample + self.box.first_source()
            )
            self.flags = self.mask + self.sample * self._mask_sample
            yield

    @contextmanager
    def tiles(self) -> Iterator[tuple[Value, Value]]:
        """Each tile's first target pixel, and how many from there on exist."""
        length = self.piece_tiles * self.stencil.pixels
        stop = minimum((self.piece + 1) * length, self._target_size)
        with self.b.blocks(self.piece * length, stop, self.stencil.pixels) as tile:
            yield tile

    def pixels_of(
        self, tensor: _Pixels, line: Value, first: Value, wanted: list[Value], otherwise: Value
    ) -> list[Pointer]:
        start = tensor.data + self.sample * tensor.sample + line + first * tensor.pixel
        return [
            Pointer.at(where(is_wanted, (start + r * tensor.pixel).address, otherwise), self.dtype)
            for r, is_wanted in enumerate(wanted)
        ]

    def list_sources(self, first_target: Value, *, masked: bool = False) -> Value:
        """Also says whether any is neither padding nor, if the source is `masked`, inactive."""
        b, stencil, entry = self.b, self.stencil, self.b.variable(0)
        first = first_target // stencil.pixels * stencil.advance + self._origin
        padded = [*stencil.sources, *[0] * (self._line_size - len(stencil.sources))]
        shifts, is_used = b.constant(I64, padded), b.variable(0, BOOL)
        pixel_bytes = self.source.pixel * self.dtype.size
        offsets = shifts * pixel_bytes + first * pixel_bytes
        inside = (shifts >= -first) & (shifts < self.source_size - first)
        newest = b.variable(0)
        with self.box.taps() as (line, _):
            start = (self._start + line).address
            counts = b.variable(inside)
            if masked:
                with b.when(self.mask.is_given):
                    flags, last = self.flags + self.box.tap_in_mask(), self.source_size - 1
                    places = [minimum(maximum(first + shift, 0), last) for shift in padded]
                    counts.set(inside & (vector_of([flags[at] for at in places]) != 0))
            self._addresses.store(entry, where(counts, offsets + start, self.zeros))
            is_used.set(is_used | counts.any())
            entry += self._line_size
            newest.set(maximum(newest, start))
        self._upcoming = (
            Pointer.at(newest.get(), self.dtype)
            + (first + self._ahead * stencil.advance) * self.source.pixel
        )
        return is_used.get()

    def prefetch(self, channel: Value, others: list[tuple[_Pixels, list[Pointer]]]) -> None:
        """A later tile's pixels. All source lines but the newest have been read before."""
        for step in range(self.stencil.advance):
            (self._upcoming + step * self.source.pixel).prefetch(channel)
        for tensor, pixels in others:
            if tensor is self.target and self.stencil.streams:
                continue
            ahead = channel + self._ahead * self.stencil.pixels * tensor.pixel
            for pixel in pixels:
                pixel.prefetch(ahead, write=tensor is self.target)

    def store(self, target: Pointer, channel: Value, value: Value) -> None:
        (target.stream if self.stencil.streams else target.store)(channel, value)

    @contextmanager
    def vectors(self) -> Iterator[list[tuple[Value, Value]]]:
        """Each few vectors, with their first channels. A cache line is used up in one visit."""
        with self.b.span(0, self.filters.vectors, TOGETHER) as first:
            numbers = [first + n for n in range(TOGETHER)]
            yield [(vector, self.filters.first_channel(vector)) for vector in numbers]

    def meetings(
        self, channels: list[Value]
    ) -> Iterator[tuple[int, Value, list[tuple[int, Value]]]]:
        """Use with `for`: which channel, a tap's offset in weights, each (target, source)."""
        entry = self.b.variable(0)
        with self.box.taps() as (_, row):
            line = self._addresses + entry
            pixels = [Pointer.at(line[n], self.dtype) for n in range(len(self.stencil.sources))]
            for which, channel in enumerate(channels):
                loaded: dict[int, Value] = {}
                for tap, pairs in enumerate(self.stencil.taps):
                    for _, number in pairs:
                        if number not in loaded:
                            loaded[number] = pixels[number].load(channel, self.lanes)
                    yield which, row + tap * self.lanes, [(r, loaded[n]) for r, n in pairs]
            entry += self._line_size


@kernel
def depthwise_stencil(b: Builder, DTYPE: Type, STENCIL: Stencil, ACTIVATION: Activation) -> None:
    """With a `mask`, only active pixels are written, and a tile without any costs nothing."""
    task = _Task(b, DTYPE, STENCIL)
    filters, lanes = task.filters, task.lanes
    with filters.tasks() as part, task.places(part), task.box.target_lines(with_taps=True) as line:
        with task.tiles() as (first, count):
            wanted = [b.variable(count > r) for r in range(STENCIL.pixels)]
            is_empty = b.variable(count == 0)
            with b.when(task.mask.is_given):
                flags = task.flags + line.mask + first
                is_empty.set(count > 0)
                for r, is_wanted in enumerate(wanted):
                    is_wanted.set(is_wanted & (flags[minimum(count - 1, r)] != 0))
                    is_empty.set(is_empty & ~is_wanted)
            with b.when(~is_empty):
                targets = task.pixels_of(task.target, line.target, first, list(wanted), task.dump)
                task.list_sources(first)
                with task.vectors() as vectors:
                    channels = [channel for _, channel in vectors]
                    weights = [filters.weights(vector) for vector, _ in vectors]
                    task.prefetch(channels[0], [(task.target, targets)])
                    sums = [[b.variable(filters.bias(v)) for _ in targets] for v, _ in vectors]
                    for which, tap, pairs in task.meetings(channels):
                        weight = weights[which].load(tap, lanes)
                        for r, value in pairs:
                            sums[which][r].add_product(value, weight)
                    for r, target in enumerate(targets):
                        for channel, totals in zip(channels, sums, strict=True):
                            task.store(target, channel, activate(totals[r].get(), ACTIVATION))
    if STENCIL.streams:
        b.drain()


@kernel
def depthwise_stencil_backward(
    b: Builder, DTYPE: Type, STENCIL: Stencil, FOR_X: bool, FOR_WEIGHT: bool
) -> None:
    """The gradient of `x` goes to `target`, and those of weight and bias to each part's sums.

    With a `mask`, only active source pixels are read, and a tile that meets none is just cleared.
    """
    task = _Task(b, DTYPE, STENCIL)
    filters, lanes, partner = task.filters, task.lanes, _Pixels(b, "partner", DTYPE)
    zero = b.constant(DTYPE.widened * lanes, 0.0)
    others = b.scratch("others", DTYPE.widened)  # the partner's tile: registers hold the sums
    with filters.tasks(with_sums=True) as part, task.places(part):
        with task.box.target_lines(with_taps=True) as line, task.tiles() as (first, count):
            exists = [count > r for r in range(STENCIL.pixels)]
            targets = task.pixels_of(task.target, line.target, first, exists, task.dump)
            partners = task.pixels_of(partner, line.partner, first, exists, task.zeros)
            is_used = task.list_sources(first, masked=True)
            with b.when(~is_used), b.loop(filters.vectors) as vector:
                for target in targets if FOR_X else ():
                    target.store(filters.first_channel(vector), zero)
            with b.when(is_used), task.vectors() as vectors:
                channels = [channel for _, channel in vectors]
                weights = [filters.weights(vector) for vector, _ in vectors]
                totals = [filters.totals(vector) for vector, _ in vectors]
                fetched = [(task.target, targets)] * FOR_X + [(partner, partners)] * FOR_WEIGHT
                task.prefetch(channels[0], fetched)
                sums = [[b.variable(zero) for _ in targets] for _ in vectors]
                for r, pixel in enumerate(partners if FOR_WEIGHT else ()):
                    for which, channel in enumerate(channels):
                        others.store((r * TOGETHER + which) * lanes, pixel.load(channel, lanes))
                for which, tap, pairs in task.meetings(channels):
                    weight = weights[which].load(tap, lanes)
                    total = b.variable(totals[which].load(tap, lanes))
                    for r, value in pairs:
                        sums[which][r].add_product(value, weight)
                        total.add_product(value, others.load((r * TOGETHER + which) * lanes, lanes))
                    if FOR_WEIGHT:
                        totals[which].store(tap, total)
                for r, target in enumerate(targets if FOR_X else ()):
                    for channel, results in zip(channels, sums, strict=True):
                        task.store(target, channel, results[r].get())
        with b.when(filters.wants_bias):  # last, when the sources are in the cache
            _sum_own_sources(task)
    if STENCIL.streams:
        b.drain()


def _sum_own_sources(task: _Task) -> None:
    """The bias gradient, from the source pixels that belong to this place and no other."""
    b, source, filters = task.b, task.source, task.filters
    length = task.piece_tiles * task.stencil.advance
    first, stop = task.piece * length, minimum((task.piece + 1) * length, task.source_size)
    stop = where(task.piece + 1 == task.pieces, task.source_size, stop)
    with task.box.source_lines() as own, b.when(own.is_own):
        line = source.data + task.sample * source.sample + own.source
        with b.blocks(first, stop, 16) as (block, count), b.loop(filters.vectors) as vector:
            total = b.variable(0.0, task.dtype.widened * task.lanes)
            with b.span(block, block + count) as pixel:
                is_active = b.variable(1, BOOL)
                with b.when(task.mask.is_given):
                    is_active.set(task.flags[own.mask + pixel] != 0)
                with b.when(is_active):
                    total += (line + pixel * source.pixel).load(
                        filters.first_channel(vector), task.lanes
                    )
            filters.add_to_bias(vector, total)
