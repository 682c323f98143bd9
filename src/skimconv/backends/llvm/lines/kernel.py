"""Convolutions with few input or few output channels, a line of outputs at a time, in any rank.

    task: a chunk of output lines
      line: stage the input lines that it meets, unless they still are
        few inputs: register tile of pixels by output channels, with one broadcast for each product
        few outputs: phase of the stride, register tile of output channels by vectors of pixels

A staged line is [channel][pixel] in scratch with its zero padding, so no product minds a border.
Each axis but the last has a table with a row for each output: the number of its taps, and for each
the input's offset, a share of the number of its slot in scratch, and the weights' offset.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from skimconv.backends.llvm.activation import activate
from skimconv.backends.llvm.matrix.product import Product, Shape
from skimconv.backends.llvm.region.flags import each_line
from skimconv.backends.llvm.region.tiles import Wanted
from skimconv.backends.llvm.rows import Access, Line, pieces
from skimconv.backends.llvm.tiles import Accumulators, clear
from skimconv.backends.llvm.transpose import transposed
from skimconv.core.activation import Activation
from skimconv.core.machine import Tile
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I64, Type
from skimconv.jit.values import Value, minimum

AXIS_FIELDS = 4  # its outputs, their stride, where its table starts, and the length of a row
PHASE_FIELDS = 5  # its first output and their number; its taps, the first's pixel and its weights
_SQUARE = 8


class _Met(NamedTuple):
    """The lines that an output line meets: each one's place in scratch, and its weights'."""

    count: Value  # type: ignore[assignment]
    entries: Pointer
    staged: Pointer
    has_tile: Callable[[Value], Value]  # whether the output line's is wanted

    def line(self, number: Value) -> Pointer:
        return self.staged + self.entries[number * 3 + 1]

    def weights(self, number: Value) -> Value:
        return self.entries[number * 3 + 2]


def _stage(b: Builder, source: Pointer, target: Pointer) -> None:
    inputs, width, pitch, channel_step, step = b.integers("inputs width pitch x_channel x_pixel")
    lanes, side = b.lanes(source.element), min(b.lanes(source.element), _SQUARE)
    in_vectors = (step == 1) & (width >= lanes)
    in_squares = ~in_vectors & (channel_step == 1) & (inputs >= side) & (width >= side)
    with b.when(in_vectors), b.loop(inputs) as channel:
        for at, _ in b.cover(width, [lanes]):
            target.store(channel * pitch + at, source.load(channel * channel_step + at, lanes))
    with b.when(in_squares):
        for at, _ in b.cover(width, [side]):
            for channel, _ in b.cover(inputs, [side]):
                square = transposed(
                    [source.load((at + n) * step + channel, side) for n in range(side)]
                )
                for n, values in enumerate(square):
                    target.store((channel + n) * pitch + at, values)
    with b.when(~in_vectors & ~in_squares), b.loop(inputs) as channel, b.loop(width) as at:
        target[channel * pitch + at] = source[channel * channel_step + at * step]


@contextmanager
def _lines(b: Builder, DTYPE: Type) -> Iterator[tuple[Value, _Met]]:
    """Each output line's offset in the output, and what it meets."""
    x, axes, taps = b.pointer("x", DTYPE), b.pointer("axes", I64), b.pointer("taps", I64)
    rank, x_sample, out_sample = b.integers("rank x_sample out_sample")
    slots, slot_size, left = b.integers("slots slot_size left")
    staged = b.scratch("staged", DTYPE.widened)
    held = b.scratch("held", I64)
    entries = b.scratch("entries", I64)
    is_ready, wanted = b.variable(0), Wanted(b)
    with each_line(b) as line, b.when(wanted.has_line(line)):
        with b.when(is_ready == 0):
            is_ready.set(1)
            clear(b, staged, slots * slot_size)
            with b.loop(slots) as slot:
                held[slot] = -1
        remaining, start, count = b.variable(line), b.variable(0), b.variable(1)
        for field in range(3):
            entries[field] = 0
        with b.loop(rank) as number:
            axis = axes + number * AXIS_FIELDS
            row = taps + (axis[2] + remaining % axis[0] * axis[3])
            start += remaining % axis[0] * axis[1]
            remaining.set(remaining // axis[0])
            with b.loop(row[0]) as countdown, b.loop(count) as entry:
                tap = row[0] - 1 - countdown  # the first goes last, over the entries so far
                for field in range(3):
                    own = entries[entry * 3 + field] + row[tap * 3 + 1 + field]
                    entries[(tap * count + entry) * 3 + field] = own
            count.set(count * row[0])
        with b.loop(count) as entry:
            offset, slot = entries[entry * 3] + remaining * x_sample, entries[entry * 3 + 1]
            entries[entry * 3 + 1] = slot * slot_size
            with b.when(held[slot] != offset):
                held[slot] = offset
                _stage(b, x + offset, staged + (slot * slot_size + left))
        has_tile = functools.partial(wanted.has_tile, line)
        yield start + remaining * out_sample, _Met(count.get(), entries, staged, has_tile)


@kernel
def few_inputs(
    b: Builder, DTYPE: Type, SHAPE: Shape, KERNEL: int, STRIDE: int, DILATION: int
) -> None:
    """`out` has adjacent channels, and a `residual` its strides. Weights are a `Product`'s."""
    out, residual = b.pointer("out", DTYPE), b.pointer("residual", DTYPE)
    inputs, pitch, all_taps, out_width, out_pixel = b.integers(
        "inputs pitch all_taps out_width out_pixel"
    )
    product, ROWS = Product(b, "matrix", DTYPE, SHAPE), SHAPE.tile.rows

    def multiply(sums: Accumulators, panel: Pointer) -> None:
        with b.loop(met.count) as number:
            line, own = met.line(number) + left * STRIDE, panel + met.weights(number) * sums.width
            with b.loop(inputs) as channel:
                source, weights = line + channel * pitch, own + channel * all_taps * sums.width
                with b.loop(KERNEL) as tap:
                    scalars = [source + tap * DILATION + r * STRIDE for r in range(ROWS)]
                    sums.add_outer_product(scalars, weights + tap * sums.width)

    with (
        _lines(b, DTYPE) as (start, met),
        b.span(0, out_width, ROWS) as left,
        b.when(met.has_tile(left // ROWS)),
    ):
        # Rows beyond the line's end share the last one's place.
        places = [start + minimum(left + r, out_width - 1) * out_pixel for r in range(ROWS)]
        added = [residual + place for place in places if SHAPE.has_residual]
        with b.loop(product.panels) as panel:
            product.tile(panel, multiply, [out + place for place in places], added)


@kernel
def few_outputs(
    b: Builder, DTYPE: Type, TILE: Tile, OUT: Access, ACTIVATION: Activation, RESIDUAL: bool
) -> None:
    """`weights` are [block of outputs][tap, then bias][input][output]; a bias is input 0's."""
    out, residual, WIDE = Line(b, "out", OUT), Line(b, "residual", OUT), DTYPE.widened
    weights, phases, lanes = b.pointer("weights", WIDE), b.pointer("phases", I64), b.lanes(DTYPE)
    inputs, outputs, pitch, all_taps, out_channel = b.integers(
        "inputs outputs pitch all_taps out_channel"
    )
    phase_count, reach, tap_step, out_pixel = b.integers("phase_count reach tap_step out_pixel")
    ROWS, WIDTH = TILE.rows, TILE.vectors * lanes
    results = b.stack(WIDE, ROWS * WIDTH)
    with _lines(b, DTYPE) as (start, met), b.loop(phase_count) as number:
        first, count, taps, origin, first_tap = (
            phases[number * PHASE_FIELDS + n] for n in range(5)
        )
        with (
            b.blocks(0, count, WIDTH) as (left, width),
            b.when(met.has_tile(left // WIDTH)),
            b.blocks(0, outputs, ROWS) as (top, height),
        ):
            block, sums = weights + top * (all_taps + 1) * inputs, Accumulators(b, DTYPE, *TILE)
            with b.loop(met.count) as entry, b.loop(taps) as tap:
                source = met.line(entry) + (left + origin + tap * reach)
                own = block + (met.weights(entry) + first_tap + tap * tap_step) * inputs * ROWS
                with b.loop(inputs) as channel:
                    scalars = [own + channel * ROWS + r for r in range(ROWS)]
                    sums.add_outer_product(scalars, source + channel * pitch)
            for n in range(ROWS):
                sums.store_row(n, results + n * WIDTH)
            with b.loop(height) as r:
                row = start + first * out_pixel + (top + r) * out_channel
                bias = block[all_taps * inputs * ROWS + r]
                for piece in pieces(b, left, left + width, lanes):
                    value = results.load(r * WIDTH + piece.at - left, lanes) + bias
                    value = value + residual.load(row, piece) if RESIDUAL else value
                    out.store(row, piece, activate(value, ACTIVATION))
