"""Transposition in registers."""

import numpy as np

from skimconv.geometry.pooling import Integers
from skimconv.jit.values import Value


def adjacent_from(offsets: Integers) -> Integers:
    """For each offset, how many from it on are consecutive: where a square can be loaded."""
    numbers = np.arange(len(offsets))
    ends = np.flatnonzero(np.diff(offsets, append=offsets[-1:]) != 1)
    return ends[np.searchsorted(ends, numbers)] - numbers + 1


def transposed(vectors: list[Value]) -> list[Value]:
    """Transpose each square of lanes. A round trades one bit of the row and of the lane number."""
    lanes, rows, bit = vectors[0].type.lanes, list(vectors), 1
    while bit < len(rows):
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        high = [lane + bit for lane in low]
        for row in range(len(rows)):
            if not row & bit:
                first, second = rows[row], rows[row + bit]
                rows[row], rows[row + bit] = first.shuffle(low, second), first.shuffle(high, second)
        bit *= 2
    return rows


def columns_of(rows: list[Value]) -> list[Value]:
    """Of rows that may be shorter than they are many."""
    width = rows[0].type.lanes
    while len(rows) > width:
        # Row r + width comes to stand after row r, and so on in ever longer runs.
        both = range(2 * rows[0].type.lanes)
        firsts = [n for n in range(len(rows)) if not n & width]
        rows = [rows[n].shuffle(both, rows[n + width]) for n in firsts]
    return transposed(rows)


def rows_of(columns: list[Value]) -> list[Value]:
    """The inverse of `columns_of`."""
    width, squares = len(columns), transposed(columns)
    starts = range(0, columns[0].type.lanes, width)
    return [row.shuffle(range(start, start + width)) for start in starts for row in squares]
