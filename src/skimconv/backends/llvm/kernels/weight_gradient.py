"""The weight gradient, and the bias gradient from the same read of `grad`.

    grad_weight[k, c, tap] = sum over rows of x[address(row, tap), c] * grad[row, k]

    task: a slab of panels of sums (held in L2) by a part of the rows
      block of tiles: fill the tap tables, and list for each tap the tiles that use it
        panel: copy the block's `grad`
          tap, input channels: a register tile of input by output channels
            row: one broadcast for each input channel, one load for each vector

Each part of the rows has its own dense result, float32 or float64; the launcher adds the parts in
order, so the bits do not depend on which thread ran which task.
"""

from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.kernel import CACHE_LINE, kernel
from skimconv.backends.llvm.jit.memory import Pointer
from skimconv.backends.llvm.jit.target import Tile
from skimconv.backends.llvm.jit.types import I8, I64, Type
from skimconv.backends.llvm.jit.values import Value, minimum, where
from skimconv.backends.llvm.kernels.panels import Panels, slab_tasks
from skimconv.backends.llvm.kernels.taps import LINE, Block, TapTables
from skimconv.backends.llvm.kernels.tiles import Sums, clear, copy_channels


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
    """`TILE.rows` counts input channels, and `TAIL` is how many of a group's are left over."""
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
        sums = Sums(b, DTYPE, CHANNELS, TILE.vectors)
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
                total = Sums(b, DTYPE, 1, TILE.vectors)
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
