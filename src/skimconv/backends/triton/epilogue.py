"""What happens to a sum before its one store: bias, residual, activation. NaN stays NaN."""

from typing import NamedTuple

import triton
import triton.language as tl

from skimconv.backends.triton.maps import widened


class Epilogue(NamedTuple):
    bias: tl.tensor  # contiguous, or None
    residual: tl.tensor  # with the output's strides, or None
    KIND: tl.constexpr  # as in `Activation`
    FIRST: tl.constexpr  # and its numbers
    SECOND: tl.constexpr


@triton.jit
def _clamp(x: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    low, high = tl.full((), LOW, x.dtype), tl.full((), HIGH, x.dtype)
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def activate(x: tl.tensor, epilogue: Epilogue) -> tl.tensor:
    if epilogue.KIND == "clamp":
        x = _clamp(x, epilogue.FIRST, epilogue.SECOND)
    elif epilogue.KIND == "leaky_relu":
        x = tl.where(x < 0, x * tl.full((), epilogue.FIRST, x.dtype), x)
    elif epilogue.KIND == "hardsigmoid":
        x = _clamp(x + 3, 0, 6) / 6
    elif epilogue.KIND == "hardswish":
        x = x * _clamp(x + 3, 0, 6) / 6
    elif epilogue.KIND == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif epilogue.KIND == "silu":
        x = x / (1 + tl.exp(-x))
    elif epilogue.KIND == "tanh":
        square = x * x
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        x = tl.where(square < 0.03, series, 1 - 2 / (1 + tl.exp(2 * x)))
    elif epilogue.KIND == "gelu_tanh":
        x = x / (1 + tl.exp(x * (1 + 0.044715 * x * x) * -((8 / 3.141592653589793) ** 0.5)))
    elif epilogue.KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    return x


@triton.jit
def biased(total: tl.tensor, bias: tl.tensor, channel: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return total if bias is None else total + widened(tl.load(bias + channel, valid, 0))


@triton.jit
def finish(
    total: tl.tensor, epilogue: Epilogue, out: tl.tensor, at: tl.tensor, valid: tl.tensor
) -> None:
    """`total` has its bias."""
    if epilogue.residual is not None:
        total += widened(tl.load(epilogue.residual + at, valid, 0))
    tl.store(out + at, activate(total, epilogue), valid)
