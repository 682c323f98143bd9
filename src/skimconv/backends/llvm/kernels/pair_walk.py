"""The pair walk: each given row adds its products to the inputs that its taps meet.

    grad_x[address(row, tap), c] += sum over k of grad[row, k] * weight[k, c, tap]

    task: a slab of weight panels by a band of grad_x, which no other task writes
      tile of the rows that reach the band: copy their channels
        panel, tap: a register tile of rows by channels, added to where the tap falls

It is the gather kernel's adjoint, and costs in proportion to the rows however scattered they are.
`grad_x` is dense, cleared beforehand, and float32 or float64. The order of additions is fixed.
"""

from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.kernel import kernel
from skimconv.backends.llvm.jit.memory import Pointer
from skimconv.backends.llvm.jit.target import Tile
from skimconv.backends.llvm.jit.types import I64, Type
from skimconv.backends.llvm.jit.values import Value
from skimconv.backends.llvm.kernels.panels import Panels, slab_tasks
from skimconv.backends.llvm.kernels.taps import TapTables
from skimconv.backends.llvm.kernels.tiles import Sums, copy_channels


@kernel
def pair_walk(b: Builder, DTYPE: Type, TILE: Tile) -> None:
    """`bands` has each band's range of rows and its range of byte offsets in `grad_x`."""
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
                        sums = Sums(b, DTYPE, *TILE)
                        weights = slab + index * panels.size + table.taps[entry] * panels.tap_size
                        sums.add_products(held_rows, panels.inputs, weights)
                        addresses = table.inputs(entry)
                        owned = [(address >= low) & (address < high) for address in addresses]
                        targets = [Pointer.at(address, WIDE) + shift for address in addresses]
                        sums.add_columns(targets, owned, columns, x_channel)
