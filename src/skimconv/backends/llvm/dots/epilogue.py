"""From a convolution's sums to what it stores: scale, bias, residual, activation and rounding.

Between bytes, all is computed in the result's own steps, so that a ReLU is only a tighter bound.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from skimconv.backends.llvm.activation import activate
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.problem import Conv, ConvInputs
from skimconv.core.quantization import Requantization, Steps
from skimconv.jit.builder import Builder
from skimconv.jit.memory import rounded
from skimconv.jit.types import F32, TYPE_OF, U8, Type
from skimconv.jit.values import Value, fma, maximum, minimum

_FLOATS = Steps(1.0, 0)


class Form(NamedTuple):
    """What a kernel's variant fixes."""

    x: Type
    rounds_sums: bool
    residual: Type | None
    activation: Activation
    out: Type


class _Numbers(NamedTuple):
    sums_low: float
    sums_high: float
    sums_scale: float
    shift: float
    residual_scale: float
    out_scale: float
    out_zero: float
    low: float
    high: float


class Epilogue:
    def __init__(self, conv: Conv, steps: Requantization | None) -> None:
        self.steps, self._outputs = steps, conv.out.shape[1]
        _, sums, residual, out = steps or Requantization(_FLOATS)
        x, activation = TYPE_OF[conv.x.dtype], conv.activation
        is_bound = out is not None and activation.kind in ("identity", "clamp")
        added = (U8 if residual else F32 if steps else x) if conv.has_residual else None
        activation = IDENTITY if is_bound else activation
        self.form = Form(x, sums is not None, added, activation, TYPE_OF[conv.out.dtype])

        residual, out, inner = residual or _FLOATS, out or _FLOATS, sums or _FLOATS
        unit = out if is_bound else _FLOATS
        bounds = (is_bound and conv.activation.numbers) or (-math.inf, math.inf)
        shift = unit.zero - residual.zero * residual.scale / unit.scale
        self._unit, self._shift = (sums.scale, 0.0) if sums else (unit.scale, shift)
        numbers = _Numbers(
            inner.low - inner.zero,
            inner.high - inner.zero,
            inner.scale / unit.scale,
            shift,
            residual.scale / unit.scale,
            1 / out.scale,
            out.zero,
            *(min(max(each / out.scale + out.zero, out.low), out.high) for each in bounds),
        )
        self.numbers = torch.tensor(numbers, dtype=torch.float32, device="cpu")

    def of_channels(self, inputs: ConvInputs, spare: int) -> Tensor:
        """Each output channel's scale, and then its shift; both rows have `spare` zeros."""
        assert inputs.packed is not None
        if (key := ("epilogue", self.steps, self._unit, self._shift, spare)) not in inputs.packed:
            rows = inputs.weight.new_zeros(2, self._outputs + spare, dtype=torch.float64)
            own = rows[:, : self._outputs]
            if self.steps is not None and inputs.scales is not None:
                own[0] = inputs.scales.double() * (self.steps.x.scale / self._unit)
            if inputs.bias is not None:
                own[1] = inputs.bias.double() / self._unit
            own[1] += self._shift
            inputs.packed[key] = rows.float()
        return inputs.packed[key]


class Finish:
    """The steps of an `Epilogue` in a kernel, in their order."""

    def __init__(self, b: Builder, FORM: Form) -> None:
        self._form, self._numbers = FORM, b.pointer("numbers", F32)

    def _number(self, name: str) -> Value:
        return self._numbers[_Numbers._fields.index(name)]

    def scaled(self, total: Value, scale: Value, shift: Value) -> Value:
        if self._form.x != U8:
            return total + shift
        y = fma(total.to(F32), scale, shift)
        if not self._form.rounds_sums:
            return y
        y = rounded(self._bounded(y, "sums_low", "sums_high"))
        return fma(y, self._number("sums_scale"), self._number("shift"))

    def with_residual(self, y: Value, residual: Value) -> Value:
        if self._form.x != U8:
            return y + residual
        return fma(residual, self._number("residual_scale"), y)

    def activated(self, y: Value) -> Value:
        """It is rounded as it is stored."""
        y = activate(y, self._form.activation)
        if self._form.out != U8:
            return y
        if self._form.activation != IDENTITY:
            y = fma(y, self._number("out_scale"), self._number("out_zero"))
        return self._bounded(y, "low", "high")

    def _bounded(self, y: Value, low: str, high: str) -> Value:
        return minimum(maximum(y, self._number(low)), self._number(high))
