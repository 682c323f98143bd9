"""How a convolution is cut into words, panels and tasks, and what that costs."""

import math
from typing import NamedTuple

import torch

from skimconv.backends.llvm import tiling
from skimconv.backends.llvm.dots.kernel import FETCHES, UNROLLED
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core.layout import TensorSpec, dense_spec
from skimconv.core.machine import Machine, Tile
from skimconv.core.problem import Conv
from skimconv.core.strips import WORD
from skimconv.jit.kernel import CACHE_LINE

FEW_BYTES = 16  # of a pixel, below which a line's taps are better read as one
_SLOWNESS, _SPELLED_SLOWNESS = 1.55, 2.8  # of a step, with the instruction and without
_TAP_CYCLES, _PANEL_TAP_CYCLES, _LANE_CYCLES, _RESULT_CYCLES = 3.5, 1.5, 1.5, 0.5
_PLANAR_CYCLES = 4.0  # for each result
_TASKS_PER_THREAD = 8
_ROWS_WORTH_WEIGHTS = 48  # for each thread, which then reads all weights and only its own rows
_MOST_ROWS_OF_A_SLAB = 1024  # that one task goes through


def _merges(conv: Conv) -> bool:
    geometry, last = conv.geometry, conv.geometry.axes[-1]
    is_plain = geometry.groups == 1 == last.dilation and not geometry.transposed
    is_narrow = conv.x.shape[1] * conv.x.dtype.itemsize < FEW_BYTES
    return is_plain and is_narrow and last.before == 0 >= last.after


class Shape(NamedTuple):
    x: TensorSpec  # as the kernel reads it
    merged: int  # taps of the last axis that are read as one
    is_depthwise: bool
    depth: int  # the bytes that a tap reads
    outputs: int  # of a group; of all, if depthwise
    tile: Tile
    width: int
    panels: int

    @classmethod
    def of(cls, conv: Conv, machine: Machine) -> "Shape | None":
        x, groups, lanes = conv.x, conv.geometry.groups, machine.lanes(conv.x.dtype)
        inputs, outputs = x.shape[1], conv.out.shape[1]
        merged = conv.geometry.axes[-1].kernel if _merges(conv) else 1
        if x.is_planar or (merged > 1 and x.strides[-1] != inputs):
            x = dense_spec(x.shape, True, x.dtype)
        if inputs == outputs == groups >= lanes and x.dtype == torch.uint8:
            vectors = 2 if outputs % (2 * lanes) == 0 or outputs > 8 * lanes else 1
            tile, width = Tile(min(machine.registers // 4, 8), vectors), vectors * lanes
            return cls(x, 1, True, 1, outputs, tile, width, ceil_div(outputs, width))
        depth = inputs // groups * x.dtype.itemsize * merged
        # A repeated bfloat16 would turn an infinity into NaN.
        if depth < WORD or (x.dtype.is_floating_point and depth % WORD):
            return None
        tiles, outputs = machine.dot_tiles(x.dtype), outputs // groups
        tile = min(tiles, key=lambda tile: tiling.cycles_per_row(tile, lanes, outputs))
        width = tile.vectors * lanes
        return cls(x, merged, False, depth, outputs, tile, width, groups * ceil_div(outputs, width))

    def panel_size(self, taps: int) -> int:
        """In words."""
        row = self.width // 2 if self.is_depthwise else ceil_div(self.depth, WORD) * self.width
        return self.width + taps * row

    def cycles(self, conv: Conv, machine: Machine) -> float:
        tile, taps = self.tile, conv.geometry.taps // self.merged
        if self.is_depthwise:
            each = _LANE_CYCLES * tile.vectors
        else:
            each = ceil_div(self.depth, WORD) * tiling.cycles_per_step(tile) / tile.rows
            each *= _SLOWNESS if self.x.dtype in machine.dot_products else _SPELLED_SLOWNESS
        rows = ceil_div(conv.positions, tile.rows) * tile.rows
        per_tap = _TAP_CYCLES + self.panels * (each + _PANEL_TAP_CYCLES)
        per_result = _PLANAR_CYCLES if conv.out.is_planar else _RESULT_CYCLES
        return rows * taps * per_tap + per_result * conv.out.elements

    def split(self, machine: Machine, taps: int, rows: int) -> tuple[int, dict[str, int]]:
        """Threads share the rows if all weights stay in L2, and otherwise the panels first."""
        threads, height, size = machine.threads, self.tile.rows, self.panel_size(taps) * WORD
        worth = tiling.task_count(rows * self.panels * size // WORD, threads)
        tasks, slab = min(worth, _TASKS_PER_THREAD * threads), self.panels
        is_light = slab * size <= machine.l2_bytes // 2 and rows >= _ROWS_WORTH_WEIGHTS * threads
        if not (is_light or self.is_depthwise):
            slab = max(min(machine.l2_bytes // 4 // size, self.panels // (2 * threads)), 1)
        slabs = ceil_div(self.panels, slab)
        if is_light or rows > _MOST_ROWS_OF_A_SLAB:
            chunks = ceil_div(tasks, slabs)
        else:  # as few as keep the threads level
            chunks = min(threads // math.gcd(slabs, threads), tasks)
        tiles = ceil_div(rows, chunks * height)
        chunks = ceil_div(rows, tiles * height)
        on_one_panel = min(tiles, tiling.direct_block_tiles(taps)) if slab > 1 else tiles
        turns = on_one_panel * taps * max(self.depth // (UNROLLED * WORD), 1)
        return slabs * chunks, {
            "slab_panels": slab,
            "chunk_rows": tiles * height,
            "chunks": chunks,
            "pace": 0 if is_light else min(ceil_div(size, FETCHES * max(turns, 1)), CACHE_LINE),
        }
