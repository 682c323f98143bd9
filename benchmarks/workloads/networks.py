"""Networks for inference, in plain PyTorch, with random weights and activations of order 1."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

import skimconv as sc
from benchmarks.devices import place
from benchmarks.workloads.masks import data_file

CLASSES = 1000


@dataclass(frozen=True)
class Model:
    """A network and the shape of its input."""

    architecture: Callable[[int], nn.Module]  # from the number of input channels
    input_shape: tuple[int, int, int, int]
    # A file of boolean patterns, keyed by the names of the modules that they prune.
    patterns: str | None = None
    pruned_runs: float = 0  # the share of each layer's runs of four input channels

    def build(self) -> nn.Module:
        """The same weights every time."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            network = self.architecture(self.input_shape[1]).requires_grad_(False)
            _initialise(network)
            if self.patterns:
                with np.load(data_file(self.patterns)) as patterns:
                    for name, kept in patterns.items():
                        network.get_submodule(name).weight.mul_(torch.from_numpy(kept))
            for layer in network.modules():
                if self.pruned_runs and isinstance(layer, (nn.Conv2d, nn.Linear)):
                    prune.remove(sc.nn.prune_blocks(layer, self.pruned_runs), "weight")
            side = min(*self.input_shape[2:], 224)
            network(torch.rand(2, self.input_shape[1], side, side) * 2 - 1)  # sets the statistics
        return place(network.eval())


def _initialise(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_uniform_(module.weight)
        elif isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.uniform_(0.5, 1)
            module.bias.uniform_(-0.2, 0.4)


def five_layers(channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([channels, *[32] * 5]):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.LeakyReLU(0.1, inplace=True)]
    return nn.Sequential(*layers)


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def residual_units(channels: int) -> nn.Module:
    """Two pre-activation bottlenecks (He et al., 2016)."""

    def layer(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
        return [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), _conv(inputs, outputs, kernel)]

    def unit(narrow: int) -> nn.Module:
        down, up = layer(channels, narrow, 1), layer(narrow, channels, 1)
        return _Residual(*down, *layer(narrow, narrow, 3), *up)

    return nn.Sequential(unit(channels // 4), unit(channels // 4))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = 4 * width
        self.conv1, self.bn1 = _conv(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if inputs != outputs:
            projection = _conv(inputs, outputs, 1, stride)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


def resnet_50(channels: int) -> nn.Module:
    """He et al., 2015, with the stride on the 3 x 3 layers and torchvision's module names."""
    modules: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=_conv(channels, 64, 7, 2),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    inputs = 64
    for stage, (width, depth) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], start=1):
        first = _Bottleneck(inputs, width, stride=1 if stage == 1 else 2)
        inputs = 4 * width
        others = [_Bottleneck(inputs, width, stride=1) for _ in range(depth - 1)]
        modules[f"layer{stage}"] = nn.Sequential(first, *others)
    modules.update(
        avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(inputs, CLASSES)
    )
    return nn.Sequential(modules)


def mobilenet_v2(channels: int) -> nn.Module:
    """Sandler et al., 2018."""

    def activated(conv: nn.Conv2d) -> list[nn.Module]:
        return [conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU6(inplace=True)]

    def block(inputs: int, wide: int, outputs: int, stride: int) -> nn.Module:
        layers = [] if wide == inputs else activated(_conv(inputs, wide, 1))
        layers += activated(_conv(wide, wide, 3, stride, groups=wide))
        layers += [_conv(wide, outputs, 1), nn.BatchNorm2d(outputs)]
        return (_Residual if inputs == outputs else nn.Sequential)(*layers)

    layers, inputs = [*activated(_conv(channels, 32, 3, 2)), block(32, 32, 16, 1)], 16
    stages = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for outputs, depth, first_stride in stages:
        for stride in [first_stride, *[1] * (depth - 1)]:
            layers.append(block(inputs, 6 * inputs, outputs, stride))
            inputs = outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(1280, CLASSES)
    return nn.Sequential(*layers, *activated(_conv(inputs, 1280, 1)), *head)
