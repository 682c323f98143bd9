"""The convolution operators of `torch.ops.skimconv`, with their shapes and derivatives.

Convolution is linear in each of `x`, `weight` and the output's gradient, so `conv` and
`conv_backward` differentiate each other to any order.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from skimconv.core.checks import check_memory, check_writable
from skimconv.ops import conv_routes
from skimconv.ops.conv.rules import (
    SETTINGS_SCHEMA,
    Gradients,
    Problem,
    check_backward,
    check_output,
    checked_problem,
    spread,
)
from skimconv.ops.library import Operator, fake_like, resolve_backend

_OPTIONS = f"{SETTINGS_SCHEMA}, str backend"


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
    return fake_like(x, checked_problem(x, weight, bias, mask, options[:-1]).output_shape)


def _problem_into(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, out: Tensor, *options: Any
) -> Problem:
    problem = checked_problem(x, weight, bias, mask, options[:-1])
    check_output(problem, x, "out", out)
    return problem


def _conv_into(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, out: Tensor, *options: Any
) -> None:
    problem = _problem_into(x, weight, bias, mask, out, *options)
    check_memory(x=x, weight=weight, bias=bias, mask=mask, out=out)
    check_writable("out", out, x=x, weight=weight, bias=bias, mask=mask)
    conv_routes.forward(problem, x, weight, bias, mask, out, resolve_backend(options[-1], x))
    torch.autograd.graph.increment_version(out)


def _fake_conv_into(*arguments: Any) -> None:
    _problem_into(*arguments)


def _backward_problem(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, wanted: list[bool], *options: Any
) -> Problem:
    problem = checked_problem(x, weight, None, mask, options[:-1])
    check_backward(problem, x, grad, wanted)
    return problem


def _conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, wanted: list[bool], *options: Any
) -> Gradients:
    problem = _backward_problem(grad, x, weight, mask, wanted, *options)
    check_memory(grad=grad, x=x, weight=weight, mask=mask)
    backend = resolve_backend(options[-1], x)
    return conv_routes.backward(problem, grad, x, weight, mask, wanted, backend)


def _fake_conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, wanted: list[bool], *options: Any
) -> Gradients:
    channels = _backward_problem(grad, x, weight, mask, wanted, *options).out_channels
    gradients = fake_like(x, x.shape), fake_like(weight, weight.shape), x.new_empty(channels)
    return spread(compress(gradients, wanted), wanted)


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
# Returns the gradients of x, weight and bias; `None` for each that is not wanted.
conv_backward = Operator(
    "conv_backward(Tensor grad, Tensor x, Tensor weight, Tensor? mask, bool[] wanted, "
    f"{_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _conv_backward,
    _fake_conv_backward,
)


def differentiate_by_each_other(
    forward: Operator[..., Tensor],
    backward: Operator[..., Gradients],
    save: Callable[[Any, Sequence[Tensor | None], Sequence[Any]], None],
    restore: Callable[[Any], tuple[Sequence[Any], Sequence[Any]]],
) -> None:
    """Register the derivatives of operators whose arguments start as `conv`'s and its backward's.

    `save(ctx, tensors, rest)` keeps the leading tensors and the arguments that both end with, and
    `restore(ctx)` returns the two.
    """

    def save_forward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _, mask, *rest = inputs
        save(ctx, (x, weight, mask), rest)

    def differentiate_forward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, mask), rest = restore(ctx)
        wanted = list(ctx.needs_input_grad[:3])
        found = backward(grad, x, weight, mask, wanted, *rest) if any(wanted) else (None,) * 3
        return *found, None, *[None] * len(rest)

    def save_backward(ctx: Any, inputs: tuple[Any, ...], output: Gradients) -> None:
        save(ctx, inputs[:4], inputs[5:])

    def differentiate_backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        (grad, x, weight, mask), rest = restore(ctx)
        along_x, along_weight, along_bias = incoming
        needs_grad, needs_x, needs_weight = ctx.needs_input_grad[:3]
        of_grad = of_x = of_weight = None
        if needs_grad:
            start = torch.zeros_like(x) if along_x is None else along_x
            of_grad = forward(start, weight, along_bias, mask, *rest)
            if along_weight is not None:
                of_grad = of_grad + forward(x, along_weight, None, mask, *rest)
        if needs_x and along_weight is not None:
            of_x = backward(grad, x, along_weight, mask, [True, False, False], *rest)[0]
        if needs_weight and along_x is not None:
            of_weight = backward(grad, along_x, weight, mask, [False, True, False], *rest)[1]
        return of_grad, of_x, of_weight, None, None, *[None] * len(rest)

    forward.differentiate(save_forward, differentiate_forward)
    backward.differentiate(save_backward, differentiate_backward)


def _save(ctx: Any, tensors: Sequence[Tensor | None], options: Sequence[Any]) -> None:
    ctx.save_for_backward(*tensors)
    ctx.options = options


def _restore(ctx: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    return ctx.saved_tensors, ctx.options


differentiate_by_each_other(conv, conv_backward, _save, _restore)
