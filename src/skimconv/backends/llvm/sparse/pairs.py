"""A neighbour map as kernels walk it."""

from collections.abc import Iterator
from contextlib import contextmanager

from skimconv.jit.builder import Builder
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I32, I64
from skimconv.jit.values import Value, ceil_div, maximum, minimum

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
