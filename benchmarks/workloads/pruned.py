"""Pruned layers, and a huge sparse kernel, against dense PyTorch."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import skimconv as sc
from benchmarks.case import Layout, Outputs, Trial, Work, Workload
from benchmarks.devices import place
from benchmarks.workloads.layer import FLOAT_BYTES, Layer, random
from benchmarks.workloads.masks import data_file
from benchmarks.workloads.training import with_gradients


@dataclass(frozen=True)
class PrunedLayer(Workload):
    """The peer convolves the same weight with its zeros. Converting it is not timed."""

    layer: Layer
    percent_zeros: int
    # The layer's name in `pruned/resnet50_3x3.npz`. Without one, the pattern is random.
    name: str | None = None
    backward: bool = False

    def kept(self) -> Tensor:
        if self.name is None:
            draws = random(self.layer.weight_shape, Layout.CONTIGUOUS, seed=4)
            return (draws + 1) * 50 >= self.percent_zeros
        with np.load(data_file("pruned/resnet50_3x3.npz")) as patterns:
            return place(torch.from_numpy(patterns[f"{self.percent_zeros}/{self.name}"]))

    def prepare(self, layout: Layout) -> Trial:
        x, dense, bias = self.layer.operands(layout)
        weight = sc.PrunedWeight.from_dense(dense.mul_(self.kept()))
        stride, padding = self.layer.stride, self.layer.padding
        if not self.backward:
            return Trial(
                ours=lambda _: (sc.conv(x, weight, bias, stride, padding),),
                peer=lambda _: (F.conv2d(x, dense, bias, stride, padding),),
            )
        for leaf in x, dense, weight.values:
            leaf.requires_grad_()
        upstream = random(self.layer.output_shape, layout, seed=3)

        def ours(_: None) -> Outputs:
            y = sc.conv(x, weight, bias, stride, padding)
            return with_gradients(y, (x, weight.values), upstream)

        def peer(_: None) -> Outputs:
            return with_gradients(F.conv2d(x, dense, bias, stride, padding), (x, dense), upstream)

        def expected(_: None) -> Outputs:
            y, grad_x, grad_weight = peer(None)
            return y, grad_x, grad_weight[tuple(weight.indices)]

        return Trial(ours, peer, expected)

    def work(self, drawn: None) -> Work:
        kept, dense = self.kept(), self.layer.work(backward=self.backward)
        nnz, passes = int(kept.count_nonzero()), 3 if self.backward else 1
        unread = passes * FLOAT_BYTES * (kept.numel() - nnz)
        return Work(dense.flops * nnz // kept.numel(), dense.traffic - unread)

    @property
    def memory_allowance(self) -> int:
        return self.layer.memory_allowance


@dataclass(frozen=True)
class HugeKernel(Workload):
    """A full convolution of a small input with a sparse kernel that is new on every call.

    Our time includes `from_dense`. The peer swaps the operands back, which is the cheap way round;
    its result is then ours reversed, and reversing it is not timed.
    """

    kernel: tuple[int, int]
    size: tuple[int, int]
    density: float

    def draw(self, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        values, draws = torch.rand(2, 1, 1, *self.kernel, generator=generator)
        return values * (draws < self.density)

    def prepare(self, layout: Layout) -> Trial:
        x = random((1, 1, *self.size), layout, seed=0)
        margins = [length - 1 for length in self.size]

        def ours(kernel: Tensor) -> Outputs:
            return (sc.conv(x, sc.PrunedWeight.from_dense(kernel), padding="full"),)

        def peer(kernel: Tensor) -> Outputs:
            return (F.conv2d(kernel, x, padding=margins),)

        return Trial(ours, peer, expected=lambda kernel: (peer(kernel)[0].flip(2, 3),))

    def work(self, drawn: Tensor) -> Work:
        inputs = math.prod(self.size)
        traffic = drawn.nbytes + FLOAT_BYTES * (inputs + self._outputs)
        return Work(2 * int(drawn.count_nonzero()) * inputs, traffic)

    @property
    def _outputs(self) -> int:
        return math.prod(a + b - 1 for a, b in zip(self.kernel, self.size, strict=True))

    @property
    def memory_allowance(self) -> int:
        return FLOAT_BYTES * (math.prod(self.kernel) + self._outputs)
