"""Moves patches of pixels between a tensor and scratch with a patch in each lane.

The output is cut into small tiles, and a group is one tile for each lane. A patch is a fixed list
of slots around a tile's corner: the tile itself, or every input that it reads. Scratch holds a
group's patches as [channel][slot][lane], so a tap's shift is a whole number of aligned vectors.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from skimconv.backends.llvm.transpose import transposed
from skimconv.jit.builder import Builder
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I64, INTEGER_OF_BITS, Type
from skimconv.jit.values import Value, minimum, vector_of, where

_FEWEST_IN_SQUARE = 3  # slots; fewer are gathered faster than a square is transposed
CHANNELS_AHEAD = 4  # stretches are too short for the hardware to prefetch


class Adjacent(Enum):
    """What lies side by side in a tensor's memory. Anything else is moved by single elements."""

    CHANNELS = auto()
    SLOTS = auto()
    LANES = auto()


class _Side(NamedTuple):
    """One axis of a patch's tensor, the batch included."""

    step: Value  # of a corner's coordinate
    size: Value
    stride: Value


class Stretch(NamedTuple):
    """If `is_whole`, a group's patch lies in the tensor just as it does in scratch."""

    is_whole: Value
    first: Value
    channel: Value

    def of(self, tensor: Pointer, channel: Value) -> Pointer:
        return tensor + (self.first + channel * self.channel)


class Groups:
    """The tiles, all or those in `listed`, and the corners of the current group's.

    `corners` has for each axis, from the innermost on, the number of tiles and the address of two
    numbers for each: its corner, and the first coordinate that no earlier tile has. A tile that
    would pass the edge is moved back, and spare lanes repeat the last tile. Where lanes are
    adjacent positions, a group's tiles interleave, so they share both the move and that coordinate.
    """

    exists: Value  # from `move_to`: the lanes that are not spare

    def __init__(self, b: Builder, lanes: int) -> None:
        self.b, self.lanes = b, lanes
        self._table, self._listed = b.pointer("corners", I64), b.pointer("listed", I64)
        self.axes, self.tiles = b.integers("axes tiles")
        self.corners, self.own_from = b.scratch("corner", I64), b.scratch("own_from", I64)

    def move_to(self, group: Value) -> None:
        b, first = self.b, group * self.lanes
        self.exists = b.constant(I64, range(self.lanes)) + first < self.tiles
        with b.loop(self.lanes) as lane:
            remaining = b.variable(minimum(first + lane, self.tiles - 1))
            with b.when(self._listed.is_given):
                remaining.set(self._listed[remaining])
            with b.loop(self.axes) as axis:
                count = self._table[axis * 2]
                pair = Pointer.at(self._table[axis * 2 + 1], I64) + remaining % count * 2
                self.corners[axis * self.lanes + lane] = pair[0]
                self.own_from[axis * self.lanes + lane] = pair[1]
                remaining.set(remaining // count)


class Patch:
    """Where each slot of each lane lies in one tensor, and whether it counts.

    `<name>_slots` has for each slot its shift along every axis, how many slots from it on are
    adjacent in memory, and its offset from the corner.
    """

    def __init__(self, groups: Groups, name: str, DTYPE: Type, ADJACENT: Adjacent) -> None:
        b = self._b = groups.b
        self._groups, self._adjacent, self._lanes = groups, ADJACENT, groups.lanes
        self._sides, self._table = b.pointer(f"{name}_sides", I64), b.pointer(f"{name}_slots", I64)
        self.data = b.pointer(name, DTYPE)
        self.slots, self._channel, self._span, self._ahead = (
            b.integer(f"{name}_{part}") for part in ("slot_count", "channel", "span", "ahead")
        )
        self._offsets = b.scratch(f"{name}_offsets", I64)
        self._room = b.scratch(f"{name}_room", I64)  # from each corner to either end of each axis
        self._counts = b.scratch(f"{name}_counts", INTEGER_OF_BITS[DTYPE.widened.bits])

    def over(self, data: Pointer) -> "Patch":
        """The same places in another tensor of the same strides."""
        other = copy.copy(self)
        other.data = data
        return other

    def _shifts(self, slot: Value) -> Pointer:
        return self._table + slot * (self._groups.axes + 2)

    def locate(self, *, only_own: bool = False) -> None:
        """A slot counts if it is inside the tensor; with `only_own`, for just one lane of all."""
        b, groups, lanes = self._b, self._groups, self._lanes
        corner_offsets = b.variable(0, I64 * lanes)
        with b.loop(groups.axes) as axis:
            side = _Side(*(self._sides[axis * 3 + field] for field in range(3)))
            corner = groups.corners.load(axis * lanes, lanes) * side.step
            corner_offsets += corner * side.stride
            low = groups.own_from.load(axis * lanes, lanes) * side.step if only_own else 0
            self._room.store(axis * 2 * lanes, corner - low)
            self._room.store((axis * 2 + 1) * lanes, side.size - 1 - corner)
        with b.loop(self.slots) as slot:
            shifts = self._shifts(slot)
            outside = b.variable(where(groups.exists, 0, -1 if only_own else 0))
            with b.loop(groups.axes) as axis:
                before, after = (self._room.load((axis * 2 + n) * lanes, lanes) for n in (0, 1))
                outside.set(outside | (before + shifts[axis]) | (after - shifts[axis]))
            self._offsets.store(slot * lanes, corner_offsets + shifts[groups.axes + 1])
            self._counts.store(slot * lanes, where(outside < 0, 0, -1).to(self._counts.element))

    def counts(self, slot: Value | int) -> Value:
        return self._counts.load(slot * self._lanes, self._lanes) < 0

    def keep_where(self, mask: "Patch") -> None:
        """Let only the slots count at which `mask`, a located patch of the same slots, is set."""
        with self._b.when(mask.data.is_given), self._b.loop(self.slots) as slot:
            flags = vector_of([place[0] for place in mask._places(slot)]) != 0
            kept = where(flags & self.counts(slot), -1, 0)
            self._counts.store(slot * self._lanes, kept.to(self._counts.element))

    def _places(self, slot: Value | int, otherwise: Pointer | None = None) -> list[Pointer]:
        """Each lane's element. One that does not count gets `otherwise`, or the tensor's first."""
        places, first = [], slot * self._lanes
        for lane in range(self._lanes):
            address = (self.data + self._offsets[first + lane]).address
            address = where(
                self._counts[first + lane] < 0, address, (otherwise or self.data).address
            )
            places.append(Pointer.at(address, self.data.element))
        return places

    def _stretch(self, slot: Value) -> Value:
        """How many slots from this one on all count, and are one run of adjacent elements."""
        b, lanes, stop = self._b, self._lanes, self._b.variable(slot)
        with b.repeat() as loop:
            loop.only_while(stop < self.slots)
            expected = self._offsets[slot * lanes] + (stop - slot) * lanes
            in_order = (
                self._offsets.load(stop * lanes, lanes) == b.constant(I64, range(lanes)) + expected
            )
            loop.only_while((in_order & self.counts(stop)).all())
            stop += 1
        return stop - slot

    def as_stretch(self) -> Stretch:
        is_whole = self._stretch(self._b.constant(I64, 0)) == self.slots
        return Stretch(is_whole, self._offsets[0], self._channel)

    @contextmanager
    def _stretches(
        self, slot: Value, length: Value, first: Value, count: Value, packed: Pointer, write: bool
    ) -> Iterator[tuple[Pointer, Pointer]]:
        """Each vector of each channel's stretch, in the tensor and in scratch."""
        start, lanes = self.data + self._offsets[slot * self._lanes], self._lanes
        with self._b.when(length > 0), self._channels(first, count, packed) as (offset, place):
            with self._b.span(0, length * lanes, lanes) as at:
                (start + offset + at).prefetch(CHANNELS_AHEAD * self._channel, write=write)
                yield start + offset + at, place + at

    @contextmanager
    def _channels(
        self, first: Value, count: Value, packed: Pointer
    ) -> Iterator[tuple[Value, Pointer]]:
        """Each channel's offset in the tensor, and its place in scratch."""
        with self._b.loop(count) as channel:
            yield (
                ((first + channel) * self._channel).opaque(),
                packed + channel * self.slots * self._lanes,
            )

    def _kept(self, slot: Value, values: Value) -> Value:
        """`values`, with 0 in the lanes for which the slot does not count."""
        counts = self._counts.load(slot * self._lanes, self._lanes)
        return (values.view(counts.type * 1) & counts).view(values.type * 1)

    def read(self, first: Value, count: Value, packed: Pointer, WIDTH: int) -> None:
        """Copy `count` channels from the `first`, of a patch with rows of `WIDTH` slots.

        Slots that do not count become 0.
        """
        b, lanes, slot = self._b, self._lanes, self._b.variable(0)
        lengths = {min(WIDTH, lanes), WIDTH % lanes} if self._adjacent is Adjacent.SLOTS else ()
        with b.repeat() as loop:
            loop.only_while(slot < self.slots)
            start = slot.get()
            target = packed + start * lanes
            for length in sorted(lengths, reverse=True):
                if length >= _FEWEST_IN_SQUARE:
                    with b.when((slot == start) & self._can_read(start, length, first, count)):
                        self._read_slots(start, length, first, count, target)
                        slot += length
            if self._adjacent is Adjacent.LANES:
                stretch = self._stretch(start)
                vectors = self._stretches(start, stretch, first, count, target, write=False)
                with vectors as (source, place):
                    place.store(0, source.load(0, lanes))
                slot += stretch
            if self._adjacent is Adjacent.CHANNELS:
                with b.when(count >= lanes):
                    self._read_channels(start, first, count, target)
                    slot += 1
            with b.when(slot == start):
                sources = self._places(start)
                with self._channels(first, count, target) as (offset, place):
                    place.store(0, self._kept(start, vector_of([each[offset] for each in sources])))
                slot += 1

    def _can_read(self, slot: Value, LENGTH: int, first: Value, count: Value) -> Value:
        """Whole vectors are loaded, whatever counts, so none may pass the tensor's ends."""
        offsets = self._offsets.load(slot * self._lanes, self._lanes)
        low, high = offsets + first * self._channel, offsets + (first + count - 1) * self._channel
        is_safe = ((low >= 0) & (high + self._lanes <= self._span)).all()
        return is_safe & (self._shifts(slot)[self._groups.axes] >= LENGTH)

    def _read_slots(
        self, slot: Value, LENGTH: int, first: Value, count: Value, packed: Pointer
    ) -> None:
        lanes = self._lanes
        sources = [(self.data + self._offsets[slot * lanes + n]).opaque() for n in range(lanes)]
        with self._channels(first, count, packed) as (offset, place):
            later = (offset + self._ahead).opaque()
            for source in sources[::2]:
                source.prefetch(later)
            square = transposed([source.load(offset, lanes) for source in sources])
            for step in range(LENGTH):
                place.store(step * lanes, self._kept(slot + step, square[step]))

    def _read_channels(self, slot: Value, first: Value, count: Value, packed: Pointer) -> None:
        lanes, sources = self._lanes, [each.opaque() for each in self._places(slot)]
        for channel, _ in self._b.cover(count, [lanes]):
            at, later = (first + channel).opaque(), (first + channel + self._ahead).opaque()
            with self._b.when(self._ahead != 0):
                for source in sources:
                    source.prefetch(later)
            place = packed + channel * self.slots * lanes
            for values in transposed([each.load(at, lanes) for each in sources]):
                place.store(0, self._kept(slot, values))
                place = (place + self.slots * lanes).opaque()

    def write(
        self,
        packed: Pointer,
        first: Value,
        count: Value,
        WIDTH: int,
        finish: Callable[[Value], Value],
    ) -> None:
        """The inverse of `read`, for the slots that count, of a tile with rows of `WIDTH`."""
        b, lanes = self._b, self._lanes
        length = WIDTH if self._adjacent is Adjacent.SLOTS else 1
        dump = b.scratch("dump", self.data.element)
        written = b.constant(I64, 0)
        if self._adjacent is Adjacent.LANES:
            written = self._stretch(b.constant(I64, 0))
            vectors = self._stretches(b.constant(I64, 0), written, first, count, packed, write=True)
            with vectors as (target, place):
                target.store(0, finish(place.load(0, lanes)))
        with b.span(written, self.slots, length) as slot:
            source, is_done = packed + slot * lanes, b.variable(0)
            if self._adjacent is Adjacent.CHANNELS:
                with b.when(count >= lanes):
                    targets = [each.opaque() for each in self._places(slot, dump)]
                    for channel, _ in b.cover(count, [lanes]):
                        place, square = source + channel * self.slots * lanes, []
                        for _ in range(lanes):
                            square.append(finish(place.load(0, lanes)))
                            place = (place + self.slots * lanes).opaque()
                        at = (first + channel).opaque()
                        later = (first + channel + self._ahead).opaque()
                        for target, values in zip(targets, transposed(square), strict=True):
                            target.store(at, values)
                        with b.when(self._ahead != 0):
                            for target in targets:
                                target.prefetch(later, write=True)
                    is_done.set(1)
            elif self._adjacent is Adjacent.LANES:
                is_done.set(minimum(self._stretch(slot), 1))
                vectors = self._stretches(slot, is_done.get(), first, count, source, write=True)
                with vectors as (target, place):
                    target.store(0, finish(place.load(0, lanes)))
            else:
                is_done.set(self._write_squares(slot, length, first, count, source, finish).to(I64))
            with b.when(is_done == 0), b.span(slot * lanes, (slot + length) * lanes) as element:
                with b.when(self._counts[element] < 0):
                    target = self.data + self._offsets[element]
                    with self._channels(first, count, packed + element) as (offset, place):
                        target[offset] = finish(place[0])

    def _write_squares(
        self,
        slot: Value,
        LENGTH: int,
        first: Value,
        count: Value,
        packed: Pointer,
        finish: Callable[[Value], Value],
    ) -> Value:
        """Write `LENGTH` slots if they are adjacent and all count, and say whether it did."""
        b, lanes = self._b, self._lanes
        counts = self.counts(slot)
        for step in range(1, LENGTH):
            counts = counts & self.counts(slot + step)
        works = counts.all() & (self._shifts(slot)[self._groups.axes] >= LENGTH)
        with b.when(works):
            targets = [self.data + self._offsets[slot * lanes + lane] for lane in range(lanes)]
            with self._channels(first, count, packed) as (offset, place):
                for target in targets[::2]:
                    target.prefetch(offset + self._ahead, write=True)
                for start in range(0, LENGTH, lanes):
                    steps = _square_steps(start, LENGTH, lanes)
                    square = transposed([finish(place.load(step * lanes, lanes)) for step in steps])
                    width = _stored_width(min(LENGTH - start, lanes), lanes)
                    stores = {0, lanes - width} if steps[-1] - steps[0] >= width else {0}
                    for target, values in zip(targets, square, strict=True):
                        for at in sorted(stores):
                            target.store(offset + steps[at], values.shuffle(range(at, at + width)))
        return works


def _stored_width(length: int, lanes: int) -> int:
    """The largest power of two that fits."""
    return min(1 << (length.bit_length() - 1), lanes)


def _square_steps(start: int, length: int, lanes: int) -> list[int]:
    """A square's slots: the first and the last `width` of a run, for two overlapping stores."""
    run = list(range(start, min(start + lanes, length)))
    width = _stored_width(len(run), lanes)
    return run if width == lanes else run[:width] + run[:1] * (lanes - 2 * width) + run[-width:]
