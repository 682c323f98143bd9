"""Moves lines of pixels between a tensor of any layout and scratch with a channel in each lane.

Scratch holds a line as [vector][pixel][lane], in float32 or float64.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.memory import Pointer
from skimconv.backends.llvm.jit.types import Type
from skimconv.backends.llvm.jit.values import Value, minimum, vector_of, where
from skimconv.backends.llvm.kernels.filters import Filters
from skimconv.backends.llvm.kernels.transpose import transposed


class LaneTensor:
    """A tensor argument with its strides. With `repeat`, each channel serves that many lanes."""

    # From `select`:
    _block: Filters
    _whole: Value  # how many of its vectors have adjacent channels

    def __init__(self, b: Builder, name: str, DTYPE: Type, PLANAR: bool) -> None:
        self._b, self._planar, self._lanes = b, PLANAR, b.lanes(DTYPE)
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

    def _in_squares(self, count: Value) -> Value:
        return (self.pixel == 1) & (count >= self._lanes) & int(self._planar)

    def read(self, line: Pointer, count: Value, packed: Pointer, pitch: Value) -> None:
        """Copy `count` pixels into scratch, whose vectors lie `pitch` elements apart."""
        b, lanes = self._b, self._lanes
        with self._adjacent(line, count) as (pixel, vector, place):
            place.prefetch(self._ahead)
            packed.store(vector * pitch + pixel * lanes, place.load(0, lanes))
        with self._apart(line) as (vector, rows):
            target = packed + vector * pitch
            with b.when(self._in_squares(count)):
                for pixel, _ in b.cover(count, [lanes]):
                    for row in rows:
                        row.prefetch(pixel + self._ahead)
                    square = transposed([row.load(pixel, lanes) for row in rows])
                    for step, values in enumerate(square):
                        target.store((pixel + step) * lanes, values)
            with b.when(~self._in_squares(count)), b.loop(count) as pixel:
                target.store(pixel * lanes, vector_of([row[pixel * self.pixel] for row in rows]))

    def write(self, packed: Pointer, pitch: Value, line: Pointer, count: Value) -> None:
        """The inverse of `read`."""
        b, lanes = self._b, self._lanes
        with self._adjacent(line, count) as (pixel, vector, place):
            place.prefetch(self._ahead, write=True)
            place.store(0, packed.load(vector * pitch + pixel * lanes, lanes))
        with self._apart(line) as (vector, rows):
            source = packed + vector * pitch
            with b.when(self._in_squares(count)):
                for pixel, _ in b.cover(count, [lanes]):
                    square = [source.load((pixel + step) * lanes, lanes) for step in range(lanes)]
                    for row, values in zip(rows, transposed(square), strict=True):
                        row.prefetch(pixel + self._ahead, write=True)
                        row.store(pixel, values)
            with b.when(~self._in_squares(count)), b.loop(count) as pixel:
                for lane, row in enumerate(rows):
                    row[pixel * self.pixel] = source[pixel * lanes + lane]
