"""The gradients of a dense convolution."""

from collections.abc import Sequence

import torch
from torch import Tensor

from skimconv.backends.adapters import ByAdjoint
from skimconv.backends.llvm import conv as direct
from skimconv.backends.llvm import plan, tiling
from skimconv.backends.llvm.conv.gradient_kernels import pair_walk, weight_gradient
from skimconv.backends.llvm.panels import describe_weight
from skimconv.backends.llvm.pointwise.transposing import channels_last
from skimconv.backends.llvm.taps import LINE, describe_phase, zero_row
from skimconv.backends.torch.dense import bias_gradient
from skimconv.core import memory
from skimconv.core.cache import lazy
from skimconv.core.layout import TensorSpec, dense_spec, spec_of
from skimconv.core.machine import Machine
from skimconv.core.plan import Algorithm, Cost
from skimconv.core.problem import Conv, ConvGradients, GradientInputs, Gradients
from skimconv.core.region import Region
from skimconv.geometry import Phase
from skimconv.jit.kernel import Launch
from skimconv.jit.tables import table
from skimconv.jit.types import TYPE_OF

_ROW_SLOWNESS, _WEIGHT_SLOWNESS = 1.5, 10.0  # of the weight's gradient, over the convolution
# Adding to memory at every tap is slower than the direct kernel, more so channels-first.
_MOST_WALKED_SHARE, _MOST_PLANAR_WALKED_SHARE = 0.7, 0.3
# Reading channels-first costs a third more for each product; a copy, about 250 such thirds.
_FEWEST_COPIED_CHANNELS, _FEWEST_COPIED_USES = 8, 250

_Reductions = tuple[tiling.Tiling, list[tuple[Phase, Tensor | None, Launch]]]


class DirectGradients(ByAdjoint):
    """Under a small region, that of x is added up from the region's own pairs of row and tap."""

    name = "direct"

    @staticmethod
    def estimate_weight(conv: Conv, machine: Machine) -> Cost | None:
        if conv.nonzeros is not None:
            return None
        cycles = _ROW_SLOWNESS * direct.row_cycles(conv, machine)
        once = _WEIGHT_SLOWNESS * direct.weight_cycles(conv)
        return plan.cost(conv, machine, cycles, once, 1 + conv.geometry.most_phases)

    def __init__(
        self, problem: ConvGradients, machine: Machine, forward: Sequence[Algorithm]
    ) -> None:
        super().__init__(problem, machine, forward)
        self._reductions: dict[TensorSpec, _Reductions] = {}  # for x, and for its copy

    def run(self, inputs: GradientInputs, out: Tensor | None, region: Region | None) -> Gradients:
        (for_x, for_weight, for_bias), conv = self.problem.wanted, self.problem.conv
        most = _MOST_WALKED_SHARE if conv.x.is_channels_last else _MOST_PLANAR_WALKED_SHARE
        grad_x = None
        if for_x and region is not None and (region.share or 0) < most:
            grad_x = self._walk_pairs(inputs, region)
        elif for_x:
            grad_x = self.of_input(inputs._replace(grad=self.cleared(inputs.grad, region)), region)
        if not for_weight:
            return (
                grad_x,
                None,
                bias_gradient(self.cleared(inputs.grad, region)) if for_bias else None,
            )
        grad_weight, grad_bias = self._of_parameters(inputs, region)
        return grad_x, grad_weight, grad_bias if for_bias else None

    @lazy
    def _walks(self) -> list[tuple[Phase, tiling.Tiling, Launch]]:
        conv, found = self.problem.conv, []
        grad, geometry = conv.out, conv.geometry
        grad_x = dense_spec(conv.x.shape, conv.x.is_channels_last, self._sums.dtype)
        groups, inputs = geometry.groups, grad.shape[1] // geometry.groups
        for phase in tiling.checked_phases(geometry):
            depth, taps = phase.taps * inputs, phase.kernel_coordinates
            tiled = tiling.tiling(self.machine, grad.dtype, groups, grad_x.shape[1], depth)
            launch = pair_walk(TYPE_OF[grad.dtype], tiled.tile).prepare(
                grad_channel=grad.strides[1],
                x_channel=grad_x.strides[1],
                panel_count=tiled.panels,
                slab=tiled.fitting * tiled.panel_size,
                held=tiled.tile.rows * inputs,
                **describe_phase(phase, grad_x, grad, block_tiles=2),
                **describe_weight(taps, conv.weight, groups, not geometry.transposed),
            )
            found.append((phase, tiled, launch))
        return found

    def _walk_pairs(self, inputs: GradientInputs, region: Region) -> Tensor:
        grad, x, weight, _ = inputs
        last = self.problem.conv.x.is_channels_last
        grad_x = memory.zeros(x, x.shape, last, memory.wide_dtype(x))
        for phase, tiled, launch in self._walks:
            rows = region.of(phase)
            if rows.count == 0 or phase.taps == 0:
                continue
            split = tiled.split(rows.count, self.machine.threads)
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
        return grad_x.to(x.dtype)

    @lazy
    def _sums(self) -> TensorSpec:
        weight = self.problem.conv.weight
        wide = torch.promote_types(weight.dtype, torch.float32)
        return dense_spec(weight.shape, weight.is_channels_last, wide)

    def _prepare_reductions(self, x: TensorSpec) -> _Reductions:
        grad, geometry = self.problem.conv.out, self.problem.conv.geometry
        groups, phases, found = geometry.groups, tiling.checked_phases(geometry), []
        inputs = x.shape[1] // groups
        depth = max(phase.taps for phase in phases) * inputs
        tiled = tiling.tiling(self.machine, x.dtype, groups, grad.shape[1], depth)
        variant = weight_gradient(
            TYPE_OF[x.dtype], tiled.tile, inputs % tiled.tile.rows, x.is_planar
        )
        for phase in phases:
            block_tiles = tiling.reduction_block_tiles(phase.taps)
            launch = variant.prepare(
                x_channel=x.strides[1],
                grad_channel=grad.strides[1],
                weight_part=self._sums.elements,
                bias_part=grad.shape[1],
                zeros=zero_row(x),
                panel_count=tiled.panels,
                slab=tiled.fitting * tiled.panel_size,
                held=block_tiles * LINE * tiled.width,
                uses=2 * phase.taps * block_tiles,
                use_counts=phase.taps,
                **describe_phase(phase, x, grad, block_tiles),
                **describe_weight(
                    phase.kernel_coordinates, self._sums, groups, geometry.transposed
                ),
            )
            found.append((phase, plan.by_border(phase, x.shape[0]), launch))
        return tiled, found

    def _of_parameters(
        self, inputs: GradientInputs, region: Region | None
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the weight, in its layout, and of the bias."""
        (grad, x, weight, _), conv, sums = inputs, self.problem.conv, self._sums
        total_rows = grad.numel() // grad.shape[1] if region is None else region.count
        uses = conv.products / conv.x.elements * (1 if region is None else region.share or 0)
        is_wide = x.shape[1] >= _FEWEST_COPIED_CHANNELS
        if conv.x.is_planar and is_wide and uses >= _FEWEST_COPIED_USES:
            x = channels_last(x)
        if (spec := spec_of(x)) not in self._reductions:
            self._reductions[spec] = self._prepare_reductions(spec)
        tiled, phases = self._reductions[spec]
        split = tiled.split_reduction(total_rows // len(phases), self.machine.threads)
        shape, strides = (split.chunks, *sums.shape), (weight.numel(), *sums.strides)
        parts = x.new_empty_strided(shape, strides, dtype=sums.dtype)
        if conv.geometry.transposed:
            parts.zero_()  # a tap may belong to a phase that has no output
        bias_parts = parts.new_empty((len(phases), split.chunks, grad.shape[1]))
        for number, (phase, every_row, launch) in enumerate(phases):
            rows = None if region is None else region.of(phase)
            row_count = x.shape[0] * phase.rows if rows is None else rows.count
            launch(
                split.tasks,
                x=x,
                grad=grad,
                grad_weight=parts,
                grad_bias=bias_parts[number],
                fetched_bytes=0 if rows is None else plan.fetched_bytes(spec),
                rows=every_row if rows is None else rows.listed(),
                row_count=row_count,
                chunk_rows=tiling.ceil_div(row_count, split.chunks * LINE) * LINE,
                chunks=split.chunks,
                slab_panels=split.slab_panels,
            )
        grad_weight = parts.sum(0) if split.chunks > 1 else parts[0]
        return grad_weight.to(x.dtype), bias_parts.sum((0, 1)).to(x.dtype)


def _bands(
    phase: Phase, rows: Tensor, split: tiling.Split, grad_x: Tensor
) -> list[tuple[int, ...]]:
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
        line = min(max(tiling.ceil_div(coordinate - shift, leg.step), 0), lines)
        return (sample * lines + line) * line_rows

    ordered = sorted(cuts)
    bounds = [[first_row_reaching(*cut, shift) for cut in ordered] for shift in (farthest, nearest)]
    starts, stops = torch.searchsorted(rows, rows.new_tensor(bounds)).tolist()
    offsets = [
        (n * grad_x.stride(0) + at * grad_x.stride(2)) * grad_x.itemsize for n, at in ordered
    ]
    return list(zip(starts, stops[1:], offsets, offsets[1:], strict=False))
