"""Depthwise convolution: one input channel in each group, and any number of outputs."""

import functools
import math
from typing import Any

from torch import Tensor

from skimconv.backends.adapters import ByAdjoint
from skimconv.backends.triton import arguments as weights
from skimconv.backends.triton import tiles
from skimconv.backends.triton.arguments import (
    as_epilogue,
    as_map,
    as_phase,
    constant,
    farthest,
    index_type,
    is_planar,
)
from skimconv.backends.triton.depthwise import kernel as kernels
from skimconv.backends.triton.depthwise.kernel import Slide
from skimconv.backends.triton.launch import card_of, ceil_div, known_if_one, launch
from skimconv.backends.triton.maps import Map
from skimconv.backends.triton.plan import beside_pytorch
from skimconv.core.layout import rows_of
from skimconv.core.machine import Machine
from skimconv.core.memory import wide_dtype
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Conv, ConvInputs, GradientInputs
from skimconv.core.region import Region
from skimconv.geometry import Geometry, Phase

# What is unrolled and stays in registers: the taps of a slide, and the cells of its line.
_MOST_TAPS, _MOST_CELLS = 9, 40
_MOST_VECTOR_CELLS = 16  # with four elements for each thread, of 4 bytes and one address


@functools.lru_cache(maxsize=1024)
def _slide(phase: Phase, planar: bool) -> tuple[Phase, Slide]:
    """The phase of strips, and the slide; along the most taps, but across a planar map's lines."""
    legs = phase.legs
    axis = max(range(len(legs)), key=lambda n: (len(legs[n].taps), -n if planar else n))
    leg = legs[axis]
    length = max(len(leg.taps), 1)
    taps = ceil_div(length, ceil_div(length, _MOST_TAPS))
    for rows in 8 if taps > 3 else 4, 2, 1:
        step, reach = leg.step * (rows > 1), leg.reach * (taps > 1)
        gap = math.gcd(step, reach) or 1
        cells = ((rows - 1) * step + (taps - 1) * abs(reach)) // gap + 1
        if cells <= _MOST_CELLS:
            break
    strips = leg._replace(
        rows=leg.rows[::rows], taps=leg.taps[::taps], step=leg.step * rows, reach=leg.reach * taps
    )
    first = min((taps - 1) * reach // gap, 0)
    shape = axis, rows, taps, length % taps or taps, step // gap, reach // gap, first, cells
    slide = Slide(len(leg.rows), length, known_if_one(gap), 0, *map(constant, shape))
    return Phase((*legs[:axis], strips, *legs[axis + 1 :])), slide


def _stretched(whole: Map, axis: int, times: int) -> Map:
    strides = list(whole.strides)
    strides[1 + axis] *= times
    return whole._replace(strides=tuple(strides))


def _arguments(
    x: Tensor, filters: Tensor, out: Tensor, groups: int, phase: Phase, flags: Tensor | None
) -> tuple[dict[str, Any], Map, Map, tiles.Patch]:
    """What both kernels take; and the maps of `filters` [K, inputs, *kernel] and of `out`."""
    (channels, inputs), planar = filters.shape[:2], is_planar(x)
    strips, slide = _slide(phase, planar)
    axis, rows, taps = slide.AXIS.value, slide.ROWS.value, slide.TAPS.value
    filters = weights.taps_of(filters, phase)
    of_x = as_map(x, channels if channels == groups == x.shape[1] else 1)
    room = slide.CELLS.value * (wide_dtype(x).itemsize // 4) * (1 if of_x.VECTOR.value > 2 else 2)
    tile = tiles.patch(planar, is_crowded=room > _MOST_VECTOR_CELLS)
    arguments = {
        "x": of_x,
        "flags": None
        if flags is None
        else _stretched(as_map(rows_of(flags, phase), 1), axis, rows),
        "phase": as_phase(strips),
        "slide": slide._replace(tap_stride=known_if_one(filters.stride(2 + axis))),
        "strips": len(x) * strips.rows,
        "channels": channels,
        "taps": inputs * strips.taps,
        "inputs": inputs,
        "multiplier": channels // groups,
        "INDEX": index_type(x, filters, out, farthest(strips)),
        "POSITIONS": tile.positions,
        "CHANNELS": tile.channels,
    }
    return (
        arguments,
        _stretched(as_map(filters.transpose(0, 1), channels), axis, taps),
        _stretched(as_map(rows_of(out, phase), channels), axis, rows),
        tile,
    )


class Depthwise(Plan[Conv, ConvInputs, Tensor]):
    name, solves = "depthwise", Conv
    route, reason = "depthwise", "one input channel in each group"

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        applies = problem.is_depthwise and problem.is_zero_padded and not problem.has_residual
        return Adjoint.estimate(problem, machine) if applies and problem.nonzeros is None else None

    def run(self, inputs: ConvInputs, out: Tensor | None, region: Region | None) -> Tensor:
        (x, weight, bias, *_), geometry = inputs, self.problem.geometry
        out = self.problem.fresh(x, region is not None) if out is None else out
        filters = weight.reshape(out.shape[1], -1, *weight.shape[2:])
        if not is_planar(x):  # so that neighbouring threads load neighbouring weights
            filters = filters.movedim(0, -1).contiguous().movedim(-1, 0)
        flags = None if region is None else region.flags
        epilogue = as_epilogue(bias, None, self.problem.activation)
        for phase in geometry.phases():
            shared, of_filters, of_out, tile = _arguments(
                x, filters, out, geometry.groups, phase, flags
            )
            launch(
                kernels.depthwise,
                ceil_div(shared["strips"], tile.positions) * ceil_div(out.shape[1], tile.channels),
                x.device,
                weight=of_filters,
                out=of_out,
                epilogue=epilogue,
                **shared,
            )
        return out


class Adjoint(Depthwise):
    """For the gradient of x, where a multiplier puts several input channels in each group."""

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        return beside_pytorch(problem, machine, 0.25)


class DepthwiseGradients(ByAdjoint):
    name = "depthwise"

    @staticmethod
    def estimate_weight(conv: Conv, machine: Machine) -> Cost | None:
        return Depthwise.estimate(conv, machine)

    def of_weight(self, inputs: GradientInputs, region: Region | None) -> Tensor:
        (grad, x, weight, _), geometry = inputs, self.problem.conv.geometry
        if geometry.transposed:  # whose adjoint has the same weight, and one phase
            return _of_weight(x, grad, weight, geometry.adjoint(), None)
        return _of_weight(grad, x, weight, geometry, None if region is None else region.flags)


def _of_weight(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, flags: Tensor | None
) -> Tensor:
    (phase,), wide = geometry.phases(), wide_dtype(x)
    like = weight.new_empty(weight.shape, device="meta")
    shared, of_part, of_grad, tile = _arguments(x, like, grad, geometry.groups, phase, flags)
    needed = ceil_div(len(weight), tile.channels) * shared["taps"]
    parts = tiles.parts(needed, ceil_div(shared["strips"], tile.positions), card_of(x.device))
    partial = x.new_empty((parts, *weight.shape), dtype=wide)
    launch(
        kernels.depthwise_gradient,
        parts * needed,
        x.device,
        grad=of_grad,
        partial=of_part._replace(start=partial),
        parts=parts,
        part_stride=weight.numel(),
        **tiles.registers(tile is tiles.FEW_PIXELS, card_of(x.device)),
        **shared,
    )
    return partial.sum(0).to(x.dtype)
