"""A pruned weight as a dense one.

    dense[task * chunk + places[entry]] = values[order[entry]], and 0 elsewhere

Entries ascend by position, and `starts` has each chunk's first. Without `order`, so do `values`.
"""

from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.kernel import kernel
from skimconv.backends.llvm.jit.types import I16, I64, Type
from skimconv.backends.llvm.jit.values import minimum


@kernel
def densify(b: Builder, DTYPE: Type) -> None:
    """A task clears `chunk` elements of `dense` and places its range of the sorted non-zeros."""
    values, dense = b.pointer("values", DTYPE), b.pointer("dense", DTYPE)
    starts = b.pointer("starts", I64)
    order = b.pointer("order", I64)
    places = b.pointer("places", I16)
    size, chunk, lanes = b.integer("size"), b.integer("chunk"), b.lanes(DTYPE)
    with b.tasks() as task:
        target, entries = dense + task * chunk, (starts[task], starts[task + 1])
        for at, width in b.cover(minimum(size - task * chunk, chunk), (lanes, 1)):
            target.store(at, b.constant(DTYPE.widened * width, 0.0))
        with b.when(order.is_given), b.span(*entries) as entry:
            (target + places[entry].to(I64)).copy_from(values + order[entry])
        with b.when(~order.is_given), b.span(*entries) as entry:
            (target + places[entry].to(I64)).copy_from(values + entry)
