"""Activations in registers. LLVM would call a scalar library for `exp` and `erf`."""

import math
from collections.abc import Sequence

from skimconv.core.activation import Activation
from skimconv.jit.types import F32, I32
from skimconv.jit.values import Operand, Value, fma, intrinsic, where

_ROUNDER = 1.5 * 2**23 + 127  # a sum with it is whole, and its low bits are a float32's exponent
_LOG2_E = 1 / math.log(2)
# Minimax fits: 2^f for |f| <= 1/2 to 1e-7 of it; and log2(Phi(-a)), so that GELU is right to 1e-7.
_EXP2 = 1, 0.693147004, 0.240222424, 0.0555073358, 0.00967151858, 0.00132647436
_LOG2_TAIL = (
    -1,
    -1.15113378,
    -0.458971024,
    -0.0531561375,
    0.00792235974,
    -7.22887227e-4,
    2.79811811e-5,
)


def activate(x: Value, activation: Activation) -> Value:
    match activation.kind:
        case "identity":
            return x
        case "clamp":
            return _clamp(x, *activation.numbers)
        case "leaky_relu":
            return where(x < 0.0, x * activation.numbers[0], x)
        case "hardsigmoid":
            return _clamp(fma(x, 1 / 6, 0.5), 0.0, 1.0)
        case "hardswish":
            return x * _clamp(fma(x, 1 / 6, 0.5), 0.0, 1.0)
        case "sigmoid":
            return 1.0 / _one_plus_exp2(x * -_LOG2_E)
        case "silu":
            return x / _one_plus_exp2(x * -_LOG2_E)
        case "tanh":
            near_zero = x * polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315))
            return where(x * x < 0.03, near_zero, 1.0 - 2.0 / _one_plus_exp2(x * (2 * _LOG2_E)))
        case "gelu_tanh":
            slope = -math.sqrt(8 / math.pi) * _LOG2_E
            return x / _one_plus_exp2(x * fma(x * x, 0.044715 * slope, slope))
        case "gelu":
            size = _clamp(intrinsic("fabs", x), -math.inf, 12.0)
            series, power = _exp2(polynomial(size, _LOG2_TAIL))
            return fma(series * power, size * -1.0, _clamp(x, 0.0, math.inf))


def _clamp(x: Value, low: float, high: float) -> Value:
    x = x if low == -math.inf else where(x < low, low, x)
    return x if high == math.inf else where(x > high, high, x)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant first."""
    total: Operand = float(coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total = fma(x, total, float(coefficient))
    return fma(x, total, float(coefficients[0]))


def _exp2(x: Value) -> tuple[Value, Value]:
    """Two factors, for x from -126 to 128."""
    assert x.type * 1 == F32
    shifted = x + _ROUNDER
    return polynomial(x - (shifted - _ROUNDER), _EXP2), (shifted.view(I32) << 23).view(F32)


def _one_plus_exp2(x: Value) -> Value:
    return fma(*_exp2(_clamp(x, -64.0, 128.0)), 1.0)
