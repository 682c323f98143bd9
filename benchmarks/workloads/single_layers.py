"""One layer under "auto", against PyTorch in the same layout and dtype with the dense weight."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import skimconv as sc
from benchmarks.case import Layout, Outputs, Trial, Work, Workload
from benchmarks.devices import place
from benchmarks.workloads.layer import FLOAT_BYTES, Layer, random
from benchmarks.workloads.masks import Masks
from benchmarks.workloads.pruned import HugeKernel


@dataclass(frozen=True, kw_only=True)
class SingleLayer(Workload):
    dtype: torch.dtype = torch.float32
    optimized: bool = False  # rather than called eagerly
    relu: bool = False

    @abstractmethod
    def float32_work(self) -> Work:
        """Without the products that zeros or a mask spare."""

    def work(self, drawn: Tensor | None) -> Work:
        work = self.float32_work()
        return Work(work.flops, work.traffic * self.dtype.itemsize // FLOAT_BYTES)

    def _model(self, layer: nn.Module) -> nn.Module:
        layers = [layer, nn.ReLU(inplace=True)] if self.relu else [layer]
        return nn.Sequential(*layers).requires_grad_(False).eval()

    def _activated(self, y: Tensor) -> Tensor:
        return y.relu_() if self.relu else y


@dataclass(frozen=True)
class SingleConv(SingleLayer):
    """Under a mask the peer multiplies by it, and `sc.Masked` stands in for `sc.optimize`."""

    layer: Layer
    # Runs `layer` backwards, from its output's shape to its input's.
    transposed: bool = False
    percent_zeros: int = 0
    masks: Masks | None = None
    # The peer copies a contiguous image to channels-last, and its result back.
    peer_detours: bool = False

    def draw(self, seed: int) -> Tensor | None:
        return self.masks.draw(self.layer.output_shape[2:], seed) if self.masks else None

    def prepare(self, layout: Layout) -> Trial:
        shape = self.layer.output_shape if self.transposed else self.layer.input_shape
        x, module = random(shape, layout, seed=0).to(self.dtype), self._module(layout)
        ours, theirs = self._wrapped(module) if self.optimized else self._eager(module)

        def peer(mask: Tensor | None) -> Outputs:
            if self.peer_detours:
                y = theirs(x.contiguous(memory_format=torch.channels_last)).contiguous()
            else:
                y = theirs(x)
            return (y if mask is None else y.mul_(mask),)

        return Trial(lambda mask: (ours(x, mask),), peer)

    @property
    def _settings(self) -> dict[str, int]:
        layer = self.layer
        settings = {"stride": layer.stride, "padding": layer.padding, "groups": layer.groups}
        if self.transposed:
            settings["output_padding"] = layer.stride + 2 * layer.padding - layer.kernel
        return settings

    def _module(self, layout: Layout) -> nn.Module:
        layer = self.layer
        kind = getattr(nn, f"Conv{'Transpose' if self.transposed else ''}{len(layer.size)}d")
        channels = layer.in_channels, layer.out_channels
        inputs, outputs = reversed(channels) if self.transposed else channels
        module = kind(inputs, outputs, layer.kernel, **self._settings)
        return _fill(module, layout, self.percent_zeros).to(self.dtype)

    def _wrapped(self, module: nn.Module) -> tuple[Callable[..., Tensor], nn.Module]:
        model = self._model(module)
        if self.masks:
            masked = sc.Masked(model)
            return lambda x, mask: masked(x, mask=mask), model
        fast = sc.optimize(model)
        return lambda x, _: fast(x), model

    def _eager(self, module: nn.Module) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
        name = "conv_transpose" if self.transposed else "conv"
        our_conv, torch_conv = getattr(sc, name), getattr(torch, f"{name}{len(self.layer.size)}d")
        dense, bias, settings = module.weight.detach(), module.bias.detach(), self._settings
        weight = sc.PrunedWeight.from_dense(dense) if self.percent_zeros else dense
        return (
            lambda x, mask: self._activated(our_conv(x, weight, bias, mask=mask, **settings)),
            lambda x: self._activated(torch_conv(x, dense, bias, **settings)),
        )

    def float32_work(self) -> Work:
        dense, mask = self.layer.work(backward=False), self.draw(0)
        needed = (1 - self.percent_zeros / 100) * (1 if mask is None else mask.float().mean())
        return Work(int(dense.flops * needed), dense.traffic)

    @property
    def memory_allowance(self) -> int:
        return self.layer.memory_allowance


@dataclass(frozen=True)
class SingleLinear(SingleLayer):
    """Pruned. The eager call is that of the model from `sc.convert`."""

    in_features: int
    out_features: int
    batch: int
    percent_zeros: int

    def prepare(self, layout: Layout) -> Trial:
        x = random((self.batch, self.in_features), layout, seed=0).to(self.dtype)
        linear = _fill(nn.Linear(self.in_features, self.out_features), layout, self.percent_zeros)
        model = self._model(linear.to(self.dtype))
        ours = sc.optimize(model) if self.optimized else sc.convert(model)
        return Trial(lambda _: (ours(x),), peer=lambda _: (model(x),))

    def float32_work(self) -> Work:
        kept = self.in_features * self.out_features * (100 - self.percent_zeros) // 100
        activations = self.batch * (self.in_features + self.out_features)
        return Work(2 * self.batch * kept, FLOAT_BYTES * (activations + kept))

    @property
    def memory_allowance(self) -> int:
        return FLOAT_BYTES * self.in_features * (self.batch + self.out_features)


@dataclass(frozen=True)
class SingleHugeKernel(SingleLayer):
    """One kernel of `huge`, kept for all calls.

    The peer slides the input over the kernel, which gives the same result. The other way round,
    PyTorch multiplies gigabytes of padding.
    """

    huge: HugeKernel

    def prepare(self, layout: Layout) -> Trial:
        x = random((1, 1, *self.huge.size), layout, seed=0).to(self.dtype)
        dense = place(self.huge.draw(0)).to(self.dtype)
        ours, flipped = self._ours(sc.PrunedWeight.from_dense(dense)), dense.flip(2, 3)
        margins = [length - 1 for length in self.huge.size]

        def peer(_: None) -> Outputs:
            return (self._activated(torch.conv2d(flipped, x.flip(2, 3), padding=margins)),)

        return Trial(lambda _: (ours(x),), peer)

    def _ours(self, weight: sc.PrunedWeight) -> Callable[[Tensor], Tensor]:
        if not self.optimized:
            return lambda x: self._activated(sc.conv(x, weight, padding="full"))
        layer = sc.nn.PrunedConv(1, 1, self.huge.kernel, padding="full", bias=False)
        place(layer).to(self.dtype).set_weight(weight)
        return sc.optimize(self._model(layer))

    def float32_work(self) -> Work:
        return self.huge.work(self.huge.draw(0))

    @property
    def memory_allowance(self) -> int:
        return self.huge.memory_allowance


def _fill(module: nn.Module, layout: Layout, percent_zeros: int) -> nn.Module:
    """The same values in every run. The zeros are counted out, as `convert` has thresholds."""
    weight = random(module.weight.shape, layout, seed=1)
    ranks = torch.randperm(weight.numel(), generator=torch.Generator().manual_seed(4))
    weight *= place(ranks.view(weight.shape) * 100 >= percent_zeros * weight.numel())
    # Keeps the products of order 1, so that the bias does not hide them from the check.
    weight /= math.sqrt(weight[0].numel() * (1 - percent_zeros / 100))
    module.weight = nn.Parameter(weight)
    module.bias = nn.Parameter(random(module.bias.shape, Layout.CONTIGUOUS, seed=2))
    return module
