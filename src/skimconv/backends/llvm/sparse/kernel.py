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

from skimconv.backends.llvm.activation import activate
from skimconv.backends.llvm.panels import Panels, packed_slab_tasks, slab_tasks
from skimconv.backends.llvm.tiles import Accumulators, clear, copy_channels
from skimconv.core.activation import Activation
from skimconv.core.machine import Tile
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import CACHE_LINE, kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I32, I64, Type
from skimconv.jit.values import Value, ceil_div, fma, maximum, minimum, where


@kernel
def sparse_conv(b: Builder, DTYPE: Type, TILE: Tile, ACTIVATION: Activation) -> None:
    x, weight, bias, out = (b.pointer(name, DTYPE) for name in ("x", "weight", "bias", "out"))
    x_row, out_row = b.integers("x_row out_row")
    pairs = Pairs(b)
    panels = Panels(b, DTYPE, TILE.vectors, pairs.taps)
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
                first_input, _, _ = panels.locate(first_panel + index)
                weights = slab + index * panel_size + width + tap * panels.tap_size
                inputs, totals = x + first_input, held + index * panel_sums
                with b.span(start, stop, TILE.rows) as pair:
                    # The panels share the work of fetching the next tap's rows.
                    later, line = pair + (stop - start), index * (CACHE_LINE // DTYPE.size)
                    with b.when((line < panels.inputs) & (later + TILE.rows <= pairs.block_end)):
                        for r in range(TILE.rows):
                            inputs.prefetch(pairs.source(later + r) * x_row + line)
                    tile = [minimum(pair + r, stop - 1) for r in range(TILE.rows)]
                    targets = [
                        where(pair + r < stop, pairs.target(p) - first, pairs.block_rows)
                        for r, p in enumerate(tile)
                    ]
                    rows_of_sums = [totals + target * width for target in targets]
                    sums = Accumulators(b, DTYPE, *TILE, initial=rows_of_sums)
                    sources = [inputs + pairs.source(p) * x_row for p in tile]
                    sums.add_products(sources, panels.inputs, weights)
                    for r, row_of_sums in enumerate(rows_of_sums):
                        sums.store_row(r, row_of_sums)
            with b.loop(slab_count) as index:
                _, first_output, columns = panels.locate(first_panel + index)
                with b.loop(rows) as row:
                    complete, start = (
                        held + index * panel_sums + row * width,
                        (first + row) * out_row,
                    )
                    for at, lanes in b.cover(columns, (b.lanes(DTYPE), 1)):
                        finish.store(complete.load(at, lanes), out, start, first_output + at)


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
        self._scale, self._shift = (b.pointer(name, DTYPE.widened) for name in ("scale", "shift"))

    def store(self, sums: Value, out: Pointer, row_start: Value, channel: Value) -> None:
        value, lanes = self._b.variable(sums), sums.type.lanes
        with self._b.when(self._scale.is_given):
            value.set(fma(sums, self._scale.load(channel, lanes), self._shift.load(channel, lanes)))
        with self._b.when(self._residual.is_given):
            value += self._residual.load(row_start + channel, lanes)
        out.store(row_start + channel, activate(value.get(), self._activation))


_STRIPE_BYTES = 10 << 10


class Pairs:
    """The map's blocks are shared out among `parts`."""

    # Inside `blocks`:
    block_end: Value  # of its pairs
    _block_starts: Pointer
    _rows: tuple[Value, Value]
    # Inside `by_target`:
    _entries: Pointer

    def __init__(self, b: Builder) -> None:
        self._b, self._pairs, self._starts = b, b.pointer("pairs", I32), b.pointer("starts", I64)
        self.taps, self.block_rows, self._targets, self.parts = b.integers(
            "taps block_rows targets parts"
        )

    @contextmanager
    def blocks(self, part: Value) -> Iterator[tuple[Value, Value]]:
        """Each one's first target row, and its number of rows."""
        blocks = ceil_div(self._targets, self.block_rows)
        with self._b.span(part * blocks // self.parts, (part + 1) * blocks // self.parts) as block:
            self._block_starts = self._starts + block * (self.taps + 1)
            first = block * self.block_rows
            self._rows = first, minimum(self._targets, first + self.block_rows)
            self.block_end = self._block_starts[self.taps]
            yield first, minimum(self._targets - first, self.block_rows)

    @contextmanager
    def taps_in_use(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each tap that has pairs in the current block, and their range."""
        with self._b.loop(self.taps) as tap:
            start, stop = self._block_starts[tap], self._block_starts[tap + 1]
            with self._b.when(start < stop):
                yield tap, start, stop

    @contextmanager
    def taps_by_stripes(self, row_bytes: Value) -> Iterator[tuple[Value, Value, Value]]:
        """The same for one stripe of targets after another, whose rows stay in L1 between taps."""
        b, cursors = self._b, self._b.scratch("cursors", I64)
        stripe = maximum(b.constant(I64, _STRIPE_BYTES) // row_bytes, 16)
        with b.loop(self.taps) as tap:
            cursors[tap] = self._block_starts[tap]
        with b.span(*self._rows, stripe) as first, b.loop(self.taps) as tap:
            start, end = cursors[tap], self._block_starts[tap + 1]
            stop = b.variable(start)
            with b.repeat() as loop:
                loop.only_while(stop < end)
                loop.only_while(self.target(stop) < first + stripe)
                stop += 1
            cursors[tap] = stop
            with b.when(start < stop):
                yield tap, start, stop.get()

    @contextmanager
    def by_target(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each target of the current block, and the range of its entries, which ascend by tap.

        A counting sort: `ends` has a number for each row of a block, `entries` two for each pair.
        """
        b, (first, stop) = self._b, self._rows
        ends, self._entries = b.scratch("ends", I32) + -first, b.scratch("entries", I32)
        with b.span(first, stop) as target:
            ends[target] = 0
        with b.span(self._block_starts[0], self.block_end) as pair:
            ends[self.target(pair)] += 1
        before = b.variable(0, I32)
        with b.span(first, stop) as target:
            count = ends[target]
            ends[target] = before
            before += count
        with self.taps_in_use() as (tap, start, end), b.span(start, end) as pair:
            place = ends + self.target(pair)
            entry = self._entries + place[0].to(I64) * 2
            place[0] += 1
            entry[0], entry[1] = self._pairs[pair * 2], tap.to(I32)
        done = b.variable(0)
        with b.span(first, stop) as target:
            yield target, done.get(), ends[target].to(I64)
            done.set(ends[target].to(I64))

    def of_target(self, entry: Value) -> tuple[Value, Value]:
        """The source and the tap."""
        return self._entries[entry * 2].to(I64), self._entries[entry * 2 + 1].to(I64)

    def source(self, pair: Value) -> Value:
        return self._pairs[pair * 2].to(I64)

    def target(self, pair: Value) -> Value:
        return self._pairs[pair * 2 + 1].to(I64)
