"""The shapes of one convolution layer, its random operands and the work it needs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.case import Layout, Work
from benchmarks.devices import place

FLOAT_BYTES = 4
PAIR_BYTES = 8  # two row numbers


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Layer:
    """A convolution with a cubic kernel, padded by the largest whole number under half of it."""

    in_channels: int
    out_channels: int
    size: tuple[int, ...]
    kernel: int = 3
    stride: int = 1
    groups: int = 1
    batch: int = 1
    bias: bool = True

    @property
    def padding(self) -> int:
        return (self.kernel - 1) // 2

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, self.in_channels, *self.size)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        taps = (self.kernel,) * len(self.size)
        return (self.out_channels, self.in_channels // self.groups, *taps)

    @property
    def output_shape(self) -> tuple[int, ...]:
        size = (len(self._starts_along(length)) for length in self.size)
        return (self.batch, self.out_channels, *size)

    @property
    def flops_per_pair(self) -> int:
        """The arithmetic between one input position and one output position."""
        return 2 * self.out_channels * self.in_channels // self.groups

    @property
    def memory_allowance(self) -> int:
        """One padded copy of the input and of the weights."""
        padded = math.prod(length + 2 * self.padding for length in self.size)
        return FLOAT_BYTES * (self.batch * self.in_channels * padded + math.prod(self.weight_shape))

    def work(self, *, backward: bool) -> Work:
        """A dense pass, without products that fall in the padding, and both its gradients."""
        pairs = self.batch * math.prod(map(self._pairs_along, self.size))
        flops = pairs * self.flops_per_pair
        x, y, weight = map(math.prod, (self.input_shape, self.output_shape, self.weight_shape))
        forward = Work(flops, FLOAT_BYTES * (x + y + weight))
        # One read of the input, the weight and the upstream gradient serves both gradients.
        gradients = Work(2 * flops, FLOAT_BYTES * (2 * x + y + 2 * weight))
        return forward + gradients if backward else forward

    def _starts_along(self, length: int) -> range:
        return range(-self.padding, length + self.padding - self.kernel + 1, self.stride)

    def _pairs_along(self, length: int) -> int:
        return sum(min(at + self.kernel, length) - max(at, 0) for at in self._starts_along(length))

    def operands(self, layout: Layout, *, requires_grad: bool = False) -> Operands:
        """Scaled so that outputs are of order 1. The weight is in `layout` too, as in a model."""
        weight = random(self.weight_shape, layout, seed=1)
        weight /= math.sqrt(weight[0].numel())
        bias = random((self.out_channels,), Layout.CONTIGUOUS, seed=2) if self.bias else None
        x = random(self.input_shape, layout, seed=0)
        for operand in (x, weight) if bias is None else (x, weight, bias):
            operand.requires_grad_(requires_grad)
        return Operands(x, weight, bias)


def random(shape: tuple[int, ...], layout: Layout, seed: int) -> Tensor:
    """Uniform in (-1, 1), on the device in use."""
    generator = torch.Generator().manual_seed(seed)
    return place(layout.empty(shape).uniform_(-1, 1, generator=generator))
