"""A pruned convolution in plain PyTorch, as a list of the products that exist.

Each product costs index arithmetic, a gather and a scatter, so this is for kernels that are too
large to densify. Padding must be zeros, and no operand empty.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from skimconv.backends.torch import dense
from skimconv.core.machine import Machine
from skimconv.core.memory import wide_dtype
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Conv, ConvGradients, ConvInputs, GradientInputs, Gradients
from skimconv.core.region import Region
from skimconv.geometry import Axis, Geometry
from skimconv.operands.pattern import Pattern

_PRODUCTS_AT_ONCE = 1 << 19  # about 30 MB of indices and terms
_MOST_DENSE_TAPS = 4096  # since a dense convolution may unfold its input once for each
_MOST_TAPS_PER_INPUT = 16  # beyond which nearly all dense products would be with padding
_SMALL_ELEMENTS, _MOST_ELEMENTS_PER_VALUE = 1 << 24, 16


def is_huge(shape: Sequence[int], nonzeros: int, geometry: Geometry) -> bool:
    """Whether the dense weight, or convolving with it, is out of proportion to the operands."""
    wide = geometry.output_shape if geometry.transposed else geometry.input_shape
    if geometry.taps > min(_MOST_DENSE_TAPS, _MOST_TAPS_PER_INPUT * math.prod(wide)):
        return True
    return math.prod(shape) > max(_SMALL_ELEMENTS, _MOST_ELEMENTS_PER_VALUE * nonzeros)


def _last_resort(conv: Conv) -> Cost | None:
    return Cost.flat(math.inf) if conv.nonzeros is not None and conv.is_zero_padded else None


class Products(Plan[Conv, ConvInputs, Tensor]):
    name, solves, skips = "products", Conv, False

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        return _last_resort(problem)

    def run(self, inputs: ConvInputs, out: Tensor | None, region: Region | None) -> Tensor:
        assert inputs.pattern is not None
        y = conv(inputs.x, inputs.weight, inputs.pattern, inputs.bias, self.problem.geometry)
        return dense.delivered(y, self.problem, out, region)


class ProductsGradients(Plan[ConvGradients, GradientInputs, Gradients]):
    name, solves, skips = "products", ConvGradients, False

    @staticmethod
    def estimate(problem: ConvGradients, machine: Machine) -> Cost | None:
        return _last_resort(problem.conv)

    def run(self, inputs: GradientInputs, out: Tensor | None, region: Region | None) -> Gradients:
        (grad, x, values, pattern), (for_x, for_values, for_bias) = inputs, self.problem.wanted
        assert pattern is not None
        grad = grad if region is None else torch.where(region.flags, grad, 0)
        upstream, sources, weights = _rows(grad), _rows(x), values.to(wide_dtype(x))
        grad_x = sources.new_zeros(sources.shape) if for_x else None
        grad_values = weights.new_zeros(weights.shape) if for_values else None
        for value, source, target in _products(pattern, self.problem.conv.geometry, len(x), 0):
            arriving = upstream[:, target]
            if grad_x is not None:
                grad_x.scatter_add_(1, source.expand(len(x), -1), arriving * weights[value])
            if grad_values is not None:
                grad_values.scatter_add_(0, value, (arriving * sources[:, source]).sum(0))
        grad_x = None if grad_x is None else grad_x.view(x.shape)
        grad_bias = dense.bias_gradient(grad) if for_bias else None
        return dense.rounded((grad_x, grad_values, grad_bias), x.dtype)


class _Products(NamedTuple):
    """For each product, its value's number, and flat indices into one sample of `x` and of `y`."""

    value: Tensor
    source: Tensor
    target: Tensor


def conv(
    x: Tensor, values: Tensor, pattern: Pattern, bias: Tensor | None, geometry: Geometry
) -> Tensor:
    """The contiguous result. Nothing is written in place, so `torch.func` sees through it."""
    channels = pattern.shape[1] * geometry.groups if geometry.transposed else pattern.shape[0]
    inputs, weights = _rows(x), values.to(wide_dtype(x))
    y = inputs.new_zeros(len(x), channels * math.prod(geometry.output_shape))
    for value, source, target in _products(pattern, geometry, len(x), y.numel()):
        y = y.scatter_add(1, target.expand(len(x), -1), inputs[:, source] * weights[value])
    y = y.view(len(x), channels, *geometry.output_shape)
    return (y if bias is None else y + bias.view(-1, *[1] * geometry.rank)).to(x.dtype)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(1).to(wide_dtype(tensor))


def _products(pattern: Pattern, geometry: Geometry, batch: int, room: int) -> Iterator[_Products]:
    """All products, a few values at a time; `room` is how many the caller could hold anyway."""
    axes = geometry.untransposed_axes
    each = batch * math.prod(map(_most_pairs, axes))
    step = max(max(_PRODUCTS_AT_ONCE, room) // each, 1)
    indices, per_group = pattern.indices(), pattern.shape[0] // geometry.groups
    for start in range(0, max(pattern.nnz, 1), step):
        first, second, *taps = indices[:, start : start + step, None]
        # Seen as a convolution from a wide map to a narrow one; a transposed one goes back.
        narrow, wide = first, first // per_group * pattern.shape[1] + second
        exists = torch.ones_like(first, dtype=torch.bool)
        for axis, tap in zip(axes, taps, strict=True):
            outputs, inputs = _pairs(axis, tap)
            narrow = (narrow[:, :, None] * axis.output + outputs[:, None]).flatten(1)
            wide = (wide[:, :, None] * axis.input + inputs[:, None]).flatten(1)
            inside = (outputs < axis.output) & (inputs < axis.input)
            exists = (exists[:, :, None] & inside[:, None]).flatten(1)
        value, pair = exists.nonzero(as_tuple=True)
        source, target = (narrow, wide) if geometry.transposed else (wide, narrow)
        yield _Products(start + value, source[value, pair], target[value, pair])


def _most_pairs(axis: Axis) -> int:
    return min(axis.output, -(-axis.input // axis.stride))


def _pairs(axis: Axis, tap: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and inputs that taps [n, 1] connect. They start inside, and may pass the end."""
    shift = tap * axis.dilation - axis.before
    outputs = (-(shift // axis.stride)).clamp(min=0)
    outputs = outputs + torch.arange(_most_pairs(axis), device=tap.device)
    return outputs, outputs * axis.stride + shift
