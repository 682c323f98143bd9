"""The fused nodes in plain PyTorch, for any device."""

from torch import Tensor

from skimconv.backends.torch import conv as torch_conv
from skimconv.backends.torch.pointwise import finished, mapped
from skimconv.compiler.graph import Affine, Conv


def conv(node: Conv, x: Tensor, residual: Tensor | None = None) -> Tensor:
    y = torch_conv.conv(x, node.weight, node.bias, node.geometry)
    return finished(y, residual, node.activation)


def affine(node: Affine, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return mapped(x, node.scaling, residual, node.slopes, node.activation)
