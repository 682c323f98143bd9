"""A depthwise layer of a masked autoencoder, which sees only some patches of each image."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import skimconv as sc
from benchmarks.case import Layout, Outputs, Trial, Work, Workload
from benchmarks.workloads.layer import FLOAT_BYTES, PAIR_BYTES, Layer, random
from benchmarks.workloads.masks import Blocks
from benchmarks.workloads.training import with_gradients


class Visible(NamedTuple):
    mask: Tensor  # [N, 1, H, W]
    coords: Tensor


@dataclass(frozen=True)
class VisiblePatches(Workload):
    """Forward and all gradients. The peer is the dense layer, times the mask."""

    layer: Layer
    patches: Blocks  # whose side divides the image's, so every mask has as many pixels

    def draw(self, seed: int) -> Visible:
        seeds = range(seed * self.layer.batch, (seed + 1) * self.layer.batch)
        masks = torch.stack([self.patches.draw(self.layer.size, each) for each in seeds])
        return Visible(masks[:, None], masks.nonzero())

    def prepare(self, layout: Layout) -> Trial:
        layer = self.layer
        x, weight, bias = layer.operands(layout, requires_grad=True)
        upstream = random(layer.output_shape, layout, seed=3)
        count = len(self.draw(0).coords)
        features = random((count, layer.in_channels), Layout.CONTIGUOUS, seed=4).requires_grad_()
        upstream_rows = random((count, layer.out_channels), Layout.CONTIGUOUS, seed=5)

        def dense(x: Tensor) -> Tensor:
            return F.conv2d(x, weight, bias, padding=layer.padding, groups=layer.groups)

        def ours(visible: Visible) -> Outputs:
            s = sc.SparseTensor(features, visible.coords, layer.size, layer.batch)
            y = sc.conv(s, weight, bias, padding="same", groups=layer.groups, sites=s)
            return with_gradients(y.features, (features, weight, bias), upstream_rows)

        def peer(visible: Visible) -> Outputs:
            return with_gradients(dense(x) * visible.mask, (x, weight, bias), upstream)

        def expected(visible: Visible) -> Outputs:
            at = tuple(visible.coords.T)
            image = torch.zeros_like(x).movedim(1, -1).index_put(at, features).movedim(-1, 1)
            rows = dense(image).movedim(1, -1)[at]
            return with_gradients(rows, (features, weight, bias), upstream_rows)

        return Trial(ours, peer, expected)

    def _pair_count(self, visible: Visible) -> int:
        mask, window = visible.mask.float(), torch.ones(1, 1, self.layer.kernel, self.layer.kernel)
        return int((F.conv2d(mask, window, padding=self.layer.padding) * mask).sum())

    def work(self, drawn: Visible) -> Work:
        layer = self.layer
        rows = len(drawn.coords) * (3 * layer.in_channels + 2 * layer.out_channels)
        flops = 3 * self._pair_count(drawn) * layer.flops_per_pair
        return Work(flops, FLOAT_BYTES * (rows + 3 * math.prod(layer.weight_shape)))

    @property
    def memory_allowance(self) -> int:
        """Two row numbers for each pair, and one copy of the features."""
        visible = self.draw(0)
        copy = FLOAT_BYTES * len(visible.coords) * self.layer.in_channels
        return PAIR_BYTES * self._pair_count(visible) + copy
