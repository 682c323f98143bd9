"""Tap tables: for a tile of rows, the input address of each row at each tap.

This is all that the convolution kernels know of rank, stride, dilation, padding and masks. An
entry is one tap: a line of addresses, one for each row, and the tap's number. A row whose tap
falls on zero padding gets the address `nowhere`, and a tap that does so for the whole tile gets
no entry, so in high ranks, where most of a window is border, that work is never done.

Coordinates and byte offsets are float64 vectors, a row in each lane. That is exact below 2^50,
makes division and multiplication single instructions on every target, and lets NaN stand for
"on padding" through all the sums that follow.
"""

import math
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from skimconv.core.layout import TensorSpec
from skimconv.geometry import Phase
from skimconv.jit.builder import Builder
from skimconv.jit.memory import Pointer
from skimconv.jit.types import F64, I8, I64
from skimconv.jit.values import Value, Variable, fma, maximum, minimum, vector_of, where

LINE = 8  # addresses in an entry, which fills a cache line; no tile has more rows

# Adding this rounds a float64 to an integer, which then stands in the low bits of the sum.
_ROUNDER = 1.5 * 2**52
_ROUNDER_BITS = 0x4338 << 48


class _Leg(NamedTuple):
    """One axis as the kernel reads it; see `geometry.Leg`."""

    rows: Value
    per_row: Value  # 1 / rows
    output_bytes: Value
    size: Value
    input_bytes: Value
    origin: Value
    step: Value
    reach: Value
    taps: Value


def describe_phase(
    phase: Phase, x: TensorSpec, out: TensorSpec, block_tiles: int
) -> dict[str, Any]:
    """The arguments of `TapTables`, but for `rows`: the list of row numbers, or None for all."""
    x_bytes, out_bytes = x.byte_strides, out.byte_strides
    legs: list[float] = []
    for leg, into, to in zip(phase.legs[::-1], x_bytes[:1:-1], out_bytes[:1:-1], strict=True):
        legs += [len(leg.rows), 1 / len(leg.rows), to * leg.rows.step, leg.size, into]
        legs += [leg.origin, leg.step, leg.reach, len(leg.taps) if phase.taps else 0]
    entries = 2 * block_tiles * max(phase.taps, 1)
    longest = max(len(leg.taps) for leg in phase.legs) + 1
    return {
        "legs": array("d", legs),  # the innermost axis first
        "rank": len(phase.legs),
        "taps": phase.taps,
        "sample_rows": phase.rows,
        "input_sample": x_bytes[0],
        "output_sample": out_bytes[0],
        "output_start": sum(
            leg.rows.start * to for leg, to in zip(phase.legs, out_bytes[2:], strict=True)
        ),
        "block_tiles": block_tiles,
        "addresses": entries * LINE,
        "tap_numbers": entries,
        "headers": 2 * block_tiles * 2 * LINE,
        "shifts": longest * LINE,
        "live_taps": longest,
    }


def zero_row(x: TensorSpec) -> "array[int]":
    """What a tap on zero padding reads, for any dtype."""
    return array("q", [0]) * x.shape[1]


def _quotients(numbers: Value, reciprocal: Value) -> Value:
    return (fma(numbers + 0.5, reciprocal, -0.5) + _ROUNDER) - _ROUNDER


class TapTable(NamedTuple):
    """One tile's table."""

    addresses: Pointer  # [entries, LINE]
    taps: Pointer  # [entries]
    header: Pointer  # each row's byte offset in the output, then the number of entries
    tile_rows: int

    @property
    def entries(self) -> Value:
        return self.header[LINE]

    def output(self, tensor: Pointer, row: Value | int) -> Pointer:
        """Where a row lies in the output. Rows beyond a short tile's last repeat that one."""
        return (tensor.view(I8) + self.header[row]).view(tensor.element)

    def outputs(self, tensor: Pointer, like: Pointer | None = None) -> list[Pointer]:
        """If `tensor` has another dtype than the output, give that as `like`."""
        if like is not None and like.element != tensor.element:
            return [tensor + self.header[row] // like.element.size for row in range(self.tile_rows)]
        return [self.output(tensor, row) for row in range(self.tile_rows)]

    def inputs(self, entry: Value) -> list[Value]:
        """Each row's input address. Rows beyond a short tile's last read `nowhere`."""
        line = self.addresses + entry * LINE
        return [line[row] for row in range(self.tile_rows)]

    def input_vector(self, entry: Value) -> Value:
        return self.addresses.load(entry * LINE, _lanes_for(self.tile_rows))


def _lanes_for(rows: int) -> int:
    return LINE if rows > LINE // 2 else LINE // 2


class Block(NamedTuple):
    """Tiles whose tables are filled."""

    tables: "TapTables"
    first_table: Value
    next_table: Value
    rows: Value

    @property
    def to_next(self) -> Value:
        """Elements from a line of addresses to its counterpart in the next block."""
        return (self.next_table - self.first_table) * self.tables.taps * LINE

    @contextmanager
    def tiles(self) -> Iterator[tuple[TapTable, Value, TapTable]]:
        """Each tile's table and rows, and a table of the next block, fit only for prefetching."""
        tables = self.tables
        with tables.builder.blocks(0, self.rows, tables.tile_rows) as (row, rows):
            tile = row // tables.tile_rows
            yield tables[self.first_table + tile], rows, tables[self.next_table + tile]


class _Latest(NamedTuple):
    """The table that was made last."""

    tile: Variable
    row: Variable  # its first
    stop: Variable  # the row up to which its line has all taps of the last axis inside the input


class TapTables:
    """Room for the tables of two blocks of tiles, and the means to fill them."""

    def __init__(
        self,
        b: Builder,
        ROWS: int,
        PADDING_MODE: str = "zeros",
        keeps_taps: Value | None = None,
        repeats: bool = False,
    ) -> None:
        """Under `keeps_taps`, also those on padding get entries.

        With `repeats`, a table is the last one moved on where it can be. Listed rows must ascend.
        """
        self.builder, self.tile_rows, self._mode = b, ROWS, PADDING_MODE
        self._keeps_taps, self._repeats = keeps_taps, repeats
        self._lanes = _lanes_for(ROWS)
        self._legs, self._list = b.pointer("legs", F64), b.pointer("rows", I64)
        self._rank, self.taps, self.block_tiles = b.integers("rank taps block_tiles")
        self._sample_rows, self._input_sample, self._output_sample, self._output_start = (
            number.to(F64)
            for number in b.integers("sample_rows input_sample output_sample output_start")
        )
        self._per_sample = 1.0 / self._sample_rows
        self._addresses, self._taps = b.scratch("addresses", I64), b.scratch("tap_numbers", I64)
        self._headers = b.scratch("headers", I64)
        self._shifts, self._live = b.scratch("shifts", F64), b.scratch("live_taps", I64)

    def __getitem__(self, tile: Value) -> TapTable:
        first = tile * maximum(self.taps, 1)
        header = self._headers + tile * (2 * LINE)
        return TapTable(self._addresses + first * LINE, self._taps + first, header, self.tile_rows)

    @contextmanager
    def blocks(self, start: Value, stop: Value, source: Value, nowhere: Value) -> Iterator[Block]:
        """Loop over the rows in blocks, filling tables one block ahead of their use."""
        b, size = self.builder, self.block_tiles * self.tile_rows
        filling, latest = b.variable(0), _Latest(*(b.variable(0) for _ in _Latest._fields))
        with b.blocks(start - size, stop, size) as (first, rows):
            with b.blocks(0, minimum(stop - first - size, size), self.tile_rows) as (row, count):
                tile, place = filling + row // self.tile_rows, first + size + row
                if self._repeats:
                    self._renew(latest, tile, place, count, source, nowhere)
                else:
                    self._fill(tile, place, count, source, nowhere)
            filled = filling.get()
            filling.set(self.block_tiles - filled)
            with b.when(first >= start):
                yield Block(self, filling.get(), filled, rows)

    def _renew(
        self,
        latest: _Latest,
        tile: Value,
        first: Value,
        count: Value,
        source: Value,
        nowhere: Value,
    ) -> None:
        """As `_fill`, which on few channels takes longer than a tile's products."""
        b, height, leg = self.builder, self.tile_rows, self._leg(self.builder.constant(I64, 0))
        top, bottom = self.row_number(first), self.row_number(first + count - 1)
        follows = (top == latest.row + height) & (count == height) & (bottom == top + (height - 1))
        with b.when(is_moved := follows & (bottom < latest.stop)):
            old, new = self[latest.tile.get()], self[tile]
            entries, lanes = old.entries, self._lanes
            shift = (leg.step * leg.input_bytes).to(I64) * height
            with b.loop(entries) as entry:
                addresses = old.input_vector(entry)
                is_padding = addresses == nowhere
                new.addresses.store(entry * LINE, where(is_padding, addresses, addresses + shift))
                new.taps[entry] = old.taps[entry]
            new.header.store(0, old.header.load(0, lanes) + leg.output_bytes.to(I64) * height)
            new.header[LINE] = entries
        with b.when(~is_moved):
            self._fill(tile, first, count, source, nowhere)
            rows, size, origin, step = (
                n.to(I64) for n in (leg.rows, leg.size, leg.origin, leg.step)
            )
            reach, at = ((leg.taps - 1.0) * leg.reach).to(I64), top % rows
            room = size - 1 - (origin + at * step + maximum(reach, 0))
            is_inside = (origin + at * step + minimum(reach, 0) >= 0) & (room >= 0)
            is_run = (count == height) & (bottom == top + (height - 1))
            latest.stop.set(
                where(is_inside & is_run, top + minimum(room // step + 1, rows - at), 0)
            )
        latest.tile.set(tile)
        latest.row.set(top)

    def _fill(self, tile: Value, first: Value, count: Value, source: Value, nowhere: Value) -> None:
        """Make table `tile` for `count` rows from the `first`, of the input at address `source`."""
        b, table, lanes = self.builder, self[tile], self._lanes
        numbers = self._row_numbers(first, count)
        sample = _quotients(numbers, self._per_sample)
        remaining = b.variable(numbers - sample * self._sample_rows)
        output = b.variable(fma(sample, self._output_sample, self._output_start))
        in_tile = b.constant(I64, range(lanes)) < count
        offsets = table.addresses.view(F64)
        offsets.store(0, where(in_tile, fma(sample, self._input_sample, _ROUNDER), math.nan))
        table.taps[0] = 0
        entries, taps_inside = b.variable(1), b.variable(1)

        def to_address(offset: Value) -> Value:
            address = offset.view(I64) + (source - _ROUNDER_BITS)
            return where(offset.is_nan(), nowhere.view(F64), address.view(F64))

        def expand(live: Value, finish: Callable[[Value], Value]) -> None:
            """Each live tap copies the entries so far; the first goes last, over them."""
            with b.loop(live) as countdown:
                index = live - 1 - countdown
                shift, tap = self._shifts.load(index * LINE, lanes), self._live[index] * taps_inside
                copies, copied_taps = offsets + index * entries * LINE, table.taps + index * entries
                with b.loop(entries) as entry:
                    copies.store(entry * LINE, finish(offsets.load(entry * LINE, lanes) + shift))
                    copied_taps[entry] = table.taps[entry] + tap

        with b.loop(self._rank) as axis:
            leg = self._leg(axis)
            outer = _quotients(remaining, leg.per_row)
            coordinate = remaining - outer * leg.rows
            remaining.set(outer)
            output.add_product(coordinate, leg.output_bytes)
            live = self._find_live_taps(leg, fma(coordinate, leg.step, leg.origin))
            with b.when(axis + 1 < self._rank):
                expand(live, lambda offset: offset)
            with b.when(axis + 1 >= self._rank):
                expand(live, to_address)
            entries.set(entries * live)
            taps_inside.set(taps_inside * leg.taps.to(I64))
        table.header.store(0, (output + _ROUNDER).view(I64) - _ROUNDER_BITS)
        table.header[LINE] = entries

    def row_number(self, place: Value) -> Value:
        number = self.builder.variable(place)
        with self.builder.when(self._list.is_given):
            number.set(self._list[place])
        return number.get()

    def _row_numbers(self, first: Value, count: Value) -> Value:
        """Lanes beyond `count` repeat the last row, so that they keep no tap alive."""
        b, last = self.builder, first + count - 1
        places = [minimum(first + lane, last) for lane in range(self.tile_rows)]
        numbers = b.variable(
            minimum(b.constant(F64, range(self._lanes)) + first.to(F64), last.to(F64))
        )
        with b.when(self._list.is_given):
            listed = [self._list[place] for place in places]
            whole = vector_of(listed + listed[-1:] * (self._lanes - self.tile_rows))
            numbers.set((whole + _ROUNDER_BITS).view(F64) - _ROUNDER)
        return numbers.get()

    def _leg(self, axis: Value) -> _Leg:
        fields = len(_Leg._fields)
        return _Leg(*(self._legs[axis * fields + field] for field in range(fields)))

    def _find_live_taps(self, leg: _Leg, start: Value) -> Value:
        """List the taps of one axis that some row has inside the input, with their offsets."""
        b = self.builder
        live, at = b.variable(0), b.variable(start)
        with b.loop(leg.taps.to(I64)) as tap:
            coordinate = _folded(at.get(), leg.size, self._mode)
            inside = (coordinate >= 0.0) & (coordinate < leg.size)
            self._shifts.store(live * LINE, where(inside, coordinate * leg.input_bytes, math.nan))
            self._live[live] = tap
            is_met = inside.any()
            live += (is_met if self._keeps_taps is None else is_met | self._keeps_taps).to(I64)
            at += leg.reach
        return live.get()


def _folded(at: Value, size: Value, mode: str) -> Value:
    """The input coordinate that padding copies to `at`."""
    last = size - 1.0
    if mode == "reflect":
        return where(at < 0.0, -at, where(at > last, last + last - at, at))
    if mode == "circular":
        return where(at < 0.0, at + size, where(at > last, at - size, at))
    return minimum(maximum(at, 0.0), last) if mode == "replicate" else at
