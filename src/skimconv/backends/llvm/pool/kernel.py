"""Pooling of any rank, a line of outputs at a time.

`x` is dense [planes, *outer axes, line, inner]; `inner` is the channels if they are last, else 1.

    task: some pieces of output lines
      piece: list the input lines in its window
        reduce those lines to one, in vectors whatever the layout
        reduce that line's windows, in vectors of `inner`, or where that is 1, of outputs

So the input streams through once, and a window costs its area plus its width, not their product.
A window is any span of each axis, which also covers adaptive pooling and the average's gradient.
Sums are float32 or float64. Of equal maxima the first wins; NaN beats all, and the last NaN wins.
"""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I64, Type
from skimconv.jit.values import Value, maximum, minimum, where


class Reduction(Enum):
    MAX = auto()
    MEAN = auto()  # the sum, over the output's divisor
    SPREAD = auto()  # the sum of each input over its own divisor: the gradient of MEAN


class Side(NamedTuple):
    """One axis as the kernel reads it."""

    outputs: Value
    stride: Value  # of x
    index_stride: Value  # what a step adds to a maximum's index
    step: Value
    spans: Value  # the address of (first, count) for each output
    divisors: Value  # the address of an integer for each output, or for each input with SPREAD

    def span(self, output: Value) -> tuple[Value, Value]:
        pair = Pointer.at(self.spans, I64) + output * 2
        return pair[0], pair[1]

    def divisor(self, position: Value, WIDE: Type) -> Value:
        return Pointer.at(self.divisors, I64)[position].to(WIDE)


def _vectors(width: int, lanes: int) -> list[tuple[int, int]]:
    return [(at, min(lanes, width)) for at in range(0, width, lanes)]


class _Running:
    """The reduction so far of one vector."""

    def __init__(
        self, b: Builder, REDUCTION: Reduction, WIDE: Type, first_index: Value | None
    ) -> None:
        self._is_max = REDUCTION is Reduction.MAX
        self.value = b.variable(-math.inf if self._is_max else 0.0, WIDE)
        self.index = None if first_index is None else b.variable(first_index.broadcast(WIDE.lanes))

    def take(self, value: Value, weight: Value | None, index: Value | None, in_order: bool) -> None:
        """`in_order` promises that `index` exceeds all indices so far."""
        if not self._is_max:
            self.value.add_product(value, 1.0 if weight is None else weight)
            return
        best = self.value.get()
        wins = (value > best) | value.is_nan()
        if self.index is not None and index is not None:
            if not in_order:
                earlier = index < self.index
                later_nan = value.is_nan() & ~(best.is_nan() & earlier)
                wins = (value > best) | ((value == best) & earlier) | later_nan
            self.index.set(where(wins, index, self.index))
        self.value.set(where(wins, value, best))


class _Lines:
    """The input lines of one output line's window: offset, index and weight of each."""

    def __init__(self, b: Builder, WIDE: Type) -> None:
        self._b, self._wide = b, WIDE
        self.offsets, self.indices = b.scratch("offsets", I64), b.scratch("line_indices", I64)
        self.weights = b.scratch("weights", WIDE)
        self.count, self.divisor = b.variable(0), b.variable(0.0, WIDE)

    def start(self, offset: Value, divisor: Value, REDUCTION: Reduction) -> None:
        self.offsets[0], self.indices[0] = offset, 0
        self.weights[0] = 1.0 / divisor
        self.count.set(1)
        self.divisor.set(divisor if REDUCTION is Reduction.MEAN else 1.0)

    def widen(self, side: Side, output: Value, REDUCTION: Reduction) -> None:
        """Repeat the lines so far for each input along one more axis, the first last, in place."""
        b, (first, taps) = self._b, side.span(output)
        with b.loop(taps) as countdown, b.loop(self.count) as line:
            tap = taps - 1 - countdown
            at, copy = first + tap * side.step, tap * self.count + line
            self.offsets[copy] = self.offsets[line] + at * side.stride
            if REDUCTION is Reduction.MAX:
                self.indices[copy] = self.indices[line] + at * side.index_stride
            if REDUCTION is Reduction.SPREAD:
                self.weights[copy] = self.weights[line] / side.divisor(at, self._wide)
        self.count.set(self.count * taps)
        if REDUCTION is Reduction.MEAN:
            self.divisor.set(self.divisor * side.divisor(output, self._wide))


class Types(NamedTuple):
    """`indices` is what maxima's indices are computed in, and `index_out` stored in, or None."""

    x: Type
    out: Type
    indices: Type | None = None
    index_out: Type | None = None


@kernel
def pool(b: Builder, REDUCTION: Reduction, TYPES: Types, POOLS_LINE: bool, STRIDE: int) -> None:
    """Without `POOLS_LINE` lines pass through, and may bring the indices of an earlier pooling.

    `sides` has the outer axes from the innermost on, and then the line. `pieces` has the first
    input of each `piece` outputs of a line, and how many inputs they cover. With a `STRIDE`,
    `inner` is 1 and the `regular` outputs have like windows that far apart, so they go by vectors.
    These read up to `STRIDE - 1` elements past a piece in `held` and `held_indices`, and drop them.
    """
    WIDE, INDEX, lanes = TYPES.x.widened, TYPES.indices, b.lanes(TYPES.x)
    x, out = b.pointer("x", TYPES.x), b.pointer("out", TYPES.out)
    carried = b.pointer("carried", INDEX or I64)
    indices = b.pointer("indices", TYPES.index_out or I64)
    sides, pieces = b.pointer("sides", I64), b.pointer("pieces", I64)
    rank, plane_stride, plane_lines = b.integers("rank plane_stride plane_lines")
    line_outputs, inner, divisor = b.integers("line_outputs inner divisor")
    piece, line_pieces, piece_count, task_pieces = b.integers(
        "piece line_pieces piece_count task_pieces"
    )
    regular = b.integers("regular_from regular_to")
    lines = _Lines(b, WIDE)
    held = b.scratch("held", WIDE)
    held_indices = b.scratch("held_indices", INDEX or I64)
    widths = (2 * lanes, lanes, 1) if INDEX else (4 * lanes, 2 * lanes, lanes, 1)

    def side(axis: Value) -> Side:
        return Side(*(sides[axis * len(Side._fields) + n] for n in range(len(Side._fields))))

    def finish(running: _Running, at: Value, by: Value, is_empty: Value) -> None:
        out.store(at, running.value / by if REDUCTION is Reduction.MEAN else running.value)
        if running.index is not None:
            indices.store(at, where(is_empty, -1, running.index).to(indices.element))

    def reduce_lines(start: Value, vectors: Sequence[tuple[int, int]]) -> list[_Running]:
        def index_of(line: Value | int, at: Value, count: int) -> Value | None:
            if INDEX is None:
                return None
            own = lines.indices[line].to(INDEX)
            return own if POOLS_LINE else own + carried.load(at, count)

        first = where(lines.count > 0, lines.offsets[0], 0) + start
        running = [
            _Running(b, REDUCTION, WIDE * count, index_of(0, first + at, count))
            for at, count in vectors
        ]
        with b.loop(lines.count) as line:
            offset = lines.offsets[line] + start
            weight = lines.weights[line] if REDUCTION is Reduction.SPREAD else None
            for each, (at, count) in zip(running, vectors, strict=True):
                each.take(
                    x.load(offset + at, count), weight, index_of(line, offset + at, count), True
                )
        return running

    def reduce_window(
        output: Value, channel: Value | int, width: int, first_input: Value, target: Value, GAP: int
    ) -> None:
        """Of `width` channels; or with a `GAP` between their inputs, of `width` outputs."""
        along, vectors = side(rank), _vectors(width, lanes)
        first, taps = along.span(output)
        never = None if INDEX is None else b.constant(INDEX, 2 ** (INDEX.bits - 1) - 1)
        running = [_Running(b, REDUCTION, WIDE * count, never) for _, count in vectors]

        def load(source: Pointer, offset: Value, count: int) -> Value:
            loaded = source.load(offset, count * max(GAP, 1))
            return loaded.shuffle(range(0, count * GAP, GAP)) if GAP > 1 else loaded

        with b.loop(taps) as tap:
            position = first + tap * along.step
            offset = (position - first_input) * inner + channel
            spreads = REDUCTION is Reduction.SPREAD
            weight = 1.0 / along.divisor(position, WIDE) if spreads else None
            for each, (at, count) in zip(running, vectors, strict=True):
                index = INDEX and load(held_indices, offset + at, count) + position.to(INDEX)
                if INDEX and index is not None and GAP:
                    index = index + b.constant(INDEX, range(0, count * GAP, GAP))
                each.take(load(held, offset + at, count), weight, index, False)
        by = lines.divisor.get()
        if REDUCTION is Reduction.MEAN:
            by = by * along.divisor(output, WIDE)
        for each, (at, _) in zip(running, vectors, strict=True):
            finish(each, target + output * inner + channel + at, by, taps * lines.count == 0)

    def reduce_windows(first: Value, stop: Value, first_input: Value, target: Value) -> None:
        """`target` is the offset of the line's first output."""
        if not STRIDE:
            for channel, width in b.cover(inner, widths):
                with b.span(first, stop) as output:
                    reduce_window(output, channel, width, first_input, target, 0)
            return
        low, high = maximum(first, regular[0]), minimum(stop, regular[1])
        low, high = (where(high - low >= lanes, each, stop) for each in (low, high))
        for at, _ in b.cover(high - low, [lanes]):
            reduce_window(low + at, 0, lanes, first_input, target, STRIDE)
        with b.loop(stop - first - (high - low)) as other:
            output = first + other + where(first + other < low, 0, high - low)
            reduce_window(output, 0, 1, first_input, target, 0)

    with b.tasks() as task:
        with b.span(task * task_pieces, minimum((task + 1) * task_pieces, piece_count)) as number:
            line, part = number // line_pieces, number % line_pieces
            first_input, inputs = pieces[part * 2], pieces[part * 2 + 1]
            lines.start(line // plane_lines * plane_stride, divisor.to(WIDE), REDUCTION)
            remaining = b.variable(line)
            with b.loop(rank) as axis:
                outer = side(axis)
                lines.widen(outer, remaining % outer.outputs, REDUCTION)
                remaining.set(remaining // outer.outputs)

            target = (line * line_outputs + part * piece) * inner
            for start, width in b.cover(inputs * inner, widths):
                vectors = _vectors(width, lanes)
                running = reduce_lines(first_input * inner + start, vectors)
                for each, (at, _) in zip(running, vectors, strict=True):
                    if not POOLS_LINE:
                        finish(each, target + start + at, lines.divisor, lines.count == 0)
                        continue
                    held.store(start + at, each.value)
                    if each.index is not None:
                        held_indices.store(start + at, each.index)
            if POOLS_LINE:
                stop = minimum(part * piece + piece, line_outputs)
                reduce_windows(part * piece, stop, first_input, line * line_outputs * inner)


@kernel
def unpool(b: Builder, DTYPE: Type) -> None:
    """grad_x[plane, indices[plane, output, c], c] += grad[plane, output, c], from zero.

    A task clears one band of a plane and adds to it, in order. `bands` has each band's range of
    inputs and the range of outputs that can point into it. Any other index is ignored.
    """
    grad, grad_x = b.pointer("grad", DTYPE), b.pointer("grad_x", DTYPE.widened)
    indices, bands = b.pointer("indices", I64), b.pointer("bands", I64)
    inputs, outputs, inner, band_count = b.integers("inputs outputs inner band_count")
    count, task_bands = b.integers("count task_bands")
    lanes, ignored = b.lanes(DTYPE), b.stack(DTYPE.widened, 1)
    ignored[0] = 0.0
    with (
        b.tasks() as task,
        b.span(task * task_bands, minimum((task + 1) * task_bands, count)) as number,
    ):
        plane, band = number // band_count, bands + number % band_count * 4
        low, size = band[0], band[1] - band[0]
        target = grad_x + (plane * inputs + low) * inner
        for at, width in b.cover(size * inner, (lanes, 1)):
            target.store(at, b.constant(DTYPE.widened * width, 0.0))
        with b.span(plane * outputs + band[2], plane * outputs + band[3]) as output:
            with b.loop(inner) as channel:
                place = indices[output * inner + channel] - low
                owned = (place >= 0) & (place < size)
                address = where(owned, (target + place * inner + channel).address, ignored.address)
                Pointer.at(address, DTYPE.widened).add(0, grad[output * inner + channel])
