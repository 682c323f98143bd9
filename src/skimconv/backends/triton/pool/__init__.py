"""Pooling of any rank, each output over its own box of inputs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.torch.pool import tables_outweigh
from skimconv.backends.triton import tiles
from skimconv.backends.triton.arguments import as_map, constant, index_type, is_planar
from skimconv.backends.triton.launch import ceil_div, kept, launch, table
from skimconv.backends.triton.pool import kernel as kernels
from skimconv.backends.triton.pool.kernel import Boxes
from skimconv.core import memory
from skimconv.core.checks import check_pooled_axes
from skimconv.core.layout import in_layout
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Pool, Pooled
from skimconv.core.region import Region
from skimconv.geometry import Pooling, Spans


def _reduce(
    kernel: Any, x: Tensor, pooling: Pooling, channels_last: bool, backward: bool, **rest: Any
) -> Tensor:
    """Over each output's window, or `backward` over each input's readers."""

    def boxes() -> kernels.Boxes:
        check_pooled_axes(pooling)
        spans = [axis.readers() if backward else axis.windows() for axis in pooling.axes]
        return as_boxes(spans, x.shape[2:], x.device)

    known = kept((pooling.axes, backward), x.device, boxes)
    out, channels = memory.empty(x, (*x.shape[:2], *known.targets), channels_last), x.shape[1]
    positions, tile = out.numel() // channels, tiles.patch(is_planar(x))
    launch(
        kernel,
        ceil_div(positions, tile.positions) * ceil_div(channels, tile.channels),
        x.device,
        x=as_map(x, channels),
        out=as_map(out, channels),
        boxes=known,
        positions=positions,
        channels=channels,
        INDEX=index_type(x, out, known.cells),
        POSITIONS=tile.positions,
        CHANNELS=tile.channels,
        **rest,
    )
    return out


class PoolBoxes(Plan[Pool, Pooled, Pooled]):
    name, solves, skips = "pool_boxes", Pool, False
    route, reason = "pool", "always the whole map"

    @staticmethod
    def estimate(problem: Pool, machine: Machine) -> Cost | None:
        return None if tables_outweigh(problem) else Cost.flat(0.5)

    def run(self, inputs: Pooled, out: Tensor | None, region: Region | None) -> Pooled:
        (x, indices), problem = inputs, self.problem
        settings = x, problem.pooling, problem.channels_last, problem.backward
        if problem.average:
            return _average(*settings), None
        if indices is not None:  # one outside its window is ignored
            winners = as_map(in_layout(indices, problem.channels_last), x.shape[1])
            return _reduce(kernels.max_pool_gradient, *settings, indices=winners), None
        if problem.gives_indices:
            indices = memory.empty(x, problem.shape, problem.channels_last, torch.int64)
        return _reduce(kernels.max_pool, *settings, indices=indices), indices


def _average(x: Tensor, pooling: Pooling, channels_last: bool, backward: bool) -> Tensor:
    def divisors() -> tuple[Tensor, ...]:
        check_pooled_axes(pooling)
        found = [axis.divisors() for axis in pooling.axes]
        if pooling.divisor is not None:
            found = [
                np.full_like(each, 1 if n else pooling.divisor) for n, each in enumerate(found)
            ]
        return tuple(table(each, x.device) for each in found)

    known = kept(("divisors", pooling), x.device, divisors)
    return _reduce(
        kernels.avg_pool, x, pooling, channels_last, backward, divisors=known, SPREADS=backward
    )


def as_boxes(spans: Sequence[Spans], sources: Sequence[int], device: torch.device) -> Boxes:
    longest = tuple(max(int(axis.count.max()), 1) for axis in spans)
    return Boxes(
        targets=tuple(len(axis.first) for axis in spans),
        sources=tuple(sources),
        spans=tuple(table(np.stack([axis.first, axis.count], 1), device) for axis in spans),
        steps=tuple(axis.step for axis in spans),
        longest=longest,
        cells=math.prod(longest),
        RANK=constant(len(spans)),
    )
