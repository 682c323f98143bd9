"""The pruned convolution operators of `torch.ops.skimconv`, with their shapes and derivatives.

A weight crosses as its `values`, their row-major `positions` and its `shape`. Kernels see only the
validated `Pattern` that `pattern_of` finds for those. As with a dense weight, `conv` and
`conv_backward` differentiate each other to any order.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from skimconv.core.checks import check_memory, check_writable
from skimconv.operands.pattern import owner_of, pattern_of
from skimconv.ops import pruned_routes
from skimconv.ops.conv.operators import differentiate_by_each_other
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
    return fake_like(x, problem.output_shape)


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
    check_output(problem, x, "out", out)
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
    check_writable("out", out, x=x, values=values, bias=bias, mask=mask, positions=positions)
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
    check_backward(problem, x, grad, wanted)
    return problem


def _conv_backward(
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    mask: Tensor | None,
    wanted: list[bool],
    positions: Tensor,
    *options: Any,
) -> Gradients:
    problem = _backward_problem(grad, x, values, mask, wanted, positions, *options)
    check_memory(grad=grad, x=x, values=values, mask=mask)
    pattern, backend = pattern_of(positions, tuple(options[0])), resolve_backend(options[-1], x)
    return pruned_routes.backward(problem, grad, x, values, pattern, mask, wanted, backend)


def _fake_conv_backward(
    grad: Tensor, x: Tensor, values: Tensor, mask: Tensor | None, wanted: list[bool], *rest: Any
) -> Gradients:
    channels = _backward_problem(grad, x, values, mask, wanted, *rest).out_channels
    gradients = fake_like(x, x.shape), x.new_empty(values.shape), x.new_empty(channels)
    return spread(compress(gradients, wanted), wanted)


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
# Returns the gradients of x, values and bias; `None` for each that is not wanted.
conv_backward = Operator(
    "pruned_conv_backward(Tensor grad, Tensor x, Tensor values, Tensor? mask, bool[] wanted, "
    f"{_REST}) -> (Tensor, Tensor, Tensor)",
    _conv_backward,
    _fake_conv_backward,
)


def _save(ctx: Any, tensors: Sequence[Tensor | None], rest: Sequence[Any]) -> None:
    positions, *ctx.options = rest
    ctx.save_for_backward(*tensors, positions)
    # Its packings must outlive a weight made for one call, and hooks that copy saved tensors.
    ctx.pattern = owner_of(positions)


def _restore(ctx: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    *tensors, positions = ctx.saved_tensors
    return tensors, [positions if ctx.pattern is None else ctx.pattern.positions, *ctx.options]


differentiate_by_each_other(conv, conv_backward, _save, _restore)
