"""Convolutions of bytes, and of bfloat16 where the CPU has its dot product."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.llvm import plan, tiling
from skimconv.backends.llvm.dots.epilogue import Epilogue
from skimconv.backends.llvm.dots.kernel import dots
from skimconv.backends.llvm.dots.packing import Packing
from skimconv.backends.llvm.dots.shapes import Shape
from skimconv.backends.llvm.matrix.product import row_stride
from skimconv.backends.llvm.plan import Launches, Work
from skimconv.backends.llvm.pointwise import Elementwise
from skimconv.backends.llvm.pointwise.transposing import Transposing
from skimconv.backends.llvm.rows import over_rows
from skimconv.backends.llvm.taps import describe_phase
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core import memory
from skimconv.core.cache import lazy
from skimconv.core.layout import TensorSpec
from skimconv.core.machine import Machine
from skimconv.core.operations import COPY
from skimconv.core.plan import Cost
from skimconv.core.problem import Apply, Conv, ConvInputs, QuantizedConv
from skimconv.core.quantization import MOST_PRODUCTS
from skimconv.core.region import Region
from skimconv.geometry import Leg, Phase
from skimconv.jit.dot import byte_offset
from skimconv.jit.target import current_target

_WEIGHT_CYCLES, _COPY_CYCLES = 0.2, 2.5
_PACKING_SECONDS, _PACKING_CYCLES = 200e-6, 6.0  # in PyTorch, for weights that may have changed
_CALL_SLOWNESS = 1.3  # so that PyTorch, which has the same instruction, gets whole maps


def _conv_of(problem: Conv | QuantizedConv) -> Conv:
    return problem if isinstance(problem, Conv) else problem.conv


class Dots(Launches[Conv | QuantizedConv, ConvInputs]):
    name, solves, route, reason = "dots", (Conv, QuantizedConv), "gather", "dense weight"
    prefers_planar = False

    @staticmethod
    def estimate(problem: Conv | QuantizedConv, machine: Machine) -> Cost | None:
        conv = _conv_of(problem)
        if isinstance(problem, QuantizedConv):
            is_taken = conv.weight.elements // conv.out.shape[1] <= MOST_PRODUCTS
        else:  # the instruction takes subnormal numbers for 0
            is_taken = conv.x.dtype in machine.dot_products and not conv.exact
        if not is_taken or conv.nonzeros is not None or not (shape := Shape.of(conv, machine)):
            return None
        cycles, phases = shape.cycles(conv, machine), conv.geometry.most_phases
        once = _WEIGHT_CYCLES * conv.weight.elements * conv.x.dtype.itemsize
        once += _COPY_CYCLES * conv.x.elements * (shape.x != conv.x)
        if conv.has_fixed_weights:
            return plan.cost(conv, machine, cycles, once, phases)
        once += _PACKING_CYCLES * conv.weight.elements
        cost = plan.cost(conv, machine, cycles * _CALL_SLOWNESS, once, phases)
        return cost.plus(_PACKING_SECONDS * phases)

    @lazy
    def _phases(self) -> list["_PhaseLaunch"]:
        conv = _conv_of(self.problem)
        shape = Shape.of(conv, self.machine)
        assert shape is not None
        steps = self.problem.steps if isinstance(self.problem, QuantizedConv) else None
        given = conv, self.machine, shape, Epilogue(conv, steps)
        return [_PhaseLaunch(*given, each) for each in tiling.checked_phases(conv.geometry)]

    @lazy
    def _copying(self) -> Elementwise | Transposing:
        copy = Apply(COPY, (_conv_of(self.problem).x,), self._phases[0].shape.x)
        kind = Transposing if Transposing.estimate(copy, self.machine) else Elementwise
        return kind(copy, self.machine)

    def fresh(self, inputs: ConvInputs, region: Region | None) -> Tensor:
        conv = _conv_of(self.problem)
        return conv.fresh(inputs.x.new_empty(0, dtype=conv.out.dtype), region is not None)

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        given, read = _conv_of(self.problem).x, self._phases[0].shape.x
        if inputs.packed is None:
            inputs = inputs._replace(packed={})
        if read != given:
            copy = memory.empty(inputs.x, read.shape, channels_last=True)
            yield from self._copying.work([inputs.x], copy, None)
            inputs = inputs._replace(x=copy)
        for each in self._phases:
            yield each.work(inputs, out, None if region is None else region.of(each.phase))


def _as_one_line(
    phase: Phase, x: TensorSpec, out: TensorSpec
) -> tuple[Phase, TensorSpec, TensorSpec]:
    """If it is 1 x 1 and its pixels lie evenly, so that no tile has to start a new line."""
    steps, size = (row_stride(x), row_stride(out)), math.prod(out.mask_shape)
    is_plain = all(
        (len(leg.taps), leg.origin, leg.step, leg.rows) == (1, 0, 1, range(leg.size))
        for leg in phase.legs
    )
    if not is_plain or steps[0] is None or steps[1] is None or x.mask_shape != out.mask_shape:
        return phase, x, out
    x = TensorSpec((1, x.shape[1], size), (0, 1, steps[0]), x.dtype)
    out = TensorSpec((1, out.shape[1], size), (0, 1, steps[1]), out.dtype)
    return Phase((Leg(range(size), range(1), size, 0, 1, 1),)), x, out


class _PhaseLaunch:
    def __init__(
        self, conv: Conv, machine: Machine, shape: Shape, epilogue: Epilogue, phase: Phase
    ) -> None:
        self.phase, self.shape, self._epilogue = phase, shape, epilogue
        geometry, zero = conv.geometry, epilogue.steps.x.zero if epilogue.steps else 0
        is_offset = epilogue.steps is not None and not shape.is_depthwise
        missed = byte_offset(current_target()) * is_offset - zero
        kind = geometry.groups, geometry.transposed, shape.merged > 1, shape.is_depthwise
        self._packing = Packing(phase.kernel_coordinates, *kind, shape.width, missed)
        if shape.merged > 1:
            phase = phase._replace(legs=(*phase.legs[:-1], phase.legs[-1]._replace(taps=range(1))))
        self._rows = conv.x.shape[0] * phase.rows
        self._split = functools.partial(shape.split, machine, phase.taps)
        pixel = max(conv.x.shape[1] * conv.x.dtype.itemsize, shape.depth)
        variant = dots(epilogue.form, shape.tile, geometry.padding_mode, shape.is_depthwise)
        self._launch = variant.prepare(
            numbers=epilogue.numbers,
            depth=shape.depth,
            outputs=shape.outputs,
            group_panels=ceil_div(shape.outputs, shape.width),
            panel_size=shape.panel_size(phase.taps),
            panel_count=shape.panels,
            out_channel=conv.out.strides[1],
            keeps_taps=int(missed != 0),
            padding=torch.full((pixel,), zero, dtype=torch.uint8, device="cpu"),
            **describe_phase(
                *_as_one_line(phase, shape.x, conv.out), tiling.direct_block_tiles(phase.taps)
            ),
        )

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
