"""The steps of a formula, in registers."""

import math
from collections.abc import Callable, Sequence

import torch

from skimconv.backends.llvm.activation import activate, polynomial
from skimconv.core.activation import Activation
from skimconv.core.operations import Formula
from skimconv.jit.memory import narrow, rounded, widen
from skimconv.jit.types import F32, I32, TYPE_OF
from skimconv.jit.values import Value, fma, intrinsic, maximum, minimum, where

_ROUNDER = 1.5 * 2**23 + 254  # a sum with it is whole, and its low bits are two exponents
_ROOT_OF_A_HALF = 0x3F3504F3


def exp(x: Value) -> Value:
    """Over the whole range, subnormal results included."""
    is_nothing = x < -104.0
    x = where(is_nothing, 0.0, where(x > 89.0, 89.0, x))
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    rest = fma(n, 0.693359375 - math.log(2), fma(n, -0.693359375, x))  # ln(2) in two parts
    series = polynomial(rest, [1 / math.factorial(k) for k in range(7)])
    both = shifted.view(I32) & 0x1FF  # 2^n as two factors, each of which is a normal number
    first, second = ((each << 23).view(F32) for each in (both >> 1, both - (both >> 1)))
    return where(is_nothing, 0.0, series * first * second)


def log(x: Value) -> Value:
    """n ln(2) + 2 atanh((m - 1) / (m + 1)), for x = m 2^n with m near 1."""
    is_tiny = x < 2.0**-126
    bits = where(is_tiny, x * 2.0**24, x).view(I32) + (0x3F800000 - _ROOT_OF_A_HALF)
    n = ((bits >> 23) - 127).to(F32)
    m = ((bits & 0x7FFFFF) + _ROOT_OF_A_HALF).view(F32)
    s = (m - 1.0) / (m + 1.0)
    series = s * polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)])
    result = fma(where(is_tiny, n - 24.0, n), math.log(2), series)
    special = where(x == 0.0, -math.inf, where(x > 0.0, x, math.nan))
    return where((x > 0.0) & (x < math.inf), result, special)


def _pow(x: Value, power: Value) -> Value:
    """`power` is no integer, so of the negative numbers only infinity has one."""
    return exp(log(where(x == -math.inf, math.inf, x)) * power)


def _softplus(x: Value, threshold: Value) -> Value:
    small = exp(x)
    one_more = small + 1.0
    near = where(one_more == 1.0, small, log(one_more) * (small / (one_more - 1.0)))
    return where(x > threshold, x, where(small == math.inf, small, near))


def _elu(x: Value, factor: Value) -> Value:
    near_zero = x * polynomial(x, [1 / math.factorial(k) for k in range(1, 8)])
    return where(x > 0.0, x, where(x > -0.35, near_zero, exp(x) - 1.0) * factor)


def _mish(x: Value) -> Value:
    """tanh(log(1 + e)) is n / (n + 2), with n = e (e + 2)."""
    e = exp(where(x > 20.0, 20.0, x))
    n = e * (e + 2.0)
    return x * (n / (n + 2.0))


def _quantized(steps: Value, zero: Value, low: Value, high: Value) -> Value:
    return rounded(minimum(maximum(steps, low), high)) + zero


def larger(left: Value, right: Value) -> Value:
    """NaN if either is."""
    return where(left.is_nan(), left, where(left > right, left, right))


def smaller(left: Value, right: Value) -> Value:
    return where(left.is_nan(), left, where(left < right, left, right))


_EXACT: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "sub": Value.__sub__,
    "mul": Value.__mul__,
    "div": Value.__truediv__,
    "neg": lambda x: x * -1.0,
    "abs": lambda x: intrinsic("fabs", x),
    "sqrt": lambda x: intrinsic("sqrt", x),
    "rsqrt": lambda x: 1.0 / intrinsic("sqrt", x),
    "reciprocal": lambda x: 1.0 / x,
    "maximum": larger,
    "minimum": smaller,
    "affine": fma,
    "prelu": lambda x, slopes: where(x < 0.0, x * slopes, x),
}
_FLOAT32_ONLY: dict[str, Callable[..., Value]] = {
    "quantize": _quantized,
    "dequantize": lambda x, zero, scale: (x - zero) * scale,
    "exp": exp,
    "log": log,
    "pow": _pow,
    "softplus": _softplus,
    "elu": _elu,
    "mish": _mish,
}


def is_exact(step: object) -> bool:
    """Whether it also serves float64."""
    return step.is_exact if isinstance(step, Activation) else step not in _FLOAT32_ONLY


def evaluated(formula: Formula, inputs: Sequence[Value]) -> Value:
    known = {Formula(number): x for number, x in enumerate(inputs)}
    for each in dict.fromkeys(formula.steps()):
        step, operands = each.step, [known[operand] for operand in each.operands]
        if isinstance(step, Activation):
            known[each] = activate(operands[0], step)
        elif isinstance(step, torch.dtype):
            x, stored = operands[0], TYPE_OF[step]
            known[each] = widen(narrow(x, stored), stored) if step.itemsize == 2 else x
        else:
            known[each] = (_EXACT | _FLOAT32_ONLY)[str(step)](*operands)
    return known[formula]
