"""The fused nodes in plain PyTorch, for any device."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from skimconv.backends.torch import conv as torch_conv
from skimconv.models.graph import Affine, Conv, Fusable

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "identity": lambda x: x,
    "clamp": torch.clamp,
    "leaky_relu": F.leaky_relu,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


def _finished(node: Fusable, y: Tensor, residual: Tensor | None) -> Tensor:
    y = y if residual is None else y + residual
    return _ACTIVATIONS[node.activation.kind](y, *node.activation.numbers)


def conv(node: Conv, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return _finished(node, torch_conv.conv(x, node.weight, node.bias, node.geometry), residual)


def affine(node: Affine, x: Tensor, residual: Tensor | None = None) -> Tensor:
    y = x
    if node.scaling is not None:
        scale, shift = (each.view(-1, *[1] * (x.ndim - 2)) for each in node.scaling)
        y = torch.addcmul(shift, x, scale)
    y = _finished(node, y, residual)
    return (y if node.slopes is None else F.prelu(y, node.slopes.to(y.dtype))).to(x.dtype)
