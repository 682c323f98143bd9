"""Sends a valid convolution to a backend, and gives every route the same result layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from skimconv.backends.llvm import conv as llvm_conv
from skimconv.backends.llvm import conv_gradients as llvm_gradients
from skimconv.backends.llvm import depthwise
from skimconv.backends.llvm.rows import ActiveRows
from skimconv.backends.torch import conv as torch_conv
from skimconv.backends.torch.padding import pad, unpad
from skimconv.operands import allocate
from skimconv.operands.layout import in_layout, is_channels_last
from skimconv.operands.mask import as_flags
from skimconv.ops import conv_costs
from skimconv.ops.conv_costs import Route
from skimconv.ops.conv_rules import Gradients, Problem


def _flags(problem: Problem, mask: Tensor | None) -> Tensor | None:
    return None if mask is None else as_flags(mask, problem.batch, problem.output_shape[2:])


def _route(
    problem: Problem, x: Tensor, weight: Tensor, mask: Tensor | None, backend: str, backward: bool
) -> tuple[Route, ActiveRows | None]:
    """The route, and for our kernels the active rows unless all are."""
    if backend == "torch" or not (x.numel() and weight.numel()):
        return Route.TORCH, None
    flags = _flags(problem, mask)
    active = None if flags is None else ActiveRows(flags)
    share = 1 if active is None else active.share
    return conv_costs.choose(problem, x, share, backend, backward), None if share == 1 else active


def _padded(problem: Problem, x: Tensor) -> tuple[Problem, Tensor]:
    return problem._replace(geometry=problem.geometry.padded()), pad(x, problem.geometry)


def forward(
    problem: Problem,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    out: Tensor | None,
    backend: str,
) -> Tensor:
    route, active = _route(problem, x, weight, mask, backend, backward=False)
    if route is Route.TORCH:
        if out is None:
            return forward_in_torch(problem, x, weight, bias, mask)
        y, flags = _dense_in_torch(problem, x, weight, bias), _flags(problem, mask)
        return out.copy_(y) if flags is None else torch.where(flags, y, out, out=out)
    if out is None:
        fresh = allocate.empty if active is None else allocate.zeros
        out = fresh(x, problem.output_shape, is_channels_last(x))
    if route is Route.GATHER:
        llvm_conv.conv(x, weight, bias, problem.geometry, active, out)
        return out
    if problem.geometry.padding_mode != "zeros":
        problem, x = _padded(problem, x)
    depthwise.conv(x, weight, bias, problem.geometry, active, out)
    return out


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
) -> Gradients:
    """Those of the gradients of `x`, `weight` and the bias that are wanted."""
    is_copied = problem.geometry.padding_mode != "zeros" and x.numel() > 0
    solved, source = _padded(problem, x) if is_copied else (problem, x)
    grad_x, grad_weight, grad_bias = _gradients(solved, grad, source, weight, mask, wanted, backend)
    if grad_x is not None:
        grad_x = unpad(grad_x, problem.geometry).clone() if is_copied else grad_x
        grad_x = in_layout(grad_x, is_channels_last(x))
    if grad_weight is not None:
        grad_weight = in_layout(grad_weight, is_channels_last(weight))
    return grad_x, grad_weight, grad_bias


def _gradients(
    problem: Problem,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    wanted: Sequence[bool],
    backend: str,
) -> Gradients:
    route, active = _route(problem, x, weight, mask, backend, backward=True)
    if route is not Route.TORCH:
        kernels = depthwise if route is Route.DEPTHWISE else llvm_gradients
        found: Gradients = kernels.gradients(grad, x, weight, problem.geometry, active, wanted)
        return found
    for_x, for_weight, for_bias = wanted
    if (flags := _flags(problem, mask)) is not None:
        grad = torch.where(flags, grad, 0)
    grad_bias = grad.sum([0, *range(2, grad.ndim)]) if for_bias else None
    if x.numel() and weight.numel() and (for_x or for_weight):
        return *torch_conv.gradients(
            grad, x, weight, problem.geometry, for_x, for_weight
        ), grad_bias
    grad_x = torch.zeros_like(x) if for_x else None
    return grad_x, torch.zeros_like(weight) if for_weight else None, grad_bias
