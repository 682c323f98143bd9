"""Each output pixel from a few input pixels, all channels alike, in any rank.

    task: a chunk of output pixels
      line: list the taps of all axes but the last
        pixel, few vectors of channels, listed tap, tap of the last axis: combine

For a planar result, the lanes are pixels instead. Each input line is resampled along the last axis
once, into scratch, and whole vectors of such lines are combined.

An axis has a table with a row for each output: the number of its taps, and each one's offset in
`x`. Its `weights` lie likewise. An average divides by the product of the rows' first weights, and a
"copy" without any tap gives `fill`. Arithmetic is float32, or float64 for float64.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from skimconv.backends.llvm.functions import larger
from skimconv.backends.llvm.rows import Access, Line, Piece, pieces, rows_in_lines
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.types import I64, Type
from skimconv.jit.values import Value, Variable, minimum

_FIELDS = 4  # of an axis: its outputs, their stride, where its table starts, and the rows' length


class _Taps:
    """`axes` start with the last. `MODE` is "max", "average", "weighted" or "copy"."""

    def __init__(self, b: Builder, MODE: str, WIDE: Type) -> None:
        self._b, self._mode, self._wide = b, MODE, WIDE
        self._axes, self._taps = b.pointer("axes", I64), b.pointer("taps", I64)
        self._weights, self._fill = b.pointer("weights", WIDE), b.pointer("fill", WIDE)
        self.width, self.out_pixel, self._first_row, self._row_length = (
            self._axes[n] for n in range(_FIELDS)
        )
        # Of the latest line:
        self.offsets, self.factors = b.scratch("offsets", I64), b.scratch("factors", WIDE)
        self.listed, self.start, self.divisor = b.variable(0), b.variable(0), b.variable(1.0, WIDE)

    def list_those_of(self, line: Value) -> None:
        """The taps of all axes but the last, and where the line starts in the result."""
        b, taps, weights, listed = self._b, self._taps, self._weights, self.listed
        offsets, factors, remaining = self.offsets, self.factors, b.variable(line)
        offsets[0], factors[0] = 0, 1.0
        for variable, initial in (listed, 1), (self.start, 0), (self.divisor, 1.0):
            variable.set(initial)
        with b.span(1, b.integer("rank")) as number:
            axis = self._axes + number * _FIELDS
            at = remaining % axis[0]
            row = axis[2] + at * axis[3]
            remaining.set(remaining // axis[0])
            self.start += at * axis[1]
            self.divisor.set(self.divisor * weights[row + 1])
            with b.loop(taps[row]) as countdown, b.loop(listed) as entry:
                tap = taps[row] - 1 - countdown  # the first goes last, over the entries so far
                offsets[tap * listed + entry] = offsets[entry] + taps[row + 1 + tap]
                factors[tap * listed + entry] = factors[entry] * weights[row + 1 + tap]
            listed.set(listed * taps[row])

    @contextmanager
    def along(self, pixel: Value) -> Iterator[tuple[Value, Value]]:
        """The offset and the weight of each tap of the last axis."""
        row = self._first_row + pixel * self._row_length
        with self._b.span(row + 1, row + 1 + self._taps[row]) as tap:
            yield self._taps[tap], self._weights[tap]

    def divisor_of(self, pixel: Value) -> Value:
        return self._weights[self._first_row + pixel * self._row_length + 1]

    def total(self, lanes: int) -> Variable:
        first = self._b.constant(self._wide, -math.inf if self._mode == "max" else 0.0)
        return self._b.variable((self._fill[0] if self._mode == "copy" else first).broadcast(lanes))

    def take(self, total: Variable, value: Value, weight: Value) -> None:
        if self._mode == "weighted":
            total.add_product(value, weight)
        elif self._mode == "max":
            total.set(larger(value, total.get()))
        else:
            total.set(value if self._mode == "copy" else total + value)


@kernel
def resample(b: Builder, MODE: str, X: Access, OUT: Access, LANES: int, TOGETHER: int) -> None:
    x, out, taps = Line(b, "x", X), Line(b, "out", OUT), _Taps(b, MODE, X.element.widened)
    channels = b.integer("channels")

    def combine(group: list[Piece]) -> None:
        totals = [taps.total(LANES) for _ in group]
        with b.loop(taps.listed) as entry, taps.along(pixel) as (offset, weight):
            source, factor = taps.offsets[entry] + offset, taps.factors[entry] * weight
            for piece, total in zip(group, totals, strict=True):
                taps.take(total, x.load(source, piece), factor)
        divisor = taps.divisor * taps.divisor_of(pixel)
        for piece, total in zip(group, totals, strict=True):
            result = total / divisor if MODE == "average" else total.get()
            out.store(taps.start + pixel * taps.out_pixel, piece, result)

    with b.tasks() as task, rows_in_lines(b, task, taps.width) as (line, pixel, is_new):
        with b.when(is_new):
            taps.list_those_of(line)
        grouped = channels - channels % (TOGETHER * LANES)
        with b.span(0, grouped, TOGETHER * LANES) as at:
            combine([Piece(at + n * LANES, LANES) for n in range(TOGETHER)])
        for piece in pieces(b, grouped, channels, LANES):
            combine([piece])


@kernel
def resample_planes(b: Builder, MODE: str, OUT: Access) -> None:
    """Channels are one more axis. The line in scratch that was used longest ago makes room."""
    x, out, WIDE = b.pointer("x", OUT.element), Line(b, "out", OUT), OUT.element.widened
    taps, lanes = _Taps(b, MODE, WIDE), b.lanes(WIDE)
    lines, chunk, slots, pitch = b.integers("lines chunk slots pitch")
    staged, divisors = b.scratch("staged", WIDE), b.scratch("divisors", WIDE)
    held, used = b.scratch("held", I64), b.scratch("used", I64)

    def slot_for(offset: Value, now: Value) -> Value:
        found = b.variable(0)
        with b.loop(slots) as slot:
            is_older = (held[found] != offset) & (used[slot] < used[found])
            with b.when((held[slot] == offset) | is_older):
                found.set(slot)
        with b.when(held[found] != offset), b.loop(taps.width) as pixel:
            total = taps.total(1)
            with taps.along(pixel) as (shift, weight):
                taps.take(total, x[offset + shift], weight)
            staged[found * pitch + pixel] = total
        held[found], used[found] = offset, now
        return found.get()

    with b.tasks() as task:
        with b.loop(slots) as slot:
            held[slot], used[slot] = -1, -1
        with b.loop(taps.width if MODE == "average" else 0) as pixel:
            divisors[pixel] = taps.divisor_of(pixel)
        with b.span(task * chunk, minimum(task * chunk + chunk, lines)) as line:
            taps.list_those_of(line)
            with b.loop(taps.listed) as entry:
                taps.offsets[entry] = slot_for(taps.offsets[entry], line) * pitch
            for piece in pieces(b, 0, taps.width, lanes):
                total = taps.total(lanes)
                with b.loop(taps.listed) as entry:
                    value = staged.load(taps.offsets[entry] + piece.at, lanes)
                    taps.take(total, value, taps.factors[entry])
                if MODE == "average":
                    total.set(total / (divisors.load(piece.at, lanes) * taps.divisor))
                out.store(taps.start, piece, total.get())
