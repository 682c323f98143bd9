"""Merges rows that belong together: duplicates, the points of a voxel, the sites of a sample."""

import torch
from torch import Tensor

from skimconv.core.memory import wide_dtype


def check_reduce(reduce: object) -> None:
    if reduce not in ("mean", "max", "sum"):
        raise ValueError(f'reduce is {reduce!r}, but must be "mean", "max" or "sum"')


def reduce_rows(features: Tensor, places: Tensor, count: int, reduce: str) -> Tensor:
    """[count, C], with row `i` of `features` in row `places[i]`, and 0 where there is none."""
    if reduce == "max":
        return _maxima(features, places, count)
    if features.is_floating_point():
        # Rows are added one by one, and there may be millions in one place.
        wide = features.to(torch.float64 if features.is_cpu else wide_dtype(features))
    elif reduce == "sum":
        wide = features
    else:
        raise TypeError(f'features is {features.dtype}, but reduce="mean" needs floating point')
    total = wide.new_zeros(count, wide.shape[1]).scatter_add(0, _for_each(places, wide), wide)
    if reduce == "mean":
        total = total / row_counts(places, count).clamp(min=1)
    return total.to(features.dtype)


def row_counts(places: Tensor, count: int) -> Tensor:
    """int64 [count, 1]. Unlike that of `bincount`, its size is known to a trace."""
    return places.new_zeros(count).scatter_add(0, places, torch.ones_like(places))[:, None]


def first_rows(places: Tensor, count: int) -> Tensor:
    """For each of `count` places, the first row that has it, or -1."""
    rows = torch.arange(len(places), device=places.device)
    return places.new_full((count,), -1).scatter_reduce_(
        0, places, rows, "amin", include_self=False
    )


def rows_or_zeros(features: Tensor, rows: Tensor) -> Tensor:
    """With 0 for row -1."""
    return torch.cat([features.new_zeros(1, features.shape[1]), features]).index_select(0, rows + 1)


def _for_each(places: Tensor, features: Tensor) -> Tensor:
    return places[:, None].expand(features.shape)


def _maxima(features: Tensor, places: Tensor, count: int) -> Tensor:
    """As in pooling, NaN wins, and the first of equal values takes the whole gradient."""
    values, index = features.detach(), _for_each(places, features)
    rows, channels = values.shape
    best = values.new_zeros(count, channels).scatter_reduce(
        0, index, values, "amax", include_self=False
    )
    wins = (values == best[places]) | values.isnan()
    numbers = torch.where(wins, torch.arange(rows, device=places.device)[:, None], rows)
    winners = numbers.new_full(best.shape, rows).scatter_reduce(0, index, numbers, "amin")
    return torch.cat([features, features.new_zeros(1, channels)]).gather(0, winners)
