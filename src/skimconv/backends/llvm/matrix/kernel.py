"""A 1 x 1 convolution of rows that lie evenly, maybe after a formula of each element.

    task: a chunk of blocks of rows by a slab of panels
      block, which stays in cache: compute the formula into scratch
        panel, tile: a register tile, which meanwhile fetches what the next needs

That is the next panel, or where all weights stay in L2, the next block's rows.
"""

from skimconv.backends.llvm.functions import evaluated
from skimconv.backends.llvm.matrix.product import Product, Shape
from skimconv.backends.llvm.rows import Access, Line, pieces, row_offsets
from skimconv.backends.llvm.tiles import Accumulators
from skimconv.core.operations import Formula
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I8, I64, Type
from skimconv.jit.values import Value, minimum, where


def _prepare(
    b: Builder, FORMULA: Formula, TENSORS: tuple[Access, ...], block: Value, target: Pointer
) -> None:
    inputs = [Line(b, f"tensor{n}", each) for n, each in enumerate(TENSORS)]
    (depth, pitch), done = b.integers("matrix_depth x_row"), b.variable(0)
    with row_offsets(b, block, len(TENSORS)) as rows:
        for piece in pieces(b, 0, depth, b.lanes(target.element)):
            loaded = [x.load(row, piece) for x, row in zip(inputs, rows, strict=True)]
            target.store(done + piece.at, evaluated(FORMULA, loaded))
        done += pitch


@kernel
def matrix(
    b: Builder,
    DTYPE: Type,
    SHAPE: Shape,
    FORMULA: Formula | None = None,
    TENSORS: tuple[Access, ...] = (),
) -> None:
    """A `residual` has the strides of `out`. `rows` lists them, or is None for all."""
    x, out, residual = (b.pointer(name, DTYPE) for name in ("x", "out", "residual"))
    listed, (count, block_rows) = b.pointer("rows", I64), b.integers("count chunk")
    x_row, out_row, chunk_blocks, slabs = b.integers("x_row out_row chunk_blocks slabs")
    pace, fetches_rows = b.integers("pace fetches_rows")
    product, ROWS = Product(b, "matrix", DTYPE, SHAPE), SHAPE.tile.rows
    prepared, ahead = b.scratch("prepared", DTYPE.widened), b.variable(0)

    def multiply(sums: Accumulators, weights: Pointer) -> None:
        sums.add_products([each.opaque() for each in sources], product.depth, weights, fetch)

    def fetch() -> None:
        for _ in range(2):
            Pointer.at(ahead, I8).prefetch()
            ahead.set(ahead + pace)

    def numbered(places: list[Value]) -> list[Value]:
        numbers = [b.variable(place) for place in places]
        with b.when(listed.is_given):
            for number, place in zip(numbers, places, strict=True):
                number.set(listed[place])
        return [number.get() for number in numbers]

    with b.tasks() as task:
        slab, start = task % slabs, task // slabs * chunk_blocks * block_rows
        panels = slab * product.panels // slabs, (slab + 1) * product.panels // slabs
        stop = minimum(start + chunk_blocks * block_rows, count)
        with b.blocks(start, stop, block_rows) as (first, height):
            if FORMULA is not None:
                _prepare(b, FORMULA, TENSORS, first // block_rows, prepared)
                ahead.set(prepared.address)
            else:
                ahead.set((x + numbered([minimum(first + height, count - 1)])[0] * x_row).address)
            with b.span(*panels) as panel:
                following = where(panel + 1 < product.panels, panel + 1, 0)
                ahead.set(where(fetches_rows != 0, ahead, product.weights(following).address))
                with b.span(first, first + height, ROWS) as top:
                    places = [minimum(top + r, first + height - 1) for r in range(ROWS)]
                    rows = numbered(places)
                    if FORMULA is None:
                        sources = [x + row * x_row for row in rows]
                    else:
                        sources = [prepared + (place - first) * x_row for place in places]
                    targets = [out + row * out_row for row in rows]
                    added = [residual + row * out_row for row in rows if SHAPE.has_residual]
                    product.tile(panel, multiply, targets, added)
