"""The two operators between which every quantized model computes in floats, whoever made it.

`scale` and `zero` have no axes, or one that lies along `axis` of `x`. Both operators compute in
float32, or in float64 if an operand has that.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from skimconv.core.checks import FLOAT_DTYPES, check_memory, check_shape
from skimconv.ops.library import Operator

INTEGER_DTYPES = torch.uint8, torch.int8, torch.int16, torch.int32


class QuantizedWeight(NamedTuple):
    """The operands of `dequantize`."""

    integers: Tensor
    scale: Tensor
    zero: Tensor
    axis: int


def _check_steps(x: Tensor, scale: Tensor, zero: Tensor, axis: int) -> None:
    if scale.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"scale is {scale.dtype}, but must be float32, float64, bfloat16 or float16"
        )
    if zero.dtype not in INTEGER_DTYPES:
        raise TypeError(f"zero is {zero.dtype}, but must be uint8, int8, int16 or int32")
    for name, other in ("scale", scale), ("zero", zero):
        if other.device != x.device:
            raise ValueError(f"{name} is on {other.device}, but must be with x on {x.device}")
    if scale.ndim:
        if not -x.ndim <= axis < x.ndim:
            raise ValueError(f"axis is {axis}, but must be one of the {x.ndim} axes of x")
        check_shape("scale", scale, (x.shape[axis],))
    check_shape("zero", zero, scale.shape)


def check_quantize(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, divides: bool
) -> None:
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"x is {x.dtype}, but must be float32, float64, bfloat16 or float16")
    _check_steps(x, scale, zero, axis)
    bounds = torch.iinfo(zero.dtype)
    if not bounds.min <= low <= high <= bounds.max:
        raise ValueError(
            f"low and high are {low} and {high}, but must be in that order and fit {zero.dtype}"
        )


def check_dequantize(x: Tensor, scale: Tensor, zero: Tensor, axis: int) -> None:
    _check_steps(x, scale, zero, axis)
    if x.dtype != zero.dtype:
        raise TypeError(f"x is {x.dtype}, but must have the dtype of zero, {zero.dtype}")


def _spread(x: Tensor, scale: Tensor, zero: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """As wide as the arithmetic, and so that they broadcast over `x`."""
    wide = torch.float64 if torch.float64 in (x.dtype, scale.dtype) else torch.float32
    shape = (len(scale), *[1] * (x.ndim - 1 - axis % x.ndim)) if scale.ndim else ()
    return scale.to(wide).reshape(shape), zero.to(wide).reshape(shape)


def _rounded(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, divides: bool
) -> Tensor:
    check_quantize(x, scale, zero, axis, low, high, divides)
    step, offset = _spread(x, scale, zero, axis)
    steps = x.to(step.dtype) / step if divides else x.to(step.dtype) * step.reciprocal()
    if zero.dtype == torch.int32:  # whose bounds float32 would round outwards
        steps = steps.double()
    return steps.round_().add_(offset).clamp_(low, high).to(zero.dtype)


def _scaled(x: Tensor, scale: Tensor, zero: Tensor, axis: int) -> Tensor:
    check_dequantize(x, scale, zero, axis)
    step, offset = _spread(x, scale, zero, axis)
    return x.to(step.dtype).sub_(offset).mul_(step).to(scale.dtype)


def _quantize(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, divides: bool
) -> Tensor:
    check_memory(x=x, scale=scale, zero=zero)
    return _rounded(x, scale, zero, axis, low, high, divides)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor, axis: int) -> Tensor:
    check_memory(x=x, scale=scale, zero=zero)
    return _scaled(x, scale, zero, axis)


# clamp(round(x / scale) + zero, low, high) in the dtype of `zero`, with ties to even. Unless it
# `divides`, as ONNX does, it multiplies by 1 / scale, as torchao does.
quantize = Operator(
    "quantize(Tensor x, Tensor scale, Tensor zero, int axis, int low, int high, bool divides) "
    "-> Tensor",
    _quantize,
    _rounded,
)
# (x - zero) * scale in the dtype of `scale`.
dequantize = Operator(
    "dequantize(Tensor x, Tensor scale, Tensor zero, int axis) -> Tensor", _dequantize, _scaled
)
# As traces name them.
QUANTIZE, DEQUANTIZE = torch.ops.skimconv.quantize.default, torch.ops.skimconv.dequantize.default
