"""Launches the gather kernel for a convolution or its transpose."""

import math
from array import array
from typing import NamedTuple

from torch import Tensor

from skimconv.backends.llvm import plan, relayout
from skimconv.backends.llvm.jit import threads
from skimconv.backends.llvm.jit.kernel import Launch, planned
from skimconv.backends.llvm.jit.target import current_target
from skimconv.backends.llvm.jit.types import TYPE_OF
from skimconv.backends.llvm.kernels.gather import gather
from skimconv.backends.llvm.kernels.panels import describe_weight
from skimconv.backends.llvm.kernels.taps import describe_walk
from skimconv.backends.llvm.rows import ActiveRows, by_border
from skimconv.geometry import Geometry, Walk
from skimconv.operands.activation import IDENTITY, Activation
from skimconv.operands.layout import Form, form_of

_MOST_FETCHED_BYTES = 512  # of a row; beyond these the hardware's own prefetcher has caught on


class _Step(NamedTuple):
    walk: Walk
    tiling: plan.Tiling
    launch: Launch
    unmasked: tuple[Tensor | None, int, plan.Split]  # the order of all rows, their number, tasks


@planned
def _plan(
    x: Form,
    weight: Form,
    bias_stride: int,
    out: Form,
    geometry: Geometry,
    fused: tuple[Activation, bool],
) -> list[_Step]:
    dtype, groups, steps = TYPE_OF[x.dtype], geometry.groups, []
    for walk in geometry.walks():
        depth, rows = walk.taps * x.shape[1] // groups, x.shape[0] * walk.rows
        tiling = plan.tiling(current_target(), dtype, groups, out.shape[1], depth)
        launch = gather(dtype, tiling.tile, x.is_planar, geometry.padding_mode, *fused).prepare(
            x_channel=x.strides[1],
            bias_stride=bias_stride,
            out_channel=out.strides[1],
            zeros=zero_row(x),
            panel_count=tiling.panels,
            slab=tiling.fitting * tiling.panel_size,
            **describe_walk(walk, x, out, plan.gather_block_tiles(walk.taps)),
            **describe_weight(walk.kernel_coordinates, weight, groups, geometry.transposed),
        )
        unmasked = by_border(walk, x.shape[0]), rows, tiling.split(rows, threads.count())
        steps.append(_Step(walk, tiling, launch, unmasked))
    return steps


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    active: ActiveRows | None,
    out: Tensor,
    activation: Activation = IDENTITY,
    residual: Tensor | None = None,
) -> None:
    """Write the active positions of `out`. No operand is empty.

    `residual` is another tensor with the strides of `out`, added before the activation.
    """
    x = staged(x, out, geometry, active)
    x_form, bias_stride = form_of(x), 0 if bias is None else bias.stride(0)
    fused = activation, residual is not None
    for step in _plan(x_form, form_of(weight), bias_stride, form_of(out), geometry, fused):
        if active is None:
            rows, row_count, split = step.unmasked
        elif (listed := active.of(step.walk)).count:
            rows, row_count = listed.listed(), listed.count
            split = step.tiling.split(row_count, threads.count())
        else:
            continue
        step.launch(
            split.tasks,
            x=x,
            weight=weight,
            bias=bias,
            out=out,
            residual=residual,
            fetched_bytes=0 if active is None else fetched_bytes(x_form),
            rows=rows,
            row_count=row_count,
            chunk_rows=split.chunk_rows,
            chunks=split.chunks,
            slab_panels=split.slab_panels,
        )


def staged(x: Tensor, out: Tensor, geometry: Geometry, active: ActiveRows | None) -> Tensor:
    """`x`, or a channels-last copy if its elements are used often enough to repay one."""
    if x.stride(1) == 1:
        return x
    rows = math.prod(geometry.input_shape if geometry.transposed else geometry.output_shape)
    uses = rows / math.prod(geometry.input_shape) * geometry.taps * out.shape[1] / geometry.groups
    share = 1 if active is None else active.share
    return relayout.channels_last(x) if plan.repays_copy(x.shape[1], uses * share) else x


def zero_row(x: Form) -> "array[int]":
    """What a tap on zero padding reads, for any dtype."""
    return array("q", [0]) * x.shape[1]


def fetched_bytes(x: Form) -> int:
    """How much of each row to prefetch where rows jump about, which hardware cannot foresee."""
    return 0 if x.is_planar else min(x.shape[1] * x.dtype.itemsize, _MOST_FETCHED_BYTES)
