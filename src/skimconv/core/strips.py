"""The layout of a map between pruned layers: [strip][word of channels][position][lane].

The map is cut into small tiles, and a strip has one in each lane. A word is 32 bits of channels.
Each lane has a long run of consecutive tiles, so a tile's neighbours mostly lie in its own lane.
Tiles may pass the map's end, and what lies there means nothing.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from skimconv.geometry.pooling import Integers

WORD = 4  # bytes


def words_for(channels: int, dtype: torch.dtype) -> int:
    return -(-channels * dtype.itemsize // WORD)


def joined(elements: Tensor) -> Tensor:
    """With the last axis as words. It is a copy, since the elements may start inside a word."""
    words = elements.new_empty(
        *elements.shape[:-1], words_for(elements.shape[-1], elements.dtype), dtype=torch.int32
    )
    words.view(-1).view(elements.dtype).view(elements.shape).copy_(elements)
    return words


def as_words(weight: Tensor) -> Tensor:
    """int32 [outputs, words, taps], from a dense weight."""
    per_word, weight = WORD // weight.itemsize, weight.flatten(2)
    if short := -weight.shape[1] % per_word:
        weight = F.pad(weight, (0, 0, 0, short))
    return joined(weight.unflatten(1, (-1, per_word)).mT)[..., 0]


class Strips(NamedTuple):
    shape: tuple[int, ...]  # the batch and the spatial axes
    tile: tuple[int, ...]  # along the same
    lanes: int

    @property
    def positions(self) -> int:
        return math.prod(self.tile)

    @property
    def _grid(self) -> list[int]:
        return [-(-size // extent) for size, extent in zip(self.shape, self.tile, strict=True)]

    @property
    def _order(self) -> list[int]:
        """In which tiles are numbered. They are wide, so those above and below matter most."""
        axes = [*range(len(self.shape))]
        return [*axes[:-2], axes[-1], axes[-2]] if len(axes) > 2 else axes

    @property
    def count(self) -> int:  # type: ignore[override]
        return -(-math.prod(self._grid) // self.lanes)

    def size(self, channels: int, dtype: torch.dtype) -> int:
        """In bytes."""
        return self.count * words_for(channels, dtype) * self.positions * self.lanes * WORD

    def corners(self, strips: Integers) -> Integers:
        """[axis, strip, 1, lane]. Those of spare lanes lie beyond the batch."""
        numbers = strips[:, None, None] + np.arange(self.lanes) * self.count
        found = np.empty((len(self.shape), *numbers.shape), np.int64)
        for axis in self._order[:0:-1]:
            numbers, found[axis] = np.divmod(numbers, self._grid[axis])
        found[0] = numbers
        found *= np.reshape(self.tile, (-1, 1, 1, 1))
        return found

    def pixels(self) -> Integers:
        """[axis, strip, position, lane]."""
        return self.corners(np.arange(self.count)) + np.indices(self.tile).reshape(
            len(self.tile), 1, -1, 1
        )

    def holds(self, pixels: Integers) -> Any:
        sizes = np.reshape(self.shape, (-1, *[1] * (pixels.ndim - 1)))
        return ((pixels >= 0) & (pixels < sizes)).all(0)

    def places(self, pixels: Integers) -> tuple[Integers, Integers, Integers]:
        """The strip, position and lane of each."""
        numbers = positions = np.zeros(pixels.shape[1:], np.int64)
        for axis in self._order:
            numbers = numbers * self._grid[axis] + pixels[axis] // self.tile[axis]
        for along, extent in zip(pixels, self.tile, strict=True):
            positions = positions * extent + along % extent
        return numbers % self.count, positions, numbers // self.count
