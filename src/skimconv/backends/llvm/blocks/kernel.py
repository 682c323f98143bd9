"""Copies between boxes of a tensor and a stack of them, in any rank and layout.

    task: some blocks, or for a scatter a band of the tensor, which no other task writes
      block: cut its box to the tensor and the band
        plane, row: one run of adjacent elements

Axes are listed as they lie in the tensor's memory, from the innermost on, with the channels as one
more whose box is all of them. Blocks are taken in order, so overlapping sums are repeatable.
"""

from typing import NamedTuple

from skimconv.core.problem import Move
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I64, Type
from skimconv.jit.values import Value, maximum, minimum, where

_SHORT_RUN_BYTES = 256
_STACK_AHEAD_BYTES = 1024


class _Axis(NamedTuple):
    column: Value  # of `corners`; 0 for an axis on which every box starts at 0
    scale: Value  # elements to a coordinate: the channels, where they have joined the last axis
    extent: Value
    size: Value
    tensor_stride: Value
    stack_stride: Value


@kernel
def move_blocks(b: Builder, TENSOR: Type, STACK: Type, MOVE: Move) -> None:
    """`shares` has each task's blocks, and its band as two (sample, first coordinate) bounds.

    There are at least two axes. A gathered stack is dense, and is 0 outside the tensor.
    """
    tensor, stack = b.pointer("tensor", TENSOR), b.pointer("stack", STACK)
    corners, shares, axes = (b.pointer(name, I64) for name in ("corners", "shares", "axes"))
    columns, axis_count, batch = b.integers("columns axis_count batch")
    tensor_sample, stack_block, block_size = b.integers("tensor_sample stack_block block_size")
    counts, lanes = b.scratch("counts", I64), b.lanes(TENSOR)

    def axis(number: Value | int) -> _Axis:
        return _Axis(*(axes[number * len(_Axis._fields) + n] for n in range(len(_Axis._fields))))

    def move(in_tensor: Pointer, in_stack: Pointer, width: int) -> None:
        if MOVE is Move.GATHER:
            in_stack.copy_from(in_tensor, width)
        elif MOVE is Move.SCATTER:
            in_tensor.copy_from(in_stack, width)
        else:
            in_tensor.add(0, in_stack.load(0, width))

    def move_plane(in_tensor: Pointer, in_stack: Pointer) -> None:
        run, rows, length, row_count = axis(0), axis(1), counts[0], counts[1]
        # Short runs are far apart, where the hardware does not prefetch: ask for a later one.
        is_short = (length * TENSOR.size < _SHORT_RUN_BYTES) & (axis_count > 2)
        ahead = where(is_short, axis(minimum(axis_count - 1, 2)).tensor_stride, rows.tensor_stride)
        is_adjacent = (run.tensor_stride == 1) & (run.stack_stride == 1) & (length >= lanes)
        with b.when(is_adjacent), b.loop(row_count) as row:
            here, there = in_tensor + row * rows.tensor_stride, in_stack + row * rows.stack_stride
            here.prefetch(ahead + length - 1, write=MOVE is not Move.GATHER)
            with b.span(0, length - (lanes - 1), lanes) as at:
                here.prefetch(ahead + at, write=MOVE is not Move.GATHER)
                there.prefetch(at + _STACK_AHEAD_BYTES // STACK.size)
                move(here + at, there + at, lanes)
            if MOVE is Move.ADD:
                with b.span(length & -lanes, length) as at:
                    move(here + at, there + at, 1)
            else:
                move(here + (length - lanes), there + (length - lanes), lanes)
        with b.when(~is_adjacent), b.loop(row_count) as row, b.loop(length) as at:
            here = in_tensor + row * rows.tensor_stride + at * run.tensor_stride
            move(here, in_stack + row * rows.stack_stride + at * run.stack_stride, 1)

    with b.tasks() as task:
        first, stop, low_sample, low, high_sample, high = (shares[task * 6 + n] for n in range(6))
        with b.span(first, stop) as block:
            corner = corners + block * columns
            sample = corner[0]
            in_band = (sample >= maximum(low_sample, 0)) & (
                sample <= minimum(high_sample, batch - 1)
            )
            in_tensor = b.variable(sample * tensor_sample)
            in_stack = b.variable(block * stack_block)
            volume, planes = b.variable(in_band.to(I64)), b.variable(1)
            with b.loop(axis_count) as number:
                side = axis(number)
                start = where(side.column > 0, corner[side.column], 0)
                start = minimum(maximum(start, -side.extent), side.size)
                is_first = side.column == 1
                begin = maximum(start, where(is_first & (sample == low_sample), low, 0))
                end = minimum(
                    start + side.extent, where(is_first & (sample == high_sample), high, side.size)
                )
                counts[number] = maximum(end - begin, 0) * side.scale
                in_tensor += begin * side.scale * side.tensor_stride
                in_stack += (begin - start) * side.scale * side.stack_stride
                volume.set(volume * counts[number])
                planes.set(planes * where(number >= 2, counts[number], 1))
            if MOVE is Move.GATHER:
                with b.when(volume < block_size):
                    for at, width in b.cover(block_size, (lanes, 1)):
                        stack.store(block * stack_block + at, b.constant(STACK.widened * width, 0))
            with b.when(volume > 0), b.loop(planes) as plane:
                here, there = b.variable(in_tensor), b.variable(in_stack)
                remaining = b.variable(plane)
                with b.span(2, axis_count) as number:
                    at = remaining % counts[number]
                    remaining.set(remaining // counts[number])
                    here += at * axis(number).tensor_stride
                    there += at * axis(number).stack_stride
                move_plane(tensor + here, stack + there)
