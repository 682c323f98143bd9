"""Depthwise convolution: one input channel in each group, and any number of outputs."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.llvm import plan, tiling
from skimconv.backends.llvm.depthwise import blocking
from skimconv.backends.llvm.depthwise.blocking import Blocking, Operands
from skimconv.backends.llvm.depthwise.lanes import NARROWEST
from skimconv.backends.llvm.depthwise.sliding_kernel import TILE, depthwise, depthwise_backward
from skimconv.backends.llvm.depthwise.stencil_kernel import (
    TOGETHER,
    depthwise_stencil,
    depthwise_stencil_backward,
)
from skimconv.backends.llvm.plan import KernelPlan, Work
from skimconv.backends.torch.dense import rounded
from skimconv.core import memory
from skimconv.core.cache import lazy
from skimconv.core.layout import TensorSpec, dense_spec
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Conv, ConvGradients, ConvInputs, GradientInputs, Gradients
from skimconv.core.region import Region
from skimconv.jit.kernel import CACHE_LINE, Launch
from skimconv.jit.types import TYPE_OF

_MOST_STRIDE = 8
_STREAMED_BYTES = 10 << 20  # a smaller result is still in L3 when the next layer reads it
_MOST_PADDING = 256  # or a few lines' worth
_PLANAR_AHEAD = 128  # elements
_STENCIL_TAP_CYCLES, _SLIDING_TAP_CYCLES = 1.4, 1.1  # for each vector
_LINE_CYCLES = 100.0  # to start on a line, with each vector
_ADJACENT_CYCLES = 7.0  # to move a vector into or out of scratch
# To move an element: as it lies, by transposing squares or narrower pieces, and a lane at a time.
_STREAM_CYCLES, _SQUARE_CYCLES, _NARROW_CYCLES, _LANE_CYCLES = 0.55, 1.1, 1.8, 2.6
_PACK_CYCLES = 2.0  # for each weight
_BACKWARD_SLOWNESS = 0.9  # for each gradient
_ADDING_CYCLES = 15.0  # for each output channel's own gradient of an input
_BOX_SLOWNESS = 8  # a box around scattered pixels is seldom skipped
_CLUSTERED_SLOWNESS = 2  # in a model, whose regions have grown


def _applies(conv: Conv) -> bool:
    """Scratch holds whole stretches of lines, so taps and outputs must not lie far apart."""
    last = conv.geometry.axes[-1]
    return (
        conv.is_depthwise
        and conv.is_zero_padded
        and conv.nonzeros is None
        and last.stride <= _MOST_STRIDE
        and max(last.window, last.before) <= _MOST_PADDING + 4 * min(last.input, last.output)
    )


def _cycles(conv: Conv, machine: Machine) -> float:
    """Its lanes are channels and its tiles run along the last axis, so it needs enough of both."""
    x, out, lanes = conv.x, conv.out, machine.lanes(conv.x.dtype)
    channels, line = out.shape[1], out.shape[-1]
    vectors, products = tiling.ceil_div(channels, lanes), conv.positions * conv.geometry.taps
    starts = _LINE_CYCLES * out.elements / channels / line
    # A whole map may slide instead, but only where that is quicker still.
    if blocking.suits_stencil(Operands(x, out, out, conv.geometry, lanes, ()), is_masked=True):
        moves = _STREAM_CYCLES * lanes * (x.elements + out.elements) / channels
        return (vectors + -vectors % TOGETHER) * (_STENCIL_TAP_CYCLES * products + moves + starts)

    def moving(tensor: TensorSpec) -> float:
        whole = channels // lanes if tensor.shape[1] == channels and not tensor.is_planar else 0
        each = _LANE_CYCLES
        if tensor.strides[-1] == 1 and tensor.shape[-1] >= min(lanes, NARROWEST):
            each = _SQUARE_CYCLES if tensor.shape[-1] >= lanes else _NARROW_CYCLES
        apart = (vectors - whole) * lanes * each
        return tensor.elements / tensor.shape[1] * (whole * _ADJACENT_CYCLES + apart)

    taps = _SLIDING_TAP_CYCLES * products * (line + -line % TILE) / line
    return vectors * (taps + starts) + moving(x) + moving(out)


def _boxes_share(region: Region) -> float:
    return min(_BOX_SLOWNESS * (region.share or 0.0), (1 + (region.share or 0.0)) / 2)


def _streams(fresh: TensorSpec, machine: Machine) -> bool:
    """Whether to write it past the cache. PyTorch aligns it, and each visit must fill lines."""
    size = fresh.dtype.itemsize
    visit = TOGETHER * machine.lanes(fresh.dtype) * size
    fills_lines = visit % CACHE_LINE == 0 and fresh.shape[1] * size % visit == 0
    return fills_lines and fresh.elements * size >= _STREAMED_BYTES


def _strides(name: str, tensor: TensorSpec) -> dict[str, Any]:
    return {f"{name}_sample": tensor.strides[0], f"{name}_pixel": tensor.strides[-1]}


def _lane_tensor(name: str, tensor: TensorSpec, made: Blocking) -> dict[str, Any]:
    if tensor.is_planar:
        ahead = _PLANAR_AHEAD
    else:  # the next line
        ahead = tensor.strides[-2] if len(tensor.shape) > 3 else 16 * tensor.strides[-1]
    return {
        **_strides(name, tensor),
        f"{name}_channel": tensor.strides[1],
        f"{name}_repeat": made.arguments["channels"] // tensor.shape[1],
        f"{name}_ahead": ahead,
        f"{name}_lane_offsets": made.block_channels,
    }


class Depthwise(KernelPlan):
    name, route, reason = "depthwise", "depthwise", "one input channel in each group"

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        if problem.has_residual or not _applies(problem):
            return None
        once = _PACK_CYCLES * problem.weight.elements
        return plan.cost(problem, machine, _cycles(problem, machine), once)

    def terms(self, inputs: ConvInputs, region: Region) -> Sequence[tuple[Region, float]]:
        return [(region, _CLUSTERED_SLOWNESS)]

    def share(self, inputs: ConvInputs, region: Region) -> float:
        return _boxes_share(region)

    def _prepare(self, is_masked: bool) -> tuple[Launch, int]:
        conv, machine = self.problem, self.machine
        x, out, dtype = conv.x, conv.out, TYPE_OF[conv.x.dtype]
        operands = Operands(x, out, out, conv.geometry, machine.lanes(x.dtype), out.shape[2:])
        if blocking.suits_stencil(operands, is_masked):
            stencil, made = blocking.stencil(operands, is_masked, machine)
            if not (conv.is_into or is_masked):
                stencil = stencil._replace(streams=_streams(out, machine))
            variant = depthwise_stencil(dtype, stencil, conv.activation)
            tensors = _strides("source", x) | _strides("target", out)
        else:
            slide, made = blocking.packed(operands, is_masked, machine)
            planar = x.strides[-1] == 1, out.strides[-1] == 1
            variant = depthwise(dtype, slide, planar, conv.activation)
            tensors = _lane_tensor("source", x, made) | _lane_tensor("target", out, made)
        launch = variant.prepare(grad_weight=None, grad_bias=None, **made.arguments, **tensors)
        return launch, made.tasks

    @lazy
    def _whole(self) -> tuple[Launch, int]:
        return self._prepare(is_masked=False)

    @lazy
    def _masked(self) -> tuple[Launch, int]:
        return self._prepare(is_masked=True)

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        launch, tasks = self._whole if region is None else self._masked
        tensors = {"source": inputs.x, "target": out, "weight": inputs.weight.contiguous()}
        mask = None if region is None else region.flags
        yield launch, tasks, {**tensors, "bias": inputs.bias, "mask": mask}


class DepthwiseGradients(Plan[ConvGradients, GradientInputs, Gradients]):
    """All three in one pass. With a multiplier, each output channel first gets its own of x."""

    name, solves = "depthwise", ConvGradients

    @staticmethod
    def estimate(problem: ConvGradients, machine: Machine) -> Cost | None:
        conv = problem.conv
        if not _applies(conv):
            return None
        cycles = _cycles(conv, machine) * (_BACKWARD_SLOWNESS * sum(problem.wanted[:2]) or 1)
        if problem.wanted[0] and (multiplier := conv.out.shape[1] // conv.x.shape[1]) > 1:
            cycles += _ADDING_CYCLES * multiplier * conv.x.elements
        return plan.cost(conv, machine, cycles, 3 * _PACK_CYCLES * conv.weight.elements, 2)

    def __init__(self, problem: ConvGradients, machine: Machine) -> None:
        super().__init__(problem, machine)
        x, grad = problem.conv.x, problem.conv.out
        self._is_last = x.is_channels_last
        self._grad_x = dense_spec((*grad.shape[:2], *x.shape[2:]), self._is_last, x.dtype)
        # The outputs of one input are added outside the kernel, and must not be rounded before.
        self._is_widened = (
            x.dtype.itemsize == 2 and problem.wanted[0] and grad.shape[1] > x.shape[1]
        )
        self._launches: dict[bool, tuple[Launch, Blocking]] = {}

    def share(self, inputs: GradientInputs, region: Region) -> float:
        return _boxes_share(region)

    @lazy
    def _in_float32(self) -> "DepthwiseGradients":
        conv = self.problem.conv
        x, weight, grad = (
            dense_spec(each.shape, self._is_last, torch.float32)
            for each in (conv.x, conv.weight, conv.out)
        )
        wide = replace(conv, x=x, weight=weight, out=grad)
        return DepthwiseGradients(replace(self.problem, conv=wide), self.machine)

    def _prepare(self, is_masked: bool) -> tuple[Launch, Blocking]:
        conv, machine, (for_x, for_weight, _) = self.problem.conv, self.machine, self.problem.wanted
        grad, x, dtype, lanes = conv.out, conv.x, TYPE_OF[conv.x.dtype], machine.lanes(conv.x.dtype)
        operands = Operands(grad, self._grad_x, x, conv.geometry.adjoint(), lanes, grad.shape[2:])
        specs = {"source": grad, "target": self._grad_x, "partner": x}
        if blocking.suits_stencil(operands, is_masked):
            stencil, made = blocking.stencil(operands, is_masked, machine)
            stencil = stencil._replace(streams=_streams(self._grad_x, machine))
            variant = depthwise_stencil_backward(dtype, stencil, for_x, for_weight)
            tensors = [_strides(*named) for named in specs.items()]
            tensors.append({"others": stencil.pixels * TOGETHER * lanes})
        else:
            slide, made = blocking.packed(operands, is_masked, machine)
            variant = depthwise_backward(dtype, slide, (grad.strides[-1] == 1, x.strides[-1] == 1))
            tensors = [_lane_tensor(*named, made) for named in specs.items()]
        return variant.prepare(bias=None, **ChainMap(made.arguments, *tensors)), made

    def run(self, inputs: GradientInputs, out: Tensor | None, region: Region | None) -> Gradients:
        (grad, x, weight, _), (for_x, for_weight, for_bias) = inputs, self.problem.wanted
        if self._is_widened:
            grad, wide_x, weight = (
                memory.empty(each, each.shape, self._is_last, torch.float32).copy_(each)
                for each in (grad, x, weight)
            )
            found = self._in_float32.run(GradientInputs(grad, wide_x, weight), None, region)
            return rounded(found, x.dtype)
        if (is_masked := region is not None) not in self._launches:
            self._launches[is_masked] = self._prepare(is_masked)
        (launch, made), wide = self._launches[is_masked], memory.wide_dtype(x)
        parts = (made.parts,) if made.parts > 1 else ()
        grad_x = memory.empty(x, self._grad_x.shape, self._is_last) if for_x else None
        grad_weight = x.new_empty(parts + weight.shape, dtype=wide) if for_weight else None
        grad_bias = x.new_empty(parts + grad.shape[1:2], dtype=wide) if for_bias else None
        launch(
            made.tasks,
            source=grad,
            target=grad_x,
            partner=x,
            mask=None if region is None else region.flags,
            weight=weight.contiguous(),
            grad_weight=grad_weight,
            grad_bias=grad_bias,
        )
        if grad_x is not None and grad_x.shape != x.shape:
            grad_x = grad_x.unflatten(1, (x.shape[1], -1)).sum(2)
        if parts:
            grad_weight, grad_bias = (
                s if s is None else s.sum(0) for s in (grad_weight, grad_bias)
            )
        found = grad_x, grad_weight, grad_bias
        return found if wide == x.dtype else rounded(found, x.dtype)
