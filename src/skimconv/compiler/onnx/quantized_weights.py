"""The constant operands of a `DequantizeLinear`, on their way into a layer."""

import torch
from torch import Tensor

from skimconv.compiler.onnx.operators.quantized import paired_steps
from skimconv.ops.quantization import QuantizedWeight


def as_weight(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int
) -> QuantizedWeight:
    """Symmetric ones become int8, so that a pruned weight is the integer 0."""
    scale, zero = paired_steps(scale, zero, x.dtype)
    if x.dtype == torch.uint8 and (zero == 128).all():
        x, zero = ((each ^ 128).view(torch.int8) for each in (x, zero))
    return QuantizedWeight(x, scale, zero, axis % x.ndim if scale.ndim else 0)


def permuted(weight: QuantizedWeight, order: list[int] | None = None) -> QuantizedWeight:
    """By default its axes are reversed."""
    rank = weight.integers.ndim
    order = [axis % rank for axis in order or reversed(range(rank))]
    axis = order.index(weight.axis) if weight.scale.ndim else 0
    return weight._replace(integers=weight.integers.permute(order), axis=axis)
