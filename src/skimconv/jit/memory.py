"""Typed pointers. Offsets count elements, and no access assumes more than element alignment.

16-bit floats are held as their bits. LLVM would convert them by library functions that the JIT
cannot link, so the conversions are spelled out.
"""

from __future__ import annotations

from skimconv.jit.code import Code
from skimconv.jit.types import BF16, F16, F32, I8, I16, I32, I64, INTEGER_OF_BITS, U8, Type
from skimconv.jit.values import Operand, Value, coerce, where


class Pointer:
    """Points at elements of one scalar type. Narrower floats load as float32 and store from it."""

    __slots__ = ("_held", "code", "element", "name")

    def __init__(self, code: Code, element: Type, name: str) -> None:
        self.code = code
        self.element = element
        self.name = name
        self._held = element if element.widened == element else INTEGER_OF_BITS[element.bits]

    @staticmethod
    def at(address: Value, element: Type) -> Pointer:
        name = address.code.define(f"inttoptr {address.typed} to ptr")
        return Pointer(address.code, element, name)

    @property
    def address(self) -> Value:
        return Value(self.code, I64, self.code.define(f"ptrtoint ptr {self.name} to i64"))

    @property
    def is_given(self) -> Value:
        """False for an argument that was passed as None."""
        return self.address != 0

    def view(self, element: Type) -> Pointer:
        return Pointer(self.code, element, self.name)

    def opaque(self) -> Pointer:
        """The same address, held in a register instead of being derived inside each access."""
        return Pointer.at(self.address.opaque(), self.element)

    def __add__(self, offset: Value | int) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        index = coerce(self.code, I64, offset).typed
        name = self.code.define(f"getelementptr {self._held}, ptr {self.name}, {index}")
        return Pointer(self.code, self.element, name)

    def load(self, offset: Value | int, lanes: int, *, broadcast: int = 0) -> Value:
        """`lanes` consecutive elements, or one element in `broadcast` lanes."""
        type, source = self._held * lanes, (self + offset).name
        value = Value(
            self.code, type, self.code.define(f"load {type}, ptr {source}, align {type.size}")
        )
        if broadcast:
            value = value.broadcast(broadcast)
        return value if self._held == self.element else widen(value, self.element)

    def load_where(self, offset: Value | int, flags: Value) -> Value:
        """Only the flagged lanes touch memory; the others are 0."""
        type = self._held * flags.type.lanes
        function = f"{type} @llvm.masked.load.{type.suffix}.p0"
        self.code.declare(f"{function}(ptr, i32, {flags.type}, {type})")
        arguments = f"ptr {(self + offset).name}, i32 {type.size}, {flags.typed}"
        value = flags.emit(type, f"call {function}({arguments}, {type} zeroinitializer)")
        return value if self._held == self.element else widen(value, self.element)

    def store(self, offset: Value | int, value: Value, flags: Value | None = None) -> None:
        """With `flags`, only those lanes touch memory."""
        assert value.type * 1 == self.element.widened, f"{value.type} into {self.element}"
        if self._held != self.element:
            value = narrow(value, self.element)
        target, size = f"ptr {(self + offset).name}", self.element.size
        if flags is None:
            self.code.do(f"store {value.typed}, {target}, align {size}")
        else:
            function = f"void @llvm.masked.store.{value.type.suffix}.p0"
            self.code.declare(f"{function}({value.type}, ptr, i32, {flags.type})")
            self.code.do(f"call {function}({value.typed}, {target}, i32 {size}, {flags.typed})")

    def stream(self, offset: Value | int, value: Value) -> None:
        """Store without reading the cache line first, at a multiple of the vector's size.

        The kernel must end with `Builder.drain`.
        """
        value = value if self._held == self.element else narrow(value, self.element)
        place, size = (self + offset).name, self.element.size * value.type.lanes
        self.code.do(f"store {value.typed}, ptr {place}, align {size}, !nontemporal !{{i32 1}}")

    def add(self, offset: Value | int, value: Value) -> None:
        """Add `value` to what is stored."""
        place = self + offset
        place.store(0, place.load(0, value.type.lanes) + value)

    def copy_from(self, source: Pointer, lanes: int = 1) -> None:
        """Copy elements bit for bit."""
        assert source.element == self.element
        self.view(self._held).store(0, source.view(self._held).load(0, lanes))

    def take(self, amount: Operand) -> Value:
        """Add to a counter that all threads share, and return what it held."""
        added = coerce(self.code, I64, amount).typed
        return Value(
            self.code, I64, self.code.define(f"atomicrmw add ptr {self.name}, {added} monotonic")
        )

    def shared(self, offset: Value | int) -> Value:
        """Load a word that other threads may be changing."""
        return Value(
            self.code,
            I64,
            self.code.define(f"load atomic i64, ptr {(self + offset).name} monotonic, align 8"),
        )

    def claim(self, word: Value) -> Value:
        """Store `word` if a word that all threads share is 0, and return what it held."""
        both = self.code.define(f"cmpxchg ptr {self.name}, i64 0, {word.typed} monotonic monotonic")
        return word.emit(I64, f"extractvalue {{i64, i1}} {both}, 0")

    def set_bits(self, bits: Value) -> None:
        """In a word that all threads share."""
        self.code.define(f"atomicrmw or ptr {self.name}, {bits.typed} monotonic")

    def __getitem__(self, offset: Value | int) -> Value:
        return self.load(offset, 1)

    def __setitem__(self, offset: Value | int, value: Operand) -> None:
        self.store(offset, coerce(self.code, self.element.widened, value))

    def prefetch(self, offset: Value | int = 0, *, write: bool = False) -> None:
        """Ask for a cache line early. Any address is harmless."""
        self.code.declare("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        place = (self + offset).name
        self.code.do(f"call void @llvm.prefetch.p0(ptr {place}, i32 {int(write)}, i32 3, i32 1)")


_F32_INFINITY = 0x7F800000
_MAGNITUDE = 0x7FFFFFFF
ROUNDER = 1.5 * 2**23  # a sum with it is whole, and stands in the low bits


def rounded(value: Value) -> Value:
    """To the nearest whole number, ties to even, of float32 below 2^22."""
    return value + ROUNDER - ROUNDER


def widen(bits: Value, stored: Type) -> Value:
    if stored == F16 and bits.code.target.cpu.converts_float16:
        return bits.view(F16).to(F32)
    wide = bits.unsigned(I32)
    if stored == U8:
        return wide.to(F32)
    if stored == BF16:
        return (wide << 16).view(F32)
    # Multiplying moves the exponent to float32's bias, and normalises subnormals.
    magnitude = (((wide & 0x7FFF) << 13).view(F32) * 2.0**112).view(I32)
    magnitude = where((wide & 0x7C00) == 0x7C00, magnitude | _F32_INFINITY, magnitude)
    return (magnitude | ((wide & 0x8000) << 16)).view(F32)


def narrow(value: Value, stored: Type) -> Value:
    """Round to nearest, ties to even. For `U8` the value must be within its range."""
    if stored == U8:
        return (value + ROUNDER).view(I32).to(I8)
    if stored == F16 and value.code.target.cpu.converts_float16:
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
