"""Dense layers of 1 to 3 dimensions, depthwise ones included, against PyTorch's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

import skimconv as sc
from benchmarks.case import Layout, Outputs, Trial, Work, Workload
from benchmarks.devices import current
from benchmarks.workloads.layer import Layer, random
from benchmarks.workloads.training import with_gradients

_TORCH_CONV: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


@dataclass(frozen=True)
class Dense(Workload):
    """Each layer runs on operands of its own, and the times add up."""

    layers: tuple[Layer, ...]
    backward: bool = False
    forced: bool = False  # onto our own kernels

    def prepare(self, layout: Layout) -> Trial:
        steps = [self._step(layer, layout) for layer in self.layers]
        torch_conv = _TORCH_CONV[len(self.layers[0].size)]
        backend = current().kernels if self.forced else "auto"

        def run(conv: Callable[..., Tensor]) -> Outputs:
            return tuple(output for step in steps for output in step(conv))

        def ours(_: None) -> Outputs:
            with sc.backend(backend):
                return run(sc.conv)

        return Trial(ours, peer=lambda _: run(torch_conv))

    def _step(self, layer: Layer, layout: Layout) -> Callable[[Callable[..., Tensor]], Outputs]:
        operands = layer.operands(layout, requires_grad=self.backward)
        upstream = random(layer.output_shape, layout, seed=3) if self.backward else None

        def step(conv: Callable[..., Tensor]) -> Outputs:
            y = conv(*operands, layer.stride, layer.padding, 1, layer.groups)
            return (y,) if upstream is None else with_gradients(y, operands, upstream)

        return step

    def work(self, drawn: None) -> Work:
        return sum((layer.work(backward=self.backward) for layer in self.layers), Work())

    @property
    def memory_allowance(self) -> int:
        return max(layer.memory_allowance for layer in self.layers)

    @property
    def layer_count(self) -> int:
        return len(self.layers)

    @property
    def depth(self) -> int:
        return 1
