"""Convolution over a neighbour map, and its weight gradient: only the pairs that exist.

    out[target, k] = bias[k] + sum over (tap, source, target) of x[source, c] * weight[k, c, tap]

    task: a slab of weight panels by some blocks of targets
      block: its sums stay in L2 until they are complete
        tap, panel, tile of the tap's pairs: a register tile of pairs by output channels

Most taps of a point cloud's site are empty, so gathering whole windows would mostly multiply
zeros. Rows are dense [rows, channels]. Sums are float32 or float64, in a fixed order.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from skimconv.backends.llvm.activation import activate
from skimconv.backends.llvm.panels import Panels, packed_slab_tasks, slab_tasks
from skimconv.backends.llvm.sparse.pairs import Pairs
from skimconv.backends.llvm.tiles import Accumulators, clear, copy_channels
from skimconv.core.activation import Activation
from skimconv.core.machine import Tile
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import CACHE_LINE, kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import F64, I64, Type
from skimconv.jit.values import Value, fma, intrinsic, minimum, where


class Tap(NamedTuple):
    """The work of one tap on one panel, in one block."""

    pairs: Pairs
    start: Value
    stop: Value
    panel: Value  # within the slab
    inputs: Pointer  # the panel's group in the first row of x
    channels: Value  # of that group
    weights: Pointer
    totals: Pointer  # the sums of the block's first row
    first: Value  # the block's first row


@contextmanager
def each_tap(b: Builder, DTYPE: Type, VECTORS: int, ACTIVATION: Activation) -> Iterator[Tap]:
    """All of a convolution but its products, which the body adds to `totals`."""
    x, weight, bias, out = (b.pointer(name, DTYPE) for name in ("x", "weight", "bias", "out"))
    pairs, out_row = Pairs(b), b.integer("out_row")
    panels = Panels(b, DTYPE, VECTORS, pairs.taps)
    held, finish = b.scratch("held", DTYPE.widened), Finish(b, DTYPE, ACTIVATION)
    width, panel_size = panels.width, panels.width + panels.size  # the biases come first
    panel_sums = (pairs.block_rows + 1) * width  # the last row takes what short tiles leave over

    def pack(panel: Value, place: Pointer) -> None:
        panels.pack_with_bias(panel, weight, bias, place)

    with packed_slab_tasks(b, pairs.parts, weight, panel_size, pack) as task:
        slab, first_panel, slab_count, part = task
        with pairs.blocks(part) as (first, rows):
            with b.loop(slab_count) as index, b.loop(pairs.block_rows + 1) as row:
                (held + index * panel_sums + row * width).copy_from(
                    slab + index * panel_size, width
                )
            with pairs.taps_in_use() as (tap, start, stop), b.loop(slab_count) as index:
                inputs = x + panels.locate(first_panel + index)[0], panels.inputs
                weights = slab + index * panel_size + width + tap * panels.tap_size
                yield Tap(
                    pairs, start, stop, index, *inputs, weights, held + index * panel_sums, first
                )
            with b.loop(slab_count) as index:
                _, first_output, columns = panels.locate(first_panel + index)
                with b.loop(rows) as row:
                    complete = held + index * panel_sums + row * width
                    for at, lanes in b.cover(columns, (b.lanes(DTYPE), 1)):
                        sums = complete.load(at, lanes)
                        finish.store(sums, out, (first + row) * out_row, first_output + at)


@kernel
def sparse_conv(b: Builder, DTYPE: Type, TILE: Tile, ACTIVATION: Activation) -> None:
    x_row, width = b.integer("x_row"), TILE.vectors * b.lanes(DTYPE)
    with each_tap(b, DTYPE, TILE.vectors, ACTIVATION) as tap:
        pairs, start, stop = tap[:3]
        with b.span(start, stop, TILE.rows) as pair:
            # The panels share the work of fetching the next tap's rows.
            later, line = pair + (stop - start), tap.panel * (CACHE_LINE // DTYPE.size)
            with b.when((line < tap.channels) & (later + TILE.rows <= pairs.block_end)):
                for r in range(TILE.rows):
                    tap.inputs.prefetch(pairs.source(later + r) * x_row + line)
            tile = [minimum(pair + r, stop - 1) for r in range(TILE.rows)]
            targets = [
                where(pair + r < stop, pairs.target(p) - tap.first, pairs.block_rows)
                for r, p in enumerate(tile)
            ]
            rows_of_sums = [tap.totals + target * width for target in targets]
            sums = Accumulators(b, DTYPE, *TILE, initial=rows_of_sums)
            sources = [tap.inputs + pairs.source(p) * x_row for p in tile]
            sums.add_products(sources, tap.channels, tap.weights)
            for r, row_of_sums in enumerate(rows_of_sums):
                sums.store_row(r, row_of_sums)


@kernel
def sparse_weight_gradient(b: Builder, DTYPE: Type, TILE: Tile, TAIL: int) -> None:
    """As `weight_gradient`: tiles of input by output channels, and a result for each part."""
    WIDE = DTYPE.widened
    x = b.pointer("x", DTYPE)
    grad = b.pointer("grad", DTYPE)
    grad_weight = b.pointer("grad_weight", WIDE)
    x_row, grad_row, weight_part = b.integers("x_row grad_row weight_part")
    pairs, one = Pairs(b), b.constant(I64, 1)
    panels = Panels(b, DTYPE, TILE.vectors, pairs.taps)
    slab = b.scratch("slab", WIDE)
    held = b.scratch("held", WIDE)
    offsets = b.scratch("offsets", I64)
    width = panels.width

    def add_channels(CHANNELS: int, first: Value, count: Value, totals: Pointer) -> None:
        sums, channels = Accumulators(b, DTYPE, CHANNELS, TILE.vectors), x + first
        with b.loop(count) as row:
            source = channels + offsets[row]
            sums.add_outer_product([source + c for c in range(CHANNELS)], held + row * width)
        for c in range(CHANNELS):
            sums.add_row(c, totals + c * width)

    with slab_tasks(b, pairs.parts) as (first_panel, slab_count, part):
        clear(b, slab, slab_count * panels.size)
        with pairs.blocks(part), pairs.taps_in_use() as (tap, start, stop):
            count = stop - start
            with b.loop(count) as row:
                offsets[row] = pairs.source(start + row) * x_row
                x.prefetch(offsets[row])
            with b.loop(slab_count) as index:
                first_input, first_output, columns = panels.locate(first_panel + index)
                with b.when(columns < width):
                    clear(b, held, count * width)
                with b.loop(count) as row:
                    source = grad + pairs.target(start + row) * grad_row + first_output
                    copy_channels(b, source, one, columns, held + row * width)
                totals = slab + index * panels.size + tap * panels.tap_size
                whole = panels.inputs - TAIL
                with b.span(0, whole, TILE.rows) as c:
                    add_channels(TILE.rows, first_input + c, count, totals + c * width)
                if TAIL:
                    add_channels(TAIL, first_input + whole, count, totals + whole * width)
        with b.loop(slab_count) as index:
            panels.unpack(
                first_panel + index, slab + index * panels.size, grad_weight + part * weight_part
            )


@kernel
def sparse_pruned(b: Builder, DTYPE: Type, FOR_VALUES: bool) -> None:
    """The convolution with a pruned weight, or with `FOR_VALUES` each part's gradient of them.

    Non-zeros are sorted by tap, `tap_starts` has each tap's first, and `channels` each one's output
    and input channel. What is added to, `out` or `values`, is float32 or float64.
    """
    WIDE = DTYPE.widened
    x, pairs = b.pointer("x", DTYPE), Pairs(b)
    out = b.pointer("out", DTYPE if FOR_VALUES else WIDE)
    values = b.pointer("values", WIDE if FOR_VALUES else DTYPE)
    tap_starts, channels = b.pointer("tap_starts", I64), b.pointer("channels", I64)
    x_row, out_row = b.integers("x_row out_row")
    with b.tasks() as part, pairs.blocks(part), pairs.taps_in_use() as (tap, start, stop):
        entries = tap_starts[tap], tap_starts[tap + 1]
        sums = values + part * tap_starts[pairs.taps]
        with b.span(start, stop) as pair:
            inputs, outputs = x + pairs.source(pair) * x_row, out + pairs.target(pair) * out_row
            with b.span(*entries) as entry:
                k, c = channels[entry * 2], channels[entry * 2 + 1]
                if FOR_VALUES:
                    sums.add(entry, outputs[k] * inputs[c])
                else:
                    outputs.add(k, values[entry] * inputs[c])


class Finish:
    """A `RowEpilogue`."""

    def __init__(self, b: Builder, DTYPE: Type, ACTIVATION: Activation) -> None:
        self._b, self._activation, self._residual = b, ACTIVATION, b.pointer("residual", DTYPE)
        WIDE, names = DTYPE.widened, ("mean", "variance", "norm_weight", "norm_bias")
        mean, variance, weight, bias = (b.pointer(name, WIDE) for name in names)
        self._scale, self._shift = b.scratch("scale", WIDE), b.scratch("shift", WIDE)
        self._has_norm, eps = mean.is_given, b.pointer("eps", F64)
        with b.when(self._has_norm), b.loop(b.integer("norm_channels")) as k:
            scale = b.variable(1.0 / intrinsic("sqrt", variance[k] + eps[0].to(WIDE)))
            shift = b.variable(0.0, WIDE)
            with b.when(weight.is_given):
                scale.set(scale * weight[k])
            with b.when(bias.is_given):
                shift.set(bias[k])
            self._scale[k], self._shift[k] = scale, shift - mean[k] * scale

    def store(self, sums: Value, out: Pointer, row_start: Value, channel: Value) -> None:
        value, lanes = self._b.variable(sums), sums.type.lanes
        with self._b.when(self._has_norm):
            value.set(fma(sums, self._scale.load(channel, lanes), self._shift.load(channel, lanes)))
        with self._b.when(self._residual.is_given):
            value += self._residual.load(row_start + channel, lanes)
        out.store(row_start + channel, activate(value.get(), self._activation))
