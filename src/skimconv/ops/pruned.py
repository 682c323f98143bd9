"""`conv` and `conv_transpose` with a `PrunedWeight`."""

import torch
from torch import Tensor

from skimconv.operands.pruned import PrunedWeight
from skimconv.ops import pruned_operators, pruned_routes
from skimconv.ops.conv_rules import Settings
from skimconv.ops.library import backend_argument, is_transformed
from skimconv.ops.modes import autocast, check_no_gradient


def apply(
    x: Tensor,
    weight: PrunedWeight,
    bias: Tensor | None,
    mask: Tensor | None,
    out: Tensor | None,
    settings: Settings,
) -> Tensor:
    """`x` has a batch axis, and the other tensors are strided."""
    values, pattern = weight.values, weight.pattern
    if torch._C._is_any_autocast_enabled():
        x, values = autocast(x), autocast(values)
        bias = None if bias is None else autocast(bias)
    positions, options = pattern.positions, (pattern.shape, *settings, backend_argument())
    if out is not None:
        check_no_gradient(x=x, weight=values, bias=bias, out=out)
        if not torch.compiler.is_compiling() and out.is_neg():
            return out.copy_(apply(x, weight, bias, mask, out.resolve_neg(), settings))
        pruned_operators.conv_into(x, values, bias, mask, out, positions, *options)
        return out
    if is_transformed():
        problem = pruned_operators.checked_pruned_problem(x, values, bias, mask, positions, options)
        return pruned_routes.forward_in_torch(problem, x, values, pattern, bias, mask)
    return pruned_operators.conv(x, values, bias, mask, positions, *options)
