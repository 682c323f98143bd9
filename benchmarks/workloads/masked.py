"""A masked 2-D layer against the dense one."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import skimconv as sc
from benchmarks.case import Layout, Outputs, Trial, Work, Workload
from benchmarks.workloads.layer import FLOAT_BYTES, Layer, random
from benchmarks.workloads.masks import Masks
from benchmarks.workloads.training import with_gradients


@dataclass(frozen=True)
class _Masked(Workload):
    layer: Layer  # of stride 1, batch 1 and one group
    masks: Masks

    def draw(self, seed: int) -> Tensor:
        return self.masks.draw(self.layer.size, seed)

    def work(self, drawn: Tensor) -> Work:
        """The forward pass: active outputs, and the inputs in their windows."""
        layer = self.layer
        window = torch.ones(1, 1, layer.kernel, layer.kernel)
        readers = F.conv2d(drawn[None].float(), window, padding=layer.padding).long()
        elements = (
            int(readers.count_nonzero()) * layer.in_channels
            + int(drawn.count_nonzero()) * layer.out_channels
            + math.prod(layer.weight_shape)
        )
        flops = int(readers.sum()) * layer.flops_per_pair
        return Work(flops, FLOAT_BYTES * elements + drawn.nbytes)

    @property
    def memory_allowance(self) -> int:
        return self.layer.memory_allowance


@dataclass(frozen=True)
class MaskedForward(_Masked):
    into_out: bool = False
    # Whether the peer's time includes zeroing the inactive positions.
    peer_masks: bool = False

    def prepare(self, layout: Layout) -> Trial:
        x, weight, bias = self.layer.operands(layout)
        padding = self.layer.padding
        out = random(self.layer.output_shape, layout, seed=3) if self.into_out else None

        def ours(mask: Tensor) -> Outputs:
            return (sc.conv(x, weight, bias, padding=padding, mask=mask, out=out),)

        def peer(mask: Tensor) -> Outputs:
            dense = F.conv2d(x, weight, bias, padding=padding)
            return (dense.mul_(mask) if self.peer_masks else dense,)

        def expected(mask: Tensor) -> Outputs:
            return (torch.where(mask, peer(mask)[0], 0.0 if out is None else out),)

        return Trial(ours, peer, expected, writes_in_place=self.into_out)


@dataclass(frozen=True)
class MaskedTraining(_Masked):
    """Forward and all gradients. The peer is the dense step, and spends no time on masking."""

    def prepare(self, layout: Layout) -> Trial:
        operands = self.layer.operands(layout, requires_grad=True)
        padding = self.layer.padding
        upstream = random(self.layer.output_shape, layout, seed=3)

        def step(y: Tensor) -> Outputs:
            return with_gradients(y, operands, upstream)

        return Trial(
            ours=lambda mask: step(sc.conv(*operands, padding=padding, mask=mask)),
            peer=lambda _: step(F.conv2d(*operands, padding=padding)),
            expected=lambda mask: step(F.conv2d(*operands, padding=padding) * mask),
        )

    def work(self, drawn: Tensor) -> Work:
        return super().work(drawn).with_gradients()
