"""Finds the squares on a mask's last two axes, for Winograd's kernel."""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager

from skimconv.backends.llvm.region.flags import Flags, each_line
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.types import I8, I16, I32
from skimconv.jit.values import Value, ceil_div, minimum, where


@contextmanager
def _lines(
    b: Builder, SIDE: int, mask: Flags, *written: Flags
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Each line of squares: its number, the mask's first line in it, how many it has, and whether
    any of them may be active."""
    height = b.integer("height")
    down = ceil_div(height, SIDE)
    with b.when(mask.is_live), each_line(b, *written) as line:
        top = line % down * SIDE
        first, count = line // down * height + top, minimum(height - top, SIDE)
        found = (mask.may_have(first + minimum(count - 1, row)) for row in range(SIDE))
        yield line, first, count, functools.reduce(operator.or_, found)


@kernel
def mark_quads(b: Builder) -> None:
    """Flag each square of side 2 that holds an active output."""
    mask, squares, width = Flags(b, "mask"), Flags(b, "squares"), b.integer("width")
    across, flags = ceil_div(width, 2), squares.data
    with _lines(b, 2, mask, squares) as (line, first, count, is_met):
        with b.when(~is_met):
            squares.clear(line, across)
        with b.when(is_met):
            upper, lower = mask.data + first * width, mask.data + (first + count - 1) * width
            flags[line * across + across - 1] = ((upper[width - 1] | lower[width - 1]) != 0).to(I8)
            for at, lanes in b.cover(width // 2, (16, 1)):
                pairs = upper.load(at * 2, 2 * lanes) | lower.load(at * 2, 2 * lanes)
                flags.store(line * across + at, (pairs.view(I16) != 0).to(I8))
            squares.count(line, across)


@kernel
def mark_full_squares(b: Builder) -> None:
    """Flag each square of side 4 whose 16 outputs are active, and copy the others to `rest`."""
    mask, squares, rest = (Flags(b, name) for name in ("mask", "squares", "rest"))
    width = b.integer("width")
    across = ceil_div(width, 4)
    with _lines(b, 4, mask, squares, rest) as (line, first, count, is_met):
        with b.when(~is_met):
            squares.clear(line, across)
            with b.span(first, first + count) as own:
                rest.clear(own, width)
        with b.when(is_met):
            starts = [(first + minimum(count - 1, row)) * width for row in range(4)]
            squares.data[line * across + across - 1] = 0
            with b.span(width & -4, width) as column:
                for start in starts:
                    rest.data[start + column] = mask.data[start + column]
            every = where(count == 4, 0x01010101, -1).to(I32)
            for at, lanes in b.cover(width // 4, (8, 1)):
                rows = [mask.data.load(start + at * 4, 4 * lanes).view(I32) for start in starts]
                is_full = (rows[0] & rows[1] & rows[2] & rows[3]) == every
                squares.data.store(line * across + at, is_full.to(I8))
                for start, row in zip(starts, rows, strict=True):
                    rest.data.store(start + at * 4, where(is_full, 0, row).view(I8))
            squares.count(line, across)
            with b.span(first, first + count) as own:
                rest.count(own, width)
