"""A grid that lies somewhere in signed space, and the keys of coordinates on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from skimconv.core import private
from skimconv.operands.sites import MAX_CELLS, Sites, ravel


class Box(NamedTuple):
    """Cell `i` of an axis has the coordinate `origin + i * stride`, a multiple of the stride."""

    batch_size: int
    origin: tuple[int, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def between(
        cls, batch_size: int, low: Sequence[int], high: Sequence[int], stride: Sequence[int]
    ) -> Box:
        """The least that holds both corners, when they are rounded down to the stride."""
        axes = list(zip(low, high, stride, strict=True))
        shape = tuple(last // step - first // step + 1 for first, last, step in axes)
        if batch_size * math.prod(shape) > MAX_CELLS:
            raise ValueError(
                f"the coordinates span {' x '.join(map(str, shape))} cells in each of {batch_size} "
                "samples, but their bounding box must have at most 2^62 cells in all: drop the "
                "outliers, or move the samples onto each other"
            )
        origin = tuple(first // step * step for first, _, step in axes)
        return cls(batch_size, origin, shape, tuple(stride))

    @classmethod
    def around(cls, coords: Tensor, stride: Sequence[int]) -> Box:
        if not len(coords):
            return cls.between(1, [0] * len(stride), [0] * len(stride), stride)
        low, high = private.listed(coords.amin(0)), private.listed(coords.amax(0))
        return cls.between(high[0] + 1, low[1:], high[1:], stride)

    @property
    def last(self) -> tuple[int, ...]:
        """The coordinates of the far corner."""
        axes = zip(self.origin, self.shape, self.stride, strict=True)
        return tuple(first + (size - 1) * step for first, size, step in axes)

    def at_stride(self, stride: Sequence[int]) -> Box:
        return Box.between(self.batch_size, self.origin, self.last, stride)

    def joined(self, other: Box, stride: Sequence[int]) -> Box:
        low, high = map(min, self.origin, other.origin), map(max, self.last, other.last)
        return Box.between(max(self.batch_size, other.batch_size), [*low], [*high], stride)

    def holds(self, coords: Tensor) -> Tensor:
        """Which rows of int64 `[n, 1 + D]` are cells."""
        low, high = (0, *self.origin), (self.batch_size - 1, *self.last)
        inside = (coords >= coords.new_tensor(low)) & (coords <= coords.new_tensor(high))
        if max(self.stride) > 1:
            inside &= coords % coords.new_tensor((1, *self.stride)) == 0
        return inside.all(1)

    def keys_of(self, coords: Tensor) -> Tensor:
        """Of the cells that int64 `[n, 1 + D]` inside the box round down to."""
        cells = coords - coords.new_tensor((0, *self.origin))
        if max(self.stride) > 1:
            cells = torch.floor_divide(cells, coords.new_tensor((1, *self.stride)))
        return ravel(cells.T, (self.batch_size, *self.shape))

    def sites(self, keys: Tensor) -> Sites:
        return Sites(keys, self.batch_size, self.shape)

    def coords_of(self, sites: Sites) -> Tensor:
        cells = sites.coords
        return cells * cells.new_tensor((1, *self.stride)) + cells.new_tensor((0, *self.origin))
