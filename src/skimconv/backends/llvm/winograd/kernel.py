"""Winograd's F(SIDE x SIDE, 3 x 3) on the last two axes, for a square of outputs at a time.

That takes 16 products for 4 outputs, or 36 for 16, where a direct sum takes 9 for each.

    V = B' d B of the input patch d under a square;  U = G g G' of a 3 x 3 kernel g
    M = sum over the other axes' taps and the input channels of U * V;  square = A' M A

    task: a slab of transformed weight panels by a chunk of squares
      tile of squares, tap of the other axes: transform the patches
        panel, each product: the direct kernel's register tile, over input channels
      square, panel: transform back; store it at once, or else each output that is wanted

Squares are the rows of a phase whose taps are the patch, so the tap tables serve as they are. `x`
is channels-last with a vector of channels or more, and there is one group.
"""

import functools
from collections.abc import Iterator

from skimconv.backends.llvm.activation import activate
from skimconv.backends.llvm.panels import Panels, packed_slab_tasks
from skimconv.backends.llvm.taps import LINE, TapTable, TapTables
from skimconv.backends.llvm.tiles import Accumulators, clear
from skimconv.backends.llvm.winograd import transforms
from skimconv.backends.llvm.winograd.contrast import Contrast
from skimconv.core.activation import Activation
from skimconv.core.machine import Tile
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import CACHE_LINE, kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I8, I64, Type
from skimconv.jit.values import Value, Variable, ceil_div, minimum, vector_of, where

KERNEL_TAPS = 9


def _transform_panel(
    b: Builder,
    panels: Panels,
    outer_taps: Value,
    plain: Pointer,
    packed: Pointer,
    SIDE: int,
    FLIPPED: bool,
) -> None:
    lanes, size, PRODUCTS = b.lanes(plain.element), panels.tap_size, (SIDE + 2) ** 2
    weights = functools.partial(transforms.weights, side=SIDE)
    with b.loop(outer_taps) as tap, b.span(0, size, lanes) as at:
        source, target = plain + tap * KERNEL_TAPS * size + at, packed + tap * PRODUCTS * size + at
        taps = range(KERNEL_TAPS)[::-1] if FLIPPED else range(KERNEL_TAPS)
        values = transforms.along_both_axes(
            weights, 3, lambda n: source.load(taps[n] * size, lanes)
        )
        for product, value in values:
            target.store(product * size, value)


class _Patches:
    """The transformed inputs of a tile of squares, as [product][square][channel]."""

    def __init__(
        self, b: Builder, DTYPE: Type, ROWS: int, SIDE: int, channels: Value, zeros: Value
    ) -> None:
        self._b, self._dtype, self._rows, self._side = b, DTYPE, ROWS, SIDE + 2
        self._channels, self._zeros = channels, zeros
        self._held, self._pitch = b.scratch("patches", DTYPE.widened), b.integer("patch_pitch")
        self._addresses = b.stack(I64, self._side**2 * LINE)
        self.contrast = Contrast(b, DTYPE, ROWS, channels) if SIDE == 4 else None

    def take(self, table: TapTable, entry: Variable) -> Value:
        """Transform the patches of the outer tap at `entry`, move past it, and say which it is."""
        PRODUCTS = self._side**2
        b, lanes, outer = self._b, self._b.lanes(self._dtype), table.taps[entry] // PRODUCTS
        for pixel in range(PRODUCTS):
            self._addresses.store(pixel * LINE, self._zeros.broadcast(LINE))
        with b.repeat() as loop:
            loop.only_while(entry < table.entries)
            loop.only_while(table.taps[entry] // PRODUCTS == outer)
            self._addresses.store(table.taps[entry] % PRODUCTS * LINE, table.input_vector(entry))
            entry += 1
        with b.loop(self._rows) as row:
            pixels, held = self._addresses + row, self._held + row * self._channels

            def load(channel: Value, pixel: int) -> Value:
                return Pointer.at(pixels[pixel * LINE], self._dtype).load(channel, lanes)

            for channel, _ in b.cover(self._channels, [lanes]):
                place, down = held + channel, self._pitch * self._side
                patch = functools.partial(load, channel)
                for n, value in transforms.along_both_axes(transforms.inputs, self._side, patch):
                    place.store(0, value)
                    ends_column = n + self._side >= PRODUCTS
                    step = self._pitch - down * (self._side - 1) if ends_column else down
                    place = (place + step).opaque()
            if self.contrast is not None:
                self.contrast.add(row, load)
        return outer

    def of(self, product: Value) -> list[Pointer]:
        first = self._held + product * self._pitch
        return [first + row * self._channels for row in range(self._rows)]


class _Squares:
    """Which outputs of a square exist and are active, and where they lie."""

    def __init__(self, b: Builder, SIDE: int) -> None:
        self._b, self._side, self._mask = b, SIDE, b.pointer("mask", I8)
        self._height, self._width = b.integers("height width")
        self._out_line, self._out_pixel = b.integers("out_line out_pixel")

    def prefetch(self, first: Pointer) -> None:
        for place in range(self._side**2):
            first.prefetch(self.offset(place), write=True)

    def _locate(self, number: Value) -> tuple[Value, Value, Value]:
        """A square's first pixel, and how many of its rows and columns exist."""
        side = self._side
        across, down = ceil_div(self._width, side), ceil_div(self._height, side)
        line, left = number // across, number % across * side
        plane, top = line // down, line % down * side
        first = (plane * self._height + top) * self._width + left
        return first, minimum(self._height - top, side), minimum(self._width - left, side)

    def mark(self, number: Value, contrast: Contrast) -> None:
        first, rows, columns = self._locate(number)
        with self._b.loop(rows) as row, self._b.loop(columns) as column:
            contrast.mark(first + row * self._width + column)

    def wanted(self, number: Value) -> Value:
        """A bit for each place in the square. Only side 2 reads a mask."""
        b, side, one = self._b, self._side, self._b.constant(I64, 1)
        first, rows, columns = self._locate(number)
        first_column = sum(1 << row * side for row in range(side))
        bits = b.variable((((one << columns) - 1) * first_column) & ((one << rows * side) - 1))
        if side == 2:
            with b.when(self._mask.is_given):
                right, below = columns - 1, (rows - 1) * self._width
                flags = vector_of(
                    [self._mask[first + at] for at in (0, right, below, below + right)]
                )
                bits.set(bits & (flags != 0).lane_bits())
        return bits.get()

    def offset(self, place: Value | int) -> Value:
        """In the output, from the square's first."""
        return self._out_line * (place // self._side) + self._out_pixel * (place % self._side)


@kernel
def winograd(
    b: Builder,
    DTYPE: Type,
    TILE: Tile,
    SIDE: int,
    FLIPPED: bool,
    ACTIVATION: Activation,
    RESIDUAL: bool,
) -> None:
    """`FLIPPED` is for a transposed convolution. The rest is as in `direct`."""
    WIDE, lanes, SQUARE, PRODUCTS = DTYPE.widened, b.lanes(DTYPE), SIDE**2, (SIDE + 2) ** 2
    x, weight, bias, out, residual = (
        b.pointer(name, DTYPE) for name in ("x", "weight", "bias", "out", "residual")
    )
    out_channel, fetched_bytes = b.integers("out_channel fetched_bytes")
    row_count, chunk_rows, chunks = b.integers("row_count chunk_rows chunks")
    tables, squares, zeros = (
        TapTables(b, TILE.rows),
        _Squares(b, SIDE),
        b.pointer("zeros", I8).address,
    )
    outer_taps = tables.taps // PRODUCTS
    panels = Panels(b, DTYPE, TILE.vectors, outer_taps * KERNEL_TAPS)
    patches, width = _Patches(b, DTYPE, TILE.rows, SIDE, panels.inputs, zeros), panels.width
    contrast = patches.contrast
    plain, totals = b.scratch("plain", WIDE), b.scratch("totals", WIDE)
    panel_size, tile_size = width + tables.taps * panels.tap_size, TILE.rows * width
    results, no_sums = b.stack(WIDE, SQUARE * width), b.stack(WIDE, tile_size)
    clear(b, no_sums, tile_size)

    def multiply(table: TapTable, later: TapTable, slab_count: Value) -> None:
        entry = b.variable(0)
        if contrast is not None:
            contrast.start()
        with b.when(table.entries == 0):
            clear(b, totals, slab_count * PRODUCTS * tile_size)
        with b.repeat() as loop:
            loop.only_while(entry < table.entries)
            first_entry = entry.get()
            outer = patches.take(table, entry)
            with b.loop(slab_count) as index, b.loop(PRODUCTS) as product:
                with b.span(index * CACHE_LINE, fetched_bytes, slab_count * CACHE_LINE) as at:
                    for address in later.inputs(minimum(first_entry + product, tables.taps - 1)):
                        Pointer.at(address, I8).prefetch(at)
                tile = totals + (index * PRODUCTS + product) * tile_size
                start = Pointer.at(where(first_entry == 0, no_sums.address, tile.address), WIDE)
                sums = Accumulators(
                    b, DTYPE, *TILE, initial=[start + r * width for r in range(TILE.rows)]
                )
                weights = (
                    slab
                    + index * panel_size
                    + width
                    + (outer * PRODUCTS + product) * panels.tap_size
                )
                sums.add_products(patches.of(product), panels.inputs, weights)
                for r in range(TILE.rows):
                    sums.store_row(r, tile + r * width)

    def finish(table: TapTable, row: Value, wanted: Value, index: Value, panel: Value) -> None:
        first_output = panel * width
        columns = minimum(panels.outputs - first_output, width)
        is_whole = (wanted == 2**SQUARE - 1) & (columns == width) & (out_channel == 1)
        with b.span(0, width, lanes) as at:
            products = totals + index * PRODUCTS * tile_size + row * width + at
            biases = (slab + index * panel_size).load(at, lanes)

            def square() -> Iterator[tuple[int, Value]]:
                return transforms.along_both_axes(
                    transforms.outputs, SIDE + 2, lambda n: products.load(n * tile_size, lanes)
                )

            with b.when(is_whole):
                for n, value in square():
                    shift, total = squares.offset(n) + first_output + at, value + biases
                    if RESIDUAL:
                        total = total + table.output(residual, row).load(shift, lanes)
                    table.output(out, row).store(shift, activate(total, ACTIVATION))
            with b.when(~is_whole):
                for n, value in square():
                    results.store(n * width + at, value + biases)
        with b.when(~is_whole), b.loop(SQUARE) as place, b.when((wanted >> place) & 1 != 0):
            sums = Accumulators(b, DTYPE, 1, TILE.vectors, initial=[results + place * width])
            shift = first_output * out_channel + squares.offset(place)
            if RESIDUAL:
                sums.add_from([table.output(residual, row) + shift], columns, out_channel)
            sums.activate(ACTIVATION)
            sums.store_columns([table.output(out, row) + shift], columns, out_channel)

    def pack(panel: Value, packed: Pointer) -> None:
        panels.pack_with_bias(panel, weight, bias, plain)
        packed.copy_from(plain, width)
        _transform_panel(b, panels, outer_taps, plain + width, packed + width, SIDE, FLIPPED)

    tasks = packed_slab_tasks(b, chunks, weight, panel_size, pack)
    with tasks as (slab, first_panel, slab_count, chunk):
        first_row = chunk * chunk_rows
        done, last_row = b.variable(first_row), minimum(first_row + chunk_rows, row_count)
        with (
            tables.blocks(first_row, last_row, x.address, zeros) as block,
            block.tiles() as (table, rows, later),
        ):
            _, first_output, _ = panels.locate(first_panel)

            def prefetch(row: Value | int, index: Value) -> None:
                squares.prefetch(
                    table.output(out, row) + (first_output + index * width) * out_channel
                )

            with b.loop(slab_count) as index:
                prefetch(0, index)
            multiply(table, later, slab_count)
            with b.loop(rows) as row:
                wanted = squares.wanted(number := tables.row_number(done + row))
                if contrast is not None:
                    with b.when(contrast.is_measured), b.when(contrast.is_too_high(row, wanted)):
                        squares.mark(number, contrast)
                with b.loop(slab_count) as index:
                    prefetch(minimum(row + 1, rows - 1), index)
                    finish(table, row, wanted, index, first_panel + index)
            done += rows
