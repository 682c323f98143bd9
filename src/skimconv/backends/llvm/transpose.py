"""Transposition, of registers and of a batch of matrices."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from skimconv.backends.adapters import Adapter
from skimconv.core import memory
from skimconv.core.layout import dense_spec, in_layout
from skimconv.core.machine import Machine
from skimconv.core.problem import Conv, ConvInputs
from skimconv.core.region import Region
from skimconv.geometry.pooling import Integers
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.target import current_target
from skimconv.jit.types import TYPE_OF, Type
from skimconv.jit.values import Value, ceil_div, minimum


def adjacent_from(offsets: Integers) -> Integers:
    """For each offset, how many from it on are consecutive: where a square can be loaded."""
    numbers = np.arange(len(offsets))
    ends = np.flatnonzero(np.diff(offsets, append=offsets[-1:]) != 1)
    return ends[np.searchsorted(ends, numbers)] - numbers + 1


def transposed(vectors: list[Value]) -> list[Value]:
    """Transpose a square of lanes. Each round trades one bit of the row and of the lane number."""
    lanes, rows, bit = len(vectors), list(vectors), 1
    while bit < lanes:
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        high = [lane + bit for lane in low]
        for row in range(lanes):
            if not row & bit:
                first, second = rows[row], rows[row + bit]
                rows[row], rows[row + bit] = first.shuffle(low, second), first.shuffle(high, second)
        bit *= 2
    return rows


@kernel
def transpose(b: Builder, DTYPE: Type) -> None:
    """out[n, column, row] = x[n, row, column], for `x` with adjacent columns and a dense `out`.

    A task is `chunk` columns of one matrix. Both sides are at least a vector long, and a last
    square that would pass an edge is moved back to overlap the one before.
    """
    x, out = b.pointer("x", DTYPE), b.pointer("out", DTYPE)
    rows, columns, x_matrix, x_row, chunk = b.integers("rows columns x_matrix x_row chunk")
    lanes, chunks = b.lanes(DTYPE), ceil_div(columns, chunk)
    with b.tasks() as task:
        matrix, first = task // chunks, task % chunks * chunk
        source, target = x + matrix * x_matrix, out + matrix * rows * columns
        with (
            b.span(0, rows, lanes) as top,
            b.span(first, minimum(first + chunk, columns), lanes) as left,
        ):
            row, column = minimum(top, rows - lanes), minimum(left, columns - lanes)
            square = [source.load((row + r) * x_row + column, lanes) for r in range(lanes)]
            for c, vector in enumerate(transposed(square)):
                target.store((column + c) * rows + row, vector)


_CHUNK_BYTES = 128 << 10  # of a task's output, which it writes in several passes
_COPY_SECONDS, _COPY_CYCLES = 55e-6, 2.5


def channels_last(x: Tensor) -> Tensor:
    dtype, channels, pixels = TYPE_OF[x.dtype], x.shape[1], math.prod(x.shape[2:])
    lanes = current_target().lanes(dtype)
    if min(channels, pixels) < lanes or not x[0, 0].is_contiguous():
        return in_layout(x, channels_last=True)
    out = memory.empty(x, x.shape, channels_last=True)
    chunk = max(_CHUNK_BYTES // (channels * dtype.size) // 64, 1) * 64
    transpose(dtype).launch(
        len(x) * -(-pixels // chunk),
        x=x,
        out=out,
        rows=channels,
        columns=pixels,
        x_matrix=x.stride(0),
        x_row=x.stride(1),
        chunk=chunk,
    )
    return out


class ChannelsLast(Adapter):
    """A planar input as a channels-last copy."""

    name, solves = "channels_last({0.name})", Conv

    @staticmethod
    def adapted(conv: Conv, machine: Machine) -> tuple[Conv, float] | None:
        if not conv.x.is_planar:
            return None
        seconds = _COPY_SECONDS + machine.seconds(_COPY_CYCLES * conv.x.elements)
        return replace(conv, x=dense_spec(conv.x.shape, True, conv.x.dtype)), seconds

    def run(self, inputs: ConvInputs, out: Tensor | None, region: Region | None) -> Tensor:
        y: Tensor = self.inner.run(ConvInputs(channels_last(inputs.x), *inputs[1:]), out, region)
        return y
