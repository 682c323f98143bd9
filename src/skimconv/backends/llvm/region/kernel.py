"""From a mask's bytes to the ascending list of its active positions, in two passes.

A task is `chunk` bytes. The first pass counts each chunk; the second writes each chunk's
positions after those of the chunks before it.
"""

from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I8, I64
from skimconv.jit.values import Value, intrinsic, minimum, where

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


RUN = 32  # bytes that are handled together


class _Spans:
    """Grows a byte mask along one axis: a target is set if any source in its span is.

        target[o] = OR over t < counts[o] of source[(firsts[o] + t * step) mod sources]

    Masks are dense [planes, positions, inner], and a task is `chunk` lines.

    None goes round the end of the axis more than once.
    """

    def __init__(self, b: Builder) -> None:
        self._b, self._firsts, self._counts = b, b.pointer("firsts", I64), b.pointer("counts", I64)
        self._step, self.sources, self.targets = b.integers("step sources targets")

    def any_in(self, position: Value, source: Pointer, stride: Value | int, lanes: int) -> Value:
        found, first = self._b.variable(0, I8 * lanes), self._firsts[position]
        with self._b.loop(self._counts[position]) as tap:
            at = first + tap * self._step
            at = where(at < self.sources, at, at - self.sources)
            found.set(found | source.load(at * stride, lanes))
        return found.get()


@kernel
def grow_across(b: Builder) -> None:
    """Along an outer axis, where each position is a line of `inner` bytes."""
    source, target = b.pointer("source", I8), b.pointer("target", I8)
    spans, (inner, lines, chunk) = _Spans(b), b.integers("inner lines chunk")
    with b.tasks() as task, b.span(task * chunk, minimum(task * chunk + chunk, lines)) as line:
        position = line % spans.targets
        plane = source + line // spans.targets * spans.sources * inner
        for at, lanes in b.cover(inner, (RUN, 1)):
            target.store(line * inner + at, spans.any_in(position, plane + at, inner, lanes))


@kernel
def grow_along(b: Builder) -> None:
    """Along the last axis. `sliding` marks each whole run whose spans advance one by one."""
    source, target = b.pointer("source", I8), b.pointer("target", I8)
    spans, sliding, (lines, chunk) = _Spans(b), b.pointer("sliding", I64), b.integers("lines chunk")
    sources, targets = spans.sources, spans.targets
    with b.tasks() as task, b.span(task * chunk, minimum(task * chunk + chunk, lines)) as line:
        read, written = source + line * sources, target + line * targets
        seen = b.variable(0)
        for at, lanes in b.cover(sources, (RUN, 1)):
            seen.set(seen | (read.load(at, lanes) != 0).lane_bits())
        with b.when(seen == 0):
            for at, lanes in b.cover(targets, (RUN, 1)):
                written.store(at, b.constant(I8 * lanes, 0))
        with b.when(seen != 0), b.blocks(0, targets, RUN) as (first, length):
            slides = sliding[first // RUN] != 0
            with b.when(slides):
                written.store(first, spans.any_in(first, read, 1, RUN))
            with b.when(~slides), b.span(first, first + length) as at:
                written[at] = spans.any_in(at, read, 1, 1)
