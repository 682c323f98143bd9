"""Finds the squares of side 4 in which a huge or non-finite input would spoil other outputs.

    energy of some pixels = sum over them, outer taps and channels of gain[channel] * x^2

The outputs of each quarter of a square all have one block of 2 x 2 inputs in their windows. If that
block has a fair share of the whole patch's energy, their errors are small beside their own inputs.
"""

import functools
import operator
from collections.abc import Callable

from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.types import Type
from skimconv.backends.llvm.jit.values import Value, fma
from skimconv.backends.llvm.kernels.tiles import clear
from skimconv.operands.rounding import MOST_CONTRAST

_CORNERS = (0, 0), (0, 2), (2, 0), (2, 2)
_QUARTERS = [0x33 << 4 * top + left for top, left in _CORNERS]  # a bit for each output
_BLOCKS = [[6 * (top + y) + left + x for y in (1, 2) for x in (1, 2)] for top, left in _CORNERS]
_PARTS = [*_BLOCKS, [n for n in range(36) if not any(n in block for block in _BLOCKS)]]
_PITCH = 16  # energies of a square, in whole vectors


class Contrast:
    """Of a tile of `ROWS` squares. It is measured only if the argument `gains` is given."""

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
