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
    """Transpose a square of lanes. Each round trades one bit of the row and of the lane number."""
    lanes, rows, bit = len(vectors), list(vectors), 1
    while bit < lanes:
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        high = [lane + bit for lane in low]
        for row in range(lanes):
            if not row & bit:
                first, second = rows[row], rows[row + bit]
                rows[row], rows[row + bit] = first.shuffle(low, second), first.shuffle(high, second)
        bit *= 2
    return rows
