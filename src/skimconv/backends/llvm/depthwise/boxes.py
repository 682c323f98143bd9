"""A per-channel task's place: a box of target lines, and the source lines that it reads.

Lines run along the last axis; this module handles all the others, whatever their number, stride,
dilation and padding. A tap that falls on padding there is never listed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from skimconv.jit.builder import Builder
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I64
from skimconv.jit.values import Value, Variable

BOX_FIELDS = 5  # first target, targets, first source, sources, sources that no later box has


class Side(NamedTuple):
    """One axis but the last, as the kernel reads it. Strides count elements."""

    boxes: Value
    box_table: Value  # the address of BOX_FIELDS numbers for each box
    tap_table: Value  # the address of first source, sources and first weight for each target
    source_step: Value  # from tap to tap
    weight_step: Value
    packed_stride: Value
    source_stride: Value
    target_stride: Value
    partner_stride: Value
    mask_stride: Value  # the mask is the target's going forward, and the source's going back


class SourceLine(NamedTuple):
    """Its offset in the source, in scratch and in a mask of the source."""

    source: Value
    packed: Value
    mask: Value
    is_own: Value  # no later box has it


class TargetLine(NamedTuple):
    """Its offset in the target, in the partner and in the mask."""

    target: Variable
    partner: Variable
    mask: Variable


class Box:
    _entry: Value  # inside `taps`

    def __init__(self, b: Builder) -> None:
        self._b, self._sides, self._rank = b, b.pointer("sides", I64), b.integer("rank")
        self._extents = b.scratch("extents", I64)
        self._packed, self._weights = b.scratch("tap_lines", I64), b.scratch("tap_weights", I64)
        self._flags, self._taps = b.scratch("tap_flags", I64), b.variable(0)

    @contextmanager
    def _axes(self) -> Iterator[tuple[Side, Pointer]]:
        """From the innermost on."""
        fields = len(Side._fields)
        with self._b.loop(self._rank) as axis:
            side = Side(*(self._sides[axis * fields + field] for field in range(fields)))
            yield side, self._extents + axis * BOX_FIELDS

    def move_to(self, number: Value) -> Value:
        """Go to a box, numbered over all samples. Returns its sample."""
        remaining = self._b.variable(number)
        with self._axes() as (side, extent):
            row = Pointer.at(side.box_table, I64) + remaining % side.boxes * BOX_FIELDS
            extent.copy_from(row, BOX_FIELDS)
            remaining.set(remaining // side.boxes)
        return remaining.get()

    def first_source(self) -> Value:
        """The offset in the source of the box's first line."""
        offset = self._b.variable(0)
        with self._axes() as (side, extent):
            offset += extent[2] * side.source_stride
        return offset.get()

    @contextmanager
    def _lines(self, field: int) -> Iterator[Value]:
        count = self._b.variable(1)
        with self._axes() as (_, extent):
            count.set(count * extent[field])
        with self._b.loop(count) as line:
            yield line

    @contextmanager
    def _steps(self, line: Value, field: int) -> Iterator[tuple[Side, Pointer, Value]]:
        """How far into the box `line` lies along each axis."""
        remaining = self._b.variable(line)
        with self._axes() as (side, extent):
            step = self._b.variable(remaining.get())
            remaining.set(0)
            with self._b.when(step >= extent[field]):  # spares images their division
                remaining.set(step // extent[field])
                step.set(step % extent[field])
            yield side, extent, step.get()

    @contextmanager
    def source_lines(self) -> Iterator[SourceLine]:
        b = self._b
        with self._lines(3) as line:
            source, packed, mask, shared = (b.variable(0) for _ in range(4))
            with self._steps(line, 3) as (side, extent, step):
                source += (extent[2] + step) * side.source_stride
                mask += (extent[2] + step) * side.mask_stride
                packed += step * side.packed_stride
                shared += (step >= extent[4]).to(I64)
            yield SourceLine(source.get(), packed.get(), mask.get(), shared == 0)

    @contextmanager
    def target_lines(self, *, with_taps: bool) -> Iterator[TargetLine]:
        b = self._b
        with self._lines(1) as line:
            offsets = TargetLine(b.variable(0), b.variable(0), b.variable(0))
            self._packed[0], self._weights[0], self._flags[0] = 0, 0, 0
            self._taps.set(1)
            with self._steps(line, 1) as (side, extent, step):
                at = extent[0] + step
                strides = side.target_stride, side.partner_stride, side.mask_stride
                for offset, stride in zip(offsets, strides, strict=True):
                    offset.set(offset + at * stride)
                if with_taps:
                    self._add_taps(side, Pointer.at(side.tap_table, I64) + at * 3, extent[2])
            yield offsets

    def _add_taps(self, side: Side, span: Pointer, first_source: Value) -> None:
        """Repeat the taps so far for each along one more axis, the first last, in place."""
        first, count, weight = span[0] - first_source, span[1], span[2]
        with self._b.loop(count) as countdown, self._b.loop(self._taps) as entry:
            tap = count - 1 - countdown
            copy, line = tap * self._taps + entry, first + tap * side.source_step
            self._packed[copy] = self._packed[entry] + line * side.packed_stride
            self._weights[copy] = self._weights[entry] + weight + tap * side.weight_step
            self._flags[copy] = self._flags[entry] + (first_source + line) * side.mask_stride
        self._taps.set(self._taps * count)

    @contextmanager
    def taps(self) -> Iterator[tuple[Value, Value]]:
        """For the current target line: each source line in scratch, and its line of weights."""
        with self._b.loop(self._taps) as self._entry:
            yield self._packed[self._entry], self._weights[self._entry]

    def tap_in_mask(self) -> Value:
        """The current tap's line in a mask of the source."""
        return self._flags[self._entry]
