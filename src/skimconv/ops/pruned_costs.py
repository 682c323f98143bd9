"""Decides whether a pruned weight is faster as it is, or densified for the dense routes."""

import math

import torch
from torch import Tensor

from skimconv.backends.llvm import pruned as llvm_pruned
from skimconv.backends.llvm.region import ActiveRows
from skimconv.geometry import Geometry
from skimconv.operands.pattern import Pattern
from skimconv.ops import conv_costs
from skimconv.ops.conv.rules import Problem
from skimconv.ops.conv_costs import Route

# Dense convolution may unfold its input into one copy for each tap.
_MOST_DENSE_TAPS = 4096
_MOST_TAPS_PER_INPUT = 16  # beyond which nearly all dense products would be with padding
_SMALL_ELEMENTS = 1 << 24
_MOST_ELEMENTS_PER_VALUE = 16

# In dense products that take as long, for each element of the weight.
_PRODUCTS_TO_CLEAR = 20
_PRODUCTS_TO_PLACE = 40
_PRODUCTS_TO_PACK = 10  # which the dense routes pay however few positions there are
_CACHED_ELEMENTS = 1 << 22  # a larger dense weight goes through fresh pages and main memory
_MASKED_SLOWNESS = 1.2  # the gather kernel's time for a row over PyTorch's

_REMEMBERED = 64


def is_huge(pattern: Pattern, geometry: Geometry) -> bool:
    """Whether the dense weight, or convolving with it, is out of proportion to the operands."""
    taps = math.prod(pattern.shape[2:])
    if taps > _MOST_DENSE_TAPS:
        return True
    wide = geometry.output_shape if geometry.transposed else geometry.input_shape
    is_mostly_padding = taps > _MOST_TAPS_PER_INPUT * math.prod(wide)
    most_elements = max(_SMALL_ELEMENTS, _MOST_ELEMENTS_PER_VALUE * pattern.nnz)
    return is_mostly_padding or math.prod(pattern.shape) > most_elements


def is_dense_faster(
    problem: Problem, x: Tensor, pattern: Pattern, active: ActiveRows | None, backward: bool
) -> bool:
    """For zero padding and non-empty operands on the CPU."""
    if active is not None:
        return _is_dense_faster(problem, x, pattern, active, backward)
    known: dict[object, bool] = pattern.cache.setdefault(__name__, {})
    key = problem, x.stride(), x.dtype, backward, torch.get_num_threads()
    answer = known.get(key)
    if answer is None:
        if len(known) >= _REMEMBERED:
            known.clear()
        answer = known[key] = _is_dense_faster(problem, x, pattern, None, backward)
    return answer


def _is_dense_faster(
    problem: Problem, x: Tensor, pattern: Pattern, active: ActiveRows | None, backward: bool
) -> bool:
    geometry = problem.geometry
    if is_huge(pattern, geometry):
        return False
    narrow = geometry.input_shape if geometry.transposed else geometry.output_shape
    positions, computed = problem.batch * math.prod(narrow), 1.0
    if active is not None:
        route = conv_costs.choose(problem, x, active.share, "auto", backward)
        computed = 1 if route is Route.TORCH else min(active.share * _MASKED_SLOWNESS, 1)
    densifying = _PRODUCTS_TO_CLEAR + _PRODUCTS_TO_PLACE * pattern.nnz / math.prod(pattern.shape)
    if math.prod(pattern.shape) > _CACHED_ELEMENTS:
        densifying *= 3
    dense = (densifying + _PRODUCTS_TO_PACK + computed * positions) / (
        _PRODUCTS_TO_PACK + positions
    )
    return dense < llvm_pruned.relative_cost(x, pattern, geometry, active)
