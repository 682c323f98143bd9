"""Per-channel work over a neighbour map: depthwise convolution, pooling and their gradients.

    task: some blocks of targets
      block, target, a few vectors of channels in registers: the target's pairs
      (for a weight's gradient or a maximum: block, tap, a few vectors, the tap's pairs)

Rows are dense [rows, channels] and weights [taps, channels]. Sums are float32 or float64.
"""

from collections.abc import Iterator

from skimconv.backends.llvm.sparse.kernel import Finish
from skimconv.backends.llvm.sparse.pairs import Pairs
from skimconv.core.activation import Activation
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I32, I64, Type
from skimconv.jit.values import Value, where

_RUNS = 12, 8, 6, 4, 3, 2, 1  # vectors in registers


def run_for(channels: int, lanes: int) -> int:
    """Each run takes a pass over the pairs, and what is left over takes one for each vector."""
    return min(_RUNS, key=lambda run: sum(divmod(channels // lanes, run)))


def _channel_runs(
    b: Builder, channels: Value, lanes: int, most: int = 4
) -> Iterator[list[tuple[Value, int]]]:
    """Use with `for`: each channel once, in runs of at `most` (first channel, lanes)."""
    done = b.constant(I64, 0)
    for width in sorted({most * lanes, lanes, min(lanes, 4), 1}, reverse=True):
        stop = done + (channels - done) // width * width
        with b.span(done, stop, width) as first:
            yield [(first + at, min(width, lanes)) for at in range(0, width, lanes)]
        done = stop


def _fill(b: Builder, target: Pointer, count: Value, lanes: int, number: int | float) -> None:
    for at, width in b.cover(count, (lanes, 1)):
        target.store(at, b.constant(target.element.widened * width, number))


@kernel
def sparse_depthwise(
    b: Builder, DTYPE: Type, RUN: int, ROUTED: bool, ACTIVATION: Activation
) -> None:
    """out[target, c] = bias[c] + sum over pairs of x[source, c] * weight[tap, c].

    `ROUTED` is the gradient of a maximum: the factor is whether winners[source, c] is the target.
    """
    x, bias, out = (b.pointer(name, DTYPE) for name in ("x", "bias", "out"))
    factors = b.pointer("factors", I32 if ROUTED else DTYPE)
    pairs, channels, lanes = Pairs(b), b.integer("channels"), b.lanes(DTYPE)
    finish = Finish(b, DTYPE, ACTIVATION)
    with b.tasks() as part, pairs.blocks(part), pairs.by_target() as (target, start, stop):
        for run in _channel_runs(b, channels, lanes, RUN):
            totals = [b.variable(0.0, DTYPE.widened * n) for _, n in run]
            with b.when(bias.is_given):
                for total, (c, n) in zip(totals, run, strict=True):
                    total.set(bias.load(c, n))
            with b.span(start, stop) as entry:
                source, tap = pairs.of_target(entry)
                row = (x + source * channels + run[0][0]).opaque()
                own = (factors + (source if ROUTED else tap) * channels + run[0][0]).opaque()
                for number, (total, (_, n)) in enumerate(zip(totals, run, strict=True)):
                    value, factor = row.load(number * n, n), own.load(number * n, n)
                    if ROUTED:
                        total.set(total + where(factor == target.to(I32), value, 0.0))
                    else:
                        total.add_product(value, factor)
            for total, (c, _) in zip(totals, run, strict=True):
                finish.store(total.get(), out, target * channels, c)


@kernel
def sparse_depthwise_gradient(b: Builder, DTYPE: Type, RUN: int) -> None:
    """sums[part, tap, c] += x[source, c] * grad[target, c]."""
    x = b.pointer("x", DTYPE)
    grad = b.pointer("grad", DTYPE)
    sums = b.pointer("sums", DTYPE.widened)
    pairs, channels = Pairs(b), b.integer("channels")
    with (
        b.tasks() as part,
        pairs.blocks(part),
        pairs.taps_by_stripes(channels * DTYPE.widened.size) as (tap, start, stop),
    ):
        for run in _channel_runs(b, channels, b.lanes(DTYPE), RUN):
            totals = [b.variable(0.0, DTYPE.widened * n) for _, n in run]
            with b.span(start, stop) as pair:
                source = x + pairs.source(pair) * channels
                target = grad + pairs.target(pair) * channels
                for total, (c, n) in zip(totals, run, strict=True):
                    total.add_product(source.load(c, n), target.load(c, n))
            for total, (c, _) in zip(totals, run, strict=True):
                sums.add((part * pairs.taps + tap) * channels + c, total)


@kernel
def sparse_max(b: Builder, DTYPE: Type) -> None:
    """The maximum and its source row. NaN wins, then the first tap; without sources, 0 and -1."""
    x, out, winners = b.pointer("x", DTYPE), b.pointer("out", DTYPE), b.pointer("winners", I32)
    pairs, channels, lanes = Pairs(b), b.integer("channels"), b.lanes(DTYPE)
    with b.tasks() as part, pairs.blocks(part) as (first, rows):
        _fill(b, out + first * channels, rows * channels, lanes, 0.0)
        _fill(b, winners + first * channels, rows * channels, lanes, -1)
        with pairs.taps_in_use() as (_, start, stop):
            for run in _channel_runs(b, channels, lanes):
                with b.span(start, stop) as pair:
                    source, target = pairs.source(pair), pairs.target(pair) * channels
                    for c, n in run:
                        value = x.load(source * channels + c, n)
                        best, winner = out.load(target + c, n), winners.load(target + c, n)
                        wins = (winner < 0) | (value > best) | (value.is_nan() & ~best.is_nan())
                        out.store(target + c, where(wins, value, best))
                        winners.store(target + c, where(wins, source.to(I32), winner))
