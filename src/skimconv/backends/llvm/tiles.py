"""The register tile that the convolution kernels share: a sum of outer products."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from skimconv.backends.llvm.activation import activate
from skimconv.core.activation import Activation
from skimconv.jit.builder import Builder
from skimconv.jit.memory import Pointer
from skimconv.jit.types import Type
from skimconv.jit.values import Value

Adding: TypeAlias = Callable[[Value, Value], Value]


def unrolled(element: Type) -> int:
    """Widening 16-bit floats takes the last free register, and unrolling would then spill."""
    return 4 if element.size > 2 else 1


class Accumulators:
    """`ROWS` rows of `VECTORS` vectors in registers, starting from 0 or from the `initial` rows."""

    def __init__(
        self, b: Builder, DTYPE: Type, ROWS: int, VECTORS: int, initial: Sequence[Pointer] = ()
    ) -> None:
        self._b, self._vectors, self.lanes = b, VECTORS, b.lanes(DTYPE)
        self.width = VECTORS * self.lanes
        zero = b.constant(DTYPE.widened * self.lanes, 0.0)
        starts = [self._load_row(row) for row in initial] or [[zero] * VECTORS] * ROWS
        self._rows = [[b.variable(each) for each in start] for start in starts]

    def _load_row(self, row: Pointer) -> list[Value]:
        return [row.load(v * self.lanes, self.lanes) for v in range(self._vectors)]

    def add(self, row: Pointer) -> None:
        """Add `row` to every row of sums."""
        for number in range(len(self._rows)):
            self._add_to_row(number, row)

    def _add_to_row(self, number: int, row: Pointer, add: Adding = Value.__add__) -> None:
        for total, column in zip(self._rows[number], self._load_row(row), strict=True):
            total.set(add(total.get(), column))

    def set_column(self, vector: int, values: Sequence[Value]) -> None:
        for sums, value in zip(self._rows, values, strict=True):
            sums[vector].set(value)

    def add_outer_product(self, scalars: Sequence[Pointer], row: Pointer) -> None:
        """Each row of sums gains its scalar times `row`."""
        columns = self._load_row(row)
        for sums, scalar in zip(self._rows, scalars, strict=True):
            value = scalar.load(0, 1, broadcast=self.lanes)
            for total, column in zip(sums, columns, strict=True):
                total.add_product(value, column)

    def add_products(
        self,
        sources: Sequence[Pointer],
        count: Value,
        panel: Pointer,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """Add `count` adjacent channels of each source times the rows of `panel`.

        `meanwhile` is emitted once for every `unrolled` channels.
        """
        unroll = unrolled(sources[0].element)
        with self._b.span(0, count - (unroll - 1), unroll) as first:
            starts, rows = [each + first for each in sources], panel + first * self.width
            meanwhile()
            for step in range(unroll):
                self.add_outer_product([each + step for each in starts], rows + step * self.width)
        if unroll > 1:
            with self._b.span(count & -unroll, count) as last:
                self.add_outer_product([each + last for each in sources], panel + last * self.width)

    def add_strided_products(
        self, sources: Sequence[Pointer], steps: Sequence[Value], count: Value, panel: Pointer
    ) -> None:
        """The same, with a step between channels for each source."""
        element = sources[0].element
        cursors = [self._b.variable(source.address) for source in sources]
        byte_steps = [step * element.size for step in steps]
        with self._b.loop(count) as channel:
            scalars = [Pointer.at(cursor, element) for cursor in cursors]
            self.add_outer_product(scalars, panel + channel * self.width)
            for cursor, step in zip(cursors, byte_steps, strict=True):
                cursor.set(cursor + step)

    def store_row(self, row: int, target: Pointer) -> None:
        for v, total in enumerate(self._rows[row]):
            target.store(v * self.lanes, total)

    def add_row(self, row: int, target: Pointer) -> None:
        for v, total in enumerate(self._rows[row]):
            target.add(v * self.lanes, total)

    def _spilled(self, element: Type) -> list[Pointer]:
        stack = self._b.stack(element, len(self._rows) * self.width)
        rows = [stack + row * self.width for row in range(len(self._rows))]
        for row, target in enumerate(rows):
            self.store_row(row, target)
        return rows

    def _adjacent(self, row: Pointer, columns: Value, stride: Value) -> Iterator[list[Any]]:
        """Use with `for`: where vectors can move a row, each one's flags, or None for all lanes."""
        b = self._b
        with b.when((columns == self.width) & (stride == 1)):
            yield [None] * self._vectors
        if b.target.cpu.masks(row.element):
            with b.when((columns != self.width) & (stride == 1)):
                starts = range(0, self.width, self.lanes)
                yield [b.first_lanes(columns - start, self.lanes) for start in starts]

    def _is_apart(self, row: Pointer, columns: Value, stride: Value) -> Value:
        has_masks = self._b.target.cpu.masks(row.element)
        return stride != 1 if has_masks else (stride != 1) | (columns != self.width)

    def add_from(
        self, sources: Sequence[Pointer], columns: Value, stride: Value, add: Adding = Value.__add__
    ) -> None:
        """Add to each row its source's first `columns`, which lie `stride` apart."""
        b, stack = self._b, self._b.stack(sources[0].element.widened, self.width)
        for flags in self._adjacent(sources[0], columns, stride):
            for sums, source in zip(self._rows, sources, strict=True):
                for v, (total, own) in enumerate(zip(sums, flags, strict=True)):
                    at = v * self.lanes
                    is_whole = own is None
                    value = source.load(at, self.lanes) if is_whole else source.load_where(at, own)
                    total.set(add(total.get(), value))
        with b.when(self._is_apart(sources[0], columns, stride)):
            clear(b, stack, self.width)
            for row, source in enumerate(sources):
                with b.loop(columns) as column:
                    stack[column] = source[column * stride]
                self._add_to_row(row, stack, add)

    def apply(self, function: Callable[[Value], Value]) -> None:
        for sums in self._rows:
            for total in sums:
                total.set(function(total.get()))

    def activate(self, activation: Activation) -> None:
        self.apply(lambda total: activate(total, activation))

    def store_columns(self, targets: Sequence[Pointer], columns: Value, stride: Value) -> None:
        """Write each row's first `columns`, `stride` apart. Where targets agree the first wins."""
        b, backwards = self._b, list(enumerate(targets))[::-1]
        for flags in self._adjacent(targets[0], columns, stride):
            for row, target in backwards:
                for v, total in enumerate(self._rows[row]):
                    target.store(v * self.lanes, total, flags[v])
        with b.when(self._is_apart(targets[0], columns, stride)):
            spilled = self._spilled(targets[0].element)
            with b.loop(columns) as column:
                for row, target in backwards:
                    (target + column * stride).copy_from(spilled[row] + column)

    def add_columns(
        self, targets: Sequence[Pointer], wanted: Sequence[Value], columns: Value, stride: Value
    ) -> None:
        """Add the first `columns` of each wanted row to elements `stride` apart."""
        b = self._b
        is_whole = (columns == self.width) & (stride == 1)
        with b.when(is_whole):
            for row, target in enumerate(targets):
                with b.when(wanted[row]):
                    self.add_row(row, target)
        with b.when(~is_whole):
            spilled = self._spilled(targets[0].element)
            with b.loop(columns) as column:
                for row, target in enumerate(targets):
                    with b.when(wanted[row]):
                        target.add(column * stride, spilled[row][column])


def copy_channels(
    b: Builder, source: Pointer, stride: Value, count: Value, packed: Pointer
) -> None:
    """Convert `count` elements that lie `stride` apart into adjacent ones."""
    lanes, done = b.lanes(source.element), b.variable(0)
    with b.when(stride == 1), b.span(0, count - (lanes - 1), lanes) as channel:
        packed.store(channel, source.load(channel, lanes))
        done.set(channel + lanes)
    with b.span(done, count) as channel:
        packed[channel] = source[channel * stride]


def clear(b: Builder, packed: Pointer, count: Value | int) -> None:
    """Zero `count` elements, a whole number of vectors."""
    lanes = b.lanes(packed.element)
    with b.span(0, count, lanes) as index:
        packed.store(index, b.constant(packed.element.widened * lanes, 0.0))
