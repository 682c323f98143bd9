"""Winograd's F(2 x 2, 3 x 3) on the last two axes: 16 products for a quad of outputs, not 36.

    V = B' d B of a 4 x 4 input patch d;  U = G g G' of a 3 x 3 kernel g
    M = sum over the other axes' taps and the input channels of U * V;  quad = A' M A

    task: a slab of transformed weight panels by a chunk of quads
      tile of quads, tap of the other axes: transform the patches
        panel, each of the 16 products: the gather kernel's register tile, over input channels
      quad, panel: transform back; store a whole quad at once, or else each output that is wanted

Quads are the rows of a walk with 4 x 4 taps at stride 2, so the tap tables serve as they are.
The transforms only add, subtract and halve, and an output depends only on inputs in its own
window. `x` is channels-last with a vector of channels or more, and there is one group.
"""

from collections.abc import Callable, Sequence

from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.kernel import CACHE_LINE, kernel
from skimconv.backends.llvm.jit.memory import Pointer
from skimconv.backends.llvm.jit.target import Tile
from skimconv.backends.llvm.jit.types import I8, I16, I64, Type
from skimconv.backends.llvm.jit.values import Value, Variable, ceil_div, minimum, vector_of, where
from skimconv.backends.llvm.kernels.activation import activate
from skimconv.backends.llvm.kernels.panels import Panels, packed_slab_tasks
from skimconv.backends.llvm.kernels.taps import LINE, TapTable, TapTables
from skimconv.backends.llvm.kernels.tiles import Sums, clear
from skimconv.operands.activation import Activation

PRODUCTS, KERNEL_TAPS, QUAD = 16, 9, 4


def _inputs(d: Sequence[Value]) -> list[Value]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _weights(g: Sequence[Value]) -> list[Value]:
    ends = g[0] + g[2]
    return [g[0], (ends + g[1]) * 0.5, (ends - g[1]) * 0.5, g[2]]


def _outputs(m: Sequence[Value]) -> list[Value]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _along_both_axes(
    transform: Callable[[Sequence[Value]], list[Value]], side: int, load: Callable[[int], Value]
) -> list[Value]:
    """Of a square, numbered row by row."""
    rows = [transform([load(row * side + column) for column in range(side)]) for row in range(side)]
    columns = [transform(column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


def _transform_panel(
    b: Builder, panels: Panels, outer_taps: Value, plain: Pointer, packed: Pointer, FLIPPED: bool
) -> None:
    lanes, size = b.lanes(plain.element), panels.tap_size
    with b.loop(outer_taps) as tap, b.span(0, size, lanes) as at:
        source, target = plain + tap * KERNEL_TAPS * size + at, packed + tap * PRODUCTS * size + at
        taps = range(KERNEL_TAPS)[::-1] if FLIPPED else range(KERNEL_TAPS)
        values = _along_both_axes(_weights, 3, lambda n: source.load(taps[n] * size, lanes))
        for product, value in enumerate(values):
            target.store(product * size, value)


class _Patches:
    """The transformed inputs of a tile of quads, as [product][quad][channel]."""

    def __init__(self, b: Builder, DTYPE: Type, ROWS: int, channels: Value, zeros: Value) -> None:
        self._b, self._dtype, self._rows = b, DTYPE, ROWS
        self._channels, self._zeros = channels, zeros
        self._held, self._pitch = b.scratch("patches", DTYPE.widened), b.integer("patch_pitch")
        self._addresses = b.stack(I64, PRODUCTS * LINE)

    def take(self, table: TapTable, entry: Variable) -> Value:
        """Transform the patches of the outer tap at `entry`, move past it, and say which it is."""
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
            for channel, _ in b.cover(self._channels, [lanes]):

                def load(pixel: int, channel: Value = channel) -> Value:
                    return Pointer.at(pixels[pixel * LINE], self._dtype).load(channel, lanes)

                place = held + channel
                for value in _along_both_axes(_inputs, 4, load):
                    place.store(0, value)
                    place = (place + self._pitch).opaque()
        return outer

    def of(self, product: Value) -> list[Pointer]:
        first = self._held + product * self._pitch
        return [first + row * self._channels for row in range(self._rows)]


class _Quads:
    """Which outputs of a quad exist and are active, and where they lie."""

    def __init__(self, b: Builder) -> None:
        self._b, self._mask = b, b.pointer("mask", I8)
        self._height, self._width = b.integers("height width")
        self._out_line, self._out_pixel = b.integers("out_line out_pixel")

    def prefetch(self, first: Pointer) -> None:
        for line in first, first + self._out_line:
            line.prefetch(write=True)
            line.prefetch(self._out_pixel, write=True)

    def wanted(self, number: Value) -> Value:
        """A bit for each place in the quad."""
        b, across, down = self._b, ceil_div(self._width, 2), ceil_div(self._height, 2)
        line, left = number // across, number % across * 2
        plane, top = line // down, line % down * 2
        right, below = minimum(self._width - left - 1, 1), minimum(self._height - top - 1, 1)
        bits = b.variable((1 + 2 * right) * (1 + 4 * below))
        with b.when(self._mask.is_given):
            first = self._mask + (plane * self._height + top) * self._width + left
            shifts = 0, right, below * self._width, below * self._width + right
            bits.set(bits & (vector_of([first[each] for each in shifts]) != 0).lane_bits())
        return bits.get()

    def offset(self, place: Value | int) -> Value:
        """In the output, from the quad's first."""
        return self._out_line * (place >> 1) + self._out_pixel * (place & 1)


@kernel
def winograd(
    b: Builder, DTYPE: Type, TILE: Tile, FLIPPED: bool, ACTIVATION: Activation, RESIDUAL: bool
) -> None:
    """`FLIPPED` is for a transposed convolution. The rest is as in `gather`."""
    WIDE, lanes = DTYPE.widened, b.lanes(DTYPE)
    x, weight, bias, out, residual = (
        b.pointer(name, DTYPE) for name in ("x", "weight", "bias", "out", "residual")
    )
    bias_stride, out_channel, fetched_bytes = b.integers("bias_stride out_channel fetched_bytes")
    row_count, chunk_rows, chunks = b.integers("row_count chunk_rows chunks")
    tables, quads, zeros = TapTables(b, TILE.rows), _Quads(b), b.pointer("zeros", I8).address
    outer_taps = tables.taps // PRODUCTS
    panels = Panels(b, DTYPE, TILE.vectors, outer_taps * KERNEL_TAPS)
    patches, width = _Patches(b, DTYPE, TILE.rows, panels.inputs, zeros), panels.width
    plain, totals = b.scratch("plain", WIDE), b.scratch("totals", WIDE)
    panel_size, tile_size = width + tables.taps * panels.tap_size, TILE.rows * width
    results, no_sums = b.stack(WIDE, QUAD * width), b.stack(WIDE, tile_size)
    clear(b, no_sums, tile_size)

    def multiply(table: TapTable, later: TapTable, slab_count: Value) -> None:
        entry = b.variable(0)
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
                sums = Sums(b, DTYPE, *TILE, initial=[start + r * width for r in range(TILE.rows)])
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
        is_whole = (wanted == 2**QUAD - 1) & (columns == width) & (out_channel == 1)
        with b.span(0, width, lanes) as at:
            products = totals + index * PRODUCTS * tile_size + row * width + at
            biases = (slab + index * panel_size).load(at, lanes)
            quad = _along_both_axes(_outputs, 4, lambda n: products.load(n * tile_size, lanes))
            with b.when(is_whole):
                for n, value in enumerate(quad):
                    shift, total = quads.offset(n) + first_output + at, value + biases
                    if RESIDUAL:
                        total = total + table.output(residual, row).load(shift, lanes)
                    table.output(out, row).store(shift, activate(total, ACTIVATION))
            with b.when(~is_whole):
                for n, value in enumerate(quad):
                    results.store(n * width + at, value + biases)
        with b.when(~is_whole), b.loop(QUAD) as place, b.when((wanted >> place) & 1 != 0):
            sums = Sums(b, DTYPE, 1, TILE.vectors, initial=[results + place * width])
            shift = first_output * out_channel + quads.offset(place)
            if RESIDUAL:
                sums.add_from([table.output(residual, row) + shift], columns, out_channel)
            sums.activate(ACTIVATION)
            sums.store_columns([table.output(out, row) + shift], columns, out_channel)

    def pack(panel: Value, packed: Pointer) -> None:
        panels.pack_with_bias(panel, weight, bias, bias_stride, plain)
        packed.copy_from(plain, width)
        _transform_panel(b, panels, outer_taps, plain + width, packed + width, FLIPPED)

    tasks = packed_slab_tasks(b, chunks, weight, panel_size, pack)
    with tasks as (slab, first_panel, slab_count, chunk):
        first_row = chunk * chunk_rows
        done, last_row = b.variable(first_row), minimum(first_row + chunk_rows, row_count)
        with (
            tables.blocks(first_row, last_row, x.address, zeros) as block,
            block.tiles() as (table, rows, later),
        ):
            _, first_output, _ = panels.locate(first_panel)
            with b.loop(rows) as row, b.loop(slab_count) as index:
                quads.prefetch(
                    table.output(out, row) + (first_output + index * width) * out_channel
                )
            multiply(table, later, slab_count)
            with b.loop(rows) as row:
                wanted = quads.wanted(tables.row_number(done + row))
                with b.loop(slab_count) as index:
                    finish(table, row, wanted, index, first_panel + index)
            done += rows


@kernel
def mark_quads(b: Builder) -> None:
    """Flag each quad that holds an active output. A task is `task_lines` lines of quads."""
    mask, flags = b.pointer("mask", I8), b.pointer("flags", I8)
    height, width, lines, task_lines = b.integers("height width lines task_lines")
    down, across = ceil_div(height, 2), ceil_div(width, 2)
    with (
        b.tasks() as task,
        b.span(task * task_lines, minimum((task + 1) * task_lines, lines)) as line,
    ):
        plane, top = mask + line // down * height * width, line % down * 2
        upper, lower = plane + top * width, plane + minimum(top + 1, height - 1) * width
        flags[line * across + across - 1] = ((upper[width - 1] | lower[width - 1]) != 0).to(I8)
        for at, count in b.cover(width // 2, (16, 1)):
            pairs = upper.load(at * 2, 2 * count) | lower.load(at * 2, 2 * count)
            flags.store(line * across + at, (pairs.view(I16) != 0).to(I8))
