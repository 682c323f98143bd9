"""The kernels of a dense convolution's weight gradient, and of its masked input gradient."""

from skimconv.backends.llvm.panels import Panels, slab_tasks
from skimconv.backends.llvm.taps import LINE, Block, TapTables
from skimconv.backends.llvm.tiles import Accumulators, clear, copy_channels
from skimconv.core.machine import Tile
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import CACHE_LINE, kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I8, I64, Type
from skimconv.jit.values import Value, minimum, where


class _Uses:
    """For each tap, the tiles of a block that have it: their line of addresses and first row."""

    def __init__(self, b: Builder, tables: TapTables) -> None:
        self._b, self._tables = b, tables
        self._uses, self.counts = b.scratch("uses", I64), b.scratch("use_counts", I64)

    def of(self, tap: Value) -> Pointer:
        return self._uses + tap * self._tables.block_tiles * 2

    def collect(self, block: Block) -> None:
        b, first_row = self._b, self._b.variable(0)
        with b.loop(self._tables.taps) as tap:
            self.counts[tap] = 0
        with block.tiles() as (table, _, _):
            with b.loop(table.entries) as entry:
                tap = table.taps[entry]
                use = self.of(tap) + self.counts[tap] * 2
                use[0], use[1] = (table.addresses + entry * LINE).address, first_row
                self.counts[tap] += 1
            first_row += LINE


def _copy_grad(
    b: Builder,
    block: Block,
    grad: Pointer,
    stride: Value,
    columns: Value,
    width: int,
    held: Pointer,
) -> None:
    """The block's rows of one panel, with zeros in the rows and columns that do not exist."""
    place = b.variable(0)
    with block.tiles() as (table, rows, later):
        with b.when((rows < LINE) | (columns < width)):
            clear(b, held + place, LINE * width)
        with b.loop(rows) as row:
            later.output(grad, row).prefetch()
            copy_channels(b, table.output(grad, row), stride, columns, held + place + row * width)
        place += LINE * width


@kernel
def weight_gradient(b: Builder, DTYPE: Type, TILE: Tile, TAIL: int, PLANAR: bool) -> None:
    """The weight gradient, and the bias gradient from the same read of `grad`.

        grad_weight[k, c, tap] = sum over rows of x[address(row, tap), c] * grad[row, k]

        task: a slab of panels of sums (held in L2) by a part of the rows
          block of tiles: fill the tap tables, and list for each tap the tiles that use it
            panel: copy the block's `grad`
              tap, input channels: a register tile of input by output channels
                row: one broadcast for each input channel, one load for each vector

    Each part of the rows has its own dense result, float32 or float64; the launcher adds the parts
    in order, so the bits do not depend on which thread ran which task.

    `TILE.rows` counts input channels, and `TAIL` is how many of a group's are left over.
    """
    WIDE = DTYPE.widened
    x, grad, zeros = b.pointer("x", DTYPE), b.pointer("grad", DTYPE), b.pointer("zeros", I8).address
    grad_weight, grad_bias = b.pointer("grad_weight", WIDE), b.pointer("grad_bias", WIDE)
    x_channel, grad_channel = b.integers("x_channel grad_channel")
    weight_part, bias_part, fetched_bytes = b.integers("weight_part bias_part fetched_bytes")
    row_count, chunk_rows, chunks = b.integers("row_count chunk_rows chunks")
    tables = TapTables(b, LINE)
    panels, uses = Panels(b, DTYPE, TILE.vectors, tables.taps), _Uses(b, tables)
    slab, held = b.scratch("slab", WIDE), b.scratch("held", WIDE)
    width, panel_size = panels.width, panels.width + panels.size  # the biases come first

    def add_channels(
        CHANNELS: int, tap: Value, first: Value, totals: Pointer, fetch: Value
    ) -> None:
        sums = Accumulators(b, DTYPE, CHANNELS, TILE.vectors)
        with b.loop(uses.counts[tap]) as use:
            line = Pointer.at(uses.of(tap)[use * 2], I64)
            rows = held + uses.of(tap)[use * 2 + 1] * width
            with b.when(fetch < fetched_bytes), b.loop(LINE) as row:
                Pointer.at(line[block.to_next + row], I8).prefetch(fetch)
            with b.span(0, LINE, 2) as pair:
                for row in pair, pair + 1:
                    step = where(line[row] == zeros, 0, x_channel) if PLANAR else 1
                    source = Pointer.at(line[row], DTYPE) + first * step
                    scalars = [source + c * step for c in range(CHANNELS)]
                    sums.add_outer_product(scalars, rows + row * width)
        for c in range(CHANNELS):
            sums.add_row(c, totals + c * width)

    with slab_tasks(b, chunks) as (first_panel, slab_count, part):
        clear(b, slab, slab_count * panel_size)
        rows = part * chunk_rows, minimum((part + 1) * chunk_rows, row_count)
        with tables.blocks(*rows, x.address, zeros) as block:
            uses.collect(block)
            with b.loop(slab_count) as index:
                packed = slab + index * panel_size
                first_input, first_output, columns = panels.locate(first_panel + index)
                panel_grad = grad + first_output * grad_channel
                _copy_grad(b, block, panel_grad, grad_channel, columns, width, held)
                total = Accumulators(b, DTYPE, 1, TILE.vectors)
                with b.loop(block.rows) as row:
                    total.add(held + row * width)
                total.add_row(0, packed)
                with b.loop(tables.taps) as tap, b.when(uses.counts[tap] > 0):
                    totals, whole = packed + width + tap * panels.tap_size, panels.inputs - TAIL
                    fetch = b.variable(index * CACHE_LINE)  # passes share the next block's rows
                    with b.span(0, whole, TILE.rows) as c:
                        add_channels(TILE.rows, tap, first_input + c, totals + c * width, fetch)
                        fetch += slab_count * CACHE_LINE
                    if TAIL:
                        add_channels(TAIL, tap, first_input + whole, totals + whole * width, fetch)

        with b.loop(slab_count) as index:
            packed = slab + index * panel_size
            _, first_output, columns = panels.locate(first_panel + index)
            with b.loop(columns) as column:
                grad_bias[part * bias_part + first_output + column] = packed[column]
            panels.unpack(first_panel + index, packed + width, grad_weight + part * weight_part)


@kernel
def pair_walk(b: Builder, DTYPE: Type, TILE: Tile) -> None:
    """The pair walk: each given row adds its products to the inputs that its taps meet.

        grad_x[address(row, tap), c] += sum over k of grad[row, k] * weight[k, c, tap]

        task: a slab of weight panels by a band of grad_x, which no other task writes
          tile of the rows that reach the band: copy their channels
            panel, tap: a register tile of rows by channels, added to where the tap falls

    It is the direct kernel's adjoint, and costs in proportion to the rows however scattered they
    are. `grad_x` is dense, cleared beforehand, and float32 or float64. The order of additions is
    fixed.

    `bands` has each band's range of rows and its range of byte offsets in `grad_x`.
    """
    WIDE = DTYPE.widened
    grad = b.pointer("grad", DTYPE)
    weight = b.pointer("weight", DTYPE)
    grad_x = b.pointer("x", WIDE)
    grad_channel, x_channel = b.integers("grad_channel x_channel")
    bands, band_count = b.pointer("bands", I64), b.integer("band_count")
    tables = TapTables(b, TILE.rows)
    panels = Panels(b, DTYPE, TILE.vectors, tables.taps)
    slab, held = b.scratch("slab", WIDE), b.scratch("held", WIDE)
    held_rows = [held + r * panels.inputs for r in range(TILE.rows)]

    def pack(panel: Value, index: Value) -> None:
        panels.pack(panel, weight, slab + index * panels.size)

    with slab_tasks(b, band_count, pack) as (first_panel, slab_count, number):
        band = bands + number * 4
        low, high = grad_x.address + band[2], grad_x.address + band[3]
        nowhere = b.constant(I64, 0)
        with (
            tables.blocks(band[0], band[1], grad_x.address, nowhere) as block,
            block.tiles() as (table, _, later),
        ):
            for row in later.outputs(grad):
                row.prefetch()
            held_from = b.variable(-1)
            with b.loop(slab_count) as index:
                first_input, first_output, columns = panels.locate(first_panel + index)
                with b.when(held_from != first_input), b.loop(TILE.rows) as r:
                    held_from.set(first_input)
                    source = table.output(grad, r) + first_input * grad_channel
                    copy_channels(b, source, grad_channel, panels.inputs, held + r * panels.inputs)
                shift = first_output * x_channel
                with b.loop(table.entries) as entry:
                    for address in later.inputs(entry):
                        Pointer.at(address, WIDE).prefetch(shift, write=True)
                    line = table.input_vector(entry)
                    with b.when(((line >= low) & (line < high)).any()):
                        sums = Accumulators(b, DTYPE, *TILE)
                        weights = slab + index * panels.size + table.taps[entry] * panels.tap_size
                        sums.add_products(held_rows, panels.inputs, weights)
                        addresses = table.inputs(entry)
                        owned = [(address >= low) & (address < high) for address in addresses]
                        targets = [Pointer.at(address, WIDE) + shift for address in addresses]
                        sums.add_columns(targets, owned, columns, x_channel)
