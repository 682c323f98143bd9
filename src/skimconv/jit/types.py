"""The types that kernels compute with."""

from typing import NamedTuple

import torch


class Type(NamedTuple):
    """A scalar, or a vector of `lanes` scalars."""

    scalar: str  # LLVM's name
    bits: int
    is_float: bool
    lanes: int = 1

    def __repr__(self) -> str:
        return self.scalar if self.lanes == 1 else f"<{self.lanes} x {self.scalar}>"

    def __mul__(self, lanes: int) -> "Type":  # type: ignore[override]
        """The same scalar type with `lanes` lanes."""
        return Type(self.scalar, self.bits, self.is_float, lanes)

    @property
    def size(self) -> int:
        """Bytes in one lane."""
        return self.bits // 8

    @property
    def suffix(self) -> str:
        """How LLVM spells this type in the name of an intrinsic."""
        scalar = f"{'f' if self.is_float else 'i'}{self.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    @property
    def widened(self) -> "Type":
        """The type that arithmetic uses: narrower floats, and `U8`, exist only in memory."""
        return F32 * self.lanes if self.is_float and self.bits < 32 else self


BOOL = Type("i1", 1, False)
I8 = Type("i8", 8, False)
I16 = Type("i16", 16, False)
I32 = Type("i32", 32, False)
I64 = Type("i64", 64, False)
U8 = Type("byte", 8, True)  # the whole numbers from 0 to 255
F16 = Type("half", 16, True)
BF16 = Type("bfloat", 16, True)
F32 = Type("float", 32, True)
F64 = Type("double", 64, True)

TYPE_OF = {
    torch.bool: I8,
    torch.uint8: U8,
    torch.int16: I16,
    torch.int32: I32,
    torch.int64: I64,
    torch.float16: F16,
    torch.bfloat16: BF16,
    torch.float32: F32,
    torch.float64: F64,
}
INTEGER_OF_BITS = {8: I8, 16: I16, 32: I32, 64: I64}
