"""Launches the pooling kernels. Operands are [N, C, *spatial] and not empty."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.torch.limits import check_pooled_axes
from skimconv.backends.triton import tables, tiles
from skimconv.backends.triton.arguments import as_map, constant, index_type, is_planar
from skimconv.backends.triton.launch import ceil_div, launch
from skimconv.backends.triton.pool import kernel as kernels
from skimconv.backends.triton.pool.kernel import Boxes
from skimconv.backends.triton.tables import table
from skimconv.core import memory
from skimconv.core.layout import in_layout
from skimconv.geometry import Pooling, Spans


def _fresh(
    x: Tensor, spatial: tuple[int, ...], channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    return memory.empty(x, (*x.shape[:2], *spatial), channels_last, dtype)


def _reduce(
    kernel: Any, x: Tensor, pooling: Pooling, channels_last: bool, backward: bool, **rest: Any
) -> Tensor:
    """Over each output's window, or `backward` over each input's readers."""

    def boxes() -> kernels.Boxes:
        check_pooled_axes(pooling)
        spans = [axis.readers() if backward else axis.windows() for axis in pooling.axes]
        return as_boxes(spans, x.shape[2:], x.device)

    known = tables.kept((pooling.axes, backward), x.device, boxes)
    out, channels = _fresh(x, known.targets, channels_last), x.shape[1]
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


def max_pool(
    x: Tensor, pooling: Pooling, channels_last: bool, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    """A window that lies wholly in the padding gives -inf, and the index -1."""
    indices = _fresh(x, pooling.output_shape, channels_last, torch.int64) if with_indices else None
    return _reduce(kernels.max_pool, x, pooling, channels_last, False, indices=indices), indices


def max_pool_gradient(
    grad: Tensor, indices: Tensor, pooling: Pooling, channels_last: bool
) -> Tensor:
    """An index outside its window is ignored."""
    winners = as_map(in_layout(indices, channels_last), grad.shape[1])
    return _reduce(kernels.max_pool_gradient, grad, pooling, channels_last, True, indices=winners)


def _average(x: Tensor, pooling: Pooling, channels_last: bool, backward: bool) -> Tensor:
    def divisors() -> tuple[Tensor, ...]:
        check_pooled_axes(pooling)
        found = [axis.divisors() for axis in pooling.axes]
        if pooling.divisor is not None:
            found = [
                np.full_like(each, 1 if n else pooling.divisor) for n, each in enumerate(found)
            ]
        return tuple(tables.table(each, x.device) for each in found)

    known = tables.kept(("divisors", pooling), x.device, divisors)
    return _reduce(
        kernels.avg_pool, x, pooling, channels_last, backward, divisors=known, SPREADS=backward
    )


def avg_pool(x: Tensor, pooling: Pooling, channels_last: bool) -> Tensor:
    return _average(x, pooling, channels_last, backward=False)


def avg_pool_gradient(grad: Tensor, pooling: Pooling, channels_last: bool) -> Tensor:
    return _average(grad, pooling, channels_last, backward=True)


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
