"""From a mask's bytes to the ascending list of its active positions, in two passes.

A task is `chunk` bytes. The first pass counts each chunk; the second writes each chunk's
positions after those of the chunks before it.
"""

from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.kernel import kernel
from skimconv.backends.llvm.jit.memory import Pointer
from skimconv.backends.llvm.jit.types import I8, I64
from skimconv.backends.llvm.jit.values import Value, intrinsic, minimum

_WORD = 64


def _active_bits(b: Builder, flags: Pointer, first: Value, count: Value) -> Value:
    """Bit i tells whether flag `first + i` is set, for the `count` flags of one word."""
    bits = b.variable(0)
    with b.when(count == _WORD):
        bits.set((flags.load(first, _WORD) != 0).lane_bits())
    with b.when(count != _WORD), b.loop(count) as bit:
        bits.set(bits | ((flags[first + bit] != 0).to(I64) << bit))
    return bits.get()


@kernel
def count_active(b: Builder) -> None:
    flags, counts = b.pointer("flags", I8), b.pointer("counts", I64)
    size, chunk = b.integers("size chunk")
    with b.tasks() as task:
        total = b.variable(0)
        with b.blocks(task * chunk, minimum(task * chunk + chunk, size), _WORD) as word:
            total += intrinsic("ctpop", _active_bits(b, flags, *word))
        counts[task] = total


@kernel
def list_active(b: Builder) -> None:
    flags, starts, rows = b.pointer("flags", I8), b.pointer("starts", I64), b.pointer("rows", I64)
    size, chunk = b.integers("size chunk")
    with b.tasks() as task:
        # The counted length bounds the writes, should another thread change the mask meanwhile.
        cursor, stop = b.variable(starts[task]), starts[task + 1]
        with b.blocks(task * chunk, minimum(task * chunk + chunk, size), _WORD) as (first, count):
            bits = b.variable(_active_bits(b, flags, first, count))
            with b.repeat() as loop:
                loop.only_while((bits != 0) & (cursor < stop))
                rows[cursor] = first + intrinsic("cttz", bits, flag="true")
                cursor += 1
                bits.set(bits & (bits - 1))
        with b.span(cursor, stop) as unfilled:
            rows[unfilled] = task * chunk
