"""Launches a dense convolution or its transpose: the direct kernel, or Winograd's."""

import functools
import math
from collections.abc import Hashable

import torch
from torch import Tensor

from skimconv.backends.llvm import tiling as plan
from skimconv.backends.llvm import transpose, winograd
from skimconv.backends.llvm.conv.kernel import direct
from skimconv.backends.llvm.panels import describe_weight
from skimconv.backends.llvm.region import ActiveRows, Step, step_over
from skimconv.backends.llvm.taps import describe_phase, zero_row
from skimconv.backends.llvm.tiling import checked_phases
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.layout import TensorSpec, spec_of
from skimconv.core.memory import wide_dtype
from skimconv.core.problem import Rounding
from skimconv.geometry import Geometry
from skimconv.jit import threads
from skimconv.jit.plans import planned
from skimconv.jit.target import current_target
from skimconv.jit.types import TYPE_OF

_MOST_FETCHED_BYTES = 512  # of a row; beyond these the hardware's own prefetcher has caught on


@planned
def _plan(
    x: TensorSpec,
    weight: TensorSpec,
    bias_stride: int,
    out: TensorSpec,
    geometry: Geometry,
    fused: tuple[Activation, bool],
) -> list[Step]:
    dtype, groups, steps = TYPE_OF[x.dtype], geometry.groups, []
    for phase in checked_phases(geometry):
        depth = phase.taps * x.shape[1] // groups
        tiling = plan.tiling(current_target(), dtype, groups, out.shape[1], depth)
        launch = direct(dtype, tiling.tile, x.is_planar, geometry.padding_mode, *fused).prepare(
            x_channel=x.strides[1],
            bias_stride=bias_stride,
            out_channel=out.strides[1],
            zeros=zero_row(x),
            panel_count=tiling.panels,
            slab=tiling.fitting * tiling.panel_size,
            **describe_phase(phase, x, out, plan.direct_block_tiles(phase.taps)),
            **describe_weight(phase.kernel_coordinates, weight, groups, geometry.transposed),
        )
        steps.append(step_over(phase, x.shape[0], tiling, launch))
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
    packings: dict[Hashable, Tensor] | None = None,
    rounding: Rounding = Rounding.ANY,
) -> None:
    """Write the active positions of `out`. No operand is empty.

    `residual` is another tensor with the strides of `out`, added before the activation. A caller
    whose weight and bias never change may pass the same `packings` each time, to keep them packed.
    That also allows Winograd's larger squares, which are less exact.
    """
    x = staged(x, out, geometry, active)
    x_spec, bias_stride = spec_of(x), 0 if bias is None else bias.stride(0)
    forms = x_spec, spec_of(weight), bias_stride, spec_of(out), geometry
    tensors = {"x": x, "bias": bias, "out": out, "residual": residual}
    fused = activation, residual is not None
    fetched = 0 if active is None else fetched_bytes(x_spec)

    def run(step: Step, rows: ActiveRows | None, **more: Tensor | None) -> None:
        count = step.row_count if rows is None else rows.count
        if count == 0:
            return
        kept = None if packings is None else _kept(step, weight, bias, packings)
        split = step.split
        if rows is not None or kept is not None:
            split = step.tiling.split(count, threads.count(), is_packed=kept is not None)
        step.launch(
            split.tasks,
            weight=weight if kept is None else None,
            kept=kept,
            fetched_bytes=fetched,
            rows=step.order if rows is None else rows.listed(),
            row_count=count,
            chunk_rows=split.chunk_rows,
            chunks=split.chunks,
            slab_panels=split.slab_panels,
            **tensors,
            **more,
        )

    if rounding is not Rounding.DIRECT and _suits_winograd(x_spec, out.shape[1], geometry):
        fetched = fetched_bytes(x_spec)  # a patch has too many lines for the hardware to follow
        if packings is not None and winograd.suits_side_4(geometry, x_spec, out.shape[1]):
            gains = _gains(weight, geometry, packings) if rounding is Rounding.LOCAL else None
            if active is None and gains is None:
                run(winograd.prepare(*forms, fused, 4), None, mask=None, gains=None)
                return
            parts = (
                (None, _no_flags(out))
                if active is None
                else winograd.full_squares(active, geometry)
            )
            if parts is not None:
                squares, rest = parts
                run(winograd.prepare(*forms, fused, 4), squares, mask=rest, gains=gains)
                active = ActiveRows(rest)  # with the squares that it found too uneven
                if not active.count:
                    return
        quads = None if active is None else winograd.active_quads(active, geometry)
        if active is None or quads is not None:
            mask = None if active is None else active.flags
            run(winograd.prepare(*forms, fused, 2), quads, mask=mask)
            return
    for step in _plan(*forms, fused):
        run(step, None if active is None else active.of(step.phase))


def _no_flags(out: Tensor) -> Tensor:
    return out.new_zeros((len(out), 1, *out.shape[2:]), dtype=torch.bool)


def _gains(weight: Tensor, geometry: Geometry, packings: dict[Hashable, Tensor]) -> Tensor:
    if "gains" not in packings:
        packings["gains"] = winograd.channel_gains(weight, geometry)
    return packings["gains"]


def _kept(
    step: Step, weight: Tensor, bias: Tensor | None, packings: dict[Hashable, Tensor]
) -> Tensor:
    """The panels of `step`, which a launch without rows packs."""
    tiling = step.tiling
    key = step.phase.kernel_coordinates, tiling.width, tiling.panel_size
    if key not in packings:
        kept = weight.new_empty(tiling.panels * tiling.panel_size, dtype=wide_dtype(weight))
        unused = dict.fromkeys(("x", "out", "residual", "rows", "mask", "gains", "fetched_bytes"))
        sizes = {"row_count": 0, "chunk_rows": 0, "chunks": 1, "slab_panels": 1}
        step.launch.fixing(weight=weight, bias=bias, kept=kept, **unused, **sizes)(tiling.panels)
        packings[key] = kept
    return packings[key]


@functools.lru_cache(maxsize=1024)
def _suits_winograd(x: TensorSpec, outputs: int, geometry: Geometry) -> bool:
    return not x.is_planar and winograd.suits(geometry, x.shape[0], x.shape[1], outputs)


def staged(x: Tensor, out: Tensor, geometry: Geometry, active: ActiveRows | None) -> Tensor:
    """`x`, or a channels-last copy if its elements are used often enough to repay one."""
    if x.stride(1) == 1:
        return x
    rows = math.prod(geometry.input_shape if geometry.transposed else geometry.output_shape)
    uses = rows / math.prod(geometry.input_shape) * geometry.taps * out.shape[1] / geometry.groups
    share = 1 if active is None else active.share
    return transpose.channels_last(x) if plan.repays_copy(x.shape[1], uses * share) else x


def fetched_bytes(x: TensorSpec) -> int:
    """How much of each row to prefetch where rows jump about, which hardware cannot foresee."""
    return 0 if x.is_planar else min(x.shape[1] * x.dtype.itemsize, _MOST_FETCHED_BYTES)
