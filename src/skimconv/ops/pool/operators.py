"""The pooling operators of `torch.ops.skimconv`, with their shapes and derivatives.

An average is linear, and so is a maximum once its indices are known. Each gradient operator is
therefore differentiated by pooling again, to any order.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.core.checks import check_memory, check_shape
from skimconv.core.layout import is_channels_last, strides_of
from skimconv.core.problem import Pool
from skimconv.geometry import Pooling
from skimconv.ops.library import Operator, fake_like
from skimconv.ops.pool.rules import AVERAGE_SCHEMA, WINDOWS_SCHEMA, checked_pooling, output_shape
from skimconv.select import selector_for

_MAX_OPTIONS = f"{WINDOWS_SCHEMA}, str backend"
_AVERAGE_OPTIONS = f"{AVERAGE_SCHEMA}, str backend"
_INPUT = "SymInt[] input_shape, bool channels_last"


def problem_of(x: Tensor, pooling: Pooling, average: bool, training: bool) -> Pool:
    return Pool(x.shape[:2], x.dtype, pooling, is_channels_last(x), average, training)


def _pool(x: Tensor, options: Sequence[Any], average: bool, training: bool = False) -> Any:
    problem = problem_of(x, checked_pooling(x, x.shape, options[:-1]), average, training)
    check_memory(x=x)
    return selector_for(x, options[-1]).choice(problem).run((x, None))


def _max_pool(x: Tensor, *options: Any) -> Tensor:
    y: Tensor = _pool(x, options, average=False)[0]
    return y


def _max_pool_with_indices(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    found: tuple[Tensor, Tensor] = _pool(x, options, average=False, training=True)
    return found


def _avg_pool(x: Tensor, *options: Any) -> Tensor:
    y: Tensor = _pool(x, options, average=True)[0]
    return y


def _fake_pool(x: Tensor, *options: Any) -> Tensor:
    return fake_like(x, output_shape(x.shape, checked_pooling(x, x.shape, options[:-1])))


def _fake_pool_with_indices(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    y = _fake_pool(x, *options)
    return y, y.new_empty_strided(y.shape, y.stride(), dtype=torch.int64)


def _backward_pooling(
    grad: Tensor, indices: Tensor | None, shape: list[int], options: Sequence[Any]
) -> Pooling:
    pooling = checked_pooling(grad, shape, options[:-1])
    check_shape("grad", grad, output_shape(shape, pooling))
    if indices is not None:
        check_shape("indices", indices, grad.shape)
        if indices.dtype != torch.int64:
            raise TypeError(f"indices is {indices.dtype}, but must be torch.int64")
        if indices.device != grad.device:
            raise ValueError(
                f"indices is on {indices.device}, but must be with grad on {grad.device}"
            )
    return pooling


def _max_pool_backward(
    grad: Tensor, indices: Tensor | None, shape: list[int], channels_last: bool, *options: Any
) -> Tensor:
    """Without indices, that of an average."""
    pooling = _backward_pooling(grad, indices, shape, options)
    check_memory(grad=grad, indices=indices)
    settings = grad.shape[:2], grad.dtype, pooling, channels_last, indices is None
    problem = Pool(*settings, training=True, backward=True)
    return selector_for(grad, options[-1]).choice(problem).run((grad, indices))[0]


def _fake_max_pool_backward(
    grad: Tensor, indices: Tensor | None, shape: list[int], channels_last: bool, *options: Any
) -> Tensor:
    _backward_pooling(grad, indices, shape, options)
    return grad.new_empty_strided(shape, strides_of(shape, channels_last))


def _avg_pool_backward(grad: Tensor, *rest: Any) -> Tensor:
    return _max_pool_backward(grad, None, *rest)


def _fake_avg_pool_backward(grad: Tensor, *rest: Any) -> Tensor:
    return _fake_max_pool_backward(grad, None, *rest)


max_pool = Operator(f"max_pool(Tensor x, {_MAX_OPTIONS}) -> Tensor", _max_pool, _fake_pool)
max_pool_with_indices = Operator(
    f"max_pool_with_indices(Tensor x, {_MAX_OPTIONS}) -> (Tensor, Tensor)",
    _max_pool_with_indices,
    _fake_pool_with_indices,
)
max_pool_backward = Operator(
    f"max_pool_backward(Tensor grad, Tensor indices, {_INPUT}, {_MAX_OPTIONS}) -> Tensor",
    _max_pool_backward,
    _fake_max_pool_backward,
)
avg_pool = Operator(f"avg_pool(Tensor x, {_AVERAGE_OPTIONS}) -> Tensor", _avg_pool, _fake_pool)
avg_pool_backward = Operator(
    f"avg_pool_backward(Tensor grad, {_INPUT}, {_AVERAGE_OPTIONS}) -> Tensor",
    _avg_pool_backward,
    _fake_avg_pool_backward,
)


def _save_settings(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    x, *ctx.options = inputs
    ctx.input = list(x.shape), is_channels_last(x)


def _save_input(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save_settings(ctx, inputs, output)
    ctx.save_for_backward(inputs[0])


def _save_indices(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _save_settings(ctx, inputs, output)
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)  # or each backward pass fills a gradient for the indices


def _only_first(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
    return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


def _differentiate_max(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """For a graph that was captured without gradients, and so kept no indices."""
    _, indices = max_pool_with_indices(ctx.saved_tensors[0].detach(), *ctx.options)
    return _only_first(ctx, max_pool_backward(grad, indices, *ctx.input, *ctx.options))


def _differentiate_max_with_indices(
    ctx: Any, grad: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    if grad is None:
        return _only_first(ctx, None)
    return _only_first(ctx, max_pool_backward(grad, *ctx.saved_tensors, *ctx.input, *ctx.options))


def _differentiate_average(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _only_first(ctx, avg_pool_backward(grad, *ctx.input, *ctx.options))


def _save_max_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _differentiate_max_backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
    (indices,) = ctx.saved_tensors
    size = math.prod(incoming.shape[2:])
    inside = indices.clamp(0, size - 1)
    flat = incoming.reshape(*incoming.shape[:2], size)  # batched gradients have no `flatten`
    chosen = flat.gather(2, inside.flatten(2)).view(indices.shape)
    return _only_first(ctx, chosen.masked_fill(inside != indices, 0))


def _save_average_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[3:]


def _differentiate_average_backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
    return _only_first(ctx, avg_pool(incoming, *ctx.options))


max_pool.differentiate(_save_input, _differentiate_max)
max_pool_with_indices.differentiate(_save_indices, _differentiate_max_with_indices)
max_pool_backward.differentiate(_save_max_backward, _differentiate_max_backward)
avg_pool.differentiate(_save_settings, _differentiate_average)
avg_pool_backward.differentiate(_save_average_backward, _differentiate_average_backward)
