"""Each output pixel from a few input pixels, all channels alike, in any rank.

    task: a chunk of output pixels
      line: list the taps of all axes but the last
        pixel, few vectors of channels, listed tap, tap of the last axis: combine

An axis has a table with a row for each output: the number of its taps, and each one's offset in
`x`. Its `weights` lie likewise. An average divides by the product of the rows' first weights, and a
"copy" without any tap gives `fill`. Arithmetic is float32, or float64 for float64.
"""

import math

from skimconv.backends.llvm.functions import larger
from skimconv.backends.llvm.rows import Access, Line, Piece, pieces, rows_in_lines
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.types import I64
from skimconv.jit.values import Value

_FIELDS = 4  # of an axis: its outputs, their stride, where its table starts, and the rows' length


@kernel
def resample(b: Builder, MODE: str, X: Access, OUT: Access, LANES: int, TOGETHER: int) -> None:
    """`MODE` is "max", "average", "weighted" or "copy". `axes` start with the last."""
    x, out, WIDE = Line(b, "x", X), Line(b, "out", OUT), X.element.widened
    axes, taps, weights = b.pointer("axes", I64), b.pointer("taps", I64), b.pointer("weights", WIDE)
    rank, channels, x_sample, out_sample = b.integers("rank channels x_sample out_sample")
    offsets, factors = b.scratch("offsets", I64), b.scratch("factors", WIDE)
    fill = b.pointer("fill", WIDE)
    listed, start, divisor = b.variable(0), b.variable(0), b.variable(1.0, WIDE)
    out_pixel, first_row, row_length = axes[1], axes[2], axes[3]

    def list_taps(line: Value) -> None:
        remaining = b.variable(line)
        offsets[0], factors[0] = 0, 1.0
        for variable, initial in (listed, 1), (start, 0), (divisor, 1.0):
            variable.set(initial)
        with b.span(1, rank) as number:
            axis = axes + number * _FIELDS
            at = remaining % axis[0]
            row = axis[2] + at * axis[3]
            remaining.set(remaining // axis[0])
            start.set(start + at * axis[1])
            divisor.set(divisor * weights[row + 1])
            with b.loop(taps[row]) as countdown, b.loop(listed) as entry:
                tap = taps[row] - 1 - countdown  # the first goes last, over the entries so far
                offsets[tap * listed + entry] = offsets[entry] + taps[row + 1 + tap]
                factors[tap * listed + entry] = factors[entry] * weights[row + 1 + tap]
            listed.set(listed * taps[row])
        start.set(start + remaining * out_sample)
        with b.loop(listed) as entry:
            offsets[entry] = offsets[entry] + remaining * x_sample

    def combine(group: list[Piece]) -> None:
        first = b.constant(WIDE, -math.inf if MODE == "max" else 0.0)
        totals = [
            b.variable((fill[0] if MODE == "copy" else first).broadcast(LANES)) for _ in group
        ]
        with b.loop(listed) as entry, b.span(row + 1, row + 1 + taps[row]) as tap:
            source, weight = offsets[entry] + taps[tap], factors[entry] * weights[tap]
            for piece, total in zip(group, totals, strict=True):
                value = x.load(source, piece)
                if MODE == "weighted":
                    total.add_product(value, weight)
                elif MODE == "max":
                    total.set(larger(value, total.get()))
                else:
                    total.set(value if MODE == "copy" else total + value)
        for piece, total in zip(group, totals, strict=True):
            result = total / (divisor * weights[row + 1]) if MODE == "average" else total.get()
            out.store(start + place * out_pixel, piece, result)

    with b.tasks() as task, rows_in_lines(b, task, axes[0]) as (line, place, is_new):
        with b.when(is_new):
            list_taps(line)
        row, grouped = first_row + place * row_length, channels - channels % (TOGETHER * LANES)
        with b.span(0, grouped, TOGETHER * LANES) as at:
            combine([Piece(at + n * LANES, LANES) for n in range(TOGETHER)])
        for piece in pieces(b, grouped, channels, LANES):
            combine([piece])
