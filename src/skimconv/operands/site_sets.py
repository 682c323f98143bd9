"""Subsets and unions of sites."""

from collections.abc import Sequence

import torch
from torch import Tensor

from skimconv.operands.checks import check_strided
from skimconv.operands.sites import Sites, check_readable, first_appearances, first_true


def row_numbers(rows: Tensor, sites: Sites) -> Tensor:
    check_strided("rows", rows)
    check_readable("rows", rows)
    if rows.is_floating_point() or rows.is_complex():
        raise TypeError(f"rows is {rows.dtype}, but must hold booleans or integers")
    if rows.ndim != 1 or (rows.dtype == torch.bool and len(rows) != len(sites)):
        raise ValueError(
            f"rows has shape {list(rows.shape)}, but must be {len(sites)} booleans or a vector of "
            "row numbers"
        )
    if rows.dtype == torch.bool:
        return rows.to(sites.keys.device).nonzero().flatten()
    numbers = rows.to(sites.keys.device, torch.int64)
    if (outside := (numbers < 0) | (numbers >= len(sites))).any():
        at = first_true(outside)
        raise ValueError(f"rows[{at}] is {int(numbers[at])}, but must be in range({len(sites)})")
    return numbers


def check_distinct(numbers: Tensor) -> None:
    distinct, places = first_appearances(numbers)
    if len(distinct) < len(numbers):
        at = first_true(places != torch.arange(len(numbers), device=numbers.device))
        raise ValueError(f"rows[{at}] is {int(numbers[at])} again, but sites must be distinct")


def are_equal(first: Sites, second: Sites) -> bool:
    return first is second or torch.equal(first.keys, second.keys)


def union(sets: Sequence[Sites]) -> Sites:
    """The first of `sets` that holds all others, and with it its maps; or else ascending sites."""
    if all(are_equal(sets[0], other) for other in sets[1:]):
        return sets[0]
    keys = torch.cat([each.keys for each in sets]).unique()
    return next((each for each in sets if len(each) == len(keys)), sets[0].with_keys(keys))
