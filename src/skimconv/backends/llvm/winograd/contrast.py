"""Keeps an outlier of a stream within its own windows, which alone are computed again later.

A square of side 4 mixes all inputs under it. Where they are too uneven, the kernel marks its
outputs, and another algorithm then computes them anew.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.llvm.region import LlvmRegion
from skimconv.backends.llvm.tiles import clear
from skimconv.core.plan import Choice
from skimconv.core.problem import MOST_CONTRAST, Conv, ConvInputs, Mode
from skimconv.core.region import Region
from skimconv.jit.builder import Builder
from skimconv.jit.types import I8, I64, Type
from skimconv.jit.values import Value, fma

UNMEASURED = dict.fromkeys(("gains", "uneven", "raised"))


@contextmanager
def measured(
    others: Choice[ConvInputs, Tensor], inputs: ConvInputs, out: Tensor, region: Region | None
) -> Iterator[dict[str, Any]]:
    """The arguments of `Contrast` for a launch, after which `others` take what it has marked."""
    conv = others.problem
    assert isinstance(conv, Conv)
    if conv.mode is not Mode.STREAM:
        yield UNMEASURED
        return
    uneven = out.new_zeros(conv.out.mask_shape, dtype=torch.bool)
    region = region or LlvmRegion(uneven)
    assert isinstance(region, LlvmRegion)
    raised = region.alarm()
    yield {"gains": _gains(conv, inputs), "uneven": uneven, "raised": raised}
    region.solve_if(raised, uneven, others, inputs, out)


def _gains(conv: Conv, inputs: ConvInputs) -> Tensor:
    """For each input channel, how much it counts in the filter that minds it most, squared."""
    weight, packed = inputs.weight, inputs.packed
    assert packed is not None
    if "gains" not in packed:
        by_input = weight if conv.geometry.transposed else weight.transpose(0, 1)
        largest = by_input.flatten(2).abs().amax(2).float()
        packed["gains"] = (largest / largest.amax(0)).nan_to_num(0).amax(1).square()
    return packed["gains"]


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

    def mark(self, pixel: Value) -> None:
        self._b.pointer("uneven", I8)[pixel] = 1
        self._b.pointer("raised", I64)[0] = 1
