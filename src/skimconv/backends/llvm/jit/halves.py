"""Conversions between float32 and the 16-bit floats, which are held as their bits.

LLVM would call library functions for these that the JIT cannot link, so they are spelled out.
"""

from skimconv.backends.llvm.jit.types import BF16, F16, F32, I16, I32, Type
from skimconv.backends.llvm.jit.values import Value, where

_F32_INFINITY = 0x7F800000
_MAGNITUDE = 0x7FFFFFFF


def widen(bits: Value, stored: Type) -> Value:
    if stored == F16 and bits.code.target.machine.converts_float16:
        return bits.view(F16).to(F32)
    wide = bits.unsigned(I32)
    if stored == BF16:
        return (wide << 16).view(F32)
    # Multiplying moves the exponent to float32's bias, and normalises subnormals.
    magnitude = (((wide & 0x7FFF) << 13).view(F32) * 2.0**112).view(I32)
    magnitude = where((wide & 0x7C00) == 0x7C00, magnitude | _F32_INFINITY, magnitude)
    return (magnitude | ((wide & 0x8000) << 16)).view(F32)


def narrow(value: Value, stored: Type) -> Value:
    """Round to nearest, ties to even."""
    if stored == F16 and value.code.target.machine.converts_float16:
        return value.to(F16).view(I16)
    bits = value.view(I32)
    if stored == BF16:
        return where(value.is_nan(), 0x7FC0, _round_off(bits, 16)).to(I16)
    magnitude = bits & _MAGNITUDE
    size = magnitude.view(F32)
    normal = _round_off(magnitude - (112 << 23), 13)
    subnormal = (size + 0.5).view(I32) & 0x7FF  # the last place of 0.5 is float16's smallest step
    finite = where(size < 2.0**-14, subnormal, normal)
    half = where(size < 65536.0, finite, where(value.is_nan(), 0x7E00, finite * 0 + 0x7C00))
    return (half | ((bits >> 16) & 0x8000)).to(I16)


def _round_off(bits: Value, dropped: int) -> Value:
    return (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
