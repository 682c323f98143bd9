"""Winograd's algorithm for a model's wide or dilated 3 x 3 layers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm import conv as direct
from skimconv.backends.llvm import plan
from skimconv.backends.llvm.plan import KernelPlan, Work
from skimconv.backends.llvm.region import LlvmRegion
from skimconv.backends.llvm.region.growth import Growth
from skimconv.backends.llvm.rows import over_rows
from skimconv.backends.llvm.tiling import ceil_div, cycles_per_step
from skimconv.backends.llvm.winograd import contrast, transforms
from skimconv.backends.llvm.winograd.blocked_kernel import winograd_blocked
from skimconv.core import private
from skimconv.core.cache import lazy
from skimconv.core.machine import Machine, Tile
from skimconv.core.plan import Algorithm, Choice, Cost
from skimconv.core.problem import Conv, ConvInputs
from skimconv.core.region import Region
from skimconv.geometry import Axis, Spans
from skimconv.jit.kernel import CACHE_LINE, Launch
from skimconv.jit.tables import table
from skimconv.jit.types import TYPE_OF

_FEWEST_CHANNELS = 64
_MOST_SQUARES = 48  # of a block, whose sums stay in L2
_MOST_PATCH_BYTES = 8 << 20
_PRODUCT_SLOWNESS = 1.25
_INPUT_CYCLES, _OUTPUT_CYCLES = 9.0, 9.0  # for each vector of a square's patch
_WEIGHT_CYCLES = 1.0  # for each that comes from memory, beside the products
_BARE_STREAMING = 0.8  # the share of those that few squares leave uncovered


def _starts(axis: Axis, side: int) -> np.ndarray:
    at = np.arange(axis.output)
    return np.flatnonzero(at // axis.dilation % side == 0)


def _block_count(squares: int, most: int, threads: int) -> int:
    blocks = ceil_div(squares, most)
    return blocks + (-blocks % threads if blocks > threads else 0)


class _Blocking(NamedTuple):
    tile: Tile
    panels: int
    squares: int
    block_squares: int
    most_slabs: int
    threads: int

    @classmethod
    def of(cls, conv: Conv, machine: Machine, side: int) -> "_Blocking":
        """Threads share out the blocks where there are plenty, and otherwise the panels."""
        (batch, inputs, *_), outputs, threads = conv.x.shape, conv.out.shape[1], machine.threads
        squares = batch * math.prod(len(_starts(axis, side)) for axis in conv.geometry.axes)
        most = max(min(_MOST_SQUARES, _MOST_PATCH_BYTES // (4 * inputs * (side + 2) ** 2)), 8)
        blocks, found = _block_count(squares, most, threads), []
        for rows, vectors in machine.tiles_for(torch.float32):
            width = vectors * machine.lanes(conv.x.dtype)
            # A last panel overlaps the one before, so one task must have both.
            panels, size = ceil_div(outputs, width), ceil_div(squares, blocks)
            most_slabs = max(panels // (2 if outputs % width else 1), 1)
            found += [
                cls(Tile(n, vectors), panels, squares, size, most_slabs, threads)
                for n in (rows, rows - 1)
                if width <= outputs
            ]
        return min(found, key=cls.steps)

    @property
    def blocks(self) -> int:
        return ceil_div(self.squares, self.block_squares)

    @property
    def slabs(self) -> int:
        return 1 if self.blocks >= 4 * self.threads else self.most_slabs

    def split(self, squares: int) -> tuple[int, dict[str, int]]:
        """For some of its squares."""
        size = ceil_div(squares, _block_count(squares, self.block_squares, self.threads))
        own = self._replace(squares=squares, block_squares=size)
        return own.blocks * own.slabs, {"block_squares": size, "slabs": own.slabs}

    def steps(self) -> float:
        """The cycles for one input channel of one product, idle threads included."""
        tasks, tiles = self.blocks * self.slabs, ceil_div(self.block_squares, self.tile.rows)
        each = ceil_div(self.panels, self.slabs) * tiles * (cycles_per_step(self.tile) + 0.5)
        return (tasks + -tasks % self.threads) * each


class BlockedWinograd2(KernelPlan):
    name, route, reason = "blocked_winograd_2x2", "gather", "dense weight"
    prefers_planar = False
    side: ClassVar[int] = 2

    @classmethod
    def estimate(cls, problem: Conv, machine: Machine, *_: Any) -> Cost | None:
        x, out, geometry = problem.x, problem.out, problem.geometry
        if not (
            [(axis.kernel, axis.stride) for axis in geometry.axes] == [(3, 1)] * 2
            and (*geometry[1:], problem.nonzeros) == (1, False, "zeros", None)
            and min(x.shape[1], out.shape[1]) >= _FEWEST_CHANNELS
            and problem.has_fixed_weights
            and not (x.is_planar or out.is_planar or problem.exact or x.dtype == torch.float64)
        ):
            return None
        made, products = _Blocking.of(problem, machine, cls.side), (cls.side + 2) ** 2
        again = machine.threads if made.slabs > 1 and made.blocks % machine.threads else 1
        moves = (_INPUT_CYCLES * again * x.shape[1] + _OUTPUT_CYCLES * out.shape[1]) * made.squares
        multiplying = made.steps() * _PRODUCT_SLOWNESS * 2 / machine.fma_per_cycle
        streaming = _WEIGHT_CYCLES * out.shape[1]
        each = x.shape[1] * (max(multiplying, streaming) + min(multiplying, streaming) / 4)
        cycles = products * (each + moves / machine.lanes(x.dtype)) + direct.memory_cycles(problem)
        once = products * x.shape[1] * min(streaming * _BARE_STREAMING, each / x.shape[1] / 2)
        cost = plan.cost(problem, machine, cycles - once, once)
        return cost._replace(variable=machine.seconds(cycles - once))

    @lazy
    def _prepared(self) -> tuple[_Blocking, Launch]:
        conv, machine, products = self.problem, self.machine, (self.side + 2) ** 2
        made = _Blocking.of(conv, machine, self.side)
        down, across = conv.geometry.axes
        lanes = machine.lanes(conv.x.dtype)
        inputs, outputs, width = conv.x.shape[1], conv.out.shape[1], made.tile.vectors * lanes
        tops, lefts = _starts(down, self.side), _starts(across, self.side)
        tiles = ceil_div(made.block_squares, made.tile.rows)
        # Odd numbers of cache lines spread rows and products over the cache's sets.
        pitch = (ceil_div(inputs, 16) | 1) * 16
        patch_pitch = (made.block_squares | 1) * pitch
        total_pitch = tiles * made.tile.rows * width + 16
        maps = {
            f"{name}_{key}": number
            for name, (shape, strides, _) in (("x", conv.x), ("out", conv.out))
            for key, number in zip(
                ("sample", "line", "pixel", "height", "width"),
                (strides[0], *strides[2:], *shape[2:]),
                strict=True,
            )
        }
        fixed = made.tile, self.side, conv.activation, conv.has_residual
        return made, winograd_blocked(TYPE_OF[conv.x.dtype], *fixed).prepare(
            tops=table(tops),
            lefts=table(lefts),
            down=len(tops),
            across=len(lefts),
            kept=2 * made.block_squares,
            inputs=inputs,
            outputs=outputs,
            panels=made.panels,
            pace=min(ceil_div(8 * width, tiles), CACHE_LINE),
            line_gap=down.dilation,
            pixel_gap=across.dilation,
            top=down.before,
            left=across.before,
            pitch=pitch,
            patch_pitch=patch_pitch,
            total_pitch=total_pitch,
            patches=products * patch_pitch,
            totals=products * total_pitch,
            zeros=table([0] * max(inputs, outputs)),
            dump=outputs,
            **maps,
        )

    def _packed(self, inputs: ConvInputs, width: int) -> Tensor:
        weight, kept, key = inputs.weight, inputs.packed, ("winograd", self.side, width)
        assert kept is not None
        if key not in kept:
            (outputs, channels), one = weight.shape[:2], transforms.weight_matrix(self.side)
            # A user's setting for products may round float32 to 8 bits, which this would magnify.
            real = torch.float64 if private.cpu_products_may_round() else torch.float32
            both = torch.from_numpy(np.kron(one, one)).to(real)
            starts = [min(start, outputs - width) for start in range(0, outputs, width)]
            packed = both.new_zeros(len(starts) * len(both) * channels * width + outputs)
            for start, panel in zip(
                starts, packed[:-outputs].view(len(starts), len(both), -1), strict=True
            ):
                taps = weight[start : start + width].to(real).permute(2, 3, 1, 0).reshape(9, -1)
                torch.mm(both, taps, out=panel)
            if inputs.bias is not None:
                packed[-outputs:] = inputs.bias
            kept[key] = packed.float()
        return kept[key]

    @lazy
    def _squares(self) -> Growth:
        spans = []
        for axis in self.problem.geometry.axes:
            starts = _starts(axis, self.side)
            counts = np.minimum(-((starts - axis.output) // axis.dilation), self.side)
            spans.append(Spans(starts, counts, axis.dilation))
        return Growth(self.problem.out.mask_shape, spans)

    def _touched(self, region: Region) -> Region:
        assert isinstance(region, LlvmRegion)
        if (key := self._squares) not in region.derived:
            region.derived[key] = region.grown(self._squares)
        return region.derived[key]

    def terms(self, inputs: ConvInputs, region: Region) -> Sequence[tuple[Region, float]]:
        return [(self._touched(region), 1)]

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        yield self._work(inputs, out, region, {})

    def _work(
        self, inputs: ConvInputs, out: Tensor, region: Region | None, more: dict[str, Any]
    ) -> Work:
        made, launch = self._prepared
        weights = self._packed(inputs, made.tile.vectors * self.machine.lanes(out.dtype))
        tensors = {"x": inputs.x, "out": out, "residual": inputs.residual, "weights": weights}
        squares = region and self._touched(region)
        tasks, listed = over_rows(made.split, made.squares, squares, "squares")
        return launch, tasks, tensors | listed | more | {"mask": region and region.flags}


class BlockedWinograd4(BlockedWinograd2):
    """In a stream, the best of `others` takes the squares whose inputs are too uneven."""

    name, side, mixes = "blocked_winograd_4x4", 4, True

    def __init__(self, problem: Conv, machine: Machine, others: Sequence[Algorithm] = ()) -> None:
        super().__init__(problem, machine)
        self._others = Choice(problem, machine, others)

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        with contrast.measured(self._others, inputs, out, region) as measuring:
            yield self._work(inputs, out, region, measuring)
