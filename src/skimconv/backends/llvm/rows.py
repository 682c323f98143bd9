"""Tensors of any rank and strides as rows, each a line of elements that goes by vectors."""

import enum
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from skimconv.backends.llvm import tiling
from skimconv.core.layout import TensorSpec
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost
from skimconv.core.region import Region
from skimconv.jit.builder import Builder
from skimconv.jit.links import Counted, Split
from skimconv.jit.memory import Pointer
from skimconv.jit.tables import table
from skimconv.jit.types import I64, TYPE_OF, Type
from skimconv.jit.values import Value, minimum, vector_of

_ELEMENT_PRODUCTS = 16  # the time of reading or writing one
_LAUNCH_SECONDS = 4e-6
_ROW_CYCLES, _VECTOR_CYCLES, _LANE_CYCLES = 5.0, 4.0, 2.0


class Extent(NamedTuple):
    """An axis that several tensors share, with the stride of each."""

    size: int
    strides: tuple[int, ...]


def extents(shape: Sequence[int], tensors: Sequence[TensorSpec]) -> list[Extent]:
    """For tensors that broadcast to `shape`."""

    def stride(x: TensorSpec, dim: int) -> int:
        return x.strides[dim] if -dim <= len(x.shape) and x.shape[dim] > 1 else 0

    dims = range(-len(shape), 0)
    return [Extent(shape[dim], tuple(stride(x, dim) for x in tensors)) for dim in dims]


def merged(axes: Sequence[Extent], tensors: int) -> list[Extent]:
    """As few axes as walk the same elements in the same order, the last being the fastest."""
    result = [Extent(1, (0,) * tensors)]
    for size, strides in axes:
        last = result[-1]
        if size == 1:
            continue
        if last.size == 1 or last.strides == tuple(size * each for each in strides):
            result[-1] = Extent(last.size * size, strides)
        else:
            result.append(Extent(size, strides))
    return result


def task_count(elements: int, machine: Machine) -> int:
    return tiling.task_count(elements * _ELEMENT_PRODUCTS, machine.threads)


def describe_rows(axes: Sequence[Extent]) -> dict[str, Any]:
    """The fixed arguments of `Rows`."""
    return {"axes": table([[size, *strides] for size, strides in axes[::-1]]), "rank": len(axes)}


def over_rows(
    split: Split, every: int, region: Region | None, name: str = "count", listed: str = "rows"
) -> tuple[int | Counted, dict[str, Any]]:
    """The tasks for the rows of `region`, or for `every` one, and their arguments."""
    if region is not None and not region.counts_on_host:
        return Counted(region.counted(), every, split, name), {listed: region.listed()}
    if not (count := every if region is None else region.count):
        return 0, {}
    tasks, arguments = split(count)
    return tasks, {**arguments, name: count, listed: region and region.listed()}


def in_chunks(count: int, tasks: int) -> tuple[int, dict[str, Any]]:
    """The chunks that all of `count` rows are cut into, and their arguments."""
    chunk = max(tiling.ceil_div(count, tasks), 1)
    return tiling.ceil_div(count, chunk), {"rows": None, "count": count, "chunk": chunk}


def shared_out(
    every: int, elements: int, machine: Machine, region: Region | None, spans: int = 1
) -> tuple[int | Counted, dict[str, Any]]:
    """`over_rows` in chunks, where all rows have `elements`. A task is a chunk by a span."""

    def split(count: int) -> tuple[int, dict[str, int]]:
        tasks = tiling.ceil_div(task_count(elements * count // every, machine), spans)
        chunks, arguments = in_chunks(count, tasks)
        return chunks * spans, {"chunk": arguments["chunk"]}

    return over_rows(split, every, region)


@contextmanager
def rows_in_lines(b: Builder, number: Value, length: Value) -> Iterator[tuple[Value, Value, Value]]:
    """For each row of chunk `number`: its line, its place there, and whether the line is new.

    `rows` lists them, or is None for all.
    """
    listed, (count, chunk) = b.pointer("rows", I64), b.integers("count chunk")
    line, start = b.variable(0), b.variable(-length)
    with b.span(number * chunk, minimum(number * chunk + chunk, count)) as index:
        row = b.variable(index)
        with b.when(listed.is_given):
            row.set(listed[index])
        is_new = (row < start) | (row >= start + length)
        with b.when(is_new):
            line.set(row // length)
            start.set(line * length)
        yield line.get(), row - start, is_new


@contextmanager
def row_offsets(b: Builder, number: Value, TENSORS: int) -> Iterator[list[Value]]:
    """For each row of chunk `number`, where it starts in each tensor."""
    axes, rank = b.pointer("axes", I64), b.integer("rank")
    steps, starts = [axes[1 + n] for n in range(TENSORS)], [b.variable(0) for _ in range(TENSORS)]
    with rows_in_lines(b, number, axes[0]) as (line, place, is_new):
        with b.when(is_new):
            remaining = b.variable(line)
            for start in starts:
                start.set(0)
            with b.span(1, rank) as dim:
                axis = axes + dim * (1 + TENSORS)
                for n, start in enumerate(starts):
                    start.set(start + remaining % axis[0] * axis[1 + n])
                remaining.set(remaining // axis[0])
        yield [start + place * step for start, step in zip(starts, steps, strict=True)]


class Spacing(enum.Enum):
    """Of the elements of a row."""

    ADJACENT = enum.auto()
    SAME = enum.auto()
    ALTERNATE = enum.auto()  # as a channel shuffle leaves them
    STRIDED = enum.auto()
    LISTED = enum.auto()  # in a table


_SPACINGS = {0: Spacing.SAME, 1: Spacing.ADJACENT, 2: Spacing.ALTERNATE}


class Access(NamedTuple):
    element: Type
    spacing: Spacing


def access(x: TensorSpec, number: int, line: Sequence[Extent]) -> tuple[Access, Any]:
    """For tensor `number` of rows that span these axes; and the argument `step` of its `Line`."""
    own = merged([Extent(size, (strides[number],)) for size, strides in line], 1)
    if len(own) == 1:
        size, (step,) = own[0]
        spacing = _SPACINGS.get(step, Spacing.STRIDED)
        return Access(TYPE_OF[x.dtype], spacing if size > 1 else Spacing.ADJACENT), step
    offsets = np.zeros(1, np.int64)
    for size, (step,) in own:
        offsets = np.add.outer(offsets, np.arange(size) * step).ravel()
    return Access(TYPE_OF[x.dtype], Spacing.LISTED), table(offsets)


def lanes_for(length: int, machine: Machine, x: TensorSpec) -> int:
    """Short rows take narrower vectors."""
    return min(machine.lanes(x.dtype), max(1 << (length - 1).bit_length(), 4))


class Piece(NamedTuple):
    """A vector of a row. A last one has only `count` elements, which `flags` mark."""

    at: Value
    lanes: int
    count: Value | None = None  # type: ignore[assignment]
    flags: Value | None = None


def pieces(b: Builder, start: Value | int, stop: Value, LANES: int) -> Iterator[Piece]:
    """Use with `for`: the body is emitted for whole vectors, and for a shorter last one."""
    rest = (stop - start) & (LANES - 1)
    with b.span(start, stop - rest, LANES) as at:
        yield Piece(at, LANES)
    with b.when(rest != 0):
        yield Piece(stop - rest, LANES, rest, b.first_lanes(rest, LANES))


class Line:
    """A tensor argument. Lanes beyond a row's end are loaded as anything, and never stored."""

    def __init__(self, b: Builder, name: str, ACCESS: Access) -> None:
        self.data, self._spacing = b.pointer(name, ACCESS.element), ACCESS.spacing
        self._step = b.integer(f"{name}_step")

    def _places(self, row: Value, piece: Piece) -> list[Pointer]:
        start, places = self.data + row, []
        for lane in range(piece.lanes):
            at = piece.at + (lane if piece.count is None else minimum(piece.count - 1, lane))
            is_listed = self._spacing is Spacing.LISTED
            places.append(
                start + (Pointer.at(self._step, I64)[at] if is_listed else at * self._step)
            )
        return places

    def load(self, row: Value, piece: Piece) -> Value:
        if self._spacing is Spacing.SAME:
            return self.data.load(row, 1, broadcast=piece.lanes)
        if self._spacing is Spacing.ALTERNATE and piece.flags is None:
            # The second half starts one early, so that it ends on the last element.
            start, lanes = row + piece.at * 2, piece.lanes
            low, high = (self.data.load(start + at, lanes) for at in (0, lanes - 1))
            return low.shuffle([*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)], high)
        if self._spacing is not Spacing.ADJACENT:
            return vector_of([place[0] for place in self._places(row, piece)])
        if piece.flags is None:
            return self.data.load(row + piece.at, piece.lanes)
        return self.data.load_where(row + piece.at, piece.flags)

    def store(self, row: Value, piece: Piece, value: Value) -> None:
        if self._spacing is Spacing.ADJACENT:
            self.data.store(row + piece.at, value, piece.flags)
            return
        # Lanes beyond the end share the last one's place, and go first so that it wins.
        for lane, place in reversed([*enumerate(self._places(row, piece))]):
            place[0] = value[lane]


def line_cycles(spacing: Spacing, length: int, lanes: int) -> float:
    """To load or store a row."""
    each = {Spacing.ADJACENT: _VECTOR_CYCLES, Spacing.SAME: 0}.get(spacing, _LANE_CYCLES * lanes)
    return _ROW_CYCLES + each * tiling.ceil_div(length, lanes)


def cost(machine: Machine, cycles: float) -> Cost:
    return Cost(machine.seconds(cycles), 0, machine.seconds(cycles)).plus(_LAUNCH_SECONDS)


def size_of(axes: Sequence[Extent]) -> int:
    return math.prod(axis.size for axis in axes)
