"""Convolution at the active positions only: gather their patches, multiply, and scatter.

    for each phase, and each chunk of its active rows:
        patches[row, tap, channel] = x at that row and tap, or 0 on padding
        out[row] = activation(patches[row] @ matrix + bias + residual[row])

The gradients take the same chunks. Sums are float32, or float64 for such operands. No operand is
empty.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from skimconv.backends.torch import dense
from skimconv.backends.torch.epilogue import finished
from skimconv.backends.torch.padding import source_of
from skimconv.backends.torch.region import Chunk, Place, chunks, numbered, read, write
from skimconv.core import memory
from skimconv.core.layout import rows_of
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Conv, ConvGradients, ConvInputs, GradientInputs, Gradients
from skimconv.core.region import Region
from skimconv.geometry import Geometry, Phase

# Costs, in the products that PyTorch's dense convolution does in the same time on a CPU.
_GATHERED_PRODUCT = 1.5
_GATHERED_ELEMENT = 180  # from a channels-first input; half of that from a channels-last one
_GATHERED_TAP = 900  # its coordinates, and the start of a copy
_DENSE_ELEMENT = 30  # an output, written and then masked
_PHASE = 30e6  # the calls for a few chunks


def _beside(conv: Conv, rival: float) -> Cost:
    """`rival` is the time of PyTorch's dense algorithm under a mask, which wins without one."""
    geometry, inputs, outputs = conv.geometry, conv.x.shape[1], conv.out.shape[1]
    gathered = _GATHERED_TAP + _GATHERED_ELEMENT * (outputs if conv.is_depthwise else inputs)
    work = conv.positions * geometry.taps * gathered + _GATHERED_PRODUCT * conv.products
    work += conv.out.elements * _GATHERED_ELEMENT
    unit = rival / (conv.products + conv.out.elements * _DENSE_ELEMENT)
    return Cost(math.inf, geometry.most_phases * _PHASE * unit, work * unit)


class _Patches(NamedTuple):
    """Where the taps of some rows fall."""

    place: Place  # broadcasts to [rows, *kernel], and is inside the input
    kept: Tensor | None  # [rows, taps], false on padding; None if all are

    def cleared(self, values: Tensor) -> Tensor:
        """Fresh [rows, taps, channels], with zeros for the taps that are not kept."""
        if self.kept is not None:
            dense.masked_(values, self.kept[:, :, None])
        return values

    def of(self, x: Tensor) -> Tensor:
        return self.cleared(read(x, self.place).flatten(1, -2)).to(memory.wide_dtype(x))


def _patches(phase: Phase, chunk: Chunk, counted: Tensor | None = None) -> _Patches:
    """Rows that are not `counted` keep no tap."""
    sample, *coordinates = (each.view(-1, *[1] * len(phase.legs)) for each in chunk.place)
    place, kept = [sample], None if counted is None else counted.view(sample.shape)
    for number, (leg, row) in enumerate(zip(phase.legs, coordinates, strict=True), 1):
        taps = torch.arange(len(leg.taps), device=row.device) * leg.reach + leg.origin
        at = torch.add(taps.view(-1, *[1] * (len(phase.legs) - number)), row, alpha=leg.step)
        reach, travel = (len(leg.taps) - 1) * leg.reach, (len(leg.rows) - 1) * leg.step
        if leg.origin + min(reach, 0) >= 0 and leg.origin + travel + max(reach, 0) < leg.size:
            place.append(at)
            continue
        place.append(source_of(at, leg.size, phase.padding_mode))
        if phase.padding_mode == "zeros":
            kept = place[-1] == at if kept is None else kept & (place[-1] == at)
    if kept is not None:
        kept = kept.expand(-1, *map(len, phase.kernel_coordinates)).flatten(1)
    return _Patches(place, kept)


def _chunks_of(phase: Phase, region: Region | None, x: Tensor, out: Tensor) -> Iterator[Chunk]:
    grid = len(x), *(len(leg.rows) for leg in phase.legs)
    rows = None if region is None else region.of(phase)
    return chunks(rows, grid, phase.taps, max(x.shape[1], out.shape[1]), x)


def _taps_of(phase: Phase, weight: Tensor, geometry: Geometry) -> Tensor:
    """A view [groups, *kernel, inputs, outputs] of the taps that `phase` uses."""
    taps = (slice(each.start, each.stop, each.step) for each in phase.kernel_coordinates)
    grouped = torch.unflatten(weight[(slice(None), slice(None), *taps)], 0, (geometry.groups, -1))
    return grouped.movedim((1, 2), (-2, -1) if geometry.transposed else (-1, -2))


class _Matrices:
    """The three products of a phase, on patches [rows, taps, C] and on rows [rows, K]."""

    def __init__(self, taps: Tensor) -> None:
        self._groups, *_, self._inputs, _ = taps.shape
        self._matrices = taps.flatten(1, -2).to(memory.wide_dtype(taps)).contiguous()

    def _by_group(self, values: Tensor) -> Tensor:
        """[rows, ..., channels] as [groups, rows, all else]."""
        return torch.unflatten(values, -1, (self._groups, -1)).movedim(-2, 0).flatten(2)

    def forward(self, patches: Tensor) -> Tensor:
        return (self._by_group(patches) @ self._matrices).transpose(0, 1).flatten(1)

    def for_patches(self, grad: Tensor) -> Tensor:
        parts = torch.unflatten(self._by_group(grad) @ self._matrices.mT, 2, (-1, self._inputs))
        return parts.movedim(0, 2).flatten(2).contiguous()

    def for_taps(self, patches: Tensor, grad: Tensor) -> Tensor:
        """In the order of `_taps_of`."""
        return self._by_group(patches).mT @ self._by_group(grad)


class _PerChannel:
    """The same with one input channel in each group, where matrices would be tiny."""

    def __init__(self, taps: Tensor) -> None:
        weights = taps.flatten(1, -2).to(memory.wide_dtype(taps))
        self._weights = weights.permute(2, 1, 0).contiguous()  # [multiplier, taps, groups]

    def _by_output(self, grad: Tensor) -> tuple[Tensor, ...]:
        return grad.view(len(grad), 1, -1, len(self._weights)).unbind(3)

    def forward(self, patches: Tensor) -> Tensor:
        return torch.stack([(patches * each).sum(1) for each in self._weights], 2).flatten(1)

    def for_patches(self, grad: Tensor) -> Tensor:
        parts = map(torch.mul, self._by_output(grad), self._weights)
        return sum(parts, next(parts)).contiguous()

    def for_taps(self, patches: Tensor, grad: Tensor) -> Tensor:
        return torch.stack([(patches * each).sum(0).T for each in self._by_output(grad)], 2)


def _products(taps: Tensor) -> _Matrices | _PerChannel:
    return _PerChannel(taps) if len(taps) > 1 == taps.shape[-2] else _Matrices(taps)


class Unfolded(Plan[Conv, ConvInputs, Tensor]):
    name, solves = "unfolded", Conv
    route, reason = "gather", "the region is small enough to gather in PyTorch"
    prefers_planar = False

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        if problem.nonzeros is not None:
            return None
        return _beside(problem, dense.cost(problem, machine).fixed)

    def run(self, inputs: ConvInputs, out: Tensor | None, region: Region | None) -> Tensor:
        (x, weight, bias, _, residual, *_), geometry = inputs, self.problem.geometry
        out = self.problem.fresh(x, region is not None) if out is None else out
        for phase in geometry.phases():
            products, rows = _products(_taps_of(phase, weight, geometry)), rows_of(out, phase)
            for chunk in _chunks_of(phase, region, x, out):
                y = products.forward(_patches(phase, chunk).of(x))
                added = None if residual is None else read(rows_of(residual, phase), chunk.place)
                y = finished(y if bias is None else y.add_(bias), added, self.problem.activation)
                write(rows, chunk.place, chunk.repeating(y))
        return out


class UnfoldedGradients(Plan[ConvGradients, GradientInputs, Gradients]):
    name, solves = "unfolded", ConvGradients

    @staticmethod
    def estimate(problem: ConvGradients, machine: Machine) -> Cost | None:
        rival = dense.DenseGradients.estimate(problem, machine)
        return _beside(problem.conv, rival.fixed) if rival and problem.conv.is_zero_padded else None

    def run(self, inputs: GradientInputs, out: Tensor | None, region: Region | None) -> Gradients:
        (grad, x, weight, _), geometry = inputs, self.problem.conv.geometry
        (for_x, for_weight, for_bias), wide = self.problem.wanted, memory.wide_dtype(x)
        grad_x = memory.zeros(x, x.shape, True, wide) if for_x else None
        grad_weight = weight.new_zeros(weight.shape, dtype=wide) if for_weight else None
        grad_bias = grad.new_zeros(grad.shape[1], dtype=wide) if for_bias else None
        for phase in geometry.phases():
            products = _products(_taps_of(phase, weight, geometry))
            for chunk in _chunks_of(phase, region, x, grad):
                rows, counted = read(rows_of(grad, phase), chunk.place).to(wide), None
                if chunk.real < chunk.size:
                    counted = chunk.is_real()
                    rows.masked_fill_(~counted[:, None], 0)
                if grad_bias is not None:
                    grad_bias += rows.sum(0)
                if not phase.taps:
                    continue
                patches = _patches(phase, chunk, counted)
                if grad_weight is not None:
                    taps = _taps_of(phase, grad_weight, geometry)
                    taps += products.for_taps(patches.of(x), rows).view(taps.shape)
                if grad_x is not None:
                    parts = patches.cleared(products.for_patches(rows)).flatten(0, 1)
                    pixels = grad_x.movedim(1, -1).view(-1, x.shape[1])
                    pixels.index_add_(0, numbered(patches.place, x).flatten(), parts)
        return dense.rounded((grad_x, grad_weight, grad_bias), x.dtype)
