"""Quantized operators. Those on integers run only where they do not fit the QDQ form, for their
results and not for speed: they sum in float64.
"""

from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.onnx.operators.convolution import conv
from skimconv.compiler.onnx.operators.padding import AutoPad
from skimconv.compiler.onnx.operators.table import axis_of, cast, operator, widened
from skimconv.compiler.onnx.values import DTYPES, Place
from skimconv.ops import quantization


def paired_steps(scale: Tensor, zero: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Of one shape, without axes for a whole tensor. A missing zero point gets the `dtype`."""
    zero = torch.zeros((), dtype=dtype, device=scale.device) if zero is None else zero
    scale, zero = (x.reshape(()) if x.ndim and x.numel() == 1 else x for x in (scale, zero))
    return scale, zero if zero.shape == scale.shape else zero.expand(scale.shape)


def _spread(numbers: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points, so that they broadcast over `x`."""
    if block_size:
        return numbers.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if numbers.numel() == 1:
        return numbers.reshape(())
    return numbers.reshape(-1, *[1] * (x.ndim - 1 - axis_of(axis, x.ndim)))


def _rounded(x: Tensor, zero: Tensor | int, dtype: torch.dtype) -> Tensor:
    bounds = torch.iinfo(dtype)
    return (widened(x).round() + zero).clamp(bounds.min, bounds.max).to(dtype)


@operator("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = DTYPES.get(output_dtype, torch.uint8) if zero is None else zero.dtype
    if block_size:
        offset = 0 if zero is None else _spread(zero, x, axis, block_size)
        return _rounded(x / _spread(scale, x, axis, block_size), offset, dtype)
    x, scale = (each if each.is_floating_point() else each.float() for each in (x, scale))
    steps, bounds = paired_steps(scale, zero, dtype), torch.iinfo(dtype)
    return quantization.quantize(x, *steps, axis, bounds.min, bounds.max, True)


@operator("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    place: Place,
) -> Tensor:
    dtype = place.dtype(output_dtype) if output_dtype else scale.dtype
    if block_size:
        steps = widened(x) if zero is None else widened(x) - _spread(zero, x, axis, block_size)
        return cast(steps * _spread(scale, x, axis, block_size), dtype)
    scale = cast(scale, torch.promote_types(scale.dtype, dtype))
    return cast(quantization.dequantize(x, *paired_steps(scale, zero, x.dtype), axis), dtype)


@operator("DynamicQuantizeLinear", outputs=3)
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.amin().clamp_max(0), x.amax().clamp_min(0)
    scale = torch.where(high > low, (high - low) / 255, 1)
    zero = _rounded(-low / scale, 0, torch.uint8)
    return _rounded(x / scale, zero, torch.uint8), scale, zero


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    if zero is None:
        return x.double()
    return x.double() - (_spread(zero, x, axis) if zero.ndim < 2 else zero)


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).int()


@operator("QLinearMatMul")
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    a_scale = _spread(a_scale, a, -2) if a_scale.ndim < 2 else a_scale
    factor = a_scale.float() * b_scale.float() / scale.float()
    return _rounded(matmul_integer(a, b, a_zero, b_zero) * factor, zero, zero.dtype)


@operator("ConvInteger")
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    settings: dict[str, Any] = {"dilations": dilations, "pads": pads, "strides": strides}
    operands = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    return conv(*operands, auto_pad=auto_pad, group=group, **settings).round().int()


@operator("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    settings: dict[str, Any] = {"dilations": dilations, "pads": pads, "strides": strides}
    sums = conv_integer(x, weight, x_zero, weight_zero, auto_pad=auto_pad, group=group, **settings)
    sums = sums if bias is None else sums + _spread(bias, sums, 1)
    return _rounded(sums * _spread(x_scale * weight_scale / scale, sums, 1), zero, zero.dtype)
