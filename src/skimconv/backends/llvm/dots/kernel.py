"""Direct convolution by dot products, of bytes or of bfloat16, with adjacent input channels.

    task: a slab of packed panels by a chunk of rows
      block of tiles: fill the tap tables
        panel, tile: a register tile of rows by output channels
          tap, word of input channels: one broadcast for each row, one load for each vector

A panel is a row of first sums, and then a row of words for each tap and each word of the input. A
last word that would be short is moved back, and its repeated channels have weights of 0.

A depthwise panel has a row of 16-bit weights for each tap, and each lane reads its own input byte.
Its last panel is moved back. Panels that overlap write the same bits, so `residual` is not `out`.
"""

from collections.abc import Callable, Sequence

from skimconv.backends.llvm.dots.epilogue import Finish, Form
from skimconv.backends.llvm.panels import slab_tasks
from skimconv.backends.llvm.taps import TapTables
from skimconv.backends.llvm.tiles import Accumulators
from skimconv.core.machine import Tile
from skimconv.core.strips import WORD
from skimconv.jit.builder import Builder
from skimconv.jit.dot import dot, sum_type
from skimconv.jit.kernel import CACHE_LINE, kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import F32, I8, I16, I32, Type
from skimconv.jit.values import Value, minimum

UNROLLED, FETCHES = 4, 2  # words of a turn of the innermost loop, and its prefetches


class _Sums:
    def __init__(self, b: Builder, KIND: Type, TILE: Tile, first: Pointer) -> None:
        self._b, self._kind, self._lanes = b, KIND, b.lanes(F32)
        self._starts = range(0, TILE.vectors * self._lanes, self._lanes)
        row = [first.view(sum_type(KIND)).load(at, self._lanes) for at in self._starts]
        self.rows = [[b.variable(each) for each in row] for _ in range(TILE.rows)]

    def _add_word(self, sources: Sequence[Pointer], at: Value, weights: Pointer) -> None:
        columns = [weights.load(start, self._lanes) for start in self._starts]
        for sums, source in zip(self.rows, sources, strict=True):
            word = (source + at).view(I32).load(0, 1, broadcast=self._lanes)
            for total, column in zip(sums, columns, strict=True):
                total.set(dot(self._kind, word, column, total.get()))

    def add_words(
        self, sources: Sequence[Pointer], size: Value, weights: Pointer, fetch: Callable[[], None]
    ) -> None:
        """Of `size` bytes from each source."""
        b, width, turn = self._b, self._starts.stop, UNROLLED * WORD
        with b.span(0, size - (turn - 1), turn) as at:
            fetch()
            for step in range(UNROLLED):
                self._add_word(
                    sources, at + step * WORD, weights + at * (width // WORD) + step * width
                )
        with b.span(size & -turn, size, WORD) as at:
            self._add_word(sources, minimum(at, size - WORD), weights + at * (width // WORD))

    def add_lanes(self, sources: Sequence[Pointer], weights: Pointer) -> None:
        columns = [weights.load(start, self._lanes).to(I32) for start in self._starts]
        for sums, source in zip(self.rows, sources, strict=True):
            for start, total, column in zip(self._starts, sums, columns, strict=True):
                total.set(total + source.load(start, self._lanes).unsigned(I32) * column)


@kernel
def dots(b: Builder, FORM: Form, TILE: Tile, PADDING_MODE: str, DEPTHWISE: bool) -> None:
    """`padding` is what a tap beyond the input reads. With `keeps_taps` that does not count as 0.

    A `residual` has the strides of `out`. Each task fetches the weights that follow its first
    panel, `pace` bytes at a time.
    """
    x, out, packed = b.pointer("x", I8), b.pointer("out", FORM.out), b.pointer("packed", I32)
    residual = b.pointer("residual", FORM.residual or FORM.out)
    scales, biases = b.pointer("scales", F32), b.pointer("biases", F32)
    depth, outputs, group_panels, panel_size = b.integers("depth outputs group_panels panel_size")
    row_count, chunk_rows, chunks = b.integers("row_count chunk_rows chunks")
    out_channel, pace, fetched_bytes = b.integers("out_channel pace fetched_bytes")
    tables = TapTables(b, TILE.rows, PADDING_MODE, b.integer("keeps_taps") != 0, repeats=True)
    finish, lanes, ahead = Finish(b, FORM), b.lanes(F32), b.variable(0)
    width, padding = TILE.vectors * lanes, b.pointer("padding", I8).address

    def fetch() -> None:
        for _ in range(FETCHES):
            Pointer.at(ahead, I8).prefetch()
            ahead.set(ahead + pace)

    def located(panel: Value) -> tuple[Value, Value, Value]:
        """The byte at which its inputs start, its first output, and how many it has."""
        if DEPTHWISE:
            first = minimum(panel * width, outputs - width)
            return first, first, b.constant(first.type, width)
        group, first = panel // group_panels, panel % group_panels * width
        return group * depth, group * outputs + first, minimum(outputs - first, width)

    with slab_tasks(b, chunks) as (first_panel, slab_count, chunk):
        rows = chunk * chunk_rows, minimum((chunk + 1) * chunk_rows, row_count)
        ahead.set((packed + (first_panel + 1) * panel_size).address)
        with tables.blocks(*rows, x.address, padding) as block, b.loop(slab_count) as index:
            panel = packed + (first_panel + index) * panel_size
            skipped, first, columns = located(first_panel + index)
            with block.tiles() as (table, _, later):
                sums = _Sums(b, FORM.x, TILE, panel)
                targets = table.outputs(out + first * out_channel)
                added = table.outputs(residual + first * out_channel, like=out)
                for target, source in zip(targets, added, strict=True):
                    target.prefetch(write=True)
                    if FORM.residual:
                        source.prefetch()
                with b.loop(table.entries) as entry:
                    with b.span(index * CACHE_LINE, fetched_bytes, slab_count * CACHE_LINE) as at:
                        for address in later.inputs(entry):
                            Pointer.at(address, I8).prefetch(at)
                    sources = [Pointer.at(each + skipped, I8) for each in table.inputs(entry)]
                    weights, tap = panel + width, table.taps[entry]
                    if DEPTHWISE:
                        sums.add_lanes(sources, weights.view(I16) + tap * width)
                    else:
                        weights += tap * ((depth + (WORD - 1)) // WORD * width)
                        sums.add_words([each.opaque() for each in sources], depth, weights, fetch)
                results = Accumulators(b, F32, *TILE)
                for v in range(TILE.vectors):
                    own = [each.load(first + v * lanes, lanes) for each in (scales, biases)]
                    results.set_column(v, [finish.scaled(row[v].get(), *own) for row in sums.rows])
                if FORM.residual:
                    added = table.outputs(residual + first * out_channel, like=out)
                    results.add_from(added, columns, out_channel, finish.with_residual)
                results.apply(finish.activated)
                targets = table.outputs(out + first * out_channel)
                results.store_columns(targets, columns, out_channel)
