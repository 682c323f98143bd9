"""Run-time numbers with Python's operators: using one emits the instruction.

Python numbers and scalars are broadcast to the other operand's lanes. Nothing else is converted
silently. Integers are signed, and `//` and `%` are for non-negative operands.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TypeAlias

from skimconv.jit.code import Code
from skimconv.jit.types import BOOL, F32, I64, Type

Operand: TypeAlias = "Value | int | float"


class Value:
    """A scalar or vector that exists when the kernel runs."""

    __slots__ = ("_name", "code", "type")

    def __init__(self, code: Code, type: Type, name: str) -> None:
        self.code = code
        self.type = type
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    @property
    def typed(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is not known yet: branch on it with `b.when`")

    def emit(self, type: Type, instruction: str) -> Value:
        return Value(self.code, type, self.code.define(instruction))

    def _arithmetic(self, on_ints: str, on_floats: str, other: Operand) -> Value:
        left, right = unify(self, other)
        operation = on_floats if left.type.is_float else on_ints
        return self.emit(left.type, f"{operation} {left.typed}, {right.name}")

    def _compare(self, on_ints: str, on_floats: str, other: Operand) -> Value:
        left, right = unify(self, other)
        operation = f"fcmp {on_floats}" if left.type.is_float else f"icmp {on_ints}"
        return self.emit(BOOL * left.type.lanes, f"{operation} {left.typed}, {right.name}")

    def __add__(self, other: Operand) -> Value:
        return self._arithmetic("add", "fadd", other)

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("sub", "fsub", other)

    def __rsub__(self, other: int | float) -> Value:
        return constant(self.code, self.type, other) - self

    def __neg__(self) -> Value:
        return 0 - self

    def __mul__(self, other: Operand) -> Value:
        return self._arithmetic("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._arithmetic("", "fdiv", other)

    def __rtruediv__(self, other: int | float) -> Value:
        return constant(self.code, self.type, other) / self

    def __floordiv__(self, other: Operand) -> Value:
        return self._arithmetic("udiv", "", other)

    def __mod__(self, other: Operand) -> Value:
        return self._arithmetic("urem", "", other)

    def __and__(self, other: Operand) -> Value:
        return self._arithmetic("and", "", other)

    def __or__(self, other: Operand) -> Value:
        return self._arithmetic("or", "", other)

    def __xor__(self, other: Operand) -> Value:
        return self._arithmetic("xor", "", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return self._arithmetic("shl", "", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._arithmetic("lshr", "", other)

    def shifted_down(self, bits: int) -> Value:
        """As `>>`, but keeping the sign."""
        return self._arithmetic("ashr", "", bits)

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: Operand) -> Value:
        return self._compare("slt", "olt", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("sle", "ole", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("sgt", "ogt", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare("sge", "oge", other)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare("eq", "oeq", other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare("ne", "une", other)

    __hash__ = None  # type: ignore[assignment]

    def opaque(self) -> Value:
        """The same integer, computed once into a register instead of inside each address."""
        return self.emit(self.type, f'call {self.type} asm "", "=r,0"({self.typed}) readnone')

    def is_nan(self) -> Value:
        return self._compare("", "uno", 0.0)

    def any(self) -> Value:
        """Whether any lane of a condition holds."""
        return self.lane_bits() != 0

    def all(self) -> Value:
        return ~(~self).any()

    def lane_bits(self) -> Value:
        """A condition as an integer: bit i is lane i."""
        lanes = self.type.lanes
        return self.cast("bitcast", Type(f"i{lanes}", lanes, False)).unsigned(I64)

    def cast(self, operation: str, type: Type) -> Value:
        return self.emit(type, f"{operation} {self.typed} to {type}")

    def to(self, scalar: Type) -> Value:
        """Convert the number in each lane."""
        old, new = self.type, scalar * self.type.lanes
        if old == new:
            return self
        if old.is_float != new.is_float:
            return self.cast("fptosi" if old.is_float else "sitofp", new)
        if old.is_float:
            return self.cast("fpext" if new.bits > old.bits else "fptrunc", new)
        if new.bits < old.bits:
            return self.cast("trunc", new)
        return self.cast("zext" if old.bits == 1 else "sext", new)

    def unsigned(self, scalar: Type) -> Value:
        """Widen integers with zeros."""
        new = scalar * self.type.lanes
        return self if new == self.type else self.cast("zext", new)

    def view(self, scalar: Type) -> Value:
        """The same bits as lanes of another type."""
        return self.cast("bitcast", scalar * (self.type.bits * self.type.lanes // scalar.bits))

    def __getitem__(self, lane: int) -> Value:
        if self.type.lanes == 1:
            return self
        return self.emit(self.type * 1, f"extractelement {self.typed}, i32 {lane}")

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick `lanes` from this vector followed by `other`."""
        if len(lanes) == 1 and other is None:
            return self[lanes[0]]
        second = f"{self.type} poison" if other is None else other.typed
        picks = ", ".join([f"i32 {lane}" for lane in lanes])
        return self.emit(
            self.type * len(lanes),
            f"shufflevector {self.typed}, {second}, <{len(lanes)} x i32> <{picks}>",
        )

    def permuted(self, lanes: Value) -> Value:
        """Each lane takes the one that `lanes` names. On x86, LLVM makes that one instruction."""
        picked = [f"extractelement {self.typed}, {lanes[n].typed}" for n in range(self.type.lanes)]
        return vector_of([self.emit(self.type * 1, each) for each in picked])

    def expanded(self, flags: Value) -> Value:
        """The first lanes, spread over those that are flagged, with zeros between. For AVX-512."""
        kind = self.type
        function = f"{kind} @llvm.x86.avx512.mask.expand.{kind.suffix}"
        self.code.declare(f"{function}({kind}, {kind}, {flags.type})")
        return self.emit(
            kind, f"call {function}({self.typed}, {kind} zeroinitializer, {flags.typed})"
        )

    def broadcast(self, lanes: int) -> Value:
        if lanes == self.type.lanes:
            return self
        wide = self.type * lanes
        first = self.code.define(f"insertelement {wide} poison, {self.typed}, i32 0")
        return self.emit(
            wide, f"shufflevector {wide} {first}, {wide} poison, <{lanes} x i32> zeroinitializer"
        )

    def sum(self) -> Value:
        """Add the lanes pairwise, in a fixed order."""
        half = self.type.lanes // 2
        if half == 0:
            return self
        return (self.shuffle(range(half)) + self.shuffle(range(half, 2 * half))).sum()


class Variable(Value):
    """A value that loops and branches can change. Each use reads what it holds at that point."""

    __slots__ = ()

    def __init__(self, initial: Value) -> None:
        super().__init__(initial.code, initial.type, initial.code.allocate(f"{initial.type}"))
        self.set(initial)

    @property
    def name(self) -> str:
        return self.code.define(f"load {self.type}, ptr {self._name}")

    def get(self) -> Value:
        """What it holds now, whatever is set later."""
        return Value(self.code, self.type, self.name)

    def set(self, value: Operand) -> None:
        self.code.do(f"store {coerce(self.code, self.type, value).typed}, ptr {self._name}")

    def __iadd__(self, other: Operand) -> Variable:
        self.set(self + other)
        return self

    def add_product(self, left: Value, right: Operand) -> None:
        self.set(fma(left, right, self))


def _literal(type: Type, number: int | float) -> str:
    if not type.is_float:
        assert isinstance(number, int), f"{number} is not an integer"
        return str(number)
    if type.scalar == F32.scalar:
        (number,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", number).hex()


def constant(code: Code, type: Type, number: int | float | Sequence[int | float]) -> Value:
    """One number in every lane, or one number for each."""
    if isinstance(number, (int, float)):
        text = _literal(type, number)
        return Value(code, type, text if type.lanes == 1 else f"splat ({type.scalar} {text})")
    lanes = ", ".join(f"{type.scalar} {_literal(type, each)}" for each in number)
    return Value(code, type * len(number), f"<{lanes}>")


def coerce(code: Code, type: Type, operand: Operand) -> Value:
    if not isinstance(operand, Value):
        return constant(code, type, operand)
    if operand.type == type:
        return operand
    assert operand.type == type * 1, f"cannot use {operand.type} as {type}"
    return operand.broadcast(type.lanes)


def unify(*operands: Operand) -> list[Value]:
    """Bring the operands to the type of the widest."""
    widest = None
    for each in operands:
        if isinstance(each, Value) and (widest is None or each.type.lanes > widest.type.lanes):
            widest = each
    assert widest is not None, "one operand must be a kernel value"
    return [coerce(widest.code, widest.type, each) for each in operands]


def intrinsic(name: str, *operands: Operand, flag: str = "") -> Value:
    """Call `llvm.<name>` on operands and for a result that all have one type."""
    values = unify(*operands)
    code, type = values[0].code, values[0].type
    function = f"{type} @llvm.{name}.{type.suffix}"
    types = ", ".join([f"{type}"] * len(values) + ["i1"] * bool(flag))
    arguments = ", ".join([each.typed for each in values] + [f"i1 {flag}"] * bool(flag))
    code.declare(f"{function}({types})")
    return values[0].emit(type, f"call {function}({arguments})")


def fma(left: Operand, right: Operand, addend: Operand) -> Value:
    """`left * right + addend`: one instruction where the CPU has it."""
    return intrinsic("fmuladd", left, right, addend)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    if not isinstance(if_true, Value) and not isinstance(if_false, Value):
        if_true = coerce(condition.code, I64, if_true)
    yes, no = unify(if_true, if_false)
    lanes = max(condition.type.lanes, yes.type.lanes)
    yes, no = yes.broadcast(lanes), no.broadcast(lanes)
    return condition.emit(yes.type, f"select {condition.typed}, {yes.typed}, {no.typed}")


def minimum(left: Operand, right: Operand) -> Value:
    first, second = unify(left, right)
    return where(first < second, first, second)


def maximum(left: Operand, right: Operand) -> Value:
    first, second = unify(left, right)
    return where(first > second, first, second)


def ceil_div(count: Value, step: Operand) -> Value:
    return (count + step - 1) // step


def vector_of(scalars: Sequence[Value]) -> Value:
    if len(scalars) == 1:
        return scalars[0]
    vector = Value(scalars[0].code, scalars[0].type * len(scalars), "poison")
    for lane, scalar in enumerate(scalars):
        vector = vector.emit(
            vector.type, f"insertelement {vector.typed}, {scalar.typed}, i32 {lane}"
        )
    return vector
