"""Reductions, and the normalisations that rest on them.

Along a row, each row is read two or three times while it is in L1. Across rows, the lanes are
independent sums: a first launch reduces short runs of rows, and a second their results, so the
order of a sum does not depend on the threads. Arithmetic is float32, or float64 for float64.
"""

import math
from collections.abc import Callable, Sequence

from skimconv.backends.llvm.functions import exp, larger, log, smaller
from skimconv.backends.llvm.rows import Access, Line, Piece, pieces, row_offsets
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.types import F64, Type
from skimconv.jit.values import Value, ceil_div, fma, intrinsic, maximum, minimum, where

RUN = 128  # of additions in one lane, so that a long sum rounds little
_TOGETHER = 4  # vectors, which hide the latency of their sums

_EXTREMES = {"amax": (larger, -math.inf), "amin": (smaller, math.inf)}


def _reducer(KIND: str) -> tuple[Callable[[Value, Value], Value], float]:
    return _EXTREMES.get(KIND, (Value.__add__, 0.0))


def _term(KIND: str, x: Value) -> Value:
    return x * x if KIND == "norm" else x


def _finished(KIND: str, total: Value, count: Value) -> Value:
    if KIND == "mean":
        return total / count.to(total.type * 1)
    return intrinsic("sqrt", total) if KIND == "norm" else total


@kernel
def along_rows(b: Builder, KIND: str, X: Access, OUT: Access, LANES: int) -> None:
    """A reduction writes one element for each row. `weight` and `bias` are contiguous."""
    x, out, WIDE = Line(b, "x", X), Line(b, "out", OUT), X.element.widened
    weight, bias = b.pointer("weight", WIDE), b.pointer("bias", WIDE)
    length, eps = b.integer("length"), b.pointer("eps", F64)[0].to(WIDE)

    def reduced(kind: str, term: Callable[[Value], Value] = lambda x: x) -> Value:
        combine, neutral = _reducer(kind)
        total = b.variable(neutral, WIDE * LANES)
        with b.blocks(0, length, RUN * LANES) as (start, count):
            run = b.variable(neutral, WIDE * LANES)
            for piece in pieces(b, start, start + count, LANES):
                value = term(x.load(source, piece))
                value = value if piece.flags is None else where(piece.flags, value, neutral)
                run.set(combine(run.get(), value))
            total.set(combine(total.get(), run.get()))
        lanes = total.get()
        while half := lanes.type.lanes // 2:
            lanes = combine(lanes.shuffle(range(half)), lanes.shuffle(range(half, 2 * half)))
        return lanes

    def write(function: Callable[[Value, Piece], Value]) -> None:
        for piece in pieces(b, 0, length, LANES):
            out.store(target, piece, function(x.load(source, piece), piece))

    def affine(value: Value, piece: Piece) -> Value:
        at, flags = piece.at, piece.flags
        return fma(
            value,
            *(
                p.load(at, LANES) if flags is None else p.load_where(at, flags)
                for p in (weight, bias)
            ),
        )

    with b.tasks() as task, row_offsets(b, task, 2) as (source, target):
        if KIND.endswith("softmax"):
            top = reduced("amax")
            total = reduced("sum", lambda x: exp(x - top))
            if KIND == "softmax":
                share = 1.0 / total
                write(lambda x, _: exp(x - top) * share)
            else:
                shift = log(total)
                write(lambda x, _: x - top - shift)
        elif KIND.endswith("_norm"):
            mean = reduced("sum") / length.to(WIDE) if KIND == "layer_norm" else 0.0
            variance = reduced("sum", lambda x: (x - mean) * (x - mean)) / length.to(WIDE)
            scale = 1.0 / intrinsic("sqrt", variance + eps)
            write(lambda x, piece: affine((x - mean) * scale, piece))
        else:
            out.data[target] = _finished(KIND, reduced(KIND, lambda x: _term(KIND, x)), length)


@kernel
def softmax_across(b: Builder, KIND: str, X: Access, OUT: Access, LANES: int) -> None:
    """Each lane has `depth` terms of its own. A row's last offset is its place on the line."""
    x, out, WIDE = Line(b, "x", X), Line(b, "out", OUT), X.element.widened
    length, span, depth, x_term, out_term = b.integers("length span depth x_term out_term")
    terms = b.scratch("terms", WIDE)
    with b.tasks() as task, row_offsets(b, task, 3) as (source, target, first):
        for piece in pieces(b, first, minimum(first + span, length), LANES):
            top, total = b.variable(-math.inf, WIDE * LANES), b.variable(0.0, WIDE * LANES)
            with b.loop(depth) as n:
                terms.store(n * LANES, value := x.load(source + n * x_term, piece))
                top.set(larger(value, top.get()))
            with b.loop(depth) as n:
                total += (power := exp(shifted := terms.load(n * LANES, LANES) - top))
                terms.store(n * LANES, power if KIND == "softmax" else shifted)
            last = 1.0 / total if KIND == "softmax" else log(total.get())
            with b.loop(depth) as n:
                value = terms.load(n * LANES, LANES)
                value = value * last if KIND == "softmax" else value - last
                out.store(target + n * out_term, piece, value)


@kernel
def reduce_runs(b: Builder, KIND: str, X: Access, LANES: int) -> None:
    """Each row of `x` is `depth` lines, and its last axis numbers their runs.

    `partial` is [row][run][part][pitch]. "moments" has three parts: the run's first line, and the
    sums of the differences from it and of their squares, which do not cancel. Others have one.
    """
    x, WIDE = Line(b, "x", X), X.element.widened
    partial, (combine, neutral) = b.pointer("partial", WIDE), _reducer(KIND)
    length, pitch, depth, step = b.integers("length pitch depth step")

    def reduce(group: list[Piece]) -> None:
        totals, squares = ([b.variable(neutral, WIDE * LANES) for _ in group] for _ in range(2))
        pivots = [x.load(source, piece) for piece in group]
        with b.loop(minimum(depth - first, RUN)) as line:
            for piece, pivot, total, square in zip(group, pivots, totals, squares, strict=True):
                value = x.load(source + line * step, piece)
                if KIND == "moments":
                    value = value - pivot
                    square.add_product(value, value)
                total.set(combine(total.get(), _term(KIND, value)))
        parts: list[Sequence[Value]] = [pivots, totals, squares] if KIND == "moments" else [totals]
        for n, part in enumerate(parts):
            for piece, value in zip(group, part, strict=True):
                partial.store(target + n * pitch + piece.at, value)

    with b.tasks() as task, row_offsets(b, task, 3) as (source, target, first):
        grouped = length - length % (_TOGETHER * LANES)
        with b.span(0, grouped, _TOGETHER * LANES) as at:
            reduce([Piece(at + n * LANES, LANES) for n in range(_TOGETHER)])
        for piece in pieces(b, grouped, length, LANES):
            reduce([piece])


@kernel
def finish_runs(b: Builder, KIND: str, OUT: Access, LANES: int) -> None:
    out, WIDE = Line(b, "out", OUT), OUT.element.widened
    partial, (combine, neutral) = b.pointer("partial", WIDE), _reducer(KIND)
    length, pitch, depth = b.integers("length pitch depth")
    with b.tasks() as task, row_offsets(b, task, 2) as (source, target):
        for piece in pieces(b, 0, length, LANES):
            total = b.variable(neutral, F64 * LANES)
            with b.loop(ceil_div(depth, RUN)) as run:
                value = partial.load(source + run * pitch + piece.at, LANES)
                total.set(combine(total.get(), value.to(F64)))
            out.store(target, piece, _finished(KIND, total.get(), depth).to(WIDE))


@kernel
def finish_groups(b: Builder, WIDE: Type, LANES: int, AS_MOMENTS: bool) -> None:
    """From each sample's "moments" to group norm's scales and shifts. A task is a sample."""
    partial, weight, bias, out = (b.pointer(n, WIDE) for n in ("partial", "weight", "bias", "out"))
    length, pitch, depth, width = b.integers("length pitch depth width")
    out_sample, out_step, eps = *b.integers("out_sample out_step"), b.pointer("eps", F64)[0]
    means, squares = b.scratch("means", F64), b.scratch("squares", F64)
    runs, zero = ceil_div(depth, RUN), b.constant(F64 * LANES, 0.0)
    with b.tasks() as sample:
        source, target = partial + sample * runs * 3 * pitch, out + sample * out_sample
        with b.span(0, length, LANES) as at:
            origin = source.load(at, LANES).to(F64)
            total = b.variable(zero)
            square = b.variable(zero)
            with b.loop(runs) as run:
                pivot, own, own_square = (
                    source.load((run * 3 + part) * pitch + at, LANES).to(F64) for part in range(3)
                )
                shift = pivot - origin
                moved = fma(shift, minimum(depth - run * RUN, RUN).to(F64), own)
                total += moved
                square += fma(shift, own + moved, own_square)
            means.store(at, origin + total / depth.to(F64))
            squares.store(at, (square - total * total / depth.to(F64)) / depth.to(F64))
        with b.span(0, length, width) as first:
            mean, variance = b.variable(0.0, F64), b.variable(0.0, F64)
            with b.span(first, first + width) as channel:
                mean += means[channel] / width.to(F64)
            with b.span(first, first + width) as channel:
                variance += fma(means[channel] - mean, means[channel] - mean, squares[channel])
            spread = intrinsic("sqrt", maximum(0.0, variance / width.to(F64)) + eps)
            with b.span(first, first + width) as channel:
                scale = weight[channel].to(F64) / spread
                shift = bias[channel].to(F64) - mean * scale
                for half, value in enumerate(
                    (mean / spread, spread) if AS_MOMENTS else (scale, shift)
                ):
                    target[(length * half + channel) * out_step] = value.to(WIDE)
