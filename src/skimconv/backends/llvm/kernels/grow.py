"""Grows a byte mask along one axis: a target is set if any source in its span is.

    target[o] = OR over t < counts[o] of source[firsts[o] + t * step]

Masks are dense [planes, positions, inner], and a task is `chunk` lines.
"""

from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.kernel import kernel
from skimconv.backends.llvm.jit.memory import Pointer
from skimconv.backends.llvm.jit.types import I8, I64
from skimconv.backends.llvm.jit.values import Value, minimum

RUN = 32  # bytes that are handled together


def _any_of(b: Builder, source: Pointer, count: Value, step: Value, lanes: int) -> Value:
    found = b.variable(0, I8 * lanes)
    with b.loop(count) as tap:
        found.set(found | source.load(tap * step, lanes))
    return found.get()


@kernel
def grow_across(b: Builder) -> None:
    """Along an outer axis, where each position is a line of `inner` bytes."""
    source, target = b.pointer("source", I8), b.pointer("target", I8)
    firsts, counts = b.pointer("firsts", I64), b.pointer("counts", I64)
    step, sources, targets, inner = b.integers("step sources targets inner")
    lines, chunk = b.integers("lines chunk")
    with b.tasks() as task, b.span(task * chunk, minimum(task * chunk + chunk, lines)) as line:
        position = line % targets
        start, count = (line // targets * sources + firsts[position]) * inner, counts[position]
        for at, lanes in b.cover(inner, (RUN, 1)):
            found = _any_of(b, source + (start + at), count, step * inner, lanes)
            target.store(line * inner + at, found)


@kernel
def grow_along(b: Builder) -> None:
    """Along the last axis. `sliding` marks each whole run whose spans advance one by one."""
    source, target = b.pointer("source", I8), b.pointer("target", I8)
    firsts, counts, sliding = (b.pointer(name, I64) for name in ("firsts", "counts", "sliding"))
    step, sources, targets, lines, chunk = b.integers("step sources targets lines chunk")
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
                written.store(first, _any_of(b, read + firsts[first], counts[first], step, RUN))
            with b.when(~slides), b.span(first, first + length) as at:
                written[at] = _any_of(b, read + firsts[at], counts[at], step, 1)
