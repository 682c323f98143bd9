"""The pruned convolution operators of `torch.ops.skimconv`, with their shapes and derivatives.

A weight crosses as its `values`, their row-major `positions` and its `shape`. Kernels see only the
validated `Pattern` that `pattern_of` finds for those. As with a dense weight, `conv` and
`conv_backward` differentiate each other to any order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from skimconv.operands.layout import is_channels_last, strides_of
from skimconv.operands.pattern import owner_of, pattern_of
from skimconv.ops import pruned_routes
from skimconv.ops.checks import check_alike, check_memory, check_shape, check_writable
from skimconv.ops.conv_rules import SETTINGS_SCHEMA, Problem, checked_problem
from skimconv.ops.library import Operator, resolve_backend

# The functions below take all that follows `positions` as `options`.
_REST = f"Tensor positions, int[] shape, {SETTINGS_SCHEMA}, str backend"


class _Weight(NamedTuple):
    """All that the rules ask of a weight."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def checked_pruned_problem(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    positions: Tensor,
    options: Sequence[Any],
) -> Problem:
    weight = _Weight(tuple(options[0]), values.dtype, values.device)
    problem = checked_problem(x, cast("Tensor", weight), bias, mask, options[1:-1])  # type: ignore[arg-type]
    if values.shape != positions.shape or positions.ndim != 1:
        raise ValueError(
            f"values has shape {list(values.shape)} and positions {list(positions.shape)}, "
            "but both must have one axis, with one value for each position"
        )
    if positions.device != weight.device:
        raise ValueError(f"positions is on {positions.device}, but must be with x on {x.device}")
    return problem


def _fake_like(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x.new_empty_strided(shape, strides_of(shape, is_channels_last(x)))


def _conv(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    positions: Tensor,
    *options: Any,
) -> Tensor:
    problem = checked_pruned_problem(x, values, bias, mask, positions, options)
    check_memory(x=x, values=values, bias=bias, mask=mask)
    pattern, backend = pattern_of(positions, tuple(options[0])), resolve_backend(options[-1], x)
    return pruned_routes.forward(problem, x, values, pattern, bias, mask, None, backend)


def _fake_conv(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    positions: Tensor,
    *options: Any,
) -> Tensor:
    problem = checked_pruned_problem(x, values, bias, mask, positions, options)
    return _fake_like(x, problem.output_shape)


def _problem_into(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    out: Tensor,
    positions: Tensor,
    *options: Any,
) -> Problem:
    problem = checked_pruned_problem(x, values, bias, mask, positions, options)
    check_alike(x, out=out)
    check_shape("out", out, problem.output_shape)
    return problem


def _conv_into(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    out: Tensor,
    positions: Tensor,
    *options: Any,
) -> None:
    problem = _problem_into(x, values, bias, mask, out, positions, *options)
    check_memory(x=x, values=values, bias=bias, mask=mask, out=out)
    check_writable(out, x=x, values=values, bias=bias, mask=mask, positions=positions)
    pattern, backend = pattern_of(positions, tuple(options[0])), resolve_backend(options[-1], x)
    pruned_routes.forward(problem, x, values, pattern, bias, mask, out, backend)
    torch.autograd.graph.increment_version(out)


def _fake_conv_into(*arguments: Any) -> None:
    _problem_into(*arguments)


def _backward_problem(
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    mask: Tensor | None,
    wanted: list[bool],
    positions: Tensor,
    *options: Any,
) -> Problem:
    problem = checked_pruned_problem(x, values, None, mask, positions, options)
    check_alike(x, grad=grad)
    check_shape("grad", grad, problem.output_shape)
    if len(wanted) != 3:
        raise ValueError(f"wanted is {wanted}, but needs one flag each for x, values and bias")
    return problem


def _conv_backward(
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    mask: Tensor | None,
    wanted: list[bool],
    positions: Tensor,
    *options: Any,
) -> list[Tensor]:
    problem = _backward_problem(grad, x, values, mask, wanted, positions, *options)
    check_memory(grad=grad, x=x, values=values, mask=mask)
    pattern, backend = pattern_of(positions, tuple(options[0])), resolve_backend(options[-1], x)
    return pruned_routes.backward(problem, grad, x, values, pattern, mask, wanted, backend)


def _fake_conv_backward(
    grad: Tensor, x: Tensor, values: Tensor, mask: Tensor | None, wanted: list[bool], *rest: Any
) -> list[Tensor]:
    channels = _backward_problem(grad, x, values, mask, wanted, *rest).out_channels
    gradients = _fake_like(x, x.shape), x.new_empty(values.shape), x.new_empty(channels)
    return [gradient for gradient, is_wanted in zip(gradients, wanted, strict=True) if is_wanted]


conv = Operator(
    f"pruned_conv(Tensor x, Tensor values, Tensor? bias, Tensor? mask, {_REST}) -> Tensor",
    _conv,
    _fake_conv,
)
conv_into = Operator(
    "pruned_conv_into(Tensor x, Tensor values, Tensor? bias, Tensor? mask, Tensor(a!) out, "
    f"{_REST}) -> ()",
    _conv_into,
    _fake_conv_into,
)
# Returns those of the gradients of x, values and bias that are wanted.
conv_backward = Operator(
    "pruned_conv_backward(Tensor grad, Tensor x, Tensor values, Tensor? mask, bool[] wanted, "
    f"{_REST}) -> Tensor[]",
    _conv_backward,
    _fake_conv_backward,
)


def _spread(found: list[Tensor], wanted: list[bool]) -> list[Tensor | None]:
    remaining = iter(found)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def _save(ctx: Any, *tensors: Tensor | None, positions: Tensor) -> None:
    ctx.save_for_backward(*tensors, positions)
    # Its packings must outlive a weight made for one call, and hooks that copy saved tensors.
    ctx.pattern = owner_of(positions)


def _restored(ctx: Any) -> tuple[list[Any], list[Any]]:
    """The saved tensors but `positions`, and the operators' arguments from `positions` on."""
    *tensors, positions = ctx.saved_tensors
    return tensors, [positions if ctx.pattern is None else ctx.pattern.positions, *ctx.options]


def _save_conv(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, values, _, mask, positions, *ctx.options = inputs
    _save(ctx, x, values, mask, positions=positions)


def _differentiate_conv(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, values, mask), rest = _restored(ctx)
    wanted = list(ctx.needs_input_grad[:3])
    found = conv_backward(grad, x, values, mask, wanted, *rest) if any(wanted) else []
    return *_spread(found, wanted), None, *[None] * len(rest)


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    grad, x, values, mask, ctx.wanted, positions, *ctx.options = inputs
    _save(ctx, grad, x, values, mask, positions=positions)


def _differentiate_backward(ctx: Any, incoming: list[Tensor]) -> tuple[Tensor | None, ...]:
    (grad, x, values, mask), rest = _restored(ctx)
    along_x, along_values, along_bias = _spread(incoming, ctx.wanted)
    needs_grad, needs_x, needs_values = ctx.needs_input_grad[:3]
    of_grad = of_x = of_values = None
    if needs_grad:
        start = torch.zeros_like(x) if along_x is None else along_x
        of_grad = conv(start, values, along_bias, mask, *rest)
        if along_values is not None:
            of_grad = of_grad + conv(x, along_values, None, mask, *rest)
    if needs_x and along_values is not None:
        (of_x,) = conv_backward(grad, x, along_values, mask, [True, False, False], *rest)
    if needs_values and along_x is not None:
        (of_values,) = conv_backward(grad, along_x, values, mask, [False, True, False], *rest)
    return of_grad, of_x, of_values, None, None, *[None] * len(rest)


conv.differentiate(_save_conv, _differentiate_conv)
conv_backward.differentiate(_save_backward, _differentiate_backward)
