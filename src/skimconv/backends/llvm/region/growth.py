"""Grows flags along the last axis and one other: a target is set if any source in its spans is.

    target[o] = OR over t < counts[o] of source[(firsts[o] + t * step) mod sources]

    target line: join the source lines of its span in scratch, unless all are empty
      run of targets: by vectors where its spans slide, or where its sources are all alike
        otherwise by groups: their sources become the bits of a word, and each span is a mask of it

Flags are dense [planes, positions, inner lines, width]. No span goes round its axis more than once.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm.region.flags import RUNS, Flags, each_line
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.geometry import Spans
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import Launch, kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.tables import table
from skimconv.jit.types import BOOL, I8, I32, I64
from skimconv.jit.values import Value, where

_RUN = RUNS[0]
_RUN_FIELDS = 4  # whether it slides, whether every span has a source, and the range of its sources
_GROUP, _BITS = RUNS[1], 32  # targets, and the most sources that they may spread over
_TASK_BYTES = 1 << 14  # a few microseconds, enough to be worth a thread
_MOST_TASKS = 64


class _Spans:
    def __init__(self, b: Builder, name: str) -> None:
        self._b = b
        self.firsts, self.counts = (b.pointer(f"{name}_{n}", I64) for n in ("firsts", "counts"))
        self.step, self.sources, self.targets = (
            b.integer(f"{name}_{n}") for n in ("step", "sources", "targets")
        )

    @contextmanager
    def of(self, target: Value) -> Iterator[Value]:
        first = self.firsts[target]
        with self._b.loop(self.counts[target]) as tap:
            at = first + tap * self.step
            yield where(at < self.sources, at, at - self.sources)


def _any_and_all(b: Builder, line: Pointer, count: Value) -> tuple[Value, Value]:
    has_any, has_all = b.variable(0, BOOL), b.variable(1, BOOL)
    for at, lanes in b.cover(count, RUNS):
        is_set = line.load(at, lanes) != 0
        has_any.set(has_any | is_set.any())
        has_all.set(has_all & is_set.all())
    return has_any.get(), has_all.get()


def _grow_line(b: Builder, along: _Spans, read: Pointer, written: Pointer) -> None:
    def joined(target: Value, lanes: int) -> Value:
        found = b.variable(0, I8 * lanes)
        with along.of(target) as at:
            found.set(found | read.load(at, lanes))
        return (found != 0).to(I8)

    def by_masks(first: Value, count: Value, bits: Value) -> None:
        masks = b.pointer("masks", I32)
        for at, lanes in b.cover(count, (_GROUP, 1)):
            written.store(first + at, ((masks.load(first + at, lanes) & bits) != 0).to(I8))

    def by_itself(target: Value) -> None:
        start, count = along.firsts[target], along.counts[target]
        is_long = (count >= RUNS[1]) & (along.step == 1) & (start + count <= along.sources)
        with b.when(is_long):
            written[target] = _any_and_all(b, read + start, count)[0].to(I8)
        with b.when(~is_long):
            written[target] = joined(target, 1)

    with b.blocks(0, along.targets, _RUN) as (first, length):
        run = b.pointer("runs", I64) + first // _RUN * _RUN_FIELDS
        with b.when(run[0] != 0):
            written.store(first, joined(first, _RUN))
        with b.when(run[0] == 0):
            has_any, has_all = _any_and_all(b, read + run[2], run[3] - run[2])
            is_even = ~has_any | (has_all & (run[1] != 0))
            with b.when(is_even):
                for at, lanes in b.cover(length, RUNS):
                    written.store(first + at, has_any.to(I8).broadcast(lanes))
            with b.when(~is_even), b.blocks(first, first + length, _GROUP) as (group, size):
                low = b.pointer("lows", I64)[group // _GROUP]
                with b.when(low >= 0):
                    by_masks(group, size, (read.load(low, _BITS) != 0).lane_bits().to(I32))
                with b.when(low < 0), b.span(group, group + size) as target:
                    by_itself(target)


@kernel
def grow(b: Builder) -> None:
    """The target also gains the flags of `other`, and all of them if the word `forced` is not 0."""
    source, other, target = (Flags(b, name) for name in ("source", "other", "target"))
    across, along, inner = _Spans(b, "across"), _Spans(b, "along"), b.integer("inner")
    joined, width, is_forced = b.scratch("joined", I8), along.targets, b.variable(0, BOOL)
    with b.when((forced := b.pointer("forced", I64)).is_given):
        is_forced.set(forced[0] != 0)
    with b.when(source.is_live | other.is_live | is_forced), each_line(b, target) as line:
        outer, written, is_met = line // inner, target.data + line * width, b.variable(0, BOOL)
        with b.when(~is_forced), across.of(outer % across.targets) as position:
            own = (outer // across.targets * across.sources + position) * inner + line % inner
            with b.when(source.may_have(own)):
                read = source.data + own * along.sources
                for at, lanes in b.cover(along.sources, RUNS):
                    before = where(is_met, joined.load(at, lanes), 0)
                    joined.store(at, before | read.load(at, lanes))
                is_met.set(1)
        with b.when(is_met):
            is_met.set(_any_and_all(b, joined, along.sources)[0])
        with b.when(is_met):
            _grow_line(b, along, joined, written)
        with b.when(other.may_have(line) & ~is_forced):
            for at, lanes in b.cover(width, RUNS):
                before = where(is_met, written.load(at, lanes), 0)
                written.store(at, before | other.data.load(line * width + at, lanes))
            is_met.set(1)
        with b.when(is_forced):
            target.fill(line, width, 1)
        with b.when(is_met | is_forced):
            target.count(line, width)
        with b.when(~is_met & ~is_forced):
            target.clear(line, width)


def shared_lines(lines: int, width: int) -> tuple[int, dict[str, int]]:
    """The tasks and the arguments of `each_line`."""
    chunk = max(ceil_div(_TASK_BYTES, width + _RUN), ceil_div(lines, _MOST_TASKS))
    return ceil_div(lines, chunk), {"lines": lines, "chunk": chunk}


class Pass(NamedTuple):
    launch: Launch
    tasks: int
    shape: tuple[int, ...]  # of its target


def passes(shape: Sequence[int], spans: Sequence[Spans]) -> list[Pass]:
    """For the last axes of `shape`. There is at least one, though it may change nothing."""
    sizes, last, found = [1, *shape], len(shape), []
    axes = dict(enumerate(spans, len(sizes) - len(spans)))
    outer = [dim for dim in axes if dim < last and not axes[dim].is_identity(sizes[dim])] or [0]
    for dim in outer:
        across = axes.get(dim) or Spans.identity(1)
        along = axes[last] if dim == outer[-1] and axes else Spans.identity(sizes[last])
        arguments = _described("across", across, sizes[dim])
        arguments |= _described("along", along, sources := sizes[last])
        sizes[dim], sizes[last] = len(across.first), len(along.first)
        tasks, lines = shared_lines(math.prod(sizes[:-1]), max(sources, sizes[last]))
        launch = grow().prepare(
            inner=math.prod(sizes[dim + 1 : last]),
            joined=sources + _BITS,
            runs=table(_runs(along, sources)),
            **arguments | lines | _masks(along, sources),
        )
        found.append(Pass(launch, tasks, (*sizes[1:],)))
    return found


def _described(name: str, spans: Spans, sources: int) -> dict[str, Any]:
    tables = {"firsts": table(spans.first), "counts": table(spans.count)}
    numbers = {"step": spans.step, "sources": sources, "targets": len(spans.first)}
    return {f"{name}_{key}": each for key, each in (tables | numbers).items()}


def _runs(spans: Spans, sources: int) -> np.ndarray:
    firsts, counts = (
        np.pad(each, (0, -len(each) % _RUN), "edge").reshape(-1, _RUN) for each in spans[:2]
    )
    low = np.where(counts > 0, firsts, sources).min(1)
    stop = np.maximum(np.where(counts > 0, firsts + (counts - 1) * spans.step + 1, 0).max(1), low)
    slides = (stop <= sources) & ((np.diff(firsts) == 1) & (np.diff(counts) == 0)).all(1)
    low = np.where(stop > sources, 0, low)
    return np.column_stack([slides, (counts > 0).all(1), low, np.minimum(stop, sources)])


def _masks(spans: Spans, sources: int) -> dict[str, Any]:
    """The first source of each group, or -1 if they are too far apart; and each target's bits."""
    firsts, counts = (
        np.pad(each, (0, -len(each) % _GROUP), "edge").reshape(-1, _GROUP) for each in spans[:2]
    )
    low = np.where(counts > 0, firsts, sources).min(1, keepdims=True)
    last = np.where(counts > 0, firsts + (counts - 1) * spans.step, low)
    fits = (last < np.minimum(low + _BITS, sources)).all(1, keepdims=True)
    taps = np.minimum(counts, _BITS) * fits
    windows = np.cumsum([0, *(1 << min(n * spans.step, _BITS) for n in range(_BITS))])
    masks = windows[taps] << (firsts - low).clip(0, _BITS - 1)
    return {
        "lows": table(np.where(fits, low, -1)),
        "masks": torch.from_numpy(masks.astype(np.uint32).view(np.int32)),
    }


def uncounted(name: str, flags: Tensor | None = None) -> dict[str, Any]:
    """The arguments of `Flags` that have no counts, or are not given at all."""
    return {name: flags, f"{name}_counts": None, f"{name}_total": None}


class Growth:
    def __init__(self, shape: Sequence[int], spans: Sequence[Spans]) -> None:
        is_same = all(map(Spans.is_identity, spans, shape[len(shape) - len(spans) :]))
        self.passes = [] if is_same else passes(shape, spans)

    def __call__(self, flags: Tensor) -> Tensor:
        for launch, tasks, shape in self.passes:
            source, flags = uncounted("source", flags), flags.new_empty(shape)
            launch(tasks, forced=None, **source, **uncounted("other"), **uncounted("target", flags))
        return flags
