"""PyTorch's own convolution as an algorithm. It computes every position, and keeps the region."""

import math
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from skimconv.backends.torch import conv as torch_conv
from skimconv.backends.torch.epilogue import finished
from skimconv.backends.torch.padding import pad, unpad
from skimconv.core.activation import IDENTITY
from skimconv.core.cache import lazy
from skimconv.core.checks import FLOAT_DTYPES
from skimconv.core.layout import TensorSpec, in_layout
from skimconv.core.machine import Machine
from skimconv.core.memory import ALWAYS_FRESH_BYTES
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import (
    Conv,
    ConvGradients,
    ConvInputs,
    GradientInputs,
    Gradients,
    Mode,
    Pool,
)
from skimconv.core.region import Growth, Region
from skimconv.geometry import Axis, Geometry
from skimconv.geometry.windows import are_read, of_convolution

# These flatter PyTorch by a tenth, so that it gets the close calls: it is never slower than itself.
_CALL_SECONDS, _ONEDNN_SECONDS, _PASS_SECONDS = 42e-6, 120e-6, 10e-6
_PASS_CYCLES, _COPY_CYCLES = 1.7, 3.0  # for each element that is changed in place, or copied
_FAULT_CYCLES = 8.0  # for each element of a result that is so large that its pages are always new
_MASK_CYCLES, _SELECT_CYCLES = 2.0, 6.0  # and one that clears or chooses by a mask
_ELEMENT_CYCLES, _WEIGHT_CYCLES = 0.7, 1.1
_PRODUCT_WEIGHT_CYCLES = 1.1  # for each 16-bit weight of a matrix product
# For each element copied: into oneDNN's blocks, into patches, and from channels-last and back.
_REORDER_CYCLES, _UNFOLD_CYCLES, _TRANSPOSE_CYCLES = 2.2, 3.7, 6.3
_TRANSPOSED_SLOWNESS = 2.3
_IN_MODEL_SLOWNESS = 1.5  # where it breaks a chain, and its weights and fresh results are cold
_X_SLOWNESS, _WEIGHT_SLOWNESS = 1.1, 1.3  # of the gradients
_USUAL_DEPTHWISE_SLOWNESS, _DEPTHWISE_SLOWNESS = 2.0, 5.0  # of a weight's: 3 x 3, and any other
_MOST_UNFOLDED_ELEMENTS = 20480
_LEAST_BLOCK = 4  # channels of a group, which oneDNN otherwise unfolds
_MOST_SELECTED = 4096  # elements, up to which calling PyTorch costs more than its loop
_ZEROS = {each: torch.zeros((), dtype=each, device="cpu") for each in FLOAT_DTYPES}
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _is_unfolded(conv: Conv) -> bool:
    """PyTorch keeps oneDNN away from one small float32 image under a small kernel."""
    x, geometry = conv.x, conv.geometry
    return (
        (x.dtype, x.shape[0], geometry.groups) == (torch.float32, 1, 1)
        and math.prod(x.shape[:4]) <= _MOST_UNFOLDED_ELEMENTS
        and (geometry.rank == 1 or min(conv.weight.shape[-2:]) <= 3)
    )


def _fault_cycles(out: TensorSpec) -> float:
    return _FAULT_CYCLES * out.elements * (out.elements * out.dtype.itemsize >= ALWAYS_FRESH_BYTES)


def seconds(conv: Conv, machine: Machine) -> float:
    """Of the convolution alone. oneDNN computes whole vectors of channels."""
    x, out, geometry, lanes = conv.x, conv.out, conv.geometry, machine.lanes(torch.float32)
    rates, elements = machine.torch_rates[x.dtype], x.elements + out.elements

    def waste(channels: int) -> float:
        return (-channels % lanes + channels) / channels

    is_depthwise = conv.is_depthwise and out.shape[1] == x.shape[1]
    inputs, outputs = (
        each.shape[1] // (1 if is_depthwise else geometry.groups) for each in (x, out)
    )
    cycles = conv.products * waste(outputs) / (rates.depthwise if is_depthwise else rates.dense)
    cycles *= _TRANSPOSED_SLOWNESS if geometry.transposed else 1
    weights = conv.weight.elements * x.dtype.itemsize / 4  # moving them goes by their bytes
    cycles += _ELEMENT_CYCLES * elements + _WEIGHT_CYCLES * weights
    cycles += _fault_cycles(out)
    unfolding = _UNFOLD_CYCLES * conv.positions * geometry.taps * x.shape[1]
    if geometry.rank == 1 and not x.is_planar and x.is_channels_last:  # copied there and back
        cycles += _TRANSPOSE_CYCLES * elements
    if _is_unfolded(conv):
        return _CALL_SECONDS + machine.seconds(cycles + unfolding * (geometry.taps > 1))
    cycles += _REORDER_CYCLES * weights
    if geometry.rank == 1 or not x.is_channels_last:
        if is_depthwise:
            cycles += _REORDER_CYCLES * elements * waste(outputs)
        elif geometry.groups > 1 and (inputs % _LEAST_BLOCK or outputs % _LEAST_BLOCK):
            cycles += unfolding
        else:
            cycles += _REORDER_CYCLES * elements
    slices = math.prod(axis.kernel for axis in geometry.axes[: -torch_conv.NATIVE_RANK])
    if geometry.rank > torch_conv.NATIVE_RANK:
        cycles += slices * 4 * _PASS_CYCLES * elements
    return slices * _ONEDNN_SECONDS + machine.seconds(cycles)


def _pass(elements: int, machine: Machine, cycles: float = _PASS_CYCLES) -> float:
    return _PASS_SECONDS + machine.seconds(cycles * elements)


def masking(conv: Conv, machine: Machine) -> float:
    return _pass(conv.out.elements, machine, _SELECT_CYCLES if conv.is_into else _MASK_CYCLES)


def cost(conv: Conv, machine: Machine, summing: float | None = None) -> Cost:
    """With the epilogue, the mask and the copy into `out`. `summing` replaces `seconds`."""
    passes = conv.has_residual + (conv.activation != IDENTITY)
    computing = (summing or seconds(conv, machine)) + passes * _pass(conv.out.elements, machine)
    if conv.has_fixed_weights and conv.is_into and conv.x.dtype == torch.float32:
        computing *= _IN_MODEL_SLOWNESS
    masked = computing + masking(conv, machine)
    if conv.mode is Mode.MASKED:
        masked += _CALL_SECONDS + _pass(conv.x.elements, machine, _MASK_CYCLES)
    return Cost(
        computing + conv.is_into * _pass(conv.out.elements, machine, _COPY_CYCLES), masked, 0
    )


def rounded(found: Gradients, dtype: torch.dtype) -> Gradients:
    of_x, of_weight, of_bias = (None if each is None else each.to(dtype) for each in found)
    return of_x, of_weight, of_bias


def bias_gradient(grad: Tensor) -> Tensor:
    return grad.sum([0, *range(2, grad.ndim)])


def masked(x: Tensor, flags: Tensor) -> Tensor:
    """By its bits: a product of floats would keep NaN, and `where` is not vectorised."""
    return (x.view(_BITS[x.itemsize]) * flags).view(x.dtype)


def masked_(x: Tensor, flags: Tensor) -> Tensor:
    if x.is_cpu and x.numel() <= _MOST_SELECTED:
        return torch.where(flags, x, _ZEROS[x.dtype], out=x)
    x.view(_BITS[x.itemsize]).mul_(flags)
    return x


def delivered(y: Tensor, problem: Conv, out: Tensor | None, region: Region | None) -> Tensor:
    """The region of a fresh and whole result, as a plan returns it."""
    if out is None:
        y = y if region is None else masked_(y, region.marks)
        return y if y.stride() == problem.out.strides else in_layout(y, problem.is_channels_last)
    return out.copy_(y) if region is None else torch.where(region.marks, y, out, out=out)


class Dense(Plan[Conv, ConvInputs, Tensor]):
    name, solves, reason, skips = "torch", Conv, "PyTorch is faster here", False
    allocates = mixes = True

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        may_round = problem.exact and problem.geometry.taps > 1 and not machine.torch_sums_directly
        if problem.nonzeros is not None or problem.mode is Mode.STREAM or may_round:
            return None
        return cost(problem, machine)

    _needed: Growth | None = None

    @lazy
    def _convolve(self) -> torch_conv.Convolve:
        return torch_conv.convolver(self.problem.geometry, self.problem.x.dtype)

    def run(self, inputs: ConvInputs, out: Tensor | None, region: Region | None) -> Tensor:
        problem, x = self.problem, inputs.x
        if problem.mode is Mode.MASKED:
            needed = self._ever_needed(x.device) if region is None else self._needed_by(region)
            x = x if needed is None else masked(x, needed)
        y = self._convolve(x, inputs.weight, inputs.bias)
        if problem.mode is not Mode.CALL:
            y = finished(y, inputs.residual, problem.activation)
        return delivered(y, problem, out, region)

    def _needed_by(self, region: Region) -> Tensor:
        """PyTorch must see no other pixel: some of its kernels multiply a neighbour with zero."""
        if self._needed is None:
            spans = [axis.readers() for axis in of_convolution(self.problem.geometry)]
            self._needed = region.growth(region.flags.shape, spans)
        return self._needed(region.flags)

    @lazy
    def _read(self) -> dict[torch.device, Tensor | None]:
        return {}

    def _ever_needed(self, device: torch.device) -> Tensor | None:
        """The pixels that no output reads have not been computed. None if there are none."""
        if device not in self._read:
            axes = are_read(self.problem.geometry)
            flags = None if all(map(np.all, axes)) else reduce(np.logical_and.outer, axes)
            self._read[device] = None if flags is None else torch.as_tensor(flags, device=device)
        return self._read[device]


class Linear(Dense):
    """A 16-bit linear layer as PyTorch's matrix product, which need not reorder the weight.

    Wider dtypes would go to MKL, which on AMD's CPUs takes twice as long as the direct kernel.
    """

    name = "torch_linear"

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        x, geometry = problem.x, problem.geometry
        is_linear = geometry == Geometry((Axis(x.shape[-1], x.shape[-1], 1, 1, 1, 0),), 1)
        if not is_linear or x.is_planar or x.dtype.itemsize > 2:
            return None
        if Dense.estimate(problem, machine) is None:
            return None
        cycles = problem.products / machine.torch_rates[x.dtype].dense
        cycles += _PRODUCT_WEIGHT_CYCLES * problem.weight.elements + _fault_cycles(problem.out)
        cycles += _ELEMENT_CYCLES * (x.elements + problem.out.elements)
        return cost(problem, machine, _CALL_SECONDS + machine.seconds(cycles))

    @lazy
    def _convolve(self) -> torch_conv.Convolve:
        return lambda x, weight, bias: linear(x.mT, weight.squeeze(2), bias).mT


class DenseGradients(Plan[ConvGradients, GradientInputs, Gradients]):
    name, solves, skips = "torch", ConvGradients, False

    @staticmethod
    def estimate(problem: ConvGradients, machine: Machine) -> Cost | None:
        conv, (for_x, for_weight, _) = problem.conv, problem.wanted
        if conv.nonzeros is not None:
            return None
        of_weight = _WEIGHT_SLOWNESS
        if conv.is_depthwise:
            is_usual = [axis[2:5] for axis in conv.geometry.axes] == [(3, 1, 1)] * 2
            of_weight = _USUAL_DEPTHWISE_SLOWNESS if is_usual else _DEPTHWISE_SLOWNESS
        whole = seconds(conv, machine) * (_X_SLOWNESS * for_x + of_weight * for_weight)
        return Cost(whole, whole + _pass(conv.out.elements, machine, _MASK_CYCLES), 0)

    def run(self, inputs: GradientInputs, out: Tensor | None, region: Region | None) -> Gradients:
        (for_x, for_weight, for_bias), conv = self.problem.wanted, self.problem.conv
        grad = inputs.grad if region is None else masked(inputs.grad, region.marks)
        grad_x = grad_weight = None
        if for_x or for_weight:
            x, geometry = inputs.x, conv.geometry
            if not conv.is_zero_padded:
                x, geometry = pad(x, geometry), geometry.padded()
            operands = grad, x, inputs.weight, geometry, for_x, for_weight
            grad_x, grad_weight = torch_conv.gradients(*operands)
            if grad_x is not None and not conv.is_zero_padded:
                grad_x = unpad(grad_x, conv.geometry).clone()
        return grad_x, grad_weight, bias_gradient(grad) if for_bias else None


class Empty(Plan[Conv | ConvGradients | Pool, Any, Any]):
    """An operand has no elements, so there are no products."""

    name, solves, skips = "empty", (Conv, ConvGradients, Pool), False

    @staticmethod
    def estimate(problem: object, machine: Machine) -> Cost:
        return Cost.flat(0)

    def run(self, inputs: Any, out: Tensor | None, region: Region | None) -> Any:
        if isinstance(problem := self.problem, Pool):
            return problem.fresh(inputs[0])
        if isinstance(problem, Conv):
            y = torch_conv.of_nothing(inputs.x, inputs.bias, problem.out.shape)
            return delivered(y, problem, out, region)
        grad = inputs.grad if region is None else torch.where(region.flags, inputs.grad, 0)
        found = torch.zeros_like(inputs.x), torch.zeros_like(inputs.weight), bias_gradient(grad)
        return tuple(
            each if wanted else None for each, wanted in zip(found, problem.wanted, strict=True)
        )
