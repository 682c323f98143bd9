"""Sends a valid convolution to a backend, and gives every route the same result layout."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from skimconv.backends.llvm import conv as llvm_conv
from skimconv.backends.llvm import conv_gradients as llvm_gradients
from skimconv.backends.llvm.rows import ActiveRows
from skimconv.backends.torch import conv as torch_conv
from skimconv.backends.torch.padding import pad, unpad
from skimconv.operands import allocate
from skimconv.operands.layout import in_layout, is_channels_last
from skimconv.operands.mask import as_flags
from skimconv.ops import conv_costs
from skimconv.ops.conv_rules import Problem


def _flags(problem: Problem, mask: Tensor | None) -> Tensor | None:
    return None if mask is None else as_flags(mask, problem.batch, problem.output_shape[2:])


def _partial(active: ActiveRows | None) -> ActiveRows | None:
    """A full mask is no mask."""
    return None if active is None or active.share == 1 else active


def forward(
    problem: Problem,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    out: Tensor | None,
    backend: str,
) -> Tensor:
    if backend != "torch" and x.numel() and weight.numel():
        active = None if (flags := _flags(problem, mask)) is None else ActiveRows(flags)
        if backend == "llvm" or conv_costs.llvm_is_faster(problem, x, active):
            if out is None:
                fresh = allocate.empty if _partial(active) is None else allocate.zeros
                out = fresh(x, problem.output_shape, is_channels_last(x))
            llvm_conv.conv(x, weight, bias, problem.geometry, _partial(active), out)
            return out
    if out is None:
        return forward_in_torch(problem, x, weight, bias, mask)
    y = _dense_in_torch(problem, x, weight, bias)
    flags = _flags(problem, mask)
    return out.copy_(y) if flags is None else torch.where(flags, y, out, out=out)


def forward_in_torch(
    problem: Problem, x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None
) -> Tensor:
    """Plain PyTorch operations, which its transforms can see through."""
    y = _dense_in_torch(problem, x, weight, bias)
    if (flags := _flags(problem, mask)) is not None:
        transformed = torch._C._are_functorch_transforms_active()
        y = y.masked_fill(~flags, 0) if transformed else y.masked_fill_(~flags, 0)
    return in_layout(y, is_channels_last(x))


def _dense_in_torch(problem: Problem, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.numel() and weight.numel():
        return torch_conv.conv(x, weight, bias, problem.geometry)
    y = x.new_zeros(problem.output_shape)
    return y if bias is None else y + bias.view(-1, *[1] * problem.geometry.rank)


def backward(
    problem: Problem,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    wanted: Sequence[bool],
    backend: str,
) -> list[Tensor]:
    """Those of the gradients of `x`, `weight` and the bias that are wanted."""
    geometry = problem.geometry
    if geometry.padding_mode == "zeros" or not x.numel():
        grad_x, grad_weight, grad_bias = _gradients(problem, grad, x, weight, mask, wanted, backend)
    else:
        padded = problem._replace(geometry=geometry.padded())
        found = _gradients(padded, grad, pad(x, geometry), weight, mask, wanted, backend)
        grad_x, grad_weight, grad_bias = found
        grad_x = None if grad_x is None else unpad(grad_x, geometry).clone()
    results = [
        in_layout(gradient, is_channels_last(operand))
        for gradient, operand in ((grad_x, x), (grad_weight, weight))
        if gradient is not None
    ]
    return results if grad_bias is None else [*results, grad_bias]


def _gradients(
    problem: Problem,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    wanted: Sequence[bool],
    backend: str,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    for_x, for_weight, for_bias = wanted
    flags = _flags(problem, mask)
    has_products = bool(x.numel() and weight.numel())
    if has_products and backend != "torch":
        active = None if flags is None else ActiveRows(flags)
        if backend == "llvm" or conv_costs.llvm_is_faster(problem, x, active):
            operands = grad, x, weight, problem.geometry, _partial(active)
            grad_x = llvm_gradients.for_input(*operands) if for_x else None
            if not (for_weight or for_bias):
                return grad_x, None, None
            of_weight, of_bias = llvm_gradients.for_parameters(*operands)
            return grad_x, of_weight if for_weight else None, of_bias if for_bias else None
    if flags is not None:
        grad = torch.where(flags, grad, 0)
    grad_bias = grad.sum([0, *range(2, grad.ndim)]) if for_bias else None
    if has_products and (for_x or for_weight):
        return *torch_conv.gradients(
            grad, x, weight, problem.geometry, for_x, for_weight
        ), grad_bias
    grad_x = torch.zeros_like(x) if for_x else None
    return grad_x, torch.zeros_like(weight) if for_weight else None, grad_bias
