"""Convolution over a neighbour map that also skips the zeros among the features, as after a ReLU.

    tap, panel, word of 64 input channels, whose weights stay in L1
      pair: its row of sums in registers
        each channel that is not 0 in its source row: a row of weights

It loads a vector for each multiply-add, which cores can sustain from L1. There is one group, and
the weights are finite, since 0 times any other number is NaN.
"""

from skimconv.backends.llvm.sparse.kernel import each_tap
from skimconv.core.activation import Activation
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import CACHE_LINE, kernel
from skimconv.jit.types import I64, Type
from skimconv.jit.values import intrinsic, minimum

WORD = 64
_AHEAD = 4  # pairs


@kernel
def mark_nonzeros(b: Builder, DTYPE: Type) -> None:
    """`marks` [words, rows] gets a bit for each feature that is not 0.

    Rows have an even number of channels, and each word is made up to an even number of bits.
    """
    x, marks, lanes = b.pointer("x", DTYPE), b.pointer("marks", I64), b.lanes(DTYPE)
    rows, chunk, channels = b.integers("rows chunk channels")
    with (
        b.tasks() as task,
        b.span(task * chunk, minimum(task * chunk + chunk, rows)) as row,
        b.blocks(0, channels, WORD) as (first, length),
    ):
        bits = b.variable(0)
        for at, width in b.cover(length, (lanes, 2)):
            is_zero = x.load(row * channels + first + at, width) == 0.0
            bits.set(bits | ((~is_zero).lane_bits() << at))
        bits.set(bits | (bits + (intrinsic("ctpop", bits) & 1)))
        marks[first // WORD * rows + row] = bits


@kernel
def conv_of_nonzeros(b: Builder, DTYPE: Type, VECTORS: int, ACTIVATION: Activation) -> None:
    marks, (x_row, x_rows) = b.pointer("marks", I64), b.integers("x_row x_rows")
    lanes = b.lanes(DTYPE)
    width, CHAINS = VECTORS * lanes, 2 if VECTORS < 8 else 1  # which hide a sum's latency
    with (
        each_tap(b, DTYPE, VECTORS, ACTIVATION) as tap,
        b.blocks(0, tap.channels, WORD) as (first, _),
    ):
        pairs, own_marks = tap.pairs, marks + first // WORD * x_rows
        inputs, weights = tap.inputs + first, (tap.weights + first * width).opaque()
        with b.span(tap.start, tap.stop) as pair:
            later = pairs.source(minimum(pair + _AHEAD, pairs.block_end - 1))
            for line in range(0, WORD, CACHE_LINE // DTYPE.size):
                inputs.prefetch(later * x_row + line)
            own_marks.prefetch(later)
            source, totals = (
                pairs.source(pair),
                tap.totals + (pairs.target(pair) - tap.first) * width,
            )
            row, bits = (inputs + source * x_row).opaque(), b.variable(own_marks[source])
            chains = [[b.variable(totals.load(v * lanes, lanes)) for v in range(VECTORS)]]
            chains += [[b.variable(0.0, DTYPE.widened * lanes) for _ in range(VECTORS)]][
                : CHAINS - 1
            ]
            with b.repeat() as loop:
                loop.only_while(bits != 0)
                for sums in chains[0], chains[-1]:
                    channel = intrinsic("cttz", bits, flag="true")
                    bits.set(bits & (bits - 1))
                    value, own = row.load(channel, 1, broadcast=lanes), weights + channel * width
                    for v, total in enumerate(sums):
                        total.add_product(value, own.load(v * lanes, lanes))
            for v, (total, *others) in enumerate(zip(*chains, strict=True)):
                totals.store(v * lanes, sum(others, total.get()))
