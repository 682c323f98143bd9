"""The gather kernel: every tap of a row, summed in registers and stored once.

    out[row, k] = bias[k] + sum over tap, c of x[address(row, tap), c] * weight[k, c, tap]

    task: a slab of weight panels (packed once, held in L2) by a chunk of rows
      block of tiles: fill the tap tables
        panel, tile: a register tile of rows by output channels
          tap, input channel: one broadcast for each row, one load for each vector

`x` and `out` have any strides. Sums are float32, or float64 for float64 operands. Nothing outside
the operands is read, and only the given rows of `out` are written.
"""

from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.kernel import kernel
from skimconv.backends.llvm.jit.memory import Pointer
from skimconv.backends.llvm.jit.target import Tile
from skimconv.backends.llvm.jit.types import I8, Type
from skimconv.backends.llvm.jit.values import Value, Variable, minimum, where
from skimconv.backends.llvm.kernels.panels import Panels
from skimconv.backends.llvm.kernels.taps import TapTable, TapTables

Sums = list[list[Variable]]  # [row][vector]


@kernel
def gather(b: Builder, DTYPE: Type, TILE: Tile, PLANAR: bool, PADDING_MODE: str) -> None:
    """`PLANAR` is for an input whose channels are not adjacent."""
    x, bias, out = b.pointer("x", DTYPE), b.pointer("bias", DTYPE), b.pointer("out", DTYPE)
    x_channel, bias_stride, out_channel = b.integers("x_channel bias_stride out_channel")
    row_count, chunk_rows, chunks, block_rows = b.integers("row_count chunk_rows chunks block_rows")
    panel_count, slab_panels = b.integers("panel_count slab_panels")
    tables = TapTables(b, TILE.rows, PADDING_MODE)
    panels = Panels(b, DTYPE, TILE.vectors, tables.taps)
    slab, zeros = b.scratch("slab", DTYPE.widened), b.pointer("zeros", I8).address
    lanes, panel_size = b.lanes(DTYPE), panels.width + panels.size  # the biases come first

    packed_from = b.variable(-1)
    with b.tasks() as task:
        first_panel, first_row = task // chunks * slab_panels, task % chunks * chunk_rows
        slab_count = minimum(panel_count - first_panel, slab_panels)
        with b.when(packed_from != first_panel), b.loop(slab_count) as index:
            packed_from.set(first_panel)
            packed = slab + index * panel_size
            group, first, count = panels.locate(first_panel + index)
            packed.store(0, b.constant(DTYPE.widened * panels.width, 0.0))
            with b.when(bias.is_given), b.loop(count) as column:
                packed[column] = bias[(group * panels.outputs + first + column) * bias_stride]
            panels.pack(first_panel + index, packed + panels.width)

        last_row = minimum(first_row + chunk_rows, row_count)
        with b.blocks(first_row, last_row, block_rows) as (block, block_count):
            with b.blocks(0, block_count, TILE.rows) as (row, rows):
                tables.fill(row // TILE.rows, block + row, rows, x.address, zeros)
            with b.loop(slab_count) as index:
                packed = slab + index * panel_size
                group, first, count = panels.locate(first_panel + index)
                target = out + (group * panels.outputs + first) * out_channel
                with b.blocks(0, block_count, TILE.rows) as (row, rows):
                    table = tables[row // TILE.rows]
                    biases = [packed.load(v * lanes, lanes) for v in range(TILE.vectors)]
                    sums = [[b.variable(each) for each in biases] for _ in range(TILE.rows)]
                    with b.loop(table.count) as entry:
                        weights = packed + panels.width + table.taps[entry] * panels.tap_size
                        addresses = [table.address(entry, r) for r in range(TILE.rows)]
                        channels = group * panels.inputs, panels.inputs
                        if PLANAR:
                            steps = [where(at == zeros, 0, x_channel) for at in addresses]
                            add_planar_products(
                                b, sums, DTYPE, addresses, steps, weights, *channels
                            )
                        else:
                            sources = [Pointer.at(at, DTYPE) for at in addresses]
                            add_products(b, sums, sources, weights, *channels)
                    _store(b, sums, table, target, out_channel, rows, count)


def _add_outer_product(sums: Sums, sources: list[Pointer], weights: Pointer) -> None:
    lanes = sums[0][0].type.lanes
    columns = [weights.load(v * lanes, lanes) for v in range(len(sums[0]))]
    for row, source in zip(sums, sources, strict=True):
        value = source.load(0, 1, broadcast=lanes)
        for total, column in zip(row, columns, strict=True):
            total.add_product(value, column)


def add_products(
    b: Builder, sums: Sums, sources: list[Pointer], weights: Pointer, first: Value, count: Value
) -> None:
    """Add `count` adjacent channels of each row, from the `first`, times a panel's rows."""
    width = len(sums[0]) * sums[0][0].type.lanes
    with b.loop(count) as channel:
        at = first + channel
        _add_outer_product(sums, [source + at for source in sources], weights + channel * width)


def add_planar_products(
    b: Builder,
    sums: Sums,
    DTYPE: Type,
    addresses: list[Value],
    steps: list[Value],
    weights: Pointer,
    first: Value,
    count: Value,
) -> None:
    """The same with a step between channels for each row: 0 keeps a row on its zero."""
    width = len(sums[0]) * sums[0][0].type.lanes
    steps = [step * DTYPE.size for step in steps]
    cursors = [b.variable(at + first * step) for at, step in zip(addresses, steps, strict=True)]
    with b.loop(count) as channel:
        sources = [Pointer.at(cursor, DTYPE) for cursor in cursors]
        _add_outer_product(sums, sources, weights + channel * width)
        for cursor, step in zip(cursors, steps, strict=True):
            cursor.set(cursor + step)


def _store(
    b: Builder,
    sums: Sums,
    table: TapTable,
    out: Pointer,
    channel_stride: Value,
    rows: Value,
    columns: Value,
) -> None:
    """Whole tiles of adjacent channels go straight from registers; others by way of the stack."""
    lanes = sums[0][0].type.lanes
    width = len(sums[0]) * lanes

    def row_of_out(row: Value | int) -> Pointer:
        return (out.view(I8) + table.output_offset(row)).view(out.element)

    is_direct = (rows == len(sums)) & (columns == width) & (channel_stride == 1)
    with b.when(is_direct):
        for r, row_sums in enumerate(sums):
            target = row_of_out(r)
            for v, total in enumerate(row_sums):
                target.store(v * lanes, total)
    with b.when(~is_direct):
        held = b.stack(out.element, len(sums) * width)
        for r, row_sums in enumerate(sums):
            for v, total in enumerate(row_sums):
                held.store(r * width + v * lanes, total)
        # Rows beyond the last have its offset, and go first so that it overwrites them.
        targets = {r: row_of_out(r) for r in reversed(range(len(sums)))}
        with b.loop(columns) as column:
            for r, target in targets.items():
                (target + column * channel_stride).copy_from(held + (r * width + column))
