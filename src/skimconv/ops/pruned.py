"""`conv` and `conv_transpose` with a `PrunedWeight`."""

import torch
from torch import Tensor

from skimconv.backends import current_backend
from skimconv.core import private
from skimconv.core.checks import check_memory
from skimconv.operands.pattern import Pattern, pattern_of
from skimconv.operands.pruned import PrunedWeight
from skimconv.ops import pruned_operators, pruned_routes
from skimconv.ops.conv.rules import Problem, Settings
from skimconv.ops.library import (
    backend_argument,
    is_transformed,
    needs_dispatcher,
    resolve_backend,
    standalone,
)
from skimconv.ops.modes import autocast, check_no_gradient

_REMEMBERED = 1024
# By all that the rules look at. An entry holds its settings, so that their id stays theirs.
_problems: dict[tuple[object, ...], tuple[Problem, Settings]] = {}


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
    if private.is_autocasting():
        x, values = autocast(x), autocast(values)
        bias = None if bias is None else autocast(bias)
    elif mask is None and out is None and _is_plain_inference(x, values, bias):
        return _directly(x, values, pattern, bias, settings)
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


def _is_plain_inference(x: Tensor, values: Tensor, bias: Tensor | None) -> bool:
    """On the CPU, with nothing that records, traces or transforms the call."""
    if torch.compiler.is_compiling():
        return False
    tensors = (x, values) if bias is None else (x, values, bias)
    return (
        x.is_cpu
        and not (torch.is_grad_enabled() and private.any_requires_grad(*tensors))
        and not needs_dispatcher(tensors)
        and not is_transformed()
    )


def _directly(
    x: Tensor, values: Tensor, pattern: Pattern, bias: Tensor | None, settings: Settings
) -> Tensor:
    """What the operator does, in half its time: a whole layer may take only 100 microseconds."""
    positions = pattern.positions
    key = (
        id(settings),
        x.shape,
        x.dtype,
        pattern.shape,
        values.dtype,
        values.is_cpu and positions.is_cpu and values.shape == positions.shape,
        None if bias is None else (bias.shape, bias.dtype, bias.is_cpu),
    )
    known = _problems.get(key)
    if known is None:
        options = pattern.shape, *settings, current_backend()
        problem = pruned_operators.checked_pruned_problem(x, values, bias, None, positions, options)
        if len(_problems) >= _REMEMBERED:
            _problems.clear()
        known = _problems[key] = problem, settings
    check_memory(x=x, values=values, bias=bias)
    pattern = pattern_of(positions, pattern.shape)
    backend = resolve_backend(current_backend(), x)
    y = pruned_routes.forward(known[0], x, values, pattern, bias, None, None, backend)
    return standalone(y, (x, values, bias))
