"""Networks on LiDAR scans. Each call starts from coordinates, so building the maps is timed."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import skimconv as sc
from benchmarks.case import LAST, Layout, Outputs, Trial, UnavailableError, Work, Workload
from benchmarks.devices import current, place
from benchmarks.workloads import gathered
from benchmarks.workloads.gathered import Rules, Window
from benchmarks.workloads.layer import FLOAT_BYTES, PAIR_BYTES, random
from benchmarks.workloads.scans import Scans, Voxels
from benchmarks.workloads.training import with_gradients

Activation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Stage:
    """A convolution without bias, then batch norm and ReLU."""

    in_channels: int
    out_channels: int
    window: Window

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.out_channels, self.in_channels, *self.window.kernel)


class Network(nn.Module):
    """One set of parameters, and three ways to run them."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        super().__init__()
        self.stages = stages
        self.weights = nn.ParameterList(
            # About a third of the taps meet a site, which this scale makes up for.
            random(s.weight_shape, Layout.CONTIGUOUS, seed)
            * 4
            / math.prod(s.weight_shape[1:]) ** 0.5
            for seed, s in enumerate(stages)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(s.out_channels, 1e-3, 0.01) for s in stages)
        place(self)

    def _layers(self) -> Iterator[tuple[Stage, Tensor, nn.Module]]:
        return zip(self.stages, self.weights, self.norms, strict=True)

    def ours(self, voxels: Voxels, activation: Activation = torch.relu_) -> Tensor:
        x = sc.SparseTensor(*voxels)
        for stage, weight, norm in self._layers():
            stride, padding = stage.window.stride, stage.window.padding
            x = sc.conv(x, weight, None, stride or 1, padding, sites=None if stride else x)
            x = x.with_features(activation(norm(x.features)))
        return x.features

    def forward(self, voxels: Voxels) -> Tensor:
        return self.ours(voxels)

    def plain(self, voxels: Voxels, activation: Activation = torch.relu_) -> Tensor:
        x, all_rules = voxels.features, rules_of(self.stages, voxels)
        for (_, weight, norm), rules in zip(self._layers(), all_rules, strict=True):
            x = activation(norm(gathered.convolve(x, weight, rules)))
        return x

    def in_spconv(self, spconv: ModuleType) -> nn.Module:
        layers, level = [], 0
        for stage, weight, norm in self._layers():
            window, channels = stage.window, (stage.in_channels, stage.out_channels)
            level += window.stride is not None
            if window.stride:
                geometry = window.kernel, window.stride, window.padding
                conv = spconv.SparseConv3d(*channels, *geometry, bias=False)
            else:
                conv = spconv.SubMConv3d(
                    *channels, window.kernel, bias=False, indice_key=f"{level}"
                )
            conv.weight.data.copy_(weight.movedim(1, -1))
            layers += [conv, norm, nn.ReLU(inplace=True)]
        return spconv.SparseSequential(*layers).train(self.training)


def rules_of(stages: Sequence[Stage], voxels: Voxels) -> list[Rules]:
    return gathered.rules_of(voxels.coords, voxels.spatial_shape, [s.window for s in stages])


@dataclass(frozen=True)
class _OnScans(Workload):
    stages: tuple[Stage, ...]
    scans: Scans
    layouts: tuple[Layout, ...] = field(default=LAST, kw_only=True)  # features are [n, C]

    def draw(self, seed: int) -> Any:
        return self.scans.draw(seed)

    def _for_inference(self) -> Network:
        return Network(self.stages).eval().requires_grad_(False)

    def work(self, drawn: Voxels) -> Work:
        """Of the forward pass through the convolutions."""
        total, inputs = Work(), len(drawn.coords)
        for stage, rules in zip(self.stages, rules_of(self.stages, drawn), strict=True):
            elements = inputs * stage.in_channels + rules.outputs * stage.out_channels
            flops = 2 * rules.pair_count * stage.in_channels * stage.out_channels
            total += Work(flops, FLOAT_BYTES * (elements + math.prod(stage.weight_shape)))
            inputs = rules.outputs
        return total

    @functools.cached_property
    def _bytes(self) -> tuple[list[int], int]:
        """Of each layer's output, and of all layers' pairs."""
        all_rules = rules_of(self.stages, self.scans.draw(0))
        layers = zip(self.stages, all_rules, strict=True)
        outputs = [FLOAT_BYTES * rules.outputs * stage.out_channels for stage, rules in layers]
        return outputs, PAIR_BYTES * sum(rules.pair_count for rules in all_rules)

    @property
    def layer_count(self) -> int:
        return len(self.stages)


@dataclass(frozen=True)
class Inference(_OnScans):
    """The peer is spconv's CPU build, or `gathered` on a GPU."""

    optimized: bool = False

    def prepare(self, layout: Layout) -> Trial:
        network = self._for_inference()
        model = sc.optimize(network) if self.optimized else network

        def ours(voxels: Voxels) -> Outputs:
            return (model(voxels),)

        if not current().is_cpu:
            return Trial(ours, peer=lambda voxels: (network.plain(voxels),))
        spconv = _import_spconv()
        theirs = network.in_spconv(spconv).requires_grad_(False)

        def expected(voxels: Voxels) -> Outputs:
            with _one_thread():  # on more, spconv's threads race and its values are wrong
                y = theirs(spconv.SparseConvTensor(*voxels))
            return (y.features[gathered.keys_of(y.indices, y.spatial_shape).argsort()],)

        return Trial(
            ours,
            peer=lambda voxels: (theirs(spconv.SparseConvTensor(*voxels)).features,),
            expected=expected,
        )

    @property
    def memory_allowance(self) -> int:
        """The pairs, and a layer's input, output and normalised output."""
        outputs, pairs = self._bytes
        return pairs + 3 * max(outputs)


@dataclass(frozen=True)
class Training(_OnScans):
    """Forward, and the gradient of every parameter. The peer is `gathered`."""

    def prepare(self, layout: Layout) -> Trial:
        network = Network(self.stages)
        upstream = random((1 << 20,), Layout.CONTIGUOUS, seed=3)

        def step(y: Tensor) -> Outputs:
            repeated = upstream.repeat(math.ceil(y.numel() / len(upstream)))
            return with_gradients(y, network.parameters(), repeated[: y.numel()].view_as(y))

        def expected(voxels: Voxels) -> Outputs:
            # Rounding flips a few ReLUs, and each flip shows in the gradients. So that all of them
            # can be compared, the peer's ReLUs open where ours did.
            gates = []

            def recording(x: Tensor) -> Tensor:
                gates.append(x > 0)
                return x.relu()

            network.ours(voxels, recording)
            return step(network.plain(voxels, lambda x: x * gates.pop(0)))

        return Trial(
            ours=lambda voxels: step(network.ours(voxels)),
            peer=lambda voxels: step(network.plain(voxels)),
            expected=expected,
        )

    def work(self, drawn: Voxels) -> Work:
        return super().work(drawn).with_gradients()

    @property
    def memory_allowance(self) -> int:
        """The pairs in both directions, two saved maps for each layer, and two gradients."""
        outputs, pairs = self._bytes
        return 2 * (pairs + sum(outputs) + max(outputs))


@dataclass(frozen=True)
class Scaling(_OnScans):
    """Inference on all the scans in one call. The peer is ours too, on one scan at a time."""

    # How many times the time and memory of one scan all of them may take.
    most_growth: float

    def draw(self, seed: int) -> tuple[Voxels, list[Voxels]]:
        batch = self.scans.draw(seed)
        return batch, [batch.sample(index) for index in range(batch.batch_size)]

    def prepare(self, layout: Layout) -> Trial:
        network = self._for_inference()

        def peer(drawn: tuple[Voxels, list[Voxels]]) -> Outputs:
            return tuple(map(network.ours, drawn[1]))

        return Trial(
            ours=lambda drawn: (network.ours(drawn[0]),),
            peer=peer,
            expected=lambda drawn: (torch.cat(peer(drawn)),),
        )

    def work(self, drawn: tuple[Voxels, list[Voxels]]) -> Work:
        return super().work(drawn[0])

    @functools.cached_property
    def memory_allowance(self) -> int:
        """A multiple of the peak that is measured on the first scan alone."""
        network = self._for_inference()
        voxels = place(replace(self.scans, names=self.scans.names[:1]).draw(0))
        network.ours(voxels)  # compiling is not the call's memory
        peak = current().watch_memory()
        return int(self.most_growth * peak.beyond([network.ours(voxels)])) if peak else 0


def submanifold_stages(widths: Sequence[int], rank: int) -> tuple[Stage, ...]:
    window = Window((3,) * rank, (1,) * rank)
    return tuple(Stage(*channels, window) for channels in itertools.pairwise(widths))


def _import_spconv() -> ModuleType:
    try:
        import spconv.pytorch
    except ImportError as error:
        raise UnavailableError("needs its peer, spconv, from the bench extra") from error
    return spconv.pytorch


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
