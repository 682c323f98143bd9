"""Normalisations. Those with constant parameters become layers instead, where PyTorch has one."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from skimconv.compiler.onnx.operators.table import operator


def _per_channel(numbers: Tensor, x: Tensor) -> Tensor:
    return numbers.reshape(-1, *[1] * (x.ndim - 2))


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:  # as TensorFlow's layer norm is written
        return F.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon)
    factor = scale * (variance + epsilon).rsqrt()
    shift = bias - mean * factor
    return x * _per_channel(factor.to(x.dtype), x) + _per_channel(shift.to(x.dtype), x)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, len(scale), scale, bias, epsilon)


@operator("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if (repeats := x.shape[1] // len(scale)) > 1:  # opset 18 has them by group
        scale, bias = scale.repeat_interleave(repeats), bias.repeat_interleave(repeats)
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@operator("LayerNormalization", outputs=3)
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Tensor | tuple[Tensor, ...]:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        y = F.layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = F.layer_norm(x, shape, eps=epsilon) * scale
        y = y if bias is None else y + bias
    if outputs == 1:
        return y
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, [*range(-len(shape), 0)], correction=0, keepdim=True)
    return y, mean, (variance + epsilon).rsqrt()


@operator("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if scale.shape == x.shape[axis:]:
        return F.rms_norm(x, [*scale.shape], scale, epsilon)
    return F.rms_norm(x, [*x.shape[axis:]], eps=epsilon) * scale


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = x.abs().sum(axis, True) if p == 1 else torch.linalg.vector_norm(x, 2, axis, True)
    return x / norm.clamp_min(torch.finfo(x.dtype).tiny)


@operator("MeanVarianceNormalization")
def mean_variance_norm(
    x: Tensor, *, axes: list[int] | None = None, epsilon: float = 1e-9
) -> Tensor:
    axes = [0, 2, 3] if axes is None else axes
    centred = x - x.mean(axes, keepdim=True)
    return centred / (centred.square().mean(axes, keepdim=True).sqrt() + epsilon)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    # Channels are pooled as if they were an axis of the image. An even window reaches further up.
    squares = x.square().flatten(2).unsqueeze(1) if x.ndim > 2 else x.square()[:, None, :, None]
    means = F.avg_pool2d(squares, (size, 1), 1, (size // 2, 0))[:, :, 1 - size % 2 :]
    return x * (means.reshape(x.shape) * alpha + bias) ** -beta
