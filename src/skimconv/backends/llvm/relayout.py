"""Copies a channels-first tensor to channels-last, where kernels read it faster."""

import math

from torch import Tensor

from skimconv.backends.llvm.jit.target import current_target
from skimconv.backends.llvm.jit.types import TYPE_OF
from skimconv.backends.llvm.kernels.transpose import transpose
from skimconv.backends.llvm.plan import ceil_div
from skimconv.operands import allocate
from skimconv.operands.layout import in_layout

_CHUNK_BYTES = 128 << 10  # of a task's output, which it writes in several passes


def channels_last(x: Tensor) -> Tensor:
    dtype, channels, pixels = TYPE_OF[x.dtype], x.shape[1], math.prod(x.shape[2:])
    lanes = current_target().lanes(dtype)
    if min(channels, pixels) < lanes or not x[0, 0].is_contiguous():
        return in_layout(x, channels_last=True)
    out = allocate.empty(x, x.shape, channels_last=True)
    chunk = max(_CHUNK_BYTES // (channels * dtype.size) // 64, 1) * 64
    transpose(dtype).launch(
        len(x) * ceil_div(pixels, chunk),
        x=x,
        out=out,
        rows=channels,
        columns=pixels,
        x_matrix=x.stride(0),
        x_row=x.stride(1),
        chunk=chunk,
    )
    return out
