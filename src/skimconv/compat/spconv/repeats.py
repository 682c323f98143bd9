"""Rows that share a site. A `SparseTensor` cannot hold them, so layers merge and spread them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from skimconv.core.memory import wide_dtype
from skimconv.operands.reduce import reduce_rows
from skimconv.operands.sites import Sites, first_appearances


@dataclass(frozen=True, eq=False)
class Repeats:
    """Each site has a first row, and some have extra ones."""

    sites: Sites  # distinct, in the order of their first rows
    places: Tensor  # the site of each row
    firsts: Tensor  # the first row of each site
    extras: Tensor  # all other rows, ascending
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def among(cls, keys: Tensor, grid: tuple[int, ...]) -> Repeats:
        with torch.inference_mode(False):  # autograd saves row numbers
            distinct, places = first_appearances(keys)
            # Sites are numbered as they appear, so a first row has the highest number so far.
            is_first = places.cummax(0).values.diff(prepend=places.new_tensor([-1])) > 0
            firsts, extras = is_first.nonzero().flatten(), (~is_first).nonzero().flatten()
        return cls(Sites(distinct, grid[0], grid[1:]), places, firsts, extras)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the cache."""
        return Repeats, (self.sites, self.places, self.firsts, self.extras)

    def to(self, device: torch.device) -> Repeats:
        rows = (each.to(device) for each in (self.places, self.firsts, self.extras))
        return Repeats(self.sites.to(device), *rows)

    def sums(self, features: Tensor) -> Tensor:
        wide = features.to(wide_dtype(features)) if features.is_floating_point() else features
        total = wide.new_zeros(len(self.sites), wide.shape[1])
        return total.index_add_(0, self.places, wide).to(features.dtype)

    def maxima(self, features: Tensor) -> Tensor:
        repeated, groups = self.places[self.extras].unique(return_inverse=True)
        rows = torch.cat([self.firsts[repeated], self.extras])
        groups = torch.cat([torch.arange(len(repeated), device=groups.device), groups])
        best = reduce_rows(features.index_select(0, rows), groups, len(repeated), "max")
        return features.index_select(0, self.firsts).index_copy_(0, repeated, best)

    def lasts(self, features: Tensor) -> Tensor:
        """As if rows were assigned in turn: the last one stays, yet all get its gradient."""
        owners = self.places[self.extras]
        last = self.firsts.scatter_reduce(0, owners, self.extras, "amax")[owners]
        merged = self.sums(features)
        merged.detach()[owners] = features.detach()[last]
        return merged

    def spread(self, features: Tensor) -> Tensor:
        """The features of each site, in every one of its rows."""
        return features.index_select(0, self.places)
