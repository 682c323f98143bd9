"""A pruned weight on sparse input: only the taps that it uses get a neighbour map."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from skimconv.backends import current_backend
from skimconv.operands.pattern import Pattern
from skimconv.operands.pruned import PrunedWeight
from skimconv.operands.sites import remembered, unravel
from skimconv.ops.conv_rules import Problem
from skimconv.ops.sparse_links import Link
from skimconv.ops.sparse_products import DenseProduct, Product, PrunedProduct

# From this density within the taps in use, multiplying zeros in tiles beats walking the values.
_DENSE_FROM = 0.03


class _Usage(NamedTuple):
    taps: tuple[int, ...] | None  # flat kernel indices, or None for all
    compact_shape: tuple[int, int, int]  # of a dense weight with only those taps
    compact_positions: Tensor
    entries: Tensor  # [3, nnz]: each value's channel on the weight's first and second axis, and tap
    swapped_entries: Tensor


def used_taps(problem: Problem, weight: PrunedWeight) -> tuple[int, ...] | None:
    """Flat kernel indices, or None for all."""
    return _known_usage(weight.pattern, problem.geometry.groups).taps


def pruned_product(link: Link, problem: Problem, weight: PrunedWeight) -> tuple[Product, Tensor]:
    """The product over a link of the `used_taps`, and the tensor that it takes as its weight."""
    groups, channels = problem.geometry.groups, (problem.in_channels, problem.out_channels)
    usage = _known_usage(weight.pattern, groups)
    size = math.prod(usage.compact_shape)
    if current_backend() == "auto" and weight.nnz >= _DENSE_FROM * size:
        compact = weight.values.new_zeros(size).index_put((usage.compact_positions,), weight.values)
        product = DenseProduct(link, *channels, usage.compact_shape, groups)
        return product, compact.view(usage.compact_shape)
    if link.geometry.transposed:
        return PrunedProduct(link, *channels, usage.swapped_entries, usage.entries), weight.values
    return PrunedProduct(link, *channels, usage.entries, usage.swapped_entries), weight.values


def _known_usage(pattern: Pattern, groups: int) -> _Usage:
    return remembered(pattern.cache, ("sparse input", groups), lambda: _usage(pattern, groups))


def _usage(pattern: Pattern, groups: int) -> _Usage:
    outer, inner, volume = *pattern.shape[:2], math.prod(pattern.shape[2:])
    with torch.inference_mode(False):  # autograd saves the compact positions
        first, second, flat = unravel(pattern.positions, (outer, max(inner, 1), volume))
        used, tap = flat.unique(return_inverse=True)
        positions = (first * inner + second) * len(used) + tap
        second = second + first // max(outer // groups, 1) * inner
        entries = torch.stack([first, second, tap]), torch.stack([second, first, tap])
    taps = None if len(used) == volume else tuple(used.tolist())
    return _Usage(taps, (outer, inner, len(used)), positions, *entries)
