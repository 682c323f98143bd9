"""Moves filters and lines of pixels into and out of scratch, with a channel in each lane."""

from collections.abc import Iterator
from contextlib import contextmanager

from skimconv.backends.llvm.tiles import clear
from skimconv.backends.llvm.transpose import columns_of, rows_of
from skimconv.jit.builder import Builder
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I64, Type
from skimconv.jit.values import Value, ceil_div, minimum, vector_of, where

NARROWEST = 4  # pixels that are transposed together


class Filters:
    """A depthwise task's block of channels: their weights, biases and gradients, a channel a lane.

    Tasks are each block of channels with each part of the places.

    `weight` is dense [channel][tap], and packed as [vector][tap][lane] in `tap_order`, the bias
    last. A last vector that would pass the last channel is moved back if `OVERLAPS`; otherwise its
    spare lanes repeat that channel. Either way, lanes that share a channel compute the same.
    A block has a `MULTIPLE` of vectors.
    """

    # Inside `tasks`:
    first: Value  # the block's first channel
    vectors: Value

    def __init__(self, b: Builder, DTYPE: Type, OVERLAPS: bool, MULTIPLE: int = 1) -> None:
        self._b, self._overlaps, self._lanes, WIDE = b, OVERLAPS, b.lanes(DTYPE), DTYPE.widened
        self._multiple = MULTIPLE
        self._weight, self._bias = b.pointer("weight", DTYPE), b.pointer("bias", DTYPE)
        self._grad_weight = b.pointer("grad_weight", WIDE)
        self._grad_bias = b.pointer("grad_bias", WIDE)
        self._tap_order = b.pointer("tap_order", I64)
        self._taps, self.channels, self._block_vectors = b.integers("taps channels block_vectors")
        self._packed, self._totals = b.scratch("weights", WIDE), b.scratch("totals", WIDE)
        self.wants_weight, self.wants_bias = self._grad_weight.is_given, self._grad_bias.is_given

    def first_channel(self, vector: Value) -> Value:
        first = self.first + vector * self._lanes
        return minimum(first, self.channels - self._lanes) if self._overlaps else first

    def weights(self, vector: Value) -> Pointer:
        return self._packed + vector * (self._taps + 1) * self._lanes

    def totals(self, vector: Value) -> Pointer:
        return self._totals + vector * (self._taps + 1) * self._lanes

    def bias(self, vector: Value) -> Value:
        return self.weights(vector).load(self._taps * self._lanes, self._lanes)

    def add_to_bias(self, vector: Value, total: Value) -> None:
        self.totals(vector).add(self._taps * self._lanes, total)

    @contextmanager
    def _vectors(self) -> Iterator[tuple[Value, list[Value]]]:
        with self._b.loop(self.vectors) as vector:
            first = self.first_channel(vector)
            yield vector, [minimum(first + lane, self.channels - 1) for lane in range(self._lanes)]

    @contextmanager
    def tasks(self, *, with_sums: bool = False) -> Iterator[Value]:
        """Yields the task's part, with weights packed; afterwards stores that part's sums."""
        b, lanes = self._b, self._lanes
        blocks = ceil_div(self.channels, self._block_vectors * lanes)
        with b.tasks() as task:
            self.first = task % blocks * self._block_vectors * lanes
            remaining = ceil_div(self.channels - self.first, lanes * self._multiple)
            self.vectors = minimum(remaining * self._multiple, self._block_vectors)
            self._pack()
            if with_sums:
                clear(b, self._totals, self.vectors * (self._taps + 1) * lanes)
            yield task // blocks
            if with_sums:
                self._store_sums(task // blocks * self.channels)

    def _pack(self) -> None:
        b, lanes = self._b, self._lanes
        with self._vectors() as (vector, channels):
            packed, rows = self.weights(vector), [self._weight + c * self._taps for c in channels]
            with b.loop(self._taps) as tap:
                place = self._tap_order[tap]
                packed.store(tap * lanes, vector_of([row[place] for row in rows]))
            clear(b, packed + self._taps * lanes, lanes)
            with b.when(self._bias.is_given):
                packed.store(self._taps * lanes, vector_of([self._bias[c] for c in channels]))

    def _store_sums(self, part_start: Value) -> None:
        b, lanes = self._b, self._lanes
        with self._vectors() as (vector, channels):
            totals = self.totals(vector)
            with b.when(self.wants_weight), b.loop(self._taps) as tap:
                column = self._grad_weight + part_start * self._taps + self._tap_order[tap]
                for lane, channel in enumerate(channels):
                    column[channel * self._taps] = totals[tap * lanes + lane]
            with b.when(self.wants_bias):
                for lane, channel in enumerate(channels):
                    self._grad_bias[part_start + channel] = totals[self._taps * lanes + lane]


class LaneTensor:
    """Moves lines of pixels between a tensor of any layout and scratch with a channel in each lane.

    Scratch holds a line as [vector][pixel][lane], in float32 or float64.

    A tensor argument with its strides. With `repeat`, each channel serves that many lanes.
    """

    # From `select`:
    _block: Filters
    _whole: Value  # how many of its vectors have adjacent channels

    def __init__(self, b: Builder, name: str, DTYPE: Type, PLANAR: bool) -> None:
        self._b, self._planar, self._lanes = b, PLANAR, b.lanes(DTYPE)
        self._widths = sorted({self._lanes, min(self._lanes, NARROWEST)}, reverse=True)
        self.data = b.pointer(name, DTYPE)
        self.sample, self._channel, self.pixel, self._repeat, self._ahead = (
            b.integer(f"{name}_{part}")
            for part in ("sample", "channel", "pixel", "repeat", "ahead")
        )
        self._offsets = b.scratch(f"{name}_lane_offsets", self.sample.type)

    def select(self, block: Filters) -> None:
        """Work on these channels from now on."""
        b, self._block = self._b, block
        with b.loop(block.vectors * self._lanes) as lane:
            channel = minimum(block.first + lane, block.channels - 1)
            self._offsets[lane] = channel // self._repeat * self._channel
        whole = minimum((block.channels - block.first) // self._lanes, block.vectors)
        is_adjacent = (self._channel == 1) & (self._repeat == 1)
        self._whole = b.constant(whole.type, 0) if self._planar else where(is_adjacent, whole, 0)

    @contextmanager
    def _adjacent(self, line: Pointer, count: Value) -> Iterator[tuple[Value, Value, Pointer]]:
        """Each pixel and vector whose channels are adjacent, in memory's order."""
        with self._b.when(self._whole > 0), self._b.loop(count) as pixel:
            start = line + pixel * self.pixel + self._block.first
            with self._b.loop(self._whole) as vector:
                yield pixel, vector, start + vector * self._lanes

    @contextmanager
    def _apart(self, line: Pointer) -> Iterator[tuple[Value, list[Pointer]]]:
        """Each other vector, with the line of each of its lanes."""
        with self._b.span(self._whole, self._block.vectors) as vector:
            offsets = self._offsets + vector * self._lanes
            yield vector, [line + offsets[lane] for lane in range(self._lanes)]

    def _transposes(self, count: Value) -> Value:
        return (self.pixel == 1) & (count >= self._widths[-1]) & int(self._planar)

    def read(self, line: Pointer, count: Value, packed: Pointer, pitch: Value) -> None:
        """Copy `count` pixels into scratch, whose vectors lie `pitch` elements apart."""
        b, lanes = self._b, self._lanes
        with self._adjacent(line, count) as (pixel, vector, place):
            place.prefetch(self._ahead)
            packed.store(vector * pitch + pixel * lanes, place.load(0, lanes))
        with self._apart(line) as (vector, rows):
            target = packed + vector * pitch
            with b.when(self._transposes(count)):
                for pixel, width in b.cover(count, self._widths) if self._planar else ():
                    for row in rows if width == lanes else ():
                        row.prefetch(pixel + self._ahead)
                    columns = columns_of([row.load(pixel, width) for row in rows])
                    for step, values in enumerate(columns):
                        target.store((pixel + step) * lanes, values)
            with b.when(~self._transposes(count)), b.loop(count) as pixel:
                target.store(pixel * lanes, vector_of([row[pixel * self.pixel] for row in rows]))

    def write(self, packed: Pointer, pitch: Value, line: Pointer, count: Value) -> None:
        """The inverse of `read`."""
        b, lanes = self._b, self._lanes
        with self._adjacent(line, count) as (pixel, vector, place):
            place.prefetch(self._ahead, write=True)
            place.store(0, packed.load(vector * pitch + pixel * lanes, lanes))
        with self._apart(line) as (vector, rows):
            source = packed + vector * pitch
            with b.when(self._transposes(count)):
                for pixel, width in b.cover(count, self._widths) if self._planar else ():
                    columns = [source.load((pixel + step) * lanes, lanes) for step in range(width)]
                    for row, values in zip(rows, rows_of(columns), strict=True):
                        if width == lanes:
                            row.prefetch(pixel + self._ahead, write=True)
                        row.store(pixel, values)
            with b.when(~self._transposes(count)), b.loop(count) as pixel:
                for lane, row in enumerate(rows):
                    row[pixel * self.pixel] = source[pixel * lanes + lane]
