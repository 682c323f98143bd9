"""Sends a valid convolution to a backend, and gives every route the same result layout."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from skimconv.backends.engines import Rows, engine
from skimconv.backends.torch import conv as torch_conv
from skimconv.backends.torch.padding import pad, unpad
from skimconv.backends.torch.unfolded import repays
from skimconv.core import memory, private
from skimconv.core.layout import in_layout, is_channels_last
from skimconv.ops import conv_costs, races
from skimconv.ops.conv.rules import Gradients, Problem
from skimconv.ops.conv_costs import Route


def active_rows(problem: Problem, mask: Tensor | None, backend: str) -> Rows | None:
    """None where all are known to be active. The output is not empty."""
    if mask is None:
        return None
    active: Rows = engine(backend).rows.ActiveRows(problem.flags(mask))
    return None if active.share == 1 else active


def choose(
    problem: Problem,
    x: Tensor,
    weight: Tensor,
    active: Rows | None,
    backend: str,
    backward: bool,
    layer: Hashable = None,
) -> Route:
    """No operand is empty. A `layer` is known by its weight's address unless it is given."""
    if backend == "triton":
        return _on_triton(problem)
    if backend == "timed":
        own, limit = _timed(problem, x, weight, active is not None, backward)
        if active is None or not 0 < limit < 1:
            return own if limit >= 1 else Route.TORCH
        previous = races.previous_share(problem, layer or weight.data_ptr(), active)
        return own if previous <= limit else Route.TORCH
    share = 1 if active is None or active.share is None else active.share
    if backend != "torch":
        return conv_costs.choose(problem, x, share, backend, backward)
    sizes = problem.in_channels, problem.out_channels, problem.batch
    return Route.GATHER if share < 1 and repays(problem.geometry, *sizes, share) else Route.TORCH


def timed_rivals(problem: Problem, x: Tensor, weight: Tensor) -> tuple[Route, ...]:
    """The routes among which masks decide in a forward call on "timed", if they do."""
    own, limit = _timed(problem, x, weight, is_masked=True, backward=False)
    return (own, Route.TORCH) if 0 < limit < 1 else ()


def _on_triton(problem: Problem) -> Route:
    return Route.DEPTHWISE if problem.geometry.groups == problem.in_channels > 1 else Route.GATHER


def _timed(
    problem: Problem, x: Tensor, weight: Tensor, is_masked: bool, backward: bool
) -> tuple[Route, float]:
    """Our kernel, and the share of active outputs up to which it is taken."""
    own = _on_triton(problem)
    limit = races.break_even(problem, x, weight, own, is_masked, backward)
    if limit is None:
        has_rival = own is Route.GATHER and problem.geometry.rank <= torch_conv.NATIVE_RANK
        limit = 0 if has_rival and not is_masked else 1
    return own, limit


def _route(
    problem: Problem, x: Tensor, weight: Tensor, mask: Tensor | None, backend: str, backward: bool
) -> tuple[Route, Rows | None]:
    if not (x.numel() and weight.numel()):
        return Route.TORCH, None
    active = active_rows(problem, mask, backend)
    return choose(problem, x, weight, active, backend, backward), active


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
        y = _dense_in_torch(problem, x, weight, bias)
        return out.copy_(y) if mask is None else torch.where(problem.flags(mask), y, out, out=out)
    if out is None:
        fresh = memory.empty if active is None else memory.zeros
        out = fresh(x, problem.output_shape, is_channels_last(x))
    if route is Route.GATHER:
        engine(backend).gather.conv(x, weight, bias, problem.geometry, active, out)
        return out
    if problem.geometry.padding_mode != "zeros":
        problem, x = _padded(problem, x)
    engine(backend).depthwise.conv(x, weight, bias, problem.geometry, active, out)
    return out


def forward_in_torch(
    problem: Problem, x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None
) -> Tensor:
    """Plain PyTorch operations, which its transforms can see through."""
    y = _dense_in_torch(problem, x, weight, bias)
    if mask is not None:
        flags, transformed = problem.flags(mask), private.has_transforms()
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
        own = engine(backend)
        kernels = own.depthwise if route is Route.DEPTHWISE else own.gather_gradients
        found: Gradients = kernels.gradients(grad, x, weight, problem.geometry, active, wanted)
        return found
    for_x, for_weight, for_bias = wanted
    if mask is not None:
        grad = torch.where(problem.flags(mask), grad, 0)
    grad_bias = grad.sum([0, *range(2, grad.ndim)]) if for_bias else None
    if x.numel() and weight.numel() and (for_x or for_weight):
        return *torch_conv.gradients(
            grad, x, weight, problem.geometry, for_x, for_weight
        ), grad_bias
    grad_x = torch.zeros_like(x) if for_x else None
    return grad_x, torch.zeros_like(weight) if for_weight else None, grad_bias
