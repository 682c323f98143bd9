"""The matrix product of two tiles."""

import triton
import triton.language as tl


@triton.jit
def _nearest_tf32(x: tl.tensor) -> tl.tensor:
    """Ten bits of the fraction, with ties away from 0. The carry would make a number of a NaN."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The matrix units cut off what TF32 lacks, which would shrink every sum alike."""
    if PRECISION == "tf32":
        a, b = _nearest_tf32(a), _nearest_tf32(b)
    return tl.dot(a, b, sums, PRECISION, out_dtype=sums.dtype)
