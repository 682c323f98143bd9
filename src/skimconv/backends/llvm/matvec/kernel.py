"""A pruned matrix times a few vectors, by compressed rows.

    out[vector, row] = activation(bias[row] + sum of values[e] * x[vector, columns[e]]
                                  for e in range(starts[row], starts[row + 1]))

`x` and `out` are dense. Sums are float32, or float64 for such operands. A task is `chunk` rows.
"""

from skimconv.backends.llvm.activation import activate
from skimconv.core.activation import Activation
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.types import I64, Type
from skimconv.jit.values import minimum, vector_of

_LANES, _SUMS = 4, 2  # inputs are loaded one by one, so wider vectors would only add shuffles


@kernel
def matvec(b: Builder, DTYPE: Type, COLUMN: Type, ACTIVATION: Activation) -> None:
    WIDE = DTYPE.widened
    x, columns, starts = (
        b.pointer("x", WIDE),
        b.pointer("columns", COLUMN),
        b.pointer("starts", I64),
    )
    values, bias, out = (b.pointer(name, DTYPE) for name in ("values", "bias", "out"))
    vectors, inputs, outputs, chunk = b.integers("vectors inputs outputs chunk")
    with (
        b.tasks() as task,
        b.span(task * chunk, minimum((task + 1) * chunk, outputs)) as row,
        b.loop(vectors) as vector,
    ):
        source, start, stop = x + vector * inputs, starts[row], starts[row + 1]
        tail = stop - (stop - start) % (_LANES * _SUMS)
        sums = [b.variable(0.0, WIDE * _LANES) for _ in range(_SUMS)]
        with b.span(start, tail, _LANES * _SUMS) as entry:
            for first, partial in zip(range(0, _LANES * _SUMS, _LANES), sums, strict=True):
                met = [source[columns[entry + first + n].unsigned(I64)] for n in range(_LANES)]
                partial.add_product(values.load(entry + first, _LANES), vector_of(met))
        total = b.variable(sum(sums[1:], sums[0].get()).sum())
        with b.span(tail, stop) as entry:
            total.add_product(values[entry], source[columns[entry].unsigned(I64)])
        with b.when(bias.is_given):
            total += bias[row]
        out[vector * outputs + row] = activate(total.get(), ACTIVATION)
