"""The direct kernel: every tap of a row, summed in registers and stored once.

    out[row, k] = bias[k] + sum over tap, c of x[address(row, tap), c] * weight[k, c, tap]

    task: a slab of weight panels (packed once, held in L2) by a chunk of rows
      block of tiles: fill the tap tables
        panel, tile: a register tile of rows by output channels
          tap, input channel: one broadcast for each row, one load for each vector

`x` and `out` have any strides. Sums are float32, or float64 for float64 operands. Nothing outside
the operands is read, and only the given rows of `out` are written.
"""

from skimconv.backends.llvm.panels import Panels, packed_slab_tasks
from skimconv.backends.llvm.taps import TapTables
from skimconv.backends.llvm.tiles import Accumulators
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.machine import Tile
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import CACHE_LINE, kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I8, Type
from skimconv.jit.values import Value, minimum, where


@kernel
def direct(
    b: Builder,
    DTYPE: Type,
    TILE: Tile,
    PLANAR: bool,
    PADDING_MODE: str,
    ACTIVATION: Activation = IDENTITY,
    RESIDUAL: bool = False,
) -> None:
    """`PLANAR` is for an input whose channels are not adjacent.

    A `residual` has the strides of `out`, and is added before the activation. For `kept` panels,
    see `packed_slab_tasks`.
    """
    x, weight, bias, out = (b.pointer(name, DTYPE) for name in ("x", "weight", "bias", "out"))
    residual = b.pointer("residual", DTYPE)
    x_channel, out_channel = b.integers("x_channel out_channel")
    row_count, chunk_rows, chunks = b.integers("row_count chunk_rows chunks")
    fetched_bytes = b.integer("fetched_bytes")  # of each input row, a block ahead of its use
    tables = TapTables(b, TILE.rows, PADDING_MODE)
    panels = Panels(b, DTYPE, TILE.vectors, tables.taps)
    zeros = b.pointer("zeros", I8).address
    panel_size = panels.width + panels.size  # the biases come first

    def pack(panel: Value, packed: Pointer) -> None:
        panels.pack_with_bias(panel, weight, bias, packed)

    tasks = packed_slab_tasks(b, chunks, weight, panel_size, pack)
    with tasks as (slab, first_panel, slab_count, chunk):
        rows = chunk * chunk_rows, minimum((chunk + 1) * chunk_rows, row_count)
        with tables.blocks(*rows, x.address, zeros) as block, b.loop(slab_count) as index:
            packed = slab + index * panel_size
            first_input, first_output, columns = panels.locate(first_panel + index)
            panel_out = out + first_output * out_channel
            with block.tiles() as (table, _, later):
                for target in table.outputs(panel_out):
                    target.prefetch(write=True)
                if RESIDUAL:
                    added = table.outputs(residual + first_output * out_channel)
                    for source in added:
                        source.prefetch()
                sums = Accumulators(b, DTYPE, *TILE, initial=[packed] * TILE.rows)
                with b.loop(table.entries) as entry:
                    # The panels share the work of fetching the next block's rows.
                    with b.span(index * CACHE_LINE, fetched_bytes, slab_count * CACHE_LINE) as at:
                        for address in later.inputs(entry):
                            Pointer.at(address, I8).prefetch(at)
                    weights = packed + panels.width + table.taps[entry] * panels.tap_size
                    addresses = table.inputs(entry)
                    if PLANAR:
                        steps = [where(address == zeros, 0, x_channel) for address in addresses]
                        sources = [
                            Pointer.at(address, DTYPE) + first_input * step
                            for address, step in zip(addresses, steps, strict=True)
                        ]
                        sums.add_strided_products(sources, steps, panels.inputs, weights)
                    else:
                        skipped = first_input * DTYPE.size
                        sources = [Pointer.at(address + skipped, DTYPE) for address in addresses]
                        sums.add_products(sources, panels.inputs, weights)
                if RESIDUAL:
                    sums.add_from(added, columns, out_channel)
                sums.activate(ACTIVATION)
                sums.store_columns(table.outputs(panel_out), columns, out_channel)
