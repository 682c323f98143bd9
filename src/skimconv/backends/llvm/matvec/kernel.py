"""A pruned matrix times a few vectors, by compressed rows.

    out[vector, row] = activation(bias[row] + sum of values[e] * x[vector, columns[e]]
                                  for e in range(starts[row], starts[row + 1]))

`x` and `out` are dense. Sums are float32, or float64 for such operands. A task is `chunk` rows.

Either the inputs are fetched one by one for their values, or with `EXPANDS` the values are spread
over a block of inputs, which serves `VECTORS` at once. `bitmap` then has a bit for each weight.
"""

from skimconv.backends.llvm.activation import activate
from skimconv.core.activation import Activation
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.types import BOOL, I16, I64, Type
from skimconv.jit.values import intrinsic, minimum, vector_of, where

BLOCK, SUMS = 16, 2
_FETCHED = 4  # wider vectors would only add shuffles


@kernel
def matvec(
    b: Builder, DTYPE: Type, COLUMN: Type, ACTIVATION: Activation, EXPANDS: bool, VECTORS: int
) -> None:
    WIDE, LANES = DTYPE.widened, BLOCK if EXPANDS else _FETCHED
    x, columns = b.pointer("x", WIDE), b.pointer("columns", COLUMN)
    starts, bitmap = b.pointer("starts", I64), b.pointer("bitmap", I16)
    values, bias, out = (b.pointer(name, DTYPE) for name in ("values", "bias", "out"))
    vectors, inputs, outputs, chunk = b.integers("vectors inputs outputs chunk")
    with (
        b.tasks() as task,
        b.span(task * chunk, minimum((task + 1) * chunk, outputs)) as row,
        b.span(0, vectors, VECTORS) as first,
    ):
        numbers = [minimum(first + n, vectors - 1) for n in range(VECTORS)]
        sources, stop = [x + number * inputs for number in numbers], starts[row + 1]
        sums = [[b.variable(0.0, WIDE * LANES) for _ in range(SUMS)] for _ in sources]
        entry = b.variable(starts[row])
        if EXPANDS:
            blocks = inputs // (BLOCK * SUMS) * SUMS
            is_inside = stop + BLOCK <= starts[outputs]  # a load may pass the end of its row
            with b.span(0, where(is_inside, blocks, 0), SUMS) as block:
                for n in range(SUMS):
                    bits = bitmap[row * blocks + block + n]
                    kept = bits.cast("bitcast", BOOL * BLOCK)
                    weights = values.load(entry, BLOCK).expanded(kept)
                    for source, own in zip(sources, sums, strict=True):
                        met = where(kept, source.load((block + n) * BLOCK, BLOCK), 0.0)  # not NaN
                        own[n].add_product(weights, met)
                    entry += intrinsic("ctpop", bits.unsigned(I64))
        else:
            with b.loop((stop - entry) // (LANES * SUMS)):
                for partial in sums[0]:
                    fetched = [sources[0][columns[entry + n].unsigned(I64)] for n in range(LANES)]
                    partial.add_product(values.load(entry, LANES), vector_of(fetched))
                    entry += LANES
        for number, source, own in zip(numbers, sources, sums, strict=True):
            total = b.variable(sum(own[1:], own[0].get()).sum())
            with b.span(entry, stop) as last:
                total.add_product(values[last], source[columns[last].unsigned(I64)])
            with b.when(bias.is_given):
                total += bias[row]
            out[number * outputs + row] = activate(total.get(), ACTIVATION)
