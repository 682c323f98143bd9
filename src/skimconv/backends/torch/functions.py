"""Each operation between a model's convolutions as a function in PyTorch."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.nn import functional as F

from skimconv.backends.torch.epilogue import finished
from skimconv.core import operations, private
from skimconv.core.activation import Activation
from skimconv.core.operations import Formula, Operation, Slot

# Tensors arrive in the layout that suits the kernels, which a view may not be able to keep.
ANY_STRIDES: dict[Any, Any] = dict.fromkeys(
    [torch.ops.aten.view.default, private.unsafe_view],
    torch.ops.aten.reshape.default,
) | {
    torch.ops.aten.view_as.default: torch.ops.aten.reshape_as.default,
    torch.ops.aten.view.dtype: lambda x, dtype: x.contiguous().view(dtype),
}
# The only number of axes, if any, at which each of these takes a channels-last tensor.
_CHANNELS_LAST_RANKS = {"pixel_shuffle": 4, "pixel_unshuffle": 4, "native_group_norm": 0}
_CHANNELS_LAST_RANKS |= {"max_pool3d": 5, "max_pool3d_with_indices": 5, "take_along_dim": 0}
_STEPS: dict[str, Callable[..., Tensor]] = {
    "affine": lambda x, scale, shift: torch.addcmul(shift, x, scale),
    "prelu": lambda x, slopes: torch.where(x < 0, x * slopes, x),
    "softplus": lambda x, threshold: torch.where(x > threshold, x, -F.logsigmoid(-x)),
    "elu": lambda x, factor: torch.where(x > 0, x, x.expm1() * factor),
    "mish": F.mish,
    "quantize": lambda steps, zero, low, high: steps.clamp(low, high).round() + zero,
    "dequantize": lambda x, zero, scale: (x.float() - zero) * scale,
}


def function_of(operation: Operation, shape: Sequence[int]) -> Callable[..., Any]:
    """It takes the inputs, and gives a result of `shape`, maybe in a wider dtype."""
    match operation:
        case Formula():
            return functools.partial(_evaluated, [*dict.fromkeys(operation.steps())], operation)
        case operations.Reduction(kind, dims):
            reduce = torch.linalg.vector_norm if kind == "norm" else getattr(torch, kind)
            return functools.partial(reduce, dim=dims, keepdim=True)
        case operations.Normalisation():
            return functools.partial(_normalised, operation)
        case operations.GroupScaling():
            return functools.partial(_group_scaling, operation)
        case operations.Interpolation():
            return functools.partial(_interpolated, operation)
        case operations.Padding():
            return functools.partial(_padded, operation, shape)
        case operations.PixelShuffle(factor):
            return lambda x: F.pixel_shuffle(x, factor)
        case operations.Concatenation(dim):
            return lambda *parts: torch.cat(parts, dim)
    assert isinstance(operation, operations.Operator)
    return _called(operation)


def _evaluated(steps: Sequence[Formula], last: Formula, *inputs: Tensor) -> Tensor:
    known = {Formula(number): x for number, x in enumerate(inputs)}
    for each in steps:
        step, operands = each.step, [known[operand] for operand in each.operands]
        if isinstance(step, Activation):
            known[each] = finished(operands[0], None, step, in_place=False)
        elif isinstance(step, str):
            known[each] = (_STEPS.get(step) or getattr(torch, step))(*operands)
        else:
            known[each] = operands[0].to(step)
    return known[last]


def _normalised(norm: operations.Normalisation, x: Tensor, *affine: Tensor) -> Tensor:
    if not affine:
        return (torch.softmax if norm.kind == "softmax" else torch.log_softmax)(x, norm.dim)
    x, size = x.movedim(norm.dim, -1), [x.shape[norm.dim]]
    weight, bias = (each.to(x.dtype) for each in affine)
    if norm.kind == "layer_norm":
        return torch.layer_norm(x, size, weight, bias, norm.eps).movedim(-1, norm.dim)
    return torch.rms_norm(x, size, weight, norm.eps).add_(bias).movedim(-1, norm.dim)


def _group_scaling(
    norm: operations.GroupScaling, x: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    groups, dims = x.to(weight.dtype).unflatten(1, (norm.groups, -1)), [*range(2, x.ndim + 1)]
    variance, mean = (each[..., None] for each in torch.var_mean(groups, dims, correction=0))
    scale = weight.view(norm.groups, -1) * (variance + norm.eps).rsqrt()
    halves = [scale, bias.view(norm.groups, -1) - mean * scale]
    if norm.as_moments:
        deviation = (variance + norm.eps).sqrt()
        halves = [each.expand_as(scale) for each in (mean / deviation, deviation)]
    return torch.cat(halves, 1).view(len(x), -1, *[1] * (x.ndim - 2))


def _interpolated(interpolation: operations.Interpolation, x: Tensor) -> Tensor:
    (first, *_), axes = interpolation.axes, interpolation.axes
    is_nearest = first.method.startswith("nearest")
    mode = first.method if is_nearest else ("", "bi", "tri")[len(axes) - 1] + first.method
    sizes = None if first.factor else [axis.output for axis in axes]
    factors = [axis.factor or 0 for axis in axes] if first.factor else None
    y: Tensor = F.interpolate(x, sizes, factors, mode, None if is_nearest else first.aligns_corners)
    return y


def _padded(padding: operations.Padding, shape: Sequence[int], x: Tensor, fill: Tensor) -> Tensor:
    sizes = zip(x.shape[2:], shape[2:], padding.before, strict=True)
    amounts = [n for old, new, before in sizes for n in (new - old - before, before)][::-1]
    if padding.mode != "zeros":
        return F.pad(x, amounts, padding.mode)
    return F.pad(x, amounts, value=float(fill))


def _called(call: operations.Operator) -> Callable[..., Any]:
    if call.name == "getitem":
        return operator.itemgetter(call.positional[1])
    space, name, _ = call.name.split(".")
    target = operator.attrgetter(call.name)(torch.ops)
    target, template = ANY_STRIDES.get(target, target), (call.positional, call.named)
    # An operator from elsewhere may rely on the contiguous inputs that it has always had.
    rank = _CHANNELS_LAST_RANKS.get(name) if space in ("aten", "skimconv") else 0

    def function(*inputs: Any) -> Any:
        if name.endswith("_scatter"):  # which would copy all the memory around a view
            inputs = inputs[0].clone(), *inputs[1:]
        if name.startswith("max_pool") and not inputs[0].is_floating_point():
            inputs = inputs[0].contiguous(), *inputs[1:]  # or it counts places in that dtype
        if rank is not None:
            inputs = tuple(x if x.ndim == rank else x.contiguous() for x in inputs)
        if rank and inputs[0].ndim != rank:  # with one channel, it may count as both layouts
            inputs = inputs[0].flatten().view(inputs[0].shape), *inputs[1:]
        positional, named = map_aggregate(
            template, lambda each: inputs[each.number] if isinstance(each, Slot) else each
        )
        return target(*positional, **named)

    return function
