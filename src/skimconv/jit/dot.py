"""The dot-product step. A word is 32 bits: one float32, two bfloat16, or four bytes of channels.

Bytes are unsigned in the input and signed in the weights. Their sums are exact on every CPU.
"""

from skimconv.jit.target import Target
from skimconv.jit.types import BF16, F32, I8, I16, I32, U8, Type
from skimconv.jit.values import Value, fma

_TOP_BITS = -0x7F7F7F80  # of four bytes
_PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def sum_type(kind: Type) -> Type:
    return I32 if kind == U8 else F32


def byte_offset(target: Target) -> int:
    """What `dot` takes off each input byte, since ARM's instruction is for signed ones."""
    return 128 if target.cpu.is_arm and target.dots(U8) else 0


def dot(kind: Type, words: Value, weights: Value, total: Value) -> Value:
    """Each lane of `total` gains the products of its words, which are given as integers."""
    target, bits = total.code.target, 32 * total.type.lanes
    if kind == F32:
        return fma(words.view(F32), weights.view(F32), total)
    if kind == BF16 and target.dots(BF16):
        return _call(f"x86.avx512bf16.dpbf16ps.{bits}", total, words.view(BF16), weights.view(BF16))
    if kind == BF16:
        high = fma((words & -0x10000).view(F32), (weights & -0x10000).view(F32), total)
        return fma((words << 16).view(F32), (weights << 16).view(F32), high)
    if byte_offset(target):
        signed = (words ^ _TOP_BITS).view(I8)
        return _call("aarch64.neon.sdot.v4i32.v16i8", total, signed, weights.view(I8))
    if target.dots(U8):  # LLVM 20 declares it on words; later ones upgrade that form to bytes
        return _call(f"x86.avx512.vpdpbusd.{bits}", total, words, weights)
    pairs, signed = words.view(I16), weights.view(I16)
    total = total + _pair_products(pairs & 0xFF, (signed << 8).shifted_down(8))
    return total + _pair_products(pairs >> 8, signed.shifted_down(8))


def _pair_products(left: Value, right: Value) -> Value:
    """Of 16-bit lanes, with neighbours added. Unlike x86's product of bytes, it cannot saturate."""
    cpu, lanes = left.code.target.cpu, left.type.lanes // 2
    if cpu.is_x86 and (lanes == 4 or cpu.has("avx2" if lanes == 8 else "avx512bw")):
        return _call(f"x86.{_PAIR_PRODUCTS[lanes]}", left, right, result=I32 * lanes)
    products = (left * right).view(I32)  # which fit 16 bits
    return (products << 16).shifted_down(16) + products.shifted_down(16)


def _call(name: str, *operands: Value, result: Type | None = None) -> Value:
    first, result = operands[0], result or operands[0].type
    first.code.declare(f"{result} @llvm.{name}({', '.join(str(x.type) for x in operands)})")
    return first.emit(result, f"call {result} @llvm.{name}({', '.join(x.typed for x in operands)})")
