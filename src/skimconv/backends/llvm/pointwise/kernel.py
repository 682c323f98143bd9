"""A formula of each element, for tensors of any strides that broadcast.

    task: a chunk of rows by a span of their elements
      block of the span, row, vector: load the inputs, compute, store

Blocks are short where an operand's elements lie apart, so that the next rows find its cache lines.
Arithmetic is float32, or float64 for float64 operands.
"""

from skimconv.backends.llvm.functions import evaluated
from skimconv.backends.llvm.rows import Access, Line, pieces, row_offsets
from skimconv.core.operations import Formula
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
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
