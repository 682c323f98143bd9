"""A dense layer of four or more dimensions, against the usual loop over conv3d."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

import skimconv as sc
from benchmarks.case import Layout, Trial, Work, Workload
from benchmarks.devices import place
from benchmarks.workloads.layer import Layer


@dataclass(frozen=True)
class HighRank(Workload):
    layer: Layer  # of stride 1 and one group

    def prepare(self, layout: Layout) -> Trial:
        x, weight, bias = self.layer.operands(layout)
        sliced = SlicedConv(weight, bias, layout)
        return Trial(
            ours=lambda _: (sc.conv(x, weight, bias, padding=self.layer.padding),),
            peer=lambda _: (sliced(x),),
        )

    def work(self, drawn: None) -> Work:
        return self.layer.work(backward=False)

    @property
    def memory_allowance(self) -> int:
        return self.layer.memory_allowance


class SlicedConv:
    """One conv3d per kernel slice, with the leading axes folded into its batch.

    It gets every advantage: weights are sliced beforehand, volumes that fall in the padding are
    never convolved, sums accumulate in place, and the result stays in the order that is cheapest.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, layout: Layout) -> None:
        self._bias = bias
        self._layout = layout
        self._padding = weight.shape[-1] // 2
        self._slices = {}  # by their offset from the kernel's centre
        for tap in itertools.product(*map(range, weight.shape[2:-3])):
            piece = weight.movedim((0, 1), (-5, -4))[tap]
            offset = tuple(index - self._padding for index in tap)
            self._slices[offset] = place(layout.empty(piece.shape)).copy_(piece)
        self._centre = self._slices.pop((0,) * (weight.ndim - 5))

    def __call__(self, x: Tensor) -> Tensor:
        volumes = x.movedim(1, -4)  # [N, *leading, C, depth, height, width]
        if self._layout is Layout.CONTIGUOUS:
            volumes = volumes.contiguous()
        y = self._conv3d(volumes, self._centre, self._bias)
        for offset, weight in self._slices.items():
            read = volumes[(slice(None), *(_overlap(step) for step in offset))]
            written = y[(slice(None), *(_overlap(-step) for step in offset))]
            written += self._conv3d(read, weight, None)
        return y.movedim(-4, 1)

    def _conv3d(self, volumes: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._layout is Layout.CONTIGUOUS:
            batch = volumes.flatten(0, -5)
        else:  # where folding has to copy, the copy stays channels-last
            batch = volumes.movedim(-4, -1).flatten(0, -5).movedim(-1, 1)
        y = F.conv3d(batch, weight, bias, padding=self._padding)
        return y.view(*volumes.shape[:-4], *y.shape[1:])


def _overlap(step: int) -> slice:
    """The indices of an axis that are `step` past another of its indices."""
    return slice(step, None) if step >= 0 else slice(None, step)
