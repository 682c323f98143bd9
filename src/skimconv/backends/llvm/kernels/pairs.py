"""Reads a `PairMap` inside a kernel."""

from collections.abc import Iterator
from contextlib import contextmanager

from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.types import I32, I64
from skimconv.backends.llvm.jit.values import Value, ceil_div, minimum


class Pairs:
    """The map's blocks are shared out among `parts`."""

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
            self._block_starts, first = (
                self._starts + block * (self.taps + 1),
                block * self.block_rows,
            )
            self.block_end = self._block_starts[self.taps]
            yield first, minimum(self._targets - first, self.block_rows)

    @contextmanager
    def taps_in_use(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each tap that has pairs in the current block, and their range."""
        with self._b.loop(self.taps) as tap:
            start, stop = self._block_starts[tap], self._block_starts[tap + 1]
            with self._b.when(start < stop):
                yield tap, start, stop

    def source(self, pair: Value) -> Value:
        return self._pairs[pair * 2].to(I64)

    def target(self, pair: Value) -> Value:
        return self._pairs[pair * 2 + 1].to(I64)
