"""Winograd's algorithm for a 3 x 3 kernel on the last two axes, on squares of 2 or 4 outputs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from skimconv.backends.llvm import conv as direct
from skimconv.backends.llvm import plan, tiling
from skimconv.backends.llvm.panels import describe_weight
from skimconv.backends.llvm.passes import Pass, pass_count, passes
from skimconv.backends.llvm.plan import KernelPlan, PhaseLaunch, Work
from skimconv.backends.llvm.region import LlvmRegion
from skimconv.backends.llvm.region.growth import shared_lines
from skimconv.backends.llvm.taps import describe_phase, zero_row
from skimconv.backends.llvm.winograd import contrast
from skimconv.backends.llvm.winograd.kernel import KERNEL_TAPS, winograd
from skimconv.backends.llvm.winograd.marking import mark_full_squares, mark_quads
from skimconv.core.cache import lazy
from skimconv.core.machine import Machine
from skimconv.core.plan import Algorithm, Choice, Cost
from skimconv.core.problem import Conv, ConvInputs, Mode
from skimconv.core.region import Region
from skimconv.geometry import Geometry, Leg, Phase
from skimconv.geometry.windows import are_read
from skimconv.jit.kernel import Launch
from skimconv.jit.types import TYPE_OF

_FEWEST_CHANNELS = 16  # a vector on every target, and enough products to outweigh the transforms
_MOST_WEIGHTS_OF_SIDE_4 = 9 * 128 * 128  # which it keeps four times over
_SLAB_SHARE = 2.3  # more than L2 holds, since every slab transforms the input again
_PRODUCT_SLOWNESS = 0.8
_SPILL_SLOWNESS, _MOST_SPILL_SLOWNESS = 0.3, 1.9  # every tile reads all weights, beyond L2 too
_INPUT_CYCLES, _OUTPUT_CYCLES = 9.0, 11.0  # for each vector of a square's patch
_TRANSFORM_SLOWNESS = 2.5  # of packing weights, for each that results
_MARK_SECONDS = 70e-6
_REST_SLOWNESS = 1.7  # of the pixels that fill no square of side 4


class Winograd2(KernelPlan):
    """It computes each square with any active output, and stores the active ones."""

    name, route, reason = "winograd_2x2", "gather", "dense weight"
    prefers_planar = False
    side: ClassVar[int] = 2

    @classmethod
    def estimate(cls, problem: Conv, machine: Machine, *_: Any) -> Cost | None:
        x, geometry, channels = problem.x, problem.geometry, problem.out.shape[1]
        plane = geometry.axes[-2:]
        if not (
            len(plane) == 2
            and all(axis.kernel == 3 and axis.stride == axis.dilation == 1 for axis in plane)
            and (not geometry.transposed or all(axis.stride == 1 for axis in geometry.axes))
            and (geometry.groups, geometry.padding_mode, problem.nonzeros) == (1, "zeros", None)
            and min(x.shape[1], channels) >= _FEWEST_CHANNELS
            and not (x.is_planar or problem.exact)
        ):
            return None
        points = x.shape[0] * math.prod(_squares(geometry, cls.side)) * (cls.side + 2) ** 2
        saved = points / (problem.positions * KERNEL_TAPS)
        inputs = geometry.taps // KERNEL_TAPS * x.shape[1]
        transforms = (_INPUT_CYCLES * inputs + _OUTPUT_CYCLES * channels) / machine.lanes(x.dtype)
        weights = (cls.side + 2) ** 2 * inputs * channels * max(x.dtype.itemsize, 4)
        tiled = cls._tiling(problem, machine, geometry.taps)
        count = pass_count(problem, tiled.panel_bytes, machine)
        weights //= min(count, geometry.taps // KERNEL_TAPS) if cls.side == 2 else 1
        spilling = min(1 + _SPILL_SLOWNESS * weights / machine.l2_bytes, _MOST_SPILL_SLOWNESS)
        cycles = direct.product_cycles(problem, machine) * saved * _PRODUCT_SLOWNESS * spilling
        cycles += points * transforms + direct.memory_cycles(problem)
        once = direct.weight_cycles(problem) * (cls.side + 2) ** 2 / KERNEL_TAPS
        cost = plan.cost(problem, machine, cycles, once * _TRANSFORM_SLOWNESS)
        return cost._replace(fixed=cost.fixed + _MARK_SECONDS * (problem.mode is Mode.CALL))

    @lazy
    def _launches(self) -> list[tuple[Pass, PhaseLaunch]]:
        """Side 4 measures the contrast of a whole sum, so it makes one pass."""
        conv, (plain,) = self.problem, tiling.checked_phases(self.problem.geometry)
        size = self._tiling(conv, self.machine, plain.taps).panel_bytes
        outer_axes = conv.geometry.rank - 2 if self.side == 2 else 0
        found = passes(conv, plain, size, self.machine, outer_axes)
        return [(each, self._prepared(each)) for each in found]

    @classmethod
    def _tiling(cls, conv: Conv, machine: Machine, taps: int) -> tiling.Tiling:
        depth = taps // KERNEL_TAPS * (cls.side + 2) ** 2 * conv.x.shape[1]
        return tiling.tiling(machine, conv.x.dtype, 1, conv.out.shape[1], depth, _SLAB_SHARE)

    def _prepared(self, part: Pass) -> PhaseLaunch:
        conv, side, plain = self.problem, self.side, part.phase
        tiled = self._tiling(conv, self.machine, plain.taps)
        x, out, inputs, transposed = conv.x, conv.out, conv.x.shape[1], conv.geometry.transposed
        phase = Phase((*plain.legs[:-2], *(_over_squares(leg, side) for leg in plain.legs[-2:])))
        rows, products = tiled.tile.rows, (side + 2) ** 2
        pitch = (tiling.ceil_div(rows * inputs, 16) | 1) * 16  # an odd number of cache lines
        fixed = side, transposed, part.activation, part.has_residual
        launch = winograd(TYPE_OF[x.dtype], tiled.tile, *fixed).prepare(
            out_channel=out.strides[1],
            out_line=out.strides[-2],
            out_pixel=out.strides[-1],
            height=out.shape[-2],
            width=out.shape[-1],
            zeros=zero_row(x),
            fetched_bytes=plan.fetched_bytes(x),  # a patch has too many lines for the hardware
            panel_count=tiled.panels,
            slab=tiled.fitting * tiled.panel_size,
            plain=(1 + plain.taps * inputs) * tiled.width,
            totals=tiled.fitting * products * rows * tiled.width,
            patch_pitch=pitch,
            patches=products * pitch,
            **describe_phase(phase, x, out, block_tiles=1),
            **describe_weight(plain.kernel_coordinates, conv.weight, 1, transposed),
        )
        return PhaseLaunch(phase, x.shape[0], tiled, launch, self.machine.threads)

    @lazy
    def _marking(self) -> tuple[Launch, int, tuple[int, ...]]:
        out, variant = self.problem.out, mark_quads() if self.side == 2 else mark_full_squares()
        shape, (height, width) = (
            (out.shape[0], *_squares(self.problem.geometry, self.side)),
            out.shape[-2:],
        )
        tasks, lines = shared_lines(math.prod(shape[:-1]), self.side * width)
        return variant.prepare(height=height, width=width, **lines), tasks, shape

    def _marked(self, region: Region, **more: Any) -> Region:
        assert isinstance(region, LlvmRegion)
        launch, tasks, shape = self._marking
        squares = region.blank(shape)
        region.launch(
            launch, tasks, **region.arguments("mask"), **squares.arguments("squares"), **more
        )
        return squares

    def _touched(self, region: Region) -> Region:
        if "squares of 2" not in region.derived:
            region.derived["squares of 2"] = self._marked(region)
        return region.derived["squares of 2"]

    def terms(self, inputs: ConvInputs, region: Region) -> Sequence[tuple[Region, float]]:
        return [(self._touched(region), 1)]

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        squares, mask = (None, None) if region is None else (self._touched(region), region.flags)
        for part, launch in self._launches:
            yield launch.work(part.operands(inputs, out), out, squares, mask=mask)


class Winograd4(Winograd2):
    """Less exact, and only for weights that stay transformed from call to call.

    A square mixes all inputs under it, and outside a region they may be stale or NaN. So it takes
    the wholly active ones, and the best of `others` takes the rest. In a stream, so it does for the
    squares whose inputs are too uneven.
    """

    name, side, mixes = "winograd_4x4", 4, True

    @classmethod
    def estimate(cls, problem: Conv, machine: Machine, *_: Any) -> Cost | None:
        if problem.mode is Mode.CALL or problem.weight.elements > _MOST_WEIGHTS_OF_SIDE_4:
            return None
        if problem.mode is Mode.MASKED and not all(map(all, are_read(problem.geometry)[-2:])):
            return None  # the last squares would mix in inputs that were never computed
        return None if problem.x.dtype == torch.float64 else super().estimate(problem, machine)

    def __init__(self, problem: Conv, machine: Machine, others: Sequence[Algorithm]) -> None:
        super().__init__(problem, machine)
        self._others = Choice(problem, machine, others)

    def _parts(self, region: Region) -> tuple[Region, Region]:
        """The wholly active squares, and the other active outputs."""
        assert isinstance(region, LlvmRegion)
        derived = region.derived
        if "squares of 4" not in derived:
            rest = region.blank(region.flags.shape)
            squares = self._marked(region, **rest.arguments("rest"))
            derived.update({"rest of 4": rest, "squares of 4": squares})
        return derived["squares of 4"], derived["rest of 4"]

    def terms(self, inputs: ConvInputs, region: Region) -> Sequence[tuple[Region, float]]:
        return [*zip(self._parts(region), (1, _REST_SLOWNESS), strict=True)]

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        squares, rest = (None, None) if region is None else self._parts(region)
        with contrast.measured(self._others, inputs, out, region) as measuring:
            yield self._launches[0][1].work(inputs, out, squares, mask=None, **measuring)
        if isinstance(rest, LlvmRegion):
            rest.solve(self._others, inputs, out)


def _squares(geometry: Geometry, side: int) -> tuple[int, ...]:
    *outer, height, width = geometry.output_shape
    return *outer, tiling.ceil_div(height, side), tiling.ceil_div(width, side)


def _over_squares(leg: Leg, side: int) -> Leg:
    origin = leg.origin + min(2 * leg.reach, 0)
    return Leg(leg.rows[::side], range(side + 2), leg.size, origin, side, 1)
