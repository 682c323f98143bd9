"""A model's narrow layers, whose channels would leave a vector or a tap nearly empty."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from skimconv.backends.llvm import conv as direct
from skimconv.backends.llvm import plan, rows, tiling
from skimconv.backends.llvm.lines.kernel import few_inputs, few_outputs
from skimconv.backends.llvm.matrix.product import Matrix, wide_bytes
from skimconv.backends.llvm.plan import KernelPlan, Work
from skimconv.backends.llvm.region.tiles import touched_tiles, wanted_tiles
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core.cache import lazy
from skimconv.core.machine import Machine, Tile
from skimconv.core.memory import wide_dtype
from skimconv.core.plan import Cost
from skimconv.core.problem import Conv, ConvInputs
from skimconv.core.region import Region
from skimconv.geometry import Axis, Geometry
from skimconv.jit.kernel import Launch
from skimconv.jit.tables import table
from skimconv.jit.types import TYPE_OF

_MOST_INPUTS, _MOST_OUTPUTS = 8, 12
_MOST_STEP, _MOST_TAPS, _LONGEST_AXIS = 16, 1024, 1 << 16
_MOST_ENTRIES = 1 << 20  # of the table of an axis: its outputs by its taps
_MOST_STAGED = 4  # times L2
_MOST_PIXELS = 14  # of a tile, which all have one address register
_LINE_CYCLES, _TAP_CYCLES = 150.0, 12.0  # to find a line's taps; and for a tile to start on one
_STAGE_CYCLES, _SQUARE_CYCLES, _LANE_CYCLES = 0.4, 1.0, 2.0  # for each element
_SLOWNESS = 1.3


def _slots(geometry: Geometry) -> int:
    return math.prod(min(axis.window, axis.input) for axis in geometry.axes[:-1])


def _applies(conv: Conv, machine: Machine) -> bool:
    geometry, last = conv.geometry, conv.geometry.axes[-1]
    line = conv.x.shape[1] * (
        last.input + last.window + abs(last.before) + max(last.after, 0) * (not geometry.transposed)
    )
    return (
        (conv.nonzeros, geometry.groups) == (None, 1)
        and conv.has_fixed_weights
        and conv.is_zero_padded
        and geometry.taps <= _MOST_TAPS
        and max(last.stride, last.dilation) <= _MOST_STEP
        and all(
            0 <= axis.before <= axis.window and axis.output <= _LONGEST_AXIS
            for axis in geometry.axes
        )
        and all(axis.output * axis.kernel <= _MOST_ENTRIES for axis in geometry.axes[:-1])
        and _slots(geometry) * line * wide_bytes(conv.x.dtype) <= _MOST_STAGED * machine.l2_bytes
    )


def _cost(conv: Conv, machine: Machine, line_cycles: float) -> Cost:
    """They write beyond a region."""
    x, axes = conv.x, conv.geometry.axes
    each = _LANE_CYCLES if x.is_planar or x.shape[1] < 8 else _SQUARE_CYCLES
    again = math.prod(max(axis.kernel / axis.stride, 1) for axis in axes[:-2])
    staging = x.elements * again * (_STAGE_CYCLES if x.strides[-1] == 1 else each)
    lines = math.prod(conv.out.mask_shape[:-1])
    cycles = staging + lines * (_LINE_CYCLES + line_cycles * _SLOWNESS * 2 / machine.fma_per_cycle)
    return plan.cost(conv, machine, cycles, direct.weight_cycles(conv)).without_regions()


def _axis_table(axis: Axis, transposed: bool, strides: tuple[int, int, int]) -> np.ndarray:
    """`strides` are of the inputs, the slots and the taps."""
    at, taps = np.arange(axis.output)[:, None], np.arange(axis.kernel)
    if transposed:
        sources, rest = np.divmod(at + axis.before - taps * axis.dilation, axis.stride)
    else:
        sources, rest = at * axis.stride + taps * axis.dilation - axis.before, 0 * at
    is_met = (sources >= 0) & (sources < axis.input) & (rest == 0)
    order = np.argsort(~is_met, axis=1, kind="stable")
    sources = np.take_along_axis(sources, order, 1)
    fields = np.stack([sources, sources % min(axis.window, axis.input), order], 2) * strides
    return np.column_stack([is_met.sum(1), fields.reshape(axis.output, -1)])


def _describe_lines(conv: Conv, machine: Machine, left: int, length: int) -> dict[str, Any]:
    """The arguments for staged lines of `length`, whose pixels start at `left`."""
    x, out, geometry, lanes = conv.x, conv.out, conv.geometry, machine.lanes(conv.x.dtype)
    axes, tables, start, slots, taps = [], [np.zeros(1)], 1, 1, geometry.axes[-1].kernel
    for dim in range(geometry.rank, 1, -1):
        axis = geometry.axes[dim - 2]
        tables.append(_axis_table(axis, geometry.transposed, (x.strides[dim], slots, taps)))
        axes.append([axis.output, out.strides[dim], start, tables[-1].size // axis.output])
        start, slots = start + tables[-1].size, slots * min(axis.window, axis.input)
        taps *= axis.kernel
    pitch = (ceil_div(max(length, left + x.shape[-1]), lanes) | 1) * lanes
    return {
        "axes": table(axes),
        "taps": table(np.concatenate([each.ravel() for each in tables])),
        "rank": len(axes),
        "x_sample": x.strides[0],
        "x_channel": x.strides[1],
        "x_pixel": x.strides[-1],
        "out_sample": out.strides[0],
        "out_pixel": out.strides[-1],
        "inputs": x.shape[1],
        "width": x.shape[-1],
        "all_taps": taps,
        "left": left,
        "pitch": pitch,
        "slots": slots,
        "slot_size": x.shape[1] * pitch,
        "staged": slots * x.shape[1] * pitch,
        "held": slots,
        "entries": 3 * taps,
    }


class _ByLines(KernelPlan):
    route, reason, skips, spills = "gather", "dense weight", False, True

    @property
    def _tile_width(self) -> int:
        raise NotImplementedError

    def terms(self, inputs: ConvInputs, region: Region) -> Sequence[tuple[Region, float]]:
        return [(touched_tiles(region, self._tile_width), 1)]

    def _shared_out(self, region: Region | None) -> tuple[int, dict[str, Any]]:
        """Long chunks stage few lines twice, but a region may lie in one or two of them."""
        conv, threads = self.problem, self.machine.threads
        lines, products = (
            math.prod(conv.out.mask_shape[:-1]),
            conv.products + 16 * conv.out.elements,
        )
        most = tiling.task_count(products, threads)
        chunk = ceil_div(lines, min(most, 4 * threads) if region is None else most)
        tiles = wanted_tiles(region, self._tile_width)
        return ceil_div(lines, chunk), {"lines": lines, "chunk": chunk, **tiles}


def _matrix(conv: Conv, machine: Machine) -> Matrix:
    spare = machine.registers - 2
    tiles = [Tile(min(spare // wide - 1, _MOST_PIXELS), wide) for _, wide in machine.tiles]
    return Matrix.of(conv, machine, conv.out.shape[-1], tiles)


class FewInputs(_ByLines):
    name = "few_inputs"

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        x, out, geometry = problem.x, problem.out, problem.geometry
        if x.shape[1] > _MOST_INPUTS or out.is_planar or geometry.transposed:
            return None
        if not _applies(problem, machine):
            return None
        matrix = _matrix(problem, machine)
        starts = matrix.depth / geometry.axes[-1].kernel * matrix.panels / matrix.shape.tile.rows
        width = out.shape[-1]
        return _cost(problem, machine, matrix.cycles(width) + width * (starts + out.shape[1] / 2))

    @property
    def _tile_width(self) -> int:
        return self._prepared[0].shape.tile.rows

    @lazy
    def _prepared(self) -> tuple[Matrix, Launch]:
        conv, last = self.problem, self.problem.geometry.axes[-1]
        matrix = _matrix(conv, self.machine)
        length = (last.output + matrix.shape.tile.rows) * last.stride + last.window
        arguments = _describe_lines(conv, self.machine, last.before, length)
        variant = few_inputs(TYPE_OF[conv.x.dtype], matrix.shape, *last[2:5])
        launch = variant.prepare(out_width=last.output, **arguments, **matrix.arguments("matrix"))
        return matrix, launch

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        (matrix, launch), (tasks, lines) = self._prepared, self._shared_out(region)
        tensors = {"x": inputs.x, "out": out, "residual": inputs.residual}
        yield launch, tasks, tensors | lines | {"matrix": matrix.packed(inputs)}


def _pixel_tile(conv: Conv, machine: Machine) -> tuple[Tile, float]:
    """Output channels by vectors of pixels; and its cycles for one tap of a line and an input."""
    outputs, last, lanes = conv.out.shape[1], conv.geometry.axes[-1], machine.lanes(conv.x.dtype)
    vectors = ceil_div(last.output, lanes * (last.stride if conv.geometry.transposed else 1))
    blocks = ceil_div(outputs, machine.registers // 4)
    height, found = ceil_div(outputs, blocks), []
    for wide in (n for n in (6, 4, 3, 2, 1) if (height + 1) * n < machine.registers):
        step = max(height * wide / 2, wide + height / 2, 4)  # most loads span two cache lines
        found.append(
            (
                Tile(height, wide),
                blocks * ceil_div(vectors, wide) * (step + _TAP_CYCLES / conv.x.shape[1]),
            )
        )
    return min(found, key=lambda each: each[1])


class FewOutputs(_ByLines):
    name, prefers_planar = "few_outputs", True

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        out, geometry = problem.out, problem.geometry
        if out.shape[1] > _MOST_OUTPUTS or not (
            geometry.transposed or geometry.axes[-1].stride == 1
        ):
            return None
        if not _applies(problem, machine):
            return None
        outer = math.prod(axis.stride for axis in geometry.axes[:-1]) if geometry.transposed else 1
        products = _pixel_tile(problem, machine)[1] * problem.x.shape[1] * geometry.taps / outer
        is_adjacent = out.strides[-1] * geometry.axes[-1].stride == 1
        storing = out.shape[1] * out.shape[-1] * (_STAGE_CYCLES if is_adjacent else _LANE_CYCLES)
        return _cost(problem, machine, products + storing)

    @property
    def _tile_width(self) -> int:
        """Of the same tile in all phases."""
        lanes, last = self.machine.lanes(self.problem.x.dtype), self.problem.geometry.axes[-1]
        return self._prepared[0].vectors * lanes * last.stride

    @lazy
    def _prepared(self) -> tuple[Tile, Launch]:
        conv, machine, last = self.problem, self.machine, self.problem.geometry.axes[-1]
        tile, _ = _pixel_tile(conv, machine)
        legs = [each.legs[0] for each in Geometry((last,), 1, conv.geometry.transposed).phases()]
        met = [leg.origin + n * leg.reach for leg in legs for n in range(len(leg.taps))]
        left = max(-min(met, default=0), 0)
        length = (
            left
            + max(met, default=0)
            + len(legs[0].rows)
            + tile.vectors * machine.lanes(conv.x.dtype)
        )
        arguments = _describe_lines(conv, machine, left, length)
        pixels = rows.Extent(max(len(legs[0].rows), 2), (conv.out.strides[-1] * last.stride or 1,))
        access, step = rows.access(conv.out, 0, [pixels])
        variant = few_outputs(
            TYPE_OF[conv.x.dtype], tile, access, conv.activation, conv.has_residual
        )
        phases = [
            (g.rows.start, len(g.rows), len(g.taps), left + g.origin, g.taps.start) for g in legs
        ]
        launch = variant.prepare(
            outputs=conv.out.shape[1],
            out_channel=conv.out.strides[1],
            out_step=step,
            residual_step=step,
            phases=table(phases),
            phase_count=len(phases),
            reach=legs[0].reach,
            tap_step=legs[0].taps.step,
            **arguments,
        )
        return tile, launch

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        assert inputs.packed is not None
        (tile, launch), weight = self._prepared, inputs.weight.flatten(2)
        if (
            key := ("few outputs", tile.rows, self.problem.geometry.transposed)
        ) not in inputs.packed:
            by_taps = weight.permute((2, 0, 1) if self.problem.geometry.transposed else (2, 1, 0))
            biases = torch.zeros_like(by_taps[:1]) + (0 if inputs.bias is None else inputs.bias)
            padded = F.pad(torch.cat([by_taps, biases]), (0, -out.shape[1] % tile.rows))
            blocks = padded.unflatten(2, (-1, tile.rows)).movedim(2, 0)
            inputs.packed[key] = blocks.to(wide_dtype(weight)).contiguous()
        tensors = {"x": inputs.x, "out": out, "residual": inputs.residual}
        tasks, lines = self._shared_out(region)
        yield launch, tasks, tensors | lines | {"weights": inputs.packed[key]}
