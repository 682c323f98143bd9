"""Launches the Winograd kernel, where a 3 x 3 kernel on the last two axes makes it the faster."""

import math

from skimconv.backends.llvm import plan
from skimconv.backends.llvm.jit import threads
from skimconv.backends.llvm.jit.plans import planned
from skimconv.backends.llvm.jit.target import current_target
from skimconv.backends.llvm.jit.types import TYPE_OF
from skimconv.backends.llvm.kernels.panels import describe_weight
from skimconv.backends.llvm.kernels.taps import describe_walk, zero_row
from skimconv.backends.llvm.kernels.winograd import KERNEL_TAPS, PRODUCTS, mark_quads, winograd
from skimconv.backends.llvm.limits import checked_walks
from skimconv.backends.llvm.rows import ActiveRows, Step, step_over
from skimconv.geometry import Geometry, Leg, Walk
from skimconv.operands.activation import Activation
from skimconv.operands.layout import Form

_FEWEST_CHANNELS = 16  # a vector on every target, and enough products to outweigh the transforms
_FEWEST_QUADS = 48  # that repay transforming the weights
_QUAD_COST = 2.4  # in outputs of the gather kernel, transforms included
_SLAB_BYTES = 1200 << 10  # more than L2 holds, since every slab transforms the input again


def _quad_shape(geometry: Geometry) -> tuple[int, ...]:
    *outer, height, width = geometry.output_shape
    return (*outer, plan.ceil_div(height, 2), plan.ceil_div(width, 2))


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
    # The gather kernel skips taps on padding, which on small maps are many.
    pairs = [(a.swapped() if geometry.transposed else a) for a in plane]
    direct = math.prod(sum(len(axis.outputs_inside(tap)) for tap in range(3)) for axis in pairs)
    shape = _quad_shape(geometry)
    is_cheaper = shape[-2] * shape[-1] * _QUAD_COST * KERNEL_TAPS < direct * 1.05
    return is_cheaper and batch * math.prod(shape) >= _FEWEST_QUADS


def active_quads(active: ActiveRows, geometry: Geometry) -> ActiveRows | None:
    """None if the mask is too scattered to gain from quads."""
    if active.count < 4 * _FEWEST_QUADS:
        return None
    flags = active.flags.new_empty((len(active.flags), *_quad_shape(geometry)))
    height, width = geometry.output_shape[-2:]
    lines = flags.numel() // flags.shape[-1]
    task_lines = plan.ceil_div(lines, plan.task_count(4 * flags.numel(), threads.count()))
    sizes = {"height": height, "width": width, "lines": lines, "task_lines": task_lines}
    mark_quads().launch(plan.ceil_div(lines, task_lines), mask=active.flags, flags=flags, **sizes)
    quads = ActiveRows(flags)
    return quads if quads.count * _QUAD_COST < active.count else None


def _over_quads(leg: Leg) -> Leg:
    return Leg(leg.rows[::2], range(4), leg.size, leg.origin + min(2 * leg.reach, 0), 2, 1)


@planned
def prepare(
    x: Form,
    weight: Form,
    bias_stride: int,
    out: Form,
    geometry: Geometry,
    fused: tuple[Activation, bool],
) -> Step:
    dtype, inputs, (plain,) = TYPE_OF[x.dtype], x.shape[1], checked_walks(geometry)
    walk = Walk((*plain.legs[:-2], *map(_over_quads, plain.legs[-2:])))
    tiling = plan.tiling(current_target(), dtype, 1, out.shape[1], walk.taps * inputs, _SLAB_BYTES)
    rows = tiling.tile.rows
    pitch = (plan.ceil_div(rows * inputs, 16) | 1) * 16  # an odd number of cache lines
    launch = winograd(dtype, tiling.tile, geometry.transposed, *fused).prepare(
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
        totals=tiling.fitting * PRODUCTS * rows * tiling.width,
        patch_pitch=pitch,
        patches=PRODUCTS * pitch,
        **describe_walk(walk, x, out, block_tiles=1),
        **describe_weight(plain.kernel_coordinates, weight, 1, geometry.transposed),
    )
    return step_over(walk, x.shape[0], tiling, launch)
