"""A whole model's training step after `sc.convert`, against the same model before."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import skimconv as sc
from benchmarks.case import Call, Layout, Outputs, Trial, Work, Workload
from benchmarks.devices import place
from benchmarks.workloads.layer import FLOAT_BYTES, Layer, random


@dataclass(frozen=True)
class ConvertedTraining(Workload):
    """Forward, cross-entropy, backward and an SGD update. `build` ends in a linear classifier."""

    build: Callable[[], nn.Sequential]
    batch: int
    side: int = 224

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, 3, self.side, self.side)

    def prepare(self, layout: Layout) -> Trial:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = place(self.build())
        if layout is Layout.CHANNELS_LAST:
            model.to(memory_format=torch.channels_last)
        x = random(self.input_shape, layout, seed=0)
        return Trial(_step(sc.convert(model), x), peer=_step(model, x))

    def _calls(self) -> list[tuple[nn.Module, Tensor, Tensor]]:
        """Each module that has parameters, with an input and an output that hold no data."""
        calls = []
        with torch.device("meta"):
            model = self.build()
            for module in model.modules():
                if list(module.parameters(recurse=False)):
                    module.register_forward_hook(lambda m, x, y: calls.append((m, x[0], y)))
            model(torch.empty(self.input_shape))
        return calls

    def work(self, drawn: None) -> Work:
        """Of the convolutions and linear layers alone."""
        layers = [_as_layer(*call) for call in self._calls()]
        return sum((layer.work(backward=True) for layer in layers if layer), Work())

    @property
    def memory_allowance(self) -> int:
        """What a backward pass may keep of each module: input, output and gradients."""
        kept = [(x, y, *module.parameters(recurse=False)) for module, x, y in self._calls()]
        return FLOAT_BYTES * sum(tensor.numel() for tensors in kept for tensor in tensors)

    @property
    def layer_count(self) -> int:
        return sum(getattr(module, "groups", 1) > 1 for module, _, _ in self._calls())


def _step(model: nn.Sequential, x: Tensor) -> Call:
    optimizer, labels = torch.optim.SGD(model.parameters(), lr=1e-3), place(torch.arange(len(x)))

    def step(_: None) -> Outputs:
        optimizer.zero_grad()
        logits = model(x)
        F.cross_entropy(logits, labels).backward()
        optimizer.step()
        # Rounding flips a few ReLUs, so deeper gradients cannot be compared element by element.
        return logits.detach(), model[-1].bias.grad

    return step


def _as_layer(module: nn.Module, x: Tensor, y: Tensor) -> Layer | None:
    if isinstance(module, nn.Linear):
        return Layer(module.in_features, module.out_features, tuple(x.shape[:-1]), 1)
    if not isinstance(module, nn.Conv2d):
        return None
    batch, inputs, *size = x.shape
    kernel, stride = module.kernel_size[0], module.stride[0]
    if kernel == stride:  # one product of matrices, over patches
        return Layer(inputs * kernel**2, y.shape[1], tuple(y.shape[2:]), 1, batch=batch)
    return Layer(inputs, y.shape[1], tuple(size), kernel, stride, module.groups, batch)
