"""Weights as the panels of words that the kernel reads."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core.strips import WORD, joined


class Packing(NamedTuple):
    """All that the panels depend on, beside the weight."""

    taps: tuple[range, ...]  # along each axis
    groups: int
    is_transposed: bool
    merges: bool  # the last axis's taps count as channels
    is_depthwise: bool
    width: int
    missed: int  # by how much the products' inputs are too low

    def panels(self, weight: Tensor) -> Tensor:
        """As int32."""
        own = (slice(each.start, each.stop, each.step) for each in self.taps)
        weight = weight[(slice(None), slice(None), *own)]
        weight = weight.unflatten(0, (self.groups, -1))
        weight = weight.movedim(1 if self.is_transposed else 2, -1)
        depth = math.prod(weight.shape[-1 - self.merges :])
        weight = weight.reshape(*weight.shape[:2], math.prod(weight.shape[2:]) // depth, depth)
        rows = self._depthwise(weight) if self.is_depthwise else self._dense(weight)
        return rows.flatten()

    def _first_sums(self, weight: Tensor) -> Tensor:
        """For [panels, width, ...]."""
        if not self.missed:
            return weight.new_zeros(weight.shape[:2], dtype=torch.int32)
        return weight.flatten(2).sum(2, dtype=torch.int32) * self.missed

    def _dense(self, weight: Tensor) -> Tensor:
        outputs, depth = weight.shape[1], weight.shape[3]
        if short := depth % (per_word := WORD // weight.itemsize):
            last = F.pad(weight[..., -short:], (per_word - short, 0))
            weight = torch.cat([weight[..., :-short], last], -1)
        if missing := -outputs % self.width:
            weight = F.pad(weight, (0, 0, 0, 0, 0, missing))
        weight = weight.unflatten(1, (-1, self.width)).flatten(0, 1).flatten(2)
        return torch.cat([self._first_sums(weight)[:, None], joined(weight).mT], 1)

    def _depthwise(self, weight: Tensor) -> Tensor:
        weight, width = weight.flatten(1), self.width
        starts = (min(n * width, len(weight) - width) for n in range(ceil_div(len(weight), width)))
        weight = torch.stack([weight[start : start + width] for start in starts])
        halves = joined(weight.mT.flatten(1).to(torch.int16))
        return torch.cat([self._first_sums(weight), halves], 1)
