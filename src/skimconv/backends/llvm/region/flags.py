"""A region as a kernel's argument: a byte for each position, in lines along the last axis.

In a chain a region also has the count of each line, so that empty ones cost nothing, and their
total, which is 0 until the kernel that writes the region adds to it. While it is 0 the region is
empty, whatever its bytes say. Such bytes may be read 64 beyond their end.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from skimconv.jit.builder import Builder
from skimconv.jit.types import BOOL, I8, I64
from skimconv.jit.values import Value, intrinsic, minimum, where

WORD = 64  # flags whose bits fill one
RUNS = 32, 8, 1  # of bytes that are handled together


def first_bits(count: Value) -> Value:
    return where(count >= WORD, -1, ~(count * 0 - 1 << minimum(count, WORD - 1)))


class Flags:
    def __init__(self, b: Builder, name: str) -> None:
        self._b, self.data = b, b.pointer(name, I8)
        self._counts, self._total = (b.pointer(f"{name}_{n}", I64) for n in ("counts", "total"))
        self._added, is_live = b.variable(0), b.variable(self.data.is_given)
        with b.when(self._total.is_given):
            is_live.set(self._total[0] != 0)
        self.is_live = is_live.get()  # of one that is only read

    def may_have(self, line: Value) -> Value:
        found = self._b.variable(self.is_live)
        with self._b.when(self.is_live & self._counts.is_given):
            found.set(self._counts[line] != 0)
        return found.get()

    def fill(self, line: Value, width: Value, byte: int) -> None:
        for at, lanes in self._b.cover(width, RUNS):
            self.data.store(line * width + at, self._b.constant(I8 * lanes, byte))

    def clear(self, line: Value, width: Value) -> None:
        b, is_dirty = self._b, self._b.variable(1, BOOL)
        with b.when(self._counts.is_given):
            is_dirty.set(self._counts[line] != 0)
        with b.when(is_dirty):
            self.fill(line, width, 0)
            with b.when(self._counts.is_given):
                self._counts[line] = 0

    def count(self, line: Value, width: Value) -> None:
        """A line that has just been written."""
        b, found = self._b, self._b.variable(0)
        with b.when(self._counts.is_given):
            with b.blocks(0, width, WORD) as (at, length):
                bits = (self.data.load(line * width + at, WORD) != 0).lane_bits()
                found += intrinsic("ctpop", bits & first_bits(length))
            self._counts[line] = found
            self._added += found

    def add_up(self) -> None:
        """After this thread's last line."""
        with self._b.when(self._total.is_given & (self._added != 0)):
            self._total.take(self._added)


@contextmanager
def each_line(b: Builder, *written: Flags) -> Iterator[Value]:
    """A task is `chunk` of the `lines`."""
    lines, chunk = b.integers("lines chunk")
    with b.tasks() as task, b.span(task * chunk, minimum(task * chunk + chunk, lines)) as line:
        yield line
    for each in written:
        each.add_up()
