"""Convolutions and matrix products. Those with constant weights become layers instead."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from skimconv.compiler.onnx.graph import CROP
from skimconv.compiler.onnx.operators.padding import (
    AutoPad,
    Pads,
    extents,
    fixed_pads,
    halves,
    is_symmetric,
    padded,
    paired,
    same_pads,
)
from skimconv.compiler.onnx.operators.table import operator

_CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


def spatial_rank(weight: Tensor) -> int:
    if weight.ndim - 2 not in _CONVOLUTIONS:
        raise ValueError(f"its weight has {weight.ndim} axes, but must have 3, 4 or 5")
    return weight.ndim - 2


def is_own_padding(pads: Pads, strides: Sequence[int], dilations: Sequence[int] | None) -> bool:
    """Whether PyTorch's convolution may add it. That crashes if a stride's taps miss all inputs."""
    axes = zip(pads, strides, dilations or [1] * len(pads), strict=True)
    return is_symmetric(pads) and not any(pad[0] and min(steps) > 1 for pad, *steps in axes)


@operator("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    rank = spatial_rank(weight)
    extent, strides = extents(weight.shape[2:], dilations), strides or [1] * rank
    amounts = fixed_pads(extent, strides, pads, auto_pad) or same_pads(x, extent, strides, auto_pad)
    if not is_own_padding(amounts, strides, dilations):
        x, amounts = padded(x, amounts), [(0, 0)] * rank
    padding = [before for before, _ in amounts]
    return _CONVOLUTIONS[rank](x, weight, bias, strides, padding, dilations or 1, group)


def transposed_crops(
    extent: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int] | None,
    auto_pad: str,
    output_padding: Sequence[int],
) -> Pads:
    """What is cut from the whole result of a transposed convolution; added, if negative."""
    if auto_pad.startswith("SAME"):
        axes = zip(extent, strides, output_padding, strict=True)
        amounts = [halves(max(span + more - step, 0), auto_pad) for span, step, more in axes]
    else:
        amounts = paired(pads) if pads and auto_pad != "VALID" else [(0, 0)] * len(extent)
    return [(one, other - more) for (one, other), more in zip(amounts, output_padding, strict=True)]


def as_own_padding(crops: Pads, strides: Sequence[int]) -> tuple[list[int], list[int]] | None:
    """PyTorch's `padding` and `output_padding`, if they can say the same."""
    padding, more = [before for before, _ in crops], [before - after for before, after in crops]
    fits = all(0 <= each < stride for each, stride in zip(more, strides, strict=True))
    return (padding, more) if fits and min(padding) >= 0 else None


@operator(CROP)
def crop(
    x: Tensor,
    *,
    crops: Pads,
    output_shape: list[int] | None,
    output_padding: list[int],
    auto_pad: str,
) -> Tensor:
    """Of the whole result of a transposed convolution. `output_shape` overrules `crops`."""
    if output_shape:
        axes = zip(x.shape[2:], output_shape[2 - x.ndim :], output_padding, strict=True)
        crops = []
        for size, wanted, more in axes:
            before, _ = halves(max(size + more - wanted, 0), auto_pad)
            crops.append((before, size - wanted - before))
    x = padded(x, [(max(-before, 0), max(-after, 0)) for before, after in crops])
    return x[(..., *(slice(max(one, 0), -other if other > 0 else None) for one, other in crops))]


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    rank = spatial_rank(weight)
    strides, more = strides or [1] * rank, output_padding or [0] * rank
    crops = transposed_crops(extents(weight.shape[2:], dilations), strides, pads, auto_pad, more)
    whole = _TRANSPOSED[rank](x, weight, None, strides, 0, 0, group, dilations or 1)
    y = crop(whole, crops=crops, output_shape=output_shape, output_padding=more, auto_pad=auto_pad)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = (a.mT if transA else a) @ (b.mT if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta:
        y = y + (c if beta == 1 else c * beta)
    return y if a.is_floating_point() else y.to(a.dtype)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    y = torch.einsum(equation, *operands)
    return y if y.is_floating_point() else y.to(operands[0].dtype)


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: list[int],
    block_shape: list[int],
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    if len(image_shape) != 2:
        raise ValueError(f"its image has {len(image_shape)} axes, but must have 2")
    amounts = paired(pads or [0] * 4)
    sizes = [size + sum(pair) for size, pair in zip(image_shape, amounts, strict=True)]
    whole = F.fold(
        x, (*sizes,), (*block_shape,), (*(dilations or [1, 1]),), 0, (*(strides or [1, 1]),)
    )
    return padded(whole, [(-before, -after) for before, after in amounts])
