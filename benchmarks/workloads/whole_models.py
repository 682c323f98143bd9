"""`sc.optimize`, `sc.Masked` and `sc.Stream`, against the best runtime on the dense model."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import skimconv as sc
from benchmarks.case import Call, Layout, Outputs, Trial, Work, Workload
from benchmarks.devices import place
from benchmarks.workloads.clips import Clip, back_and_forth, held_frames
from benchmarks.workloads.layer import FLOAT_BYTES, random
from benchmarks.workloads.masks import Masks
from benchmarks.workloads.networks import Model
from benchmarks.workloads.runtimes import best_peer, let_workers_sleep

# A clip is played in this many calls: one for the check, and one for each of the fewest rounds.
CALLS_PER_CLIP = 6


class _Layer(NamedTuple):
    """A convolution or a linear layer of a model."""

    weights: int  # that are not zero
    kernel: int
    output_shape: tuple[int, ...]

    @property
    def positions(self) -> int:
        return math.prod(self.output_shape) // self.output_shape[1]


@functools.cache
def _layers(model: Model) -> list[_Layer]:
    network, layers = model.build(), []

    def record(weights: int, module: nn.Module, _: object, y: Tensor) -> None:
        layers.append(_Layer(weights, getattr(module, "kernel_size", (1,))[0], tuple(y.shape)))

    for module in network.modules():
        if isinstance(module, (nn.Conv2d, nn.Linear)):
            module.register_forward_hook(
                functools.partial(record, int(module.weight.count_nonzero()))
            )
    network.to("meta")(torch.empty(model.input_shape, device="meta"))
    return layers


def _grown(mask: Tensor, layer: _Layer) -> Tensor:
    return F.max_pool2d(mask.float(), layer.kernel, 1, layer.kernel // 2)


@dataclass(frozen=True)
class _WholeModel(Workload):
    model: Model

    def draw(self, seed: int) -> Any:
        let_workers_sleep()  # the peer's turn is next

    def _trial(self, ours: Call, expected: Callable[[Any], Tensor], *, into_out: bool) -> Trial:
        def after_choosing_the_peer(drawn: Any) -> Outputs:
            # Here the choice is neither timed nor made in the probes, which run only our side.
            best_peer(self.model)
            return (expected(drawn),)

        return Trial(ours, self._peer, after_choosing_the_peer, writes_in_place=into_out)

    def _peer(self, drawn: Any) -> Outputs:
        return best_peer(self.model)()

    def _work(self, positions: Iterable[int], inputs: int, outputs: int) -> Work:
        """From the positions that each layer computes, and the elements read and written."""
        weights = [layer.weights for layer in _layers(self.model)]
        flops = sum(2 * count * each for count, each in zip(positions, weights, strict=True))
        return Work(flops, FLOAT_BYTES * (inputs + outputs + sum(weights)))

    @property
    def _output_shape(self) -> tuple[int, ...]:
        return _layers(self.model)[-1].output_shape

    @property
    def memory_allowance(self) -> int:
        """One copy of each activation, and of each weight with its index."""
        kept = sum(math.prod(each.output_shape) + 2 * each.weights for each in _layers(self.model))
        return FLOAT_BYTES * (math.prod(self.model.input_shape) + kept)

    @property
    def layer_count(self) -> int:
        return len(_layers(self.model))


@dataclass(frozen=True)
class Optimized(_WholeModel):
    def prepare(self, layout: Layout) -> Trial:
        network, x = self.model.build(), random(self.model.input_shape, layout, seed=0)
        fast = sc.optimize(network)
        return self._trial(lambda _: (fast(x),), lambda _: network(x), into_out=False)

    def work(self, drawn: None) -> Work:
        positions = [layer.positions for layer in _layers(self.model)]
        return self._work(positions, *map(math.prod, (self.model.input_shape, self._output_shape)))


@dataclass(frozen=True)
class MaskedModel(_WholeModel):
    """A chain of layers of stride 1, into `out`. The peer spends no time on masking."""

    masks: Masks

    def draw(self, seed: int) -> Tensor:
        mask = self.masks.draw(self.model.input_shape[2:], seed)
        super().draw(seed)
        return mask

    def prepare(self, layout: Layout) -> Trial:
        network, x = self.model.build(), random(self.model.input_shape, layout, seed=0)
        part, out = sc.Masked(network), random(self._output_shape, layout, seed=3)
        return self._trial(
            ours=lambda mask: (part(x, mask=mask, out=out),),
            expected=lambda mask: torch.where(mask, network(x), out),
            into_out=True,
        )

    def work(self, drawn: Tensor) -> Work:
        """Each layer computes what the next one reads."""
        needed = itertools.accumulate(reversed(_layers(self.model)), _grown, initial=drawn[None])
        inputs, *positions = reversed([int(mask.count_nonzero()) for mask in needed])
        channels = self.model.input_shape[1], self._output_shape[1]
        return self._work(positions, inputs * channels[0], positions[-1] * channels[1])


@dataclass(frozen=True)
class Streamed(_WholeModel):
    """A chain of layers of stride 1, into `out`. Each call is the clip's next few frames.

    The peer, whose time does not depend on the picture, runs as many times on one frame.
    """

    clip: Clip
    threshold: float

    @property
    def _frames_per_call(self) -> int:
        return self.clip.length // CALLS_PER_CLIP

    def prepare(self, layout: Layout) -> Trial:
        network, frames = self.model.build(), place(self.clip.frames(self.model.input_shape[2:]))
        video = sc.Stream(network, threshold=self.threshold)
        out = random(self._output_shape, layout, seed=3)
        playing, played = back_and_forth(place(layout.empty(frames.shape)).copy_(frames)), 0

        def ours(_: None) -> Outputs:
            nonlocal played
            for frame in itertools.islice(playing, self._frames_per_call):
                video(frame, out=out)
                played += 1
            return (out,)

        def expected(_: None) -> Tensor:
            states = held_frames(back_and_forth(frames), self.threshold)
            held, _ = next(itertools.islice(states, played + self._frames_per_call - 1, None))
            return network(held)

        return self._trial(ours, expected, into_out=True)

    def _peer(self, drawn: None) -> Outputs:
        for _ in range(self._frames_per_call - 1):
            super()._peer(drawn)
        return super()._peer(drawn)

    def work(self, drawn: None) -> Work:
        """The mean over the timed calls. Each layer computes what the last one's changes reach."""
        frames, counts = self.clip.frames(self.model.input_shape[2:]).split(1), []
        states = held_frames(frames, self.threshold)
        for _, changed in itertools.islice(states, self._frames_per_call, None):
            reached = itertools.accumulate(_layers(self.model), _grown, initial=changed)
            counts.append([int(mask.count_nonzero()) for mask in reached])
        _, *positions = (torch.tensor(counts).sum(0) // (CALLS_PER_CLIP - 1)).tolist()
        inputs = self._frames_per_call * math.prod(self.model.input_shape)
        return self._work(positions, inputs, positions[-1] * self._output_shape[1])
