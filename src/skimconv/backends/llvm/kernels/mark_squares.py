"""Finds the squares on a mask's last two axes, for Winograd's kernel."""

from collections.abc import Iterator
from contextlib import contextmanager

from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.kernel import kernel
from skimconv.backends.llvm.jit.types import I8, I16, I32
from skimconv.backends.llvm.jit.values import Value, ceil_div, minimum, where


@contextmanager
def _lines(b: Builder, height: Value, SIDE: int) -> Iterator[tuple[Value, Value, Value]]:
    """Each line of squares: its number, the mask's first line in it, and how many it has."""
    lines, task_lines = b.integers("lines task_lines")
    down = ceil_div(height, SIDE)
    with b.tasks() as task:
        with b.span(task * task_lines, minimum((task + 1) * task_lines, lines)) as line:
            top = line % down * SIDE
            yield line, line // down * height + top, minimum(height - top, SIDE)


@kernel
def mark_quads(b: Builder) -> None:
    """Flag each square of side 2 that holds an active output."""
    mask, flags = b.pointer("mask", I8), b.pointer("flags", I8)
    height, width = b.integers("height width")
    across = ceil_div(width, 2)
    with _lines(b, height, 2) as (line, first, count):
        upper, lower = mask + first * width, mask + (first + count - 1) * width
        flags[line * across + across - 1] = ((upper[width - 1] | lower[width - 1]) != 0).to(I8)
        for at, lanes in b.cover(width // 2, (16, 1)):
            pairs = upper.load(at * 2, 2 * lanes) | lower.load(at * 2, 2 * lanes)
            flags.store(line * across + at, (pairs.view(I16) != 0).to(I8))


@kernel
def mark_full_squares(b: Builder) -> None:
    """Flag each square of side 4 whose 16 outputs are active, and copy the others to `rest`."""
    mask, flags, rest = (b.pointer(name, I8) for name in ("mask", "flags", "rest"))
    height, width = b.integers("height width")
    across = ceil_div(width, 4)
    with _lines(b, height, 4) as (line, first, count):
        starts = [(first + minimum(count - 1, row)) * width for row in range(4)]
        flags[line * across + across - 1] = 0
        with b.span(width & -4, width) as column:
            for start in starts:
                rest[start + column] = mask[start + column]
        for at, lanes in b.cover(width // 4, (8, 1)):
            rows = [mask.load(start + at * 4, 4 * lanes).view(I32) for start in starts]
            is_full = (rows[0] & rows[1] & rows[2] & rows[3]) == where(
                count == 4, 0x01010101, -1
            ).to(I32)
            flags.store(line * across + at, is_full.to(I8))
            for start, row in zip(starts, rows, strict=True):
                rest.store(start + at * 4, where(is_full, 0, row).view(I8))
