"""Direct convolution and its transpose: any rank, groups and padding, at any pixels."""

import torch
import triton.language as tl
from torch import Tensor

from skimconv.backends.adapters import ByAdjoint
from skimconv.backends.torch.conv import NATIVE_RANK
from skimconv.backends.triton import arguments, tiles
from skimconv.backends.triton.arguments import (
    as_epilogue,
    as_map,
    as_phase,
    farthest,
    has_full_vectors,
    index_type,
    row_arguments,
    vector,
)
from skimconv.backends.triton.conv.kernel import direct, weight_gradient
from skimconv.backends.triton.launch import card_of, ceil_div, launch
from skimconv.backends.triton.maps import Map
from skimconv.backends.triton.plan import beside_pytorch
from skimconv.core.layout import in_layout, rows_of
from skimconv.core.machine import Machine
from skimconv.core.memory import wide_dtype
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Conv, ConvInputs, GradientInputs
from skimconv.core.region import Region
from skimconv.geometry import Geometry, Phase

_FEWEST_STAGED_CHANNELS = 8


def _cost(conv: Conv, machine: Machine) -> Cost:
    return beside_pytorch(conv, machine, 2 if conv.geometry.rank <= NATIVE_RANK else 0.25)


def _addresses(maps: dict[str, Map], phase: Phase, index: tl.dtype) -> tiles.Addresses:
    return tiles.Addresses(
        are_many=not all(map(has_full_vectors, maps.values())),
        are_long=len(phase.legs) > NATIVE_RANK or index == tl.int64,
        are_folded=phase.padding_mode != "zeros",
    )


class Direct(Plan[Conv, ConvInputs, Tensor]):
    name, solves, route, reason = "direct", Conv, "gather", "dense weight"
    prefers_planar = False

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        applies = problem.nonzeros is None and not problem.is_depthwise
        return _cost(problem, machine) if applies else None

    def run(self, inputs: ConvInputs, out: Tensor | None, region: Region | None) -> Tensor:
        (x, weight, bias, _, residual, packings, _), geometry = inputs, self.problem.geometry
        out = self.problem.fresh(x, region is not None) if out is None else out
        x, card = staged(x, geometry, region), card_of(x.device)
        grouped = arguments.by_output(weight, geometry.groups, geometry.transposed)
        groups, outputs, channels = grouped.shape[:3]
        packings = {} if packings is None else packings
        for phase in geometry.phases():
            if (taps := phase.kernel_coordinates) not in packings:
                packings[taps] = arguments.packed(arguments.taps_of(grouped, phase))
            total = len(x) * phase.rows
            added = None if residual is None else rows_of(residual, phase)
            maps = {"x": as_map(x, channels), "out": as_map(rows_of(out, phase), outputs)}
            index = index_type(x, weight, out, farthest(phase))
            addresses = _addresses(maps, phase, index)
            tiling = tiles.product(total, outputs, groups, x.dtype, card, addresses)
            tile = tiling.tile
            needed = ceil_div(total, tile.rows) * groups * ceil_div(outputs, tile.outputs)
            launch(
                direct,
                needed if region is None else min(needed, card.programs),
                x.device,
                **maps,
                weight=packings[taps],
                epilogue=as_epilogue(bias, added, self.problem.activation),
                phase=as_phase(phase),
                groups=groups,
                inputs=channels,
                outputs=outputs,
                depth=phase.taps * channels,
                VECTOR=vector(x, channels),
                INDEX=index,
                ROWS=tile.rows,
                STEP=tiling.step,
                **row_arguments(None if region is None else region.of(phase), total),
                **tiling.options,
            )
        return out


class Adjoint(Direct):
    """For the gradient of x, which may be depthwise where the convolution is not."""

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        return _cost(problem, machine)


def staged(x: Tensor, geometry: Geometry, region: Region | None) -> Tensor:
    """`x`, or a channels-last copy where every tap will read all of it: only that loads vectors."""
    is_reread = region is None and geometry.taps > 1
    is_wide = x.shape[1] // geometry.groups >= _FEWEST_STAGED_CHANNELS
    return in_layout(x, True) if is_reread and is_wide and x.stride(1) != 1 else x


class DirectGradients(ByAdjoint):
    name = "direct"

    @staticmethod
    def estimate_weight(conv: Conv, machine: Machine) -> Cost | None:
        return Direct.estimate(conv, machine)

    def of_weight(self, inputs: GradientInputs, region: Region | None) -> Tensor:
        weight, geometry = inputs.weight, self.problem.conv.geometry
        x, grad = (staged(each, geometry, region) for each in (inputs.x, inputs.grad))
        # A tap of a transposed convolution may belong to a phase that has no output.
        result = (torch.zeros_like if geometry.transposed else torch.empty_like)(weight)
        grouped = arguments.by_output(result, geometry.groups, geometry.transposed)
        (groups, outputs, channels), card = grouped.shape[:3], card_of(x.device)
        for phase in geometry.phases():
            if not phase.taps:
                continue
            total, depth = len(x) * phase.rows, phase.taps * channels
            maps = {"x": as_map(x, channels), "grad": as_map(rows_of(grad, phase), outputs)}
            index = index_type(x, weight, grad, farthest(phase))
            addresses = _addresses(maps, phase, index)
            tiling = tiles.product(depth, outputs, groups, x.dtype, card, addresses)
            tile = tiling.tile
            needed = groups * ceil_div(outputs, tile.outputs) * ceil_div(depth, tile.rows)
            parts = tiles.parts(needed, ceil_div(total, tiling.step), card)
            own = arguments.taps_of(grouped, phase).movedim(2, -1)
            partial = x.new_empty((parts, *own.shape), dtype=wide_dtype(x))
            launch(
                weight_gradient,
                parts * needed,
                x.device,
                **maps,
                partial=partial,
                phase=as_phase(phase),
                groups=groups,
                inputs=channels,
                outputs=outputs,
                depth=depth,
                parts=parts,
                INDEX=index,
                COLUMNS=tile.rows,
                STEP=tiling.step,
                **row_arguments(None if region is None else region.of(phase), total),
                **tiling.options,
            )
            own.copy_(partial.sum(0))
        return result
