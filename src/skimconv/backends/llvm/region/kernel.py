"""From a mask's bytes to the ascending list of its active positions, in two passes.

The bytes go in pieces of `width`, and a task is `chunk` pieces. The first pass counts each piece;
the second writes each piece's positions after those of the pieces before it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from skimconv.backends.llvm.region.flags import WORD, each_line, first_bits
from skimconv.backends.llvm.rows import row_offsets
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.types import I8, I64
from skimconv.jit.values import Value, intrinsic, minimum


@contextmanager
def _words(b: Builder, piece: Value) -> Iterator[tuple[Value, Value]]:
    """The first position of each word of flags, and its bits."""
    flags, (size, width), bits = b.pointer("flags", I8), b.integers("size width"), b.variable(0)
    with b.blocks(piece * width, minimum(piece * width + width, size), WORD) as (first, count):
        bits.set(0)
        with b.when(first + WORD <= size):
            bits.set((flags.load(first, WORD) != 0).lane_bits() & first_bits(count))
        with b.when(first + WORD > size), b.loop(count) as bit:
            bits.set(bits | ((flags[first + bit] != 0).to(I64) << bit))
        yield first, bits.get()


@kernel
def count_active(b: Builder) -> None:
    """It adds to `total`, if that is given."""
    counts, total, own = b.pointer("counts", I64), b.pointer("total", I64), b.variable(0)
    with each_line(b) as piece:
        found = b.variable(0)
        with _words(b, piece) as (_, bits):
            found += intrinsic("ctpop", bits)
        counts[piece] = found
        own += found
    with b.when(total.is_given):
        total.take(own)


@kernel
def list_active(b: Builder) -> None:
    counts, rows = b.pointer("counts", I64), b.pointer("rows", I64)
    cursor, passed = b.variable(0), b.variable(0)
    with each_line(b) as piece, b.when(counts[piece] != 0):
        with b.when(passed > piece):
            cursor.set(0)
            passed.set(0)
        with b.span(passed, piece) as earlier:
            cursor += counts[earlier]
        passed.set(piece + 1)
        # The counted length bounds the writes, should another thread change the mask meanwhile.
        stop = cursor + counts[piece]
        with _words(b, piece) as (first, word):
            bits = b.variable(word)
            with b.when((word == -1) & (cursor + WORD <= stop)):
                rows.store(cursor, b.constant(I64, range(WORD)) + first)
                cursor += WORD
                bits.set(0)
            with b.repeat() as loop:
                loop.only_while((bits != 0) & (cursor < stop))
                rows[cursor] = first + intrinsic("cttz", bits, flag="true")
                cursor += 1
                bits.set(bits & (bits - 1))
        with b.span(cursor, stop) as unfilled:
            rows[unfilled] = piece * b.integer("width")
        cursor.set(stop)


@kernel
def copy_flags(b: Builder) -> None:
    """Between any two layouts."""
    source, target = b.pointer("source", I8), b.pointer("target", I8)
    with b.tasks() as task, row_offsets(b, task, 2) as (read, written):
        target[written] = source[read]
