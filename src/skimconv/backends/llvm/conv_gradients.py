"""Launches the kernels for a convolution's gradients. Padding is zeros and nothing is empty."""

import itertools
from array import array

import torch
from torch import Tensor

from skimconv.backends.llvm import conv, plan
from skimconv.backends.llvm.jit import threads
from skimconv.backends.llvm.jit.types import TYPE_OF
from skimconv.backends.llvm.kernels.pair_walk import pair_walk
from skimconv.backends.llvm.kernels.taps import LINE
from skimconv.backends.llvm.kernels.weight_gradient import weight_gradient
from skimconv.backends.llvm.rows import ActiveRows, rows_of
from skimconv.geometry import Geometry, Walk
from skimconv.operands import allocate
from skimconv.operands.layout import is_channels_last, strides_of


def for_input(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, active: ActiveRows | None
) -> Tensor:
    """The gradient of `x`, in its layout."""
    channels_last = is_channels_last(x)
    if active is not None and plan.repays_pair_walk(active.share, channels_last):
        grad_x = allocate.zeros(x, x.shape, channels_last, allocate.wide_dtype(x))
        for walk in geometry.walks():
            _walk_pairs(grad, weight, geometry, walk, active, grad_x)
        return grad_x.to(x.dtype)
    if active is not None and active.share < 1:
        grad = torch.where(active.flags, grad, 0)
    grad_x = allocate.empty(x, x.shape, channels_last)
    conv.conv(grad, weight, None, geometry.adjoint(), None, grad_x)
    return grad_x


def _walk_pairs(
    grad: Tensor, weight: Tensor, geometry: Geometry, walk: Walk, active: ActiveRows, grad_x: Tensor
) -> None:
    rows, row_count = rows_of(walk, len(grad), active)
    if row_count == 0 or walk.taps == 0:
        return
    inputs = grad.shape[1] // geometry.groups
    tile, width, panels = conv.tiling(grad, grad_x.shape[1], geometry.groups)
    panel_size = walk.taps * inputs * width
    split = plan.split(row_count, tile.rows, panels, panel_size, grad_x.itemsize, threads.count())
    bands = _bands(walk, torch.arange(row_count) if rows is None else rows, split, grad_x)
    pair_walk(TYPE_OF[grad.dtype], tile).launch(
        split.slabs * len(bands),
        grad=conv.rows_view(grad, walk, geometry),
        weight=weight,
        x=grad_x,
        grad_channel=grad.stride(1),
        x_channel=grad_x.stride(1),
        rows=rows,
        bands=array("q", itertools.chain(*bands)),
        band_count=len(bands),
        panel_count=panels,
        slab_panels=split.slab_panels,
        slab=split.slab_panels * panel_size,
        held=tile.rows * inputs,
        **conv.table_arguments(walk, grad_x, grad, block_tiles=2),
        **conv.panel_arguments(walk, weight, geometry.groups, not geometry.transposed),
    )


def _bands(walk: Walk, rows: Tensor, split: plan.Split, grad_x: Tensor) -> list[tuple[int, ...]]:
    """Cut `grad_x` across its batch and first axis where a chunk of rows begins.

    A band is the range of listed rows that can reach it, and its range of byte offsets.
    """
    leg = walk.legs[0]
    lines, line_rows = len(leg.rows), walk.rows // len(leg.rows)
    nearest, farthest = sorted([leg.origin, leg.origin + (len(leg.taps) - 1) * leg.reach])
    cuts = {(0, 0), (len(grad_x), 0)}
    for row in rows[split.chunk_rows :: split.chunk_rows].tolist():
        sample, line = divmod(row // line_rows, lines)
        cuts.add((sample, min(max(line * leg.step + nearest, 0), leg.size - 1)))

    def first_row_reaching(sample: int, coordinate: int, shift: int) -> int:
        line = min(max(plan.ceil_div(coordinate - shift, leg.step), 0), lines)
        return (sample * lines + line) * line_rows

    ordered = sorted(cuts)
    bounds = [[first_row_reaching(*cut, shift) for cut in ordered] for shift in (farthest, nearest)]
    starts, stops = torch.searchsorted(rows, rows.new_tensor(bounds)).tolist()
    offsets = [
        (n * grad_x.stride(0) + at * grad_x.stride(2)) * grad_x.itemsize for n, at in ordered
    ]
    return list(zip(starts, stops[1:], offsets, offsets[1:], strict=False))


def for_parameters(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, active: ActiveRows | None
) -> tuple[Tensor, Tensor]:
    """The gradients of `weight`, in its layout, and of the bias."""
    dtype, groups, walks = TYPE_OF[x.dtype], geometry.groups, geometry.walks()
    x = conv.staged(x, grad, geometry, active)
    inputs, wide = x.shape[1] // groups, allocate.wide_dtype(x)
    tile, width, panels = conv.tiling(x, grad.shape[1], groups)
    variant = weight_gradient(dtype, tile, inputs % tile.rows, conv.is_planar(x))
    total_rows = grad[:, 0].numel() if active is None else active.count
    largest = (1 + max(walk.taps for walk in walks) * inputs) * width
    slab_panels, parts = plan.split_reduction(
        total_rows // len(walks), panels, largest, dtype.widened.size, threads.count()
    )
    strides = [weight.numel(), *strides_of(weight.shape, is_channels_last(weight))]
    grad_weight = x.new_empty_strided((parts, *weight.shape), strides, dtype=wide)
    if geometry.transposed:
        grad_weight.zero_()  # a tap may belong to a phase that has no output
    grad_bias = x.new_empty((len(walks), parts, grad.shape[1]), dtype=wide)
    for walk, walk_bias in zip(walks, grad_bias, strict=True):
        rows, row_count = rows_of(walk, len(x), active)
        block_tiles = plan.reduction_block_tiles(walk.taps)
        variant.launch(
            plan.ceil_div(panels, slab_panels) * parts,
            x=x,
            grad=conv.rows_view(grad, walk, geometry),
            grad_weight=grad_weight,
            grad_bias=walk_bias,
            x_channel=x.stride(1),
            grad_channel=grad.stride(1),
            weight_part=weight.numel(),
            bias_part=grad.shape[1],
            zeros=conv.zero_row(x.shape[1]),
            fetched_bytes=conv.fetched_bytes(x, rows),
            rows=rows,
            row_count=row_count,
            chunk_rows=plan.ceil_div(row_count, parts * LINE) * LINE,
            chunks=parts,
            panel_count=panels,
            slab_panels=slab_panels,
            slab=slab_panels * largest,
            held=block_tiles * LINE * width,
            uses=2 * walk.taps * block_tiles,
            use_counts=walk.taps,
            **conv.table_arguments(walk, x, grad, block_tiles),
            **conv.panel_arguments(walk, grad_weight[0], groups, geometry.transposed),
        )
    summed = grad_weight.sum(0) if parts > 1 else grad_weight[0]
    return summed.to(x.dtype), grad_bias.sum((0, 1)).to(x.dtype)
