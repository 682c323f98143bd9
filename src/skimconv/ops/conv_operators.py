"""The convolution operators of `torch.ops.skimconv`, with their shapes and derivatives.

Convolution is linear in each of `x`, `weight` and the output's gradient, so `conv` and
`conv_backward` differentiate each other to any order.
"""

from typing import Any

import torch
from torch import Tensor

from skimconv.operands.layout import is_channels_last, strides_of
from skimconv.ops import conv_routes
from skimconv.ops.checks import check_alike, check_memory, check_shape, check_writable
from skimconv.ops.conv_rules import SETTINGS_SCHEMA, Problem, checked_problem
from skimconv.ops.library import Operator, resolve_backend

_OPTIONS = f"{SETTINGS_SCHEMA}, str backend"


def _fake_like(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x.new_empty_strided(shape, strides_of(shape, is_channels_last(x)))


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, *options: Any
) -> Tensor:
    problem = checked_problem(x, weight, bias, mask, options[:-1])
    check_memory(x=x, weight=weight, bias=bias, mask=mask)
    backend = resolve_backend(options[-1], x)
    return conv_routes.forward(problem, x, weight, bias, mask, None, backend)


def _fake_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, *options: Any
) -> Tensor:
    return _fake_like(x, checked_problem(x, weight, bias, mask, options[:-1]).output_shape)


def _problem_into(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, out: Tensor, *options: Any
) -> Problem:
    problem = checked_problem(x, weight, bias, mask, options[:-1])
    check_alike(x, out=out)
    check_shape("out", out, problem.output_shape)
    return problem


def _conv_into(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, out: Tensor, *options: Any
) -> None:
    problem = _problem_into(x, weight, bias, mask, out, *options)
    check_memory(x=x, weight=weight, bias=bias, mask=mask, out=out)
    check_writable(out, x=x, weight=weight, bias=bias, mask=mask)
    conv_routes.forward(problem, x, weight, bias, mask, out, resolve_backend(options[-1], x))
    torch.autograd.graph.increment_version(out)


def _fake_conv_into(*arguments: Any) -> None:
    _problem_into(*arguments)


def _backward_problem(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, wanted: list[bool], *options: Any
) -> Problem:
    problem = checked_problem(x, weight, None, mask, options[:-1])
    check_alike(x, grad=grad)
    check_shape("grad", grad, problem.output_shape)
    if len(wanted) != 3:
        raise ValueError(f"wanted is {wanted}, but needs one flag each for x, weight and bias")
    return problem


def _conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, wanted: list[bool], *options: Any
) -> list[Tensor]:
    problem = _backward_problem(grad, x, weight, mask, wanted, *options)
    check_memory(grad=grad, x=x, weight=weight, mask=mask)
    backend = resolve_backend(options[-1], x)
    return conv_routes.backward(problem, grad, x, weight, mask, wanted, backend)


def _fake_conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, wanted: list[bool], *options: Any
) -> list[Tensor]:
    channels = _backward_problem(grad, x, weight, mask, wanted, *options).out_channels
    gradients = _fake_like(x, x.shape), _fake_like(weight, weight.shape), x.new_empty(channels)
    return [gradient for gradient, is_wanted in zip(gradients, wanted, strict=True) if is_wanted]


conv = Operator(
    f"conv(Tensor x, Tensor weight, Tensor? bias, Tensor? mask, {_OPTIONS}) -> Tensor",
    _conv,
    _fake_conv,
)
conv_into = Operator(
    "conv_into(Tensor x, Tensor weight, Tensor? bias, Tensor? mask, Tensor(a!) out, "
    f"{_OPTIONS}) -> ()",
    _conv_into,
    _fake_conv_into,
)
# Returns those of the gradients of x, weight and bias that are wanted.
conv_backward = Operator(
    "conv_backward(Tensor grad, Tensor x, Tensor weight, Tensor? mask, bool[] wanted, "
    f"{_OPTIONS}) -> Tensor[]",
    _conv_backward,
    _fake_conv_backward,
)


def _spread(found: list[Tensor], wanted: list[bool]) -> list[Tensor | None]:
    remaining = iter(found)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def _save_conv(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, mask, *ctx.options = inputs
    ctx.save_for_backward(x, weight, mask)


def _differentiate_conv(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, mask = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:3])
    found = conv_backward(grad, x, weight, mask, wanted, *ctx.options) if any(wanted) else []
    return *_spread(found, wanted), None, *[None] * len(ctx.options)


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    grad, x, weight, mask, ctx.wanted, *ctx.options = inputs
    ctx.save_for_backward(grad, x, weight, mask)


def _differentiate_backward(ctx: Any, incoming: list[Tensor]) -> tuple[Tensor | None, ...]:
    grad, x, weight, mask = ctx.saved_tensors
    along_x, along_weight, along_bias = _spread(incoming, ctx.wanted)
    needs_grad, needs_x, needs_weight = ctx.needs_input_grad[:3]
    of_grad = of_x = of_weight = None
    if needs_grad:
        start = torch.zeros_like(x) if along_x is None else along_x
        of_grad = conv(start, weight, along_bias, mask, *ctx.options)
        if along_weight is not None:
            of_grad = of_grad + conv(x, along_weight, None, mask, *ctx.options)
    if needs_x and along_weight is not None:
        (of_x,) = conv_backward(grad, x, along_weight, mask, [True, False, False], *ctx.options)
    if needs_weight and along_x is not None:
        wanted = [False, True, False]
        (of_weight,) = conv_backward(grad, along_x, weight, mask, wanted, *ctx.options)
    return of_grad, of_x, of_weight, None, None, *[None] * len(ctx.options)


conv.differentiate(_save_conv, _differentiate_conv)
conv_backward.differentiate(_save_backward, _differentiate_backward)
