"""Launches the kernels for a convolution's gradients. Padding is zeros and nothing is empty."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from skimconv.backends.llvm import conv
from skimconv.backends.llvm import tiling as plan
from skimconv.backends.llvm.conv.gradient_kernels import pair_walk, weight_gradient
from skimconv.backends.llvm.panels import describe_weight
from skimconv.backends.llvm.region import ActiveRows, by_border
from skimconv.backends.llvm.taps import LINE, describe_phase, zero_row
from skimconv.backends.llvm.tiling import checked_phases
from skimconv.core import memory
from skimconv.core.layout import TensorSpec, dense_spec, is_channels_last, spec_of
from skimconv.geometry import Geometry, Phase
from skimconv.jit import threads
from skimconv.jit.kernel import Launch
from skimconv.jit.plans import planned
from skimconv.jit.tables import table
from skimconv.jit.target import current_target
from skimconv.jit.types import TYPE_OF


def gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    active: ActiveRows | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those of `x`, `weight` and the bias that are wanted."""
    for_x, for_weight, for_bias = wanted
    grad_x = _for_input(grad, x, weight, geometry, active) if for_x else None
    if not for_weight:
        counted = grad if active is None or not for_bias else torch.where(active.flags, grad, 0)
        return grad_x, None, counted.sum([0, *range(2, grad.ndim)]) if for_bias else None
    grad_weight, grad_bias = _for_parameters(grad, x, weight, geometry, active)
    return grad_x, grad_weight, grad_bias if for_bias else None


def _for_input(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, active: ActiveRows | None
) -> Tensor:
    """The gradient of `x`, in its layout."""
    channels_last = is_channels_last(x)
    if active is not None and plan.repays_pair_walk(active.share, channels_last):
        grad_x = memory.zeros(x, x.shape, channels_last, memory.wide_dtype(x))
        _walk_pairs(grad, weight, geometry, active, grad_x)
        return grad_x.to(x.dtype)
    if active is not None:
        grad = torch.where(active.flags, grad, 0)
    grad_x = memory.empty(x, x.shape, channels_last)
    conv.conv(grad, weight, None, geometry.adjoint(), None, grad_x)
    return grad_x


@planned
def _plan_pair_walks(
    grad: TensorSpec, weight: TensorSpec, grad_x: TensorSpec, geometry: Geometry
) -> list[tuple[Phase, plan.Tiling, Launch]]:
    dtype, groups, steps = TYPE_OF[grad.dtype], geometry.groups, []
    inputs = grad.shape[1] // groups
    for phase in checked_phases(geometry):
        tiling = plan.tiling(current_target(), dtype, groups, grad_x.shape[1], phase.taps * inputs)
        launch = pair_walk(dtype, tiling.tile).prepare(
            grad_channel=grad.strides[1],
            x_channel=grad_x.strides[1],
            panel_count=tiling.panels,
            slab=tiling.fitting * tiling.panel_size,
            held=tiling.tile.rows * inputs,
            **describe_phase(phase, grad_x, grad, block_tiles=2),
            **describe_weight(phase.kernel_coordinates, weight, groups, not geometry.transposed),
        )
        steps.append((phase, tiling, launch))
    return steps


def _walk_pairs(
    grad: Tensor, weight: Tensor, geometry: Geometry, active: ActiveRows, grad_x: Tensor
) -> None:
    forms = spec_of(grad), spec_of(weight), spec_of(grad_x)
    for phase, tiling, launch in _plan_pair_walks(*forms, geometry):
        rows = active.of(phase)
        if rows.count == 0 or phase.taps == 0:
            continue
        split = tiling.split(rows.count, threads.count())
        bands = _bands(phase, rows.listed(), split, grad_x)
        launch(
            split.tasks // split.chunks * len(bands),
            grad=grad,
            weight=weight,
            x=grad_x,
            rows=rows.listed(),
            bands=table(bands),
            band_count=len(bands),
            slab_panels=split.slab_panels,
        )


def _bands(phase: Phase, rows: Tensor, split: plan.Split, grad_x: Tensor) -> list[tuple[int, ...]]:
    """Cut `grad_x` across its batch and first axis where a chunk of rows begins.

    A band is the range of listed rows that can reach it, and its range of byte offsets.
    """
    leg = phase.legs[0]
    lines, line_rows = len(leg.rows), phase.rows // len(leg.rows)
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


@planned
def _plan_reductions(
    grad: TensorSpec, x: TensorSpec, grad_weight: TensorSpec, geometry: Geometry
) -> tuple[plan.Tiling, list[tuple[Phase, Tensor | None, Launch]]]:
    dtype, groups, phases = TYPE_OF[x.dtype], geometry.groups, checked_phases(geometry)
    inputs, steps = x.shape[1] // groups, []
    depth = max(phase.taps for phase in phases) * inputs
    tiling = plan.tiling(current_target(), dtype, groups, grad.shape[1], depth)
    variant = weight_gradient(dtype, tiling.tile, inputs % tiling.tile.rows, x.is_planar)
    for phase in phases:
        block_tiles = plan.reduction_block_tiles(phase.taps)
        launch = variant.prepare(
            x_channel=x.strides[1],
            grad_channel=grad.strides[1],
            weight_part=math.prod(grad_weight.shape),
            bias_part=grad.shape[1],
            zeros=zero_row(x),
            panel_count=tiling.panels,
            slab=tiling.fitting * tiling.panel_size,
            held=block_tiles * LINE * tiling.width,
            uses=2 * phase.taps * block_tiles,
            use_counts=phase.taps,
            **describe_phase(phase, x, grad, block_tiles),
            **describe_weight(phase.kernel_coordinates, grad_weight, groups, geometry.transposed),
        )
        steps.append((phase, by_border(phase, x.shape[0]), launch))
    return tiling, steps


def _for_parameters(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, active: ActiveRows | None
) -> tuple[Tensor, Tensor]:
    """The gradients of `weight`, in its layout, and of the bias."""
    x = conv.staged(x, grad, geometry, active)
    result = dense_spec(weight.shape, is_channels_last(weight), memory.wide_dtype(x))
    tiling, steps = _plan_reductions(spec_of(grad), spec_of(x), result, geometry)
    total_rows = grad.numel() // grad.shape[1] if active is None else active.count
    split = tiling.split_reduction(total_rows // len(steps), threads.count())
    parts = x.new_empty_strided(
        (split.chunks, *result.shape), (weight.numel(), *result.strides), dtype=result.dtype
    )
    if geometry.transposed:
        parts.zero_()  # a tap may belong to a phase that has no output
    bias_parts = parts.new_empty((len(steps), split.chunks, grad.shape[1]))
    for number, (phase, every_row, launch) in enumerate(steps):
        rows = None if active is None else active.of(phase)
        row_count = x.shape[0] * phase.rows if rows is None else rows.count
        launch(
            split.tasks,
            x=x,
            grad=grad,
            grad_weight=parts,
            grad_bias=bias_parts[number],
            fetched_bytes=0 if rows is None else conv.fetched_bytes(spec_of(x)),
            rows=every_row if rows is None else rows.listed(),
            row_count=row_count,
            chunk_rows=plan.ceil_div(row_count, split.chunks * LINE) * LINE,
            chunks=split.chunks,
            slab_panels=split.slab_panels,
        )
    grad_weight = parts.sum(0) if split.chunks > 1 else parts[0]
    return grad_weight.to(x.dtype), bias_parts.sum((0, 1)).to(x.dtype)
