"""Direct convolution and its transpose: any rank, groups and padding, at any pixels."""

import math
from collections.abc import Iterator

from torch import Tensor

from skimconv.backends.llvm import plan, tiling
from skimconv.backends.llvm.conv.kernel import direct
from skimconv.backends.llvm.panels import describe_weight
from skimconv.backends.llvm.passes import Pass, passes
from skimconv.backends.llvm.plan import KernelPlan, PhaseLaunch, Work
from skimconv.backends.llvm.taps import describe_phase, zero_row
from skimconv.core.cache import lazy
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost
from skimconv.core.problem import Conv, ConvInputs, Mode
from skimconv.core.region import Region
from skimconv.geometry import Geometry, Phase
from skimconv.jit.types import TYPE_OF

_STEP_SLOWNESS, _PLANAR_SLOWNESS, _WIDENING_SLOWNESS = 1.4, 1.5, 1.8
# Cycles for each tap of a row: to find it, and in each panel to start on it.
_TAP_CYCLES, _PANEL_TAP_CYCLES = 3.5, 4.8
# For each element: to read it, and to store it with its channels adjacent or apart.
_READ_CYCLES, _STORE_CYCLES, _PLANAR_STORE_CYCLES = 2.0, 1.7, 3.9
_PACK_CYCLES, _KEPT_CYCLES = 1.4, 0.9  # for each weight
_MOST_COUNTED_TAPS = 16


def product_cycles(conv: Conv, machine: Machine) -> float:
    """Of the register tiles alone, which compute whole vectors."""
    groups, dtype = conv.geometry.groups, conv.x.dtype
    tiled = tiling.tiling(machine, dtype, groups, conv.out.shape[1], 0)
    steps = conv.geometry.taps * conv.x.shape[1] // groups * tiled.panels
    tiles = tiling.ceil_div(conv.positions, tiled.tile.rows)
    cycles = tiles * steps * tiling.cycles_per_step(tiled.tile) * 2 / machine.fma_per_cycle
    return cycles * _STEP_SLOWNESS * (_WIDENING_SLOWNESS if dtype.itemsize == 2 else 1)


def memory_cycles(conv: Conv) -> float:
    store = _PLANAR_STORE_CYCLES if conv.out.is_planar else _STORE_CYCLES
    read = min(conv.x.elements, conv.positions * conv.geometry.taps * conv.x.shape[1])
    return _READ_CYCLES * read + store * conv.out.elements


def weight_cycles(conv: Conv) -> float:
    return (_PACK_CYCLES if conv.mode is Mode.CALL else _KEPT_CYCLES) * conv.weight.elements


def row_cycles(conv: Conv, machine: Machine) -> float:
    """All that shrinks with a region."""
    geometry = conv.geometry
    panels = tiling.tiling(machine, conv.x.dtype, geometry.groups, conv.out.shape[1], 0).panels
    products = product_cycles(conv, machine) * (_PLANAR_SLOWNESS if conv.x.is_planar else 1)
    taps = conv.positions * geometry.taps * (_TAP_CYCLES + _PANEL_TAP_CYCLES * panels)
    return (products + taps) * _met_share(geometry) + memory_cycles(conv)


def _met_share(geometry: Geometry) -> float:
    """Of the taps, those that a tile does not skip. That matters where they lie far apart."""
    axes = geometry.untransposed_axes if geometry.padding_mode == "zeros" else ()
    return math.prod(
        sum(len(axis.outputs_inside(tap)) for tap in range(axis.kernel)) / axis.kernel / axis.output
        for axis in axes
        if axis.dilation > 2 and axis.kernel <= _MOST_COUNTED_TAPS and axis.output
    )


class Direct(KernelPlan):
    name, route, reason = "direct", "gather", "dense weight"
    prefers_planar = False

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        if problem.nonzeros is not None:
            return None
        cycles, phases = row_cycles(problem, machine), problem.geometry.most_phases
        return plan.cost(problem, machine, cycles, weight_cycles(problem), phases)

    @lazy
    def _launches(self) -> list[tuple[Pass, PhaseLaunch]]:
        conv, found = self.problem, list[Pass]()
        for phase in tiling.checked_phases(conv.geometry):
            size = self._tiling(phase).panel_bytes
            found += passes(conv, phase, size, self.machine, conv.geometry.rank)
        return [(each, self._prepared(each)) for each in found]

    def _tiling(self, phase: Phase) -> tiling.Tiling:
        x, groups = self.problem.x, self.problem.geometry.groups
        depth = phase.taps * x.shape[1] // groups
        return tiling.tiling(self.machine, x.dtype, groups, self.problem.out.shape[1], depth)

    def _prepared(self, part: Pass) -> PhaseLaunch:
        conv, phase, tiled = self.problem, part.phase, self._tiling(part.phase)
        x, out, geometry, taps = conv.x, conv.out, conv.geometry, phase.kernel_coordinates
        fixed = x.is_planar, geometry.padding_mode, part.activation, part.has_residual
        launch = direct(TYPE_OF[x.dtype], tiled.tile, *fixed).prepare(
            x_channel=x.strides[1],
            out_channel=out.strides[1],
            zeros=zero_row(x),
            panel_count=tiled.panels,
            slab=tiled.fitting * tiled.panel_size,
            **describe_phase(phase, x, out, tiling.direct_block_tiles(phase.taps)),
            **describe_weight(taps, conv.weight, geometry.groups, geometry.transposed),
        )
        return PhaseLaunch(phase, x.shape[0], tiled, launch, self.machine.threads)

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        fetched, rows = 0 if region is None else plan.fetched_bytes(self.problem.x), None
        for part, launch in self._launches:
            if part.is_first and region is not None:
                rows = region.of(part.phase)
            yield launch.work(part.operands(inputs, out), out, rows, fetched_bytes=fetched)
