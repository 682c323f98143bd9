"""Convolutions of bytes, and of bfloat16 where the CPU has its dot product."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skimconv.backends.llvm import plan, tiling
from skimconv.backends.llvm.dots.epilogue import Epilogue
from skimconv.backends.llvm.dots.kernel import FETCHES, UNROLLED, dots
from skimconv.backends.llvm.dots.packing import Packing
from skimconv.backends.llvm.plan import Launches, Work
from skimconv.backends.llvm.pointwise import Elementwise
from skimconv.backends.llvm.rows import over_rows
from skimconv.backends.llvm.taps import describe_phase
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core import memory
from skimconv.core.cache import lazy
from skimconv.core.layout import TensorSpec, dense_spec
from skimconv.core.machine import Machine, Tile
from skimconv.core.operations import COPY
from skimconv.core.plan import Cost
from skimconv.core.problem import Apply, Conv, ConvInputs, QuantizedConv
from skimconv.core.quantization import MOST_PRODUCTS
from skimconv.core.region import Region
from skimconv.core.strips import WORD
from skimconv.geometry import Phase
from skimconv.jit.dot import byte_offset
from skimconv.jit.kernel import CACHE_LINE
from skimconv.jit.target import current_target

FEW_BYTES = 16  # of a pixel, below which a line's taps are better read as one
_SLOWNESS, _SPELLED_SLOWNESS = 1.55, 2.8  # of a step, with the instruction and without
_TAP_CYCLES, _PANEL_TAP_CYCLES, _RESULT_CYCLES = 3.5, 1.5, 0.5
_LANE_CYCLES, _WEIGHT_CYCLES, _COPY_CYCLES = 1.5, 0.2, 2.0
_PACKING_SECONDS, _PACKING_CYCLES = 200e-6, 6.0  # in PyTorch, for weights that may have changed
_CALL_SLOWNESS = 1.3  # so that PyTorch, which has the same instruction, gets whole maps
_TASKS_PER_THREAD = 8
_ROWS_WORTH_WEIGHTS = 48  # for each thread, which then reads all weights and only its own rows


def _merges(conv: Conv) -> bool:
    geometry, last = conv.geometry, conv.geometry.axes[-1]
    is_plain = geometry.groups == 1 == last.dilation and not geometry.transposed
    is_narrow = conv.x.shape[1] * conv.x.dtype.itemsize < FEW_BYTES
    return is_plain and is_narrow and last.before == 0 >= last.after


class _Shape(NamedTuple):
    """`depth` is the bytes that a tap reads, and `outputs` counts a group, unless depthwise."""

    x: TensorSpec  # as the kernel reads it
    merges: bool
    is_depthwise: bool
    depth: int
    outputs: int
    tile: Tile
    width: int
    panels: int

    @classmethod
    def of(cls, conv: Conv, machine: Machine) -> "_Shape | None":
        x, groups, lanes = conv.x, conv.geometry.groups, machine.lanes(conv.x.dtype)
        (inputs, outputs), merges = (each.shape[1] for each in (x, conv.out)), _merges(conv)
        if x.is_planar or (merges and x.strides[-1] != inputs):
            x = dense_spec(x.shape, True, x.dtype)
        if inputs == outputs == groups >= lanes and x.dtype == torch.uint8:
            vectors = 2 if outputs % (2 * lanes) == 0 or outputs > 8 * lanes else 1
            tile, width = Tile(min(machine.registers // 4, 8), vectors), vectors * lanes
            return cls(x, False, True, 1, outputs, tile, width, ceil_div(outputs, width))
        depth = (
            inputs // groups * x.dtype.itemsize * (conv.geometry.axes[-1].kernel if merges else 1)
        )
        # A repeated bfloat16 would turn an infinity into NaN.
        if depth < WORD or (x.dtype.is_floating_point and depth % WORD):
            return None
        tiles, outputs = machine.dot_tiles(x.dtype), outputs // groups
        tile = min(tiles, key=lambda tile: tiling.cycles_per_row(tile, lanes, outputs))
        width = tile.vectors * lanes
        return cls(x, merges, False, depth, outputs, tile, width, groups * ceil_div(outputs, width))

    def panel_size(self, taps: int) -> int:
        """In words."""
        row = self.width // 2 if self.is_depthwise else ceil_div(self.depth, WORD) * self.width
        return self.width + taps * row


def _conv_of(problem: Conv | QuantizedConv) -> Conv:
    return problem if isinstance(problem, Conv) else problem.conv


class Dots(Launches[Conv | QuantizedConv, ConvInputs]):
    name, solves, route, reason = "dots", (Conv, QuantizedConv), "gather", "dense weight"
    prefers_planar = False

    @staticmethod
    def estimate(problem: Conv | QuantizedConv, machine: Machine) -> Cost | None:
        conv = _conv_of(problem)
        geometry, is_native = conv.geometry, conv.x.dtype in machine.dot_products
        if conv is not problem:
            is_taken = conv.weight.elements // conv.out.shape[1] <= MOST_PRODUCTS
        else:  # the instruction takes subnormal numbers for 0
            is_taken = is_native and not conv.exact
        if not is_taken or conv.nonzeros is not None or not (shape := _Shape.of(conv, machine)):
            return None
        taps = geometry.taps // (geometry.axes[-1].kernel if shape.merges else 1)
        if shape.is_depthwise:
            each = _LANE_CYCLES * shape.tile.vectors
        else:
            each = (
                ceil_div(shape.depth, WORD) * tiling.cycles_per_step(shape.tile) / shape.tile.rows
            )
            each *= _SLOWNESS if is_native else _SPELLED_SLOWNESS
        rows = ceil_div(conv.positions, shape.tile.rows) * shape.tile.rows
        cycles = rows * taps * (_TAP_CYCLES + shape.panels * (each + _PANEL_TAP_CYCLES))
        cycles += _RESULT_CYCLES * conv.out.elements
        once = _WEIGHT_CYCLES * conv.weight.elements * conv.x.dtype.itemsize
        once += _COPY_CYCLES * conv.x.elements * (shape.x != conv.x)
        if not conv.has_fixed_weights:
            cycles *= _CALL_SLOWNESS
            once += _PACKING_CYCLES * conv.weight.elements
        cost = plan.cost(conv, machine, cycles, once, geometry.most_phases)
        return (
            cost if conv.has_fixed_weights else cost.plus(_PACKING_SECONDS * geometry.most_phases)
        )

    @lazy
    def _phases(self) -> list["_PhaseLaunch"]:
        conv = _conv_of(self.problem)
        shape = _Shape.of(conv, self.machine)
        assert shape is not None
        steps = self.problem.steps if isinstance(self.problem, QuantizedConv) else None
        given = conv, self.machine, shape, Epilogue(conv, steps)
        return [_PhaseLaunch(*given, each) for each in tiling.checked_phases(conv.geometry)]

    def fresh(self, inputs: ConvInputs, region: Region | None) -> Tensor:
        conv = _conv_of(self.problem)
        return conv.fresh(inputs.x.new_empty(0, dtype=conv.out.dtype), region is not None)

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        given, read = _conv_of(self.problem).x, self._phases[0].shape.x
        if inputs.packed is None:
            inputs = inputs._replace(packed={})
        if read != given:
            copy = memory.empty(inputs.x, read.shape, channels_last=True)
            copying = Elementwise(Apply(COPY, (given,), read), self.machine)
            yield from copying.work([inputs.x], copy, None)
            inputs = inputs._replace(x=copy)
        for each in self._phases:
            yield each.work(inputs, out, None if region is None else region.of(each.phase))


class _PhaseLaunch:
    def __init__(
        self, conv: Conv, machine: Machine, shape: _Shape, epilogue: Epilogue, phase: Phase
    ) -> None:
        self.phase, self.shape, self._machine, self._epilogue = phase, shape, machine, epilogue
        geometry, zero = conv.geometry, epilogue.steps.x.zero if epilogue.steps else 0
        is_offset = epilogue.steps is not None and not shape.is_depthwise
        missed = byte_offset(current_target().cpu) * is_offset - zero
        kind = geometry.groups, geometry.transposed, shape.merges, shape.is_depthwise
        self._packing = Packing(phase.kernel_coordinates, *kind, shape.width, missed)
        if shape.merges:
            phase = phase._replace(legs=(*phase.legs[:-1], phase.legs[-1]._replace(taps=range(1))))
        self._rows, self._taps = conv.x.shape[0] * phase.rows, phase.taps
        self._panel_size = shape.panel_size(phase.taps)
        pixel = max(conv.x.shape[1] * conv.x.dtype.itemsize, shape.depth)
        variant = dots(epilogue.form, shape.tile, geometry.padding_mode, shape.is_depthwise)
        self._launch = variant.prepare(
            numbers=epilogue.numbers,
            depth=shape.depth,
            outputs=shape.outputs,
            group_panels=ceil_div(shape.outputs, shape.width),
            panel_size=self._panel_size,
            panel_count=shape.panels,
            out_channel=conv.out.strides[1],
            keeps_taps=int(missed != 0),
            padding=torch.full((pixel,), zero, dtype=torch.uint8, device="cpu"),
            **describe_phase(phase, shape.x, conv.out, tiling.direct_block_tiles(phase.taps)),
        )

    def _split(self, count: int) -> tuple[int, dict[str, int]]:
        """Threads share the rows if all weights stay in L2, and otherwise the panels first."""
        shape, threads, l2 = self.shape, self._machine.threads, self._machine.l2_bytes
        words, height = shape.panels * self._panel_size, shape.tile.rows
        tasks = min(tiling.task_count(count * words, threads), _TASKS_PER_THREAD * threads)
        is_light = words * WORD <= l2 // 2 and count >= _ROWS_WORTH_WEIGHTS * threads
        if is_light or shape.is_depthwise:
            slab = shape.panels
        else:
            fitting = max(l2 // 4 // (self._panel_size * WORD), 1)
            slab = min(fitting, max(shape.panels // (2 * threads), 1))
        slabs = ceil_div(shape.panels, slab)
        wanted = (
            ceil_div(tasks, slabs)
            if is_light or count > 1024
            else threads // math.gcd(slabs, threads)
        )
        tiles = ceil_div(count, min(wanted, tasks) * height)
        chunks = ceil_div(count, tiles * height)
        turns = self._taps * max(shape.depth // (UNROLLED * WORD), 1)
        block = min(tiles, tiling.direct_block_tiles(self._taps)) if slab > 1 else tiles
        pace = ceil_div(self._panel_size * WORD, FETCHES * max(turns * block, 1))
        return slabs * chunks, {
            "slab_panels": slab,
            "chunk_rows": tiles * height,
            "chunks": chunks,
            "pace": 0 if is_light else min(pace, CACHE_LINE),
        }

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Work:
        assert inputs.packed is not None
        tasks, listed = over_rows(self._split, self._rows, region, "row_count")
        if tasks == 0:
            return self._launch, 0, {}
        if self._packing not in inputs.packed:
            inputs.packed[self._packing] = self._packing.panels(inputs.weight)
        scales, biases = self._epilogue.of_channels(inputs, self.shape.width)
        tensors: dict[str, Any] = {
            "x": inputs.x,
            "out": out,
            "residual": inputs.residual,
            "packed": inputs.packed[self._packing],
            "scales": scales,
            "biases": biases,
            "fetched_bytes": 0 if region is None else plan.fetched_bytes(self.shape.x),
        }
        return self._launch, tasks, tensors | listed
