"""A formula of each element, for tensors of any strides that broadcast.

    task: a chunk of rows by a span of their elements
      block of the span, row, vector: load the inputs, compute, store

Blocks are short where an operand's elements lie apart, so that the next rows find its cache lines.
Arithmetic is float32, or float64 for float64 operands.
"""

from skimconv.backends.llvm.functions import evaluated
from skimconv.backends.llvm.rows import Access, Line, Piece, pieces, row_offsets
from skimconv.backends.llvm.transpose import transposed
from skimconv.core.operations import Formula
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.types import Type
from skimconv.jit.values import minimum


@kernel
def elementwise(b: Builder, FORMULA: Formula, TENSORS: tuple[Access, ...], LANES: int) -> None:
    """The tensors are named by their numbers, and the last is the result."""
    *inputs, out = (Line(b, f"tensor{n}", each) for n, each in enumerate(TENSORS))
    length, span, spans, block = b.integers("length span spans block")
    with b.tasks() as task:
        first = task % spans * span
        with b.blocks(first, minimum(first + span, length), block) as (start, count):
            with row_offsets(b, task // spans, len(TENSORS)) as rows:
                for piece in pieces(b, start, start + count, LANES):
                    loaded = [x.load(row, piece) for x, row in zip(inputs, rows, strict=False)]
                    out.store(rows[-1], piece, evaluated(FORMULA, loaded))


@kernel
def transposing(
    b: Builder, FORMULA: Formula, INPUTS: tuple[Access, ...], OUT: Type, LANES: int
) -> None:
    """Inputs have adjacent columns and `out` adjacent rows, so it goes by squares of `LANES`.

    Both sides are at least that long, and a last square is moved back to overlap the one before.
    Overlapping tasks store the same values.
    """
    inputs = [Line(b, f"tensor{n}", each) for n, each in enumerate(INPUTS)]
    steps = [b.integer(f"tensor{n}_row") for n in range(len(INPUTS))]
    out, square = b.pointer("out", OUT), b.stack(OUT.widened, LANES * LANES)
    block, columns, height, out_column = b.integers("block columns height out_column")
    with b.tasks() as task, row_offsets(b, task, len(INPUTS) + 3) as (*starts, target, left, top):
        with b.span(left, minimum(left + block, columns), LANES) as first:
            with b.span(top, minimum(top + block, height), LANES) as upper:
                column, row = minimum(first, columns - LANES), minimum(upper, height - LANES)
                with b.loop(LANES) as r:
                    loaded = [
                        x.load(start + (row + r) * step, Piece(column, LANES))
                        for x, start, step in zip(inputs, starts, steps, strict=True)
                    ]
                    square.store(r * LANES, evaluated(FORMULA, loaded))
                vectors = transposed([square.load(r * LANES, LANES) for r in range(LANES)])
                for c, vector in enumerate(vectors):
                    out.store(target + (column + c) * out_column + row, vector)
