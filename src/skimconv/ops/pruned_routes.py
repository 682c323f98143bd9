"""Sends a valid pruned convolution to a backend, or densified to the dense routes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.engines import engine
from skimconv.backends.torch import pruned as torch_pruned
from skimconv.backends.torch.padding import pad, unpad
from skimconv.core import memory
from skimconv.core.layout import in_layout, is_channels_last
from skimconv.operands.pattern import Pattern
from skimconv.operands.pruned import PrunedWeight
from skimconv.ops import conv_routes, races
from skimconv.ops.conv.rules import Gradients, Problem
from skimconv.ops.pruned_costs import is_dense_faster, is_huge


def _route(
    problem: Problem,
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    mask: Tensor | None,
    backend: str,
    backward: bool,
) -> tuple[Tensor | None, Any]:
    """The dense weight if the dense routes are to run, and otherwise the active rows."""
    if backend == "torch" or (
        backend == "timed" and not races.is_pruned_faster(problem, x, values, pattern, backward)
    ):
        return PrunedWeight(pattern, values).to_dense(), None
    active: Any = conv_routes.active_rows(problem, mask, backend)
    if backend == "auto" and is_dense_faster(problem, x, pattern, active, backward):
        return engine(backend).pruned.densify(values, pattern), None
    return None, active


def _is_by_products(problem: Problem, x: Tensor, pattern: Pattern, backend: str) -> bool:
    return _is_empty(problem, x) or (backend == "torch" and is_huge(pattern, problem.geometry))


def _is_empty(problem: Problem, x: Tensor) -> bool:
    return not (problem.out_channels and x.numel())


def _zero_padded(problem: Problem, x: Tensor) -> tuple[Problem, Tensor]:
    """The same convolution with no other padding than zeros."""
    if problem.geometry.padding_mode == "zeros" or _is_empty(problem, x):
        return problem, x
    return problem._replace(geometry=problem.geometry.padded()), pad(x, problem.geometry)


def forward(
    problem: Problem,
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    bias: Tensor | None,
    mask: Tensor | None,
    out: Tensor | None,
    backend: str,
) -> Tensor:
    if _is_by_products(problem, x, pattern, backend):
        y = forward_in_torch(problem, x, values, pattern, bias, mask)
        if out is None:
            return y
        return out.copy_(y) if mask is None else torch.where(problem.flags(mask), y, out, out=out)
    channels_last = is_channels_last(x)
    problem, x = _zero_padded(problem, x)
    weight, active = _route(problem, x, values, pattern, mask, backend, backward=False)
    if weight is not None:
        y = conv_routes.forward(problem, x, weight, bias, mask, out, backend)
        return in_layout(y, channels_last) if out is None else out
    if out is None:
        fresh = memory.empty if active is None else memory.zeros
        out = fresh(x, problem.output_shape, channels_last)
    engine(backend).pruned.conv(x, values, pattern, bias, problem.geometry, active, out)
    return out


def forward_in_torch(
    problem: Problem,
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    bias: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    """Plain PyTorch operations, which its transforms can see through."""
    if _is_empty(problem, x):
        return conv_routes.forward_in_torch(problem, x, values[:0], bias, mask)
    if not is_huge(pattern, problem.geometry):
        weight = PrunedWeight(pattern, values).to_dense()
        return conv_routes.forward_in_torch(problem, x, weight, bias, mask)
    solved, source = _zero_padded(problem, x)
    y = torch_pruned.conv(source, values, pattern, bias, solved.geometry)
    if mask is not None:
        y = y.masked_fill(~problem.flags(mask), 0)
    return in_layout(y, is_channels_last(x))


def backward(
    problem: Problem,
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    mask: Tensor | None,
    wanted: Sequence[bool],
    backend: str,
) -> Gradients:
    solved, source = _zero_padded(problem, x)
    found = _gradients(solved, grad, source, values, pattern, mask, wanted, backend)
    grad_x = found[0]
    if grad_x is not None:
        grad_x = grad_x if source is x else unpad(grad_x, problem.geometry).clone()
        grad_x = in_layout(grad_x, is_channels_last(x))
    return grad_x, *found[1:]


def _gradients(
    problem: Problem,
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    mask: Tensor | None,
    wanted: Sequence[bool],
    backend: str,
) -> Gradients:
    if _is_by_products(problem, x, pattern, backend):
        return _gradients_by_products(problem, grad, x, values, pattern, mask, wanted)
    weight, active = _route(problem, x, values, pattern, mask, backend, backward=True)
    if weight is None:
        operands = grad, x, values, pattern, problem.geometry, active, wanted
        own: Gradients = engine(backend).pruned.gradients(*operands)
        return own
    found = conv_routes.backward(problem, grad, x, weight, mask, wanted, backend)
    grad_x, grad_weight, grad_bias = found
    return grad_x, None if grad_weight is None else grad_weight.take(pattern.positions), grad_bias


def _gradients_by_products(
    problem: Problem,
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    mask: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    for_x, for_values, for_bias = wanted
    if mask is not None:
        grad = torch.where(problem.flags(mask), grad, 0)
    grad_bias = grad.sum([0, *range(2, grad.ndim)]) if for_bias else None
    if _is_empty(problem, x) or not (for_x or for_values):
        grad_x = torch.zeros_like(x) if for_x else None
        return grad_x, values.new_zeros(values.shape) if for_values else None, grad_bias
    found = torch_pruned.gradients(grad, x, values, pattern, problem.geometry, for_x, for_values)
    return *found, grad_bias
