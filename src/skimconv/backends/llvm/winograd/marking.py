"""Finds the squares on a mask's last two axes, for Winograd's kernel."""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from skimconv.backends.llvm.tiles import clear
from skimconv.core.problem import MOST_CONTRAST
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.types import I8, I16, I32, Type
from skimconv.jit.values import Value, ceil_div, fma, minimum, where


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


_CORNERS = (0, 0), (0, 2), (2, 0), (2, 2)
_QUARTERS = [0x33 << 4 * top + left for top, left in _CORNERS]  # a bit for each output
_BLOCKS = [[6 * (top + y) + left + x for y in (1, 2) for x in (1, 2)] for top, left in _CORNERS]
_PARTS = [*_BLOCKS, [n for n in range(36) if not any(n in block for block in _BLOCKS)]]
_PITCH = 16  # energies of a square, in whole vectors


class Contrast:
    """Finds the squares of side 4 in which a huge or non-finite input would spoil other outputs.

        energy of some pixels = sum over them, outer taps and channels of gain[channel] * x^2

    The outputs of each quarter of a square all have one block of 2 x 2 inputs in their windows. If
    that block has a fair share of the whole patch's energy, their errors are small beside their own
    inputs.

    Of a tile of `ROWS` squares. It is measured only if the argument `gains` is given.
    """

    def __init__(self, b: Builder, DTYPE: Type, ROWS: int, channels: Value) -> None:
        self._b, self._lanes, self._rows, self._channels = b, b.lanes(DTYPE), ROWS, channels
        self._gains = b.pointer("gains", DTYPE.widened)
        self._energies = b.stack(DTYPE.widened, ROWS * _PITCH)
        self.is_measured = self._gains.is_given

    def start(self) -> None:
        clear(self._b, self._energies, self._rows * _PITCH)

    def add(self, row: Value, load: Callable[[Value, int], Value]) -> None:
        """`load` takes a channel and a pixel of the patch."""
        b, vector = self._b, self._gains.element * self._lanes
        with b.when(self.is_measured):
            sums = [b.variable(0.0, vector) for _ in _PARTS]
            for channel, lanes in b.cover(self._channels, [self._lanes]):
                for total, part in zip(sums, _PARTS, strict=True):
                    energy = b.constant(vector, 0.0)
                    for value in (load(channel, pixel) for pixel in part):
                        energy = fma(value, value, energy)
                    total.add_product(energy, self._gains.load(channel, lanes))
            for number, total in enumerate(sums):
                self._energies[row * _PITCH + number] += total.get().sum()

    def is_too_high(self, row: Value, wanted: Value) -> Value:
        """For any of the outputs with a bit in `wanted`."""
        *blocks, rim = (self._energies[row * _PITCH + number] for number in range(len(_PARTS)))
        least = sum(blocks, rim) * (4 / MOST_CONTRAST**2)
        # As a difference, which is NaN where both are infinite.
        lacking = (
            ((wanted & quarter) != 0) & ~(block - least >= 0.0)
            for block, quarter in zip(blocks, _QUARTERS, strict=True)
        )
        return functools.reduce(operator.or_, lacking)
