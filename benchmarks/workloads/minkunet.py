"""MinkUNet (Choy, Gwak and Savarese, 2019) on the MinkowskiEngine drop-in, and in plain PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import skimconv as sc
import skimconv.compat.minkowski as me
from benchmarks.case import LAST, Layout, Outputs, Trial, Work, Workload
from benchmarks.devices import place
from benchmarks.workloads import gathered
from benchmarks.workloads.gathered import Rules, Window
from benchmarks.workloads.layer import FLOAT_BYTES, PAIR_BYTES
from benchmarks.workloads.scans import Scans, Voxels
from skimconv.compat.minkowski.modules.resnet_block import BasicBlock

LEVELS = 4
CHANNELS, STEM_WIDTH, CLASSES = 4, 32, 20
STEM, SAME = Window((5,) * 3, (2,) * 3), Window((3,) * 3, (1,) * 3)
HALVING = Window((2,) * 3, (0,) * 3, (2,) * 3)


def _unit(kind: type[nn.Module], *arguments: int) -> nn.Sequential:
    conv = kind(*arguments, dimension=3)
    return nn.Sequential(conv, me.MinkowskiBatchNorm(arguments[1]), me.MinkowskiReLU(inplace=True))


def _blocks(inputs: int, width: int, count: int) -> nn.Sequential:
    shortcut = None if inputs == width else _unit(me.MinkowskiConvolution, inputs, width, 1)[:2]
    later = [BasicBlock(width, width, dimension=3) for _ in range(count - 1)]
    return nn.Sequential(BasicBlock(inputs, width, downsample=shortcut, dimension=3), *later)


class MinkUNet(nn.Module):
    def __init__(self, widths: tuple[int, ...], depths: tuple[int, ...]) -> None:
        super().__init__()
        self.stem = _unit(me.MinkowskiConvolution, CHANNELS, STEM_WIDTH, 5)
        self.steps, self.blocks = nn.ModuleList(), nn.ModuleList()
        skips, inputs = [], STEM_WIDTH
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            if stage < LEVELS:
                self.steps.append(_unit(me.MinkowskiConvolution, inputs, inputs, 2, 2))
                skips.append(inputs)
            else:
                self.steps.append(_unit(me.MinkowskiConvolutionTranspose, inputs, width, 2, 2))
                inputs = width + skips.pop()
            self.blocks.append(_blocks(inputs, width, depth))
            inputs = width
        self.head = me.MinkowskiConvolution(inputs, CLASSES, 1, bias=True, dimension=3)
        for module in self.modules():
            if isinstance(module, me.MinkowskiConvolutionBase):
                me.utils.kaiming_normal_(module.kernel, nonlinearity="relu")

    def forward(self, x: me.SparseTensor) -> me.SparseTensor:
        x, skips = self.stem(x), []
        for stage, (step, blocks) in enumerate(zip(self.steps, self.blocks, strict=True)):
            if stage < LEVELS:
                skips.append(x)
                x = blocks(step(x))
            else:
                x = blocks(me.cat(step(x), skips.pop()))
        return self.head(x)


# Of features and a kernel `[taps, C, K]`.
Convolve = Callable[[Tensor, Tensor, Rules], Tensor]


def _gathered(x: Tensor, kernel: Tensor, rules: Rules) -> Tensor:
    return gathered.convolve(x, kernel.permute(2, 1, 0), rules)


def in_plain_torch(model: MinkUNet, voxels: Voxels, convolve: Convolve = _gathered) -> Tensor:
    """The same parameters. The axes of `voxels` are the reverse of those that `model` takes."""

    def normed(conv: nn.Module, norm: nn.Module, x: Tensor, rules: Rules | None) -> Tensor:
        return norm.bn(product(conv, x, rules))

    def product(conv: nn.Module, x: Tensor, rules: Rules | None) -> Tensor:
        if rules is None and convolve is _gathered:
            return x @ conv.kernel
        kernel = conv.kernel.view(-1, *conv.kernel.shape[-2:])
        return convolve(x, kernel, rules or Rules([None], len(x)))

    def residual(block: BasicBlock, x: Tensor, rules: Rules) -> Tensor:
        y = normed(block.conv1, block.norm1, x, rules).relu_()
        y = normed(block.conv2, block.norm2, y, rules)
        return y.add_(x if block.downsample is None else normed(*block.downsample, x, None)).relu_()

    windows = [STEM, SAME, *[HALVING, SAME] * LEVELS]
    stem, *rest = gathered.rules_of(voxels.coords, voxels.spatial_shape, windows)
    same, halving = rest[::2], rest[1::2]
    x, skips = normed(*model.stem[:2], voxels.features, stem).relu_(), []
    for stage, (step, blocks) in enumerate(zip(model.steps, model.blocks, strict=True)):
        if stage < LEVELS:
            skips.append(x)
            x = normed(*step[:2], x, halving[stage]).relu_()
        else:
            skip = skips.pop()
            back = Rules([pair[::-1] for pair in halving[len(skips)].pairs], len(skip))
            x = torch.cat([normed(*step[:2], x, back).relu_(), skip], 1)
        for block in blocks:
            x = residual(block, x, same[len(skips)])
    return product(model.head, x, None) + model.head.bias


@dataclass(frozen=True)
class Segmentation(Workload):
    """Inference from coordinates. The grid of `scans` must halve evenly at every level."""

    scans: Scans
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    optimized: bool = False
    layouts: tuple[Layout, ...] = field(default=LAST, kw_only=True)  # features are [n, C]

    def draw(self, seed: int) -> Voxels:
        return self.scans.draw(seed)

    def _model(self) -> MinkUNet:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return MinkUNet(self.widths, self.depths).eval().requires_grad_(False)

    def prepare(self, layout: Layout) -> Trial:
        model = place(self._model())
        network = sc.optimize(model) if self.optimized else model
        # About the middle of the grid, so that coordinates have both signs.
        centre = [size // 2 >> LEVELS << LEVELS for size in self.scans.spatial_shape]

        def ours(voxels: Voxels) -> Outputs:
            coords = (voxels.coords - voxels.coords.new_tensor([0, *centre]))[:, [0, 3, 2, 1]]
            return (network(me.SparseTensor(voxels.features, coords)).F,)

        return Trial(ours, peer=lambda voxels: (in_plain_torch(model, voxels),))

    def _layers(self, voxels: Voxels) -> list[tuple[int, torch.Size, Rules]]:
        """Each convolution's input rows, kernel shape and pairs."""
        found = []

        def noting(x: Tensor, kernel: Tensor, rules: Rules) -> Tensor:
            found.append((len(x), kernel.shape, rules))
            return x.new_zeros(rules.outputs, kernel.shape[2])

        in_plain_torch(self._model(), voxels, noting)
        return found

    def work(self, drawn: Voxels) -> Work:
        total = Work()
        for rows, (taps, inputs, outputs), rules in self._layers(drawn):
            elements = rows * inputs + rules.outputs * outputs + taps * inputs * outputs
            total += Work(2 * rules.pair_count * inputs * outputs, FLOAT_BYTES * elements)
        return total

    @functools.cached_property
    def memory_allowance(self) -> int:
        """The pairs of all maps; the skipped and a block's maps; and a copy of the weights."""
        layers = self._layers(self.draw(0))
        pairs = sum({id(rules): rules.pair_count for _, _, rules in layers}.values())
        widest = max(rows * shape[1] for rows, shape, _ in layers)
        weights = [math.prod(shape) for _, shape, _ in layers]
        copied = sum(weights) if self.optimized else max(weights)
        return PAIR_BYTES * pairs + FLOAT_BYTES * (6 * widest + copied)

    @property
    def layer_count(self) -> int:
        return 2 + len(self.depths) + 2 * sum(self.depths)
