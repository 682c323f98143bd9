"""A model's depthwise convolutions, alone or with their 1 x 1 neighbours."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skimconv.backends.llvm import conv as direct
from skimconv.backends.llvm import plan, tiling
from skimconv.backends.llvm.matrix.product import Matrix, is_pointwise, wide_bytes
from skimconv.backends.llvm.plan import KernelPlan, Launches, Work
from skimconv.backends.llvm.region.tiles import touched_tiles, wanted_tiles
from skimconv.backends.llvm.separable.kernel import Window, separable
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core.cache import lazy
from skimconv.core.machine import Machine
from skimconv.core.memory import wide_dtype
from skimconv.core.plan import Cost
from skimconv.core.problem import Conv, ConvInputs, Fused, Mode
from skimconv.core.region import Region
from skimconv.jit.kernel import Launch
from skimconv.jit.tables import table
from skimconv.jit.types import TYPE_OF

_MOST_KERNEL, _MOST_STRIDE, _MOST_DILATION = 7, 2, 4
_MOST_GROUP = 8  # channels; wider ones fill a vector by themselves
_TAP_CYCLES, _MOVE_CYCLES = 0.8, 4.0  # for each vector
_PRODUCT_SLOWNESS = 1.15
_MOST_BANDS, _MOST_BANDS_OF_A_REGION = 4, 8  # for each thread
_LINES_IN_A_BAND = 24  # so that expanding those at its edges twice costs little
_FEWEST_PIXELS = 48  # for each thread; fewer are shared out by channels


class _Block(NamedTuple):
    expand: Conv | None
    depthwise: Conv
    project: Conv | None

    @property
    def parts(self) -> list[Conv]:
        return [each for each in self if each is not None]

    def applies(self, machine: Machine) -> bool:
        conv, x, out = self.depthwise, self.parts[0].x, self.parts[-1].out
        geometry, last = conv.geometry, conv.geometry.axes[-1]
        return (
            geometry.groups > 1
            and machine.lanes(x.dtype) % conv.weight.shape[1] == 0
            and conv.weight.shape[1] <= (_MOST_GROUP if machine.vector_bytes > 16 else 1)
            and conv.x.shape[1] == conv.out.shape[1] >= machine.lanes(x.dtype)
            and (geometry.rank, geometry.transposed, conv.nonzeros) == (2, False, None)
            and conv.is_zero_padded
            and conv.has_fixed_weights
            and (last.kernel <= _MOST_KERNEL and last.stride <= _MOST_STRIDE)
            and (last.dilation <= _MOST_DILATION and 0 <= last.before < last.window > last.after)
            and not (x.is_planar or out.is_planar or conv.has_residual)
            and all(is_pointwise(each) for each in (self.expand, self.project) if each)
            and not (self.expand and self.expand.has_residual)
        )

    def pixels(self, machine: Machine) -> int:
        """Of a tile."""
        axis = self.depthwise.geometry.axes[-1]
        fitting = [
            n
            for n in (8, 7, 5, 4, 2, 1)
            if n <= min(axis.output, machine.registers - axis.kernel - 3)
        ]
        return min(fitting, key=lambda n: ceil_div(axis.output, n) * (n + 2))

    def split(self, machine: Machine) -> tuple[int, int]:
        """The bands of a sample, and the parts of the channels."""
        conv, (batch, channels, height, _) = self.depthwise, self.depthwise.out.shape
        products = sum(each.products for each in self.parts) + 16 * conv.out.elements
        threads = min(tiling.task_count(products, machine.threads), machine.threads)
        if len(self.parts) == 1 and conv.positions < _FEWEST_PIXELS * threads:
            return 1, min(threads, channels // machine.lanes(conv.x.dtype))
        each = min(max(batch * height // (threads * _LINES_IN_A_BAND), 1), _MOST_BANDS)
        return min(ceil_div(each * threads, batch) if threads > 1 else 1, height), 1

    def cost(self, machine: Machine) -> Cost:
        conv, (bands, parts) = self.depthwise, self.split(machine)
        (batch, channels, _, width), down = conv.out.shape, conv.geometry.axes[0]
        lanes, pixels = machine.lanes(conv.x.dtype), self.pixels(machine)
        vectors = batch * down.output * (width + -width % pixels) * ceil_div(channels, lanes)
        cycles = vectors * (_TAP_CYCLES * conv.geometry.taps * conv.weight.shape[1] + _MOVE_CYCLES)
        lines = down.input + (bands - 1) * max(down.window - down.stride, 0), down.output
        for each, count in zip((self.expand, self.project), lines, strict=True):
            if each is not None:
                line = Matrix.of(each, machine, each.x.shape[3]).cycles(each.x.shape[3])
                cycles += batch * count * line * _PRODUCT_SLOWNESS * 2 / machine.fma_per_cycle
        cycles += (self.parts[0].x.elements + self.parts[-1].out.elements) * _MOVE_CYCLES / lanes
        if len(self.parts) > 1:  # bands are few, and may not keep all threads equally busy
            tasks = batch * bands * parts
            cycles *= ceil_div(tasks, machine.threads) * machine.threads / tasks
            cycles *= ceil_div(down.output, bands) * bands / down.output
        once = sum(map(direct.weight_cycles, self.parts))
        return plan.cost(conv, machine, cycles, once).without_regions()

    def held_bytes(self) -> int:
        """That a thread goes through for each line."""
        x, out, down = self.depthwise.x, self.depthwise.out, self.depthwise.geometry.axes[0]
        lines = (down.window * x.shape[3] + out.shape[3]) * x.shape[1]
        return (lines + sum(each.weight.elements for each in self.parts)) * wide_bytes(x.dtype)


class _Prepared:
    def __init__(self, block: _Block, machine: Machine) -> None:
        conv, x, out = block.depthwise, block.parts[0].x, block.parts[-1].out
        (down, along), lanes, channels = conv.geometry.axes, machine.lanes(x.dtype), conv.x.shape[1]
        self._matrices = {
            name: Matrix.of(each, machine, each.x.shape[3])
            for name, each in (("expand", block.expand), ("project", block.project))
            if each is not None
        }
        expand, project = (
            each and each.shape for each in map(self._matrices.get, ("expand", "project"))
        )
        window = Window(
            block.pixels(machine),
            *along[2:],
            max(along.after, 0),
            conv.weight.shape[1],
            conv.activation,
        )
        (bands, parts), pitch = block.split(machine), ceil_div(channels, lanes) * lanes
        self._has_expand, self.pixels = expand is not None, window.pixels
        # A region may lie in one or two of the usual bands.
        narrow = min(down.output, _MOST_BANDS_OF_A_REGION * machine.threads)
        self._bands, self._band_tasks = (bands, max(bands, narrow)), x.shape[0] * parts
        strides = {
            f"{name}_{axis}": spec.strides[dim]
            for name, spec in (("x", x), ("out", out))
            for axis, dim in (("sample", 0), ("line", 2), ("pixel", 3))
        }
        self._launch: Launch = separable(TYPE_OF[x.dtype], expand, window, project).prepare(
            height=down.input,
            width=along.input,
            out_height=down.output,
            out_width=along.output,
            kernel_height=down.kernel,
            stride=down.stride,
            dilation=down.dilation,
            top=down.before,
            channels=channels,
            parts=parts,
            ring=down.window * along.input * pitch if expand else 0,
            ring_line=along.input * pitch,
            ring_pixel=pitch,
            middle=along.output * pitch if project else 0,
            lines=down.kernel,
            zeros=table([0] * lanes),
            **strides,
            **{
                k: n
                for name, each in self._matrices.items()
                for k, n in each.arguments(name).items()
            },
        )

    def work(self, inputs: Sequence[ConvInputs], out: Tensor, region: Region | None = None) -> Work:
        own, ends = inputs[self._has_expand], {"expand": inputs[0], "project": inputs[-1]}
        assert own.packed is not None
        if "by taps" not in own.packed:
            channels, group = own.weight.shape[:2]
            numbers = torch.arange(channels, device="cpu")
            by_turns = own.weight[numbers, (numbers ^ numbers[:group, None]) % group]
            weight = by_turns.permute(2, 0, 3, 1).flatten(0, 2)
            bias = weight.new_zeros(weight.shape[1]) if own.bias is None else own.bias
            own.packed["by taps"] = (
                torch.cat([weight, bias[None]]).to(wide_dtype(weight)).contiguous()
            )
        tensors = {name: each.packed(ends[name]) for name, each in self._matrices.items()}
        given = {"x": inputs[0].x, "out": out, "residual": inputs[-1].residual}
        bands = self._bands[region is not None]
        more = {
            "weights": own.packed["by taps"],
            "bands": bands,
            **wanted_tiles(region, self.pixels),
        }
        return self._launch, bands * self._band_tasks, given | tensors | more


class DepthwiseLines(KernelPlan):
    name, route, reason = "depthwise_lines", "depthwise", "few channels in each group"
    skips, spills, prefers_planar = False, True, False

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        block = _Block(None, problem, None)
        return block.cost(machine) if block.applies(machine) else None

    @lazy
    def _prepared(self) -> _Prepared:
        return _Prepared(_Block(None, self.problem, None), self.machine)

    def terms(self, inputs: ConvInputs, region: Region) -> Sequence[tuple[Region, float]]:
        return [(touched_tiles(region, self._prepared.pixels), 1)]

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        yield self._prepared.work([inputs], out, region)


def _block(problem: Fused) -> _Block | None:
    convs = [each for each in problem.parts if isinstance(each, Conv)]
    if len(convs) < len(problem.parts) or any(each.mode is not Mode.WHOLE for each in convs):
        return None
    padded = (
        [None] * (convs[0].geometry.groups > 1) + convs + [None] * (convs[-1].geometry.groups > 1)
    )
    return _Block(*padded) if len(padded) == 3 and padded[1] else None  # type: ignore[arg-type]


class Separable(Launches[Fused, Sequence[Any]]):
    name, solves, route = "separable", Fused, "depthwise"
    reason, skips, prefers_planar = "with its 1 x 1 neighbours, line by line", False, False

    @staticmethod
    def estimate(problem: Fused, machine: Machine) -> Cost | None:
        if (block := _block(problem)) is None or not block.applies(machine):
            return None
        return block.cost(machine) if block.held_bytes() <= machine.l2_bytes * 3 // 4 else None

    @lazy
    def _prepared(self) -> _Prepared:
        block = _block(self.problem)
        assert block is not None
        return _Prepared(block, self.machine)

    def work(self, inputs: Sequence[Any], out: Tensor, region: Region | None) -> Iterator[Work]:
        yield self._prepared.work(inputs, out)
