"""Activations in registers. LLVM would call a scalar library for `exp` and `erf`."""

import math
from collections.abc import Sequence

from skimconv.core.activation import Activation
from skimconv.jit.types import F32, I32
from skimconv.jit.values import Operand, Value, fma, intrinsic, where

_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer, which its low bits then hold
# Formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7.
_ERF_P, _ERF_A = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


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
            return 1.0 / (1.0 + _exp(-x))
        case "silu":
            return x / (1.0 + _exp(-x))
        case "tanh":
            near_zero = x * polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315))
            return where(x * x < 0.03, near_zero, 1.0 - 2.0 / (1.0 + _exp(x + x)))
        case "gelu_tanh":
            return x / (1.0 + _exp(x * fma(x * x, 0.044715, 1.0) * -math.sqrt(8 / math.pi)))
        case "gelu":
            t = 1.0 / fma(intrinsic("fabs", x), _ERF_P / math.sqrt(2), 1.0)
            tail = t * polynomial(t, [a / 2 for a in _ERF_A]) * _exp(x * x * -0.5)
            return x * where(x < 0.0, tail, 1.0 - tail)


def _clamp(x: Value, low: float, high: float) -> Value:
    x = x if low == -math.inf else where(x < low, low, x)
    return x if high == math.inf else where(x > high, high, x)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant first."""
    total: Operand = float(coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total = fma(x, total, float(coefficient))
    return fma(x, total, float(coefficients[0]))


def reduced_exp(x: Value) -> tuple[Value, Value]:
    """exp(r), and n in the low bits of an integer, for x = r + n ln(2) and |r| <= ln(2) / 2."""
    assert x.type * 1 == F32
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, 0.693359375 - math.log(2), fma(n, -0.693359375, x))  # ln(2) in two parts
    return polynomial(r, [1 / math.factorial(k) for k in range(7)]), shifted.view(I32)


def power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).view(F32)


def _exp(x: Value) -> Value:
    """Far out it gives 0 or infinity, never a subnormal."""
    series, n = reduced_exp(_clamp(x, -60.0, 88.0))
    result = series * power_of_two(n)
    return where(x < -60.0, 0.0, where(x > 88.0, math.inf, result))
