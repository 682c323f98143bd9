"""Launches the Winograd kernel, where a 3 x 3 kernel on the last two axes makes it the faster.

A *quad* is a square of 2 x 2 outputs.
"""

import math

import torch
from torch import Tensor

from skimconv.backends.llvm import tiling as plan
from skimconv.backends.llvm.panels import describe_weight
from skimconv.backends.llvm.region import ActiveRows, Step, step_over
from skimconv.backends.llvm.taps import describe_phase, zero_row
from skimconv.backends.llvm.tiling import checked_phases
from skimconv.backends.llvm.winograd.kernel import KERNEL_TAPS, winograd
from skimconv.backends.llvm.winograd.marking import mark_full_squares, mark_quads
from skimconv.core.activation import Activation
from skimconv.core.layout import TensorSpec
from skimconv.geometry import Geometry, Leg, Phase
from skimconv.jit import threads
from skimconv.jit.kernel import Variant
from skimconv.jit.plans import planned
from skimconv.jit.target import current_target
from skimconv.jit.types import TYPE_OF

_FEWEST_CHANNELS = 16  # a vector on every target, and enough products to outweigh the transforms
_FEWEST_QUADS = 48  # that repay transforming the weights
_QUAD_COST = 2.4  # in outputs of the direct kernel, transforms included
_SQUARE_COST = 3.0  # of side 4, in quads
_MOST_WEIGHTS_OF_SIDE_4 = 9 * 128 * 128  # which it keeps four times over
_FEWEST_OUTPUTS_TO_SPLIT = 4096  # that repay two more masks and a second launch
_SLAB_BYTES = 1200 << 10  # more than L2 holds, since every slab transforms the input again


def _shape(geometry: Geometry, side: int) -> tuple[int, ...]:
    *outer, height, width = geometry.output_shape
    return (*outer, plan.ceil_div(height, side), plan.ceil_div(width, side))


def suits(geometry: Geometry, batch: int, inputs: int, outputs: int) -> bool:
    """Whether it can do this convolution, and is the faster without a mask."""
    plane = geometry.axes[-2:]
    if not (
        len(plane) == 2
        and all(axis.kernel == 3 and axis.stride == axis.dilation == 1 for axis in plane)
        and (not geometry.transposed or all(axis.stride == 1 for axis in geometry.axes))
        and (geometry.groups, geometry.padding_mode) == (1, "zeros")
        and min(inputs, outputs) >= _FEWEST_CHANNELS
    ):
        return False
    # The direct kernel skips taps on padding, which on small maps are many.
    pairs = [(a.swapped() if geometry.transposed else a) for a in plane]
    direct = math.prod(sum(len(axis.outputs_inside(tap)) for tap in range(3)) for axis in pairs)
    shape = _shape(geometry, 2)
    is_cheaper = shape[-2] * shape[-1] * _QUAD_COST * KERNEL_TAPS < direct * 1.05
    return is_cheaper and batch * math.prod(shape) >= _FEWEST_QUADS


def suits_side_4(geometry: Geometry, x: TensorSpec, outputs: int) -> bool:
    """Of a convolution that `suits`, and whose weights stay transformed from call to call."""
    quads, squares = (math.prod(_shape(geometry, side)) for side in (2, 4))
    return (
        x.dtype != torch.float64  # whose users want its precision
        and geometry.taps * x.shape[1] * outputs <= _MOST_WEIGHTS_OF_SIDE_4
        and x.shape[0] * squares >= _FEWEST_QUADS
        and squares * _SQUARE_COST < quads
    )


def _mark(
    variant: Variant, active: ActiveRows, geometry: Geometry, side: int, **more: Tensor
) -> ActiveRows:
    flags = active.flags.new_empty((len(active.flags), *_shape(geometry, side)))
    height, width = geometry.output_shape[-2:]
    lines = flags.numel() // flags.shape[-1]
    task_lines = plan.ceil_div(lines, plan.task_count(active.flags.numel(), threads.count()))
    sizes = {"height": height, "width": width, "lines": lines, "task_lines": task_lines}
    variant.launch(
        plan.ceil_div(lines, task_lines), mask=active.flags, flags=flags, **sizes, **more
    )
    return ActiveRows(flags)


def active_quads(active: ActiveRows, geometry: Geometry) -> ActiveRows | None:
    """The squares of side 2 with any active output; None if the mask is too scattered to gain."""
    if active.count < 4 * _FEWEST_QUADS:
        return None
    quads = _mark(mark_quads(), active, geometry, 2)
    return quads if quads.count * _QUAD_COST < active.count else None


def full_squares(active: ActiveRows, geometry: Geometry) -> tuple[ActiveRows, Tensor] | None:
    """The wholly active squares of side 4, and flags of the other active outputs; None if too few.

    Only those: a square mixes all inputs under it, and outside a region they may be stale or NaN.
    """
    if active.count < _FEWEST_OUTPUTS_TO_SPLIT:
        return None
    rest = torch.empty_like(active.flags)
    squares = _mark(mark_full_squares(), active, geometry, 4, rest=rest)
    return (squares, rest) if 16 * squares.count >= active.count / 2 else None


def channel_gains(weight: Tensor, geometry: Geometry) -> Tensor:
    """For each input channel, how much it counts in the filter that minds it most, squared."""
    by_input = weight if geometry.transposed else weight.transpose(0, 1)
    largest = by_input.flatten(2).abs().amax(2).float()
    return (largest / largest.amax(0)).nan_to_num(0).amax(1).square()


def _over_squares(leg: Leg, side: int) -> Leg:
    origin = leg.origin + min(2 * leg.reach, 0)
    return Leg(leg.rows[::side], range(side + 2), leg.size, origin, side, 1)


@planned
def prepare(
    x: TensorSpec,
    weight: TensorSpec,
    bias_stride: int,
    out: TensorSpec,
    geometry: Geometry,
    fused: tuple[Activation, bool],
    side: int,
) -> Step:
    dtype, inputs, (plain,) = TYPE_OF[x.dtype], x.shape[1], checked_phases(geometry)
    phase = Phase((*plain.legs[:-2], *(_over_squares(leg, side) for leg in plain.legs[-2:])))
    tiling = plan.tiling(current_target(), dtype, 1, out.shape[1], phase.taps * inputs, _SLAB_BYTES)
    rows, products = tiling.tile.rows, (side + 2) ** 2
    pitch = (plan.ceil_div(rows * inputs, 16) | 1) * 16  # an odd number of cache lines
    launch = winograd(dtype, tiling.tile, side, geometry.transposed, *fused).prepare(
        bias_stride=bias_stride,
        out_channel=out.strides[1],
        out_line=out.strides[-2],
        out_pixel=out.strides[-1],
        height=out.shape[-2],
        width=out.shape[-1],
        zeros=zero_row(x),
        panel_count=tiling.panels,
        slab=tiling.fitting * tiling.panel_size,
        plain=(1 + plain.taps * inputs) * tiling.width,
        totals=tiling.fitting * products * rows * tiling.width,
        patch_pitch=pitch,
        patches=products * pitch,
        **describe_phase(phase, x, out, block_tiles=1),
        **describe_weight(plain.kernel_coordinates, weight, 1, geometry.transposed),
    )
    return step_over(phase, x.shape[0], tiling, launch)
