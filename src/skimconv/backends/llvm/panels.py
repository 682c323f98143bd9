"""Weight panels: the order in which a register tile reads weights.

A panel holds `width` neighbouring output channels of one group as [tap][input channel][width],
with zeros beyond the group's last channel. Tasks pack the panels that they need on every call, so
a changed weight is always seen and no whole copy is made. Only a model's snapshot keeps its panels.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from skimconv.backends.llvm.tiles import clear, copy_channels
from skimconv.backends.llvm.transpose import adjacent_from, transposed
from skimconv.core.layout import TensorSpec
from skimconv.jit.builder import Builder
from skimconv.jit.memory import Pointer
from skimconv.jit.tables import table
from skimconv.jit.types import I64, Type
from skimconv.jit.values import Value, ceil_div, minimum, vector_of, where

_SQUARE = 8  # the side of the squares that are transposed in registers, where vectors allow


@functools.lru_cache(maxsize=256)
def describe_weight(
    taps: tuple[range, ...], weight: TensorSpec, groups: int, inputs_first: bool
) -> dict[str, Any]:
    """The arguments of `Panels`, for the given taps of each kernel axis.

    `order` lists a panel's rows as they lie in the weight's memory. Each has three numbers: its
    offset in the weight, its place in the panel, and how many rows from it on are adjacent.
    """
    shape, strides, _ = weight
    first, second = (shape[0] // groups, strides[0]), (shape[1], strides[1])
    (inputs, input_stride), (outputs, output_stride) = (
        (first, second) if inputs_first else (second, first)
    )
    offsets = np.zeros(1, np.int64)
    for coordinates, stride in zip(
        (*taps, range(inputs)), (*strides[2:], input_stride), strict=True
    ):
        offsets = np.add.outer(offsets, np.array(coordinates, np.int64) * stride).ravel()
    places = np.argsort(offsets, kind="stable")
    offsets = offsets[places]
    return {
        "order": table(np.stack([offsets, places, adjacent_from(offsets)], 1)),
        "inputs": inputs,
        "outputs": outputs,
        "weight_group_stride": shape[0] // groups * strides[0],
        "weight_output_stride": output_stride,
    }


@contextmanager
def slab_tasks(
    b: Builder, parts: Value, pack: Callable[[Value, Value], None] | None = None
) -> Iterator[tuple[Value, Value, Value]]:
    """Tasks are each slab of panels with each part of the rows: its first panel, panels and part.

    `pack` gets each panel and its place in the slab, unless this thread holds the slab already.
    """
    panel_count, slab_panels = b.integers("panel_count slab_panels")
    packed_from = b.variable(-1)
    with b.tasks() as task:
        first = task // parts * slab_panels
        count = minimum(panel_count - first, slab_panels)
        if pack is not None:
            with b.when(packed_from != first), b.loop(count) as index:
                pack(first + index, index)
            packed_from.set(first)
        yield first, count, task % parts


@contextmanager
def packed_slab_tasks(
    b: Builder,
    parts: Value,
    weight: Pointer,
    panel_size: Value,
    pack: Callable[[Value, Pointer], None],
) -> Iterator[tuple[Pointer, Value, Value, Value]]:
    """As `slab_tasks`, but yields the slab first. `pack` gets each panel and where to put it.

    With `kept`, all slabs lie there rather than in scratch; without `weight`, they already do.
    """
    WIDE = weight.element.widened
    scratch, kept = b.scratch("slab", WIDE), b.pointer("kept", WIDE)

    def place(panel: Value, index: Value | int) -> Pointer:
        options = kept + panel * panel_size, scratch + panel_size * index
        return Pointer.at(where(kept.is_given, *(each.address for each in options)), WIDE)

    def pack_if_given(panel: Value, index: Value) -> None:
        with b.when(weight.is_given):
            pack(panel, place(panel, index))

    with slab_tasks(b, parts, pack_if_given) as (first, count, part):
        yield place(first, 0), first, count, part


class Panels:
    """A weight seen as panels, numbered group by group. `inputs` and `outputs` count one group."""

    def __init__(self, b: Builder, DTYPE: Type, VECTORS: int, taps: Value) -> None:
        self._b, self._side = b, min(b.lanes(DTYPE), _SQUARE)
        self.width = VECTORS * b.lanes(DTYPE)
        self._order = b.pointer("order", I64)
        self.inputs, self.outputs = b.integers("inputs outputs")
        self._group_stride, self._stride = b.integers("weight_group_stride weight_output_stride")
        self._per_group = ceil_div(self.outputs, self.width)
        self._rows = taps * self.inputs
        self.tap_size = self.inputs * self.width
        self.size = taps * self.tap_size

    def locate(self, panel: Value) -> tuple[Value, Value, Value]:
        """Its group's first input channel, its first output channel, and how many it has."""
        group, first = panel // self._per_group, panel % self._per_group * self.width
        count = minimum(self.outputs - first, self.width)
        return group * self.inputs, group * self.outputs + first, count

    def pack(self, panel: Value, weight: Pointer, packed: Pointer) -> None:
        b, side = self._b, self._side
        with self._strips(panel, weight) as (column, channels, count):
            exists = b.constant(I64, range(side)) < count
            with self._steps() as (offset, places, is_square):
                with b.when(is_square):
                    square = transposed([channel.load(offset, side) for channel in channels])
                    for row, values in enumerate(square):
                        packed.store(self._place(places, row) + column, where(exists, values, 0.0))
                is_vector = (self._stride == 1) & (count >= side)
                with b.when(~is_square & is_vector):
                    packed.store(self._place(places, 0) + column, channels[0].load(offset, side))
                with b.when(~is_square & ~is_vector):
                    values = vector_of([channel[offset] for channel in channels])
                    packed.store(self._place(places, 0) + column, where(exists, values, 0.0))

    def pack_with_bias(self, panel: Value, weight: Pointer, bias: Pointer, packed: Pointer) -> None:
        """A row of biases, zeros if there are none, and then the panel."""
        _, first, count = self.locate(panel)
        clear(self._b, packed, self.width)
        with self._b.when(bias.is_given):
            copy_channels(self._b, bias + first, self._b.constant(I64, 1), count, packed)
        self.pack(panel, weight, packed + self.width)

    def unpack(self, panel: Value, packed: Pointer, weight: Pointer) -> None:
        """The inverse of `pack`."""
        b, side = self._b, self._side
        with self._strips(panel, weight) as (column, channels, count), b.when(count > 0):
            # Lanes beyond the last channel share its place, and go first so that it wins.
            backwards = list(enumerate(channels))[::-1]
            with self._steps() as (offset, places, is_square):
                with b.when(is_square):
                    rows = [packed.load(self._place(places, r) + column, side) for r in range(side)]
                    square = transposed(rows)
                    for lane, channel in backwards:
                        channel.store(offset, square[lane])
                with b.when(~is_square):
                    row = packed + self._place(places, 0) + column
                    for lane, channel in backwards:
                        channel[offset] = row[lane]

    @contextmanager
    def _strips(
        self, panel: Value, weight: Pointer
    ) -> Iterator[tuple[Value, list[Pointer], Value]]:
        """A panel in strips: the first column, each lane's weights, and how many lanes exist."""
        group, first = panel // self._per_group, panel % self._per_group * self.width
        start = weight + group * self._group_stride
        with self._b.span(0, self.width, self._side) as column:
            lanes = [minimum(first + column + lane, self.outputs - 1) for lane in range(self._side)]
            yield column, [start + k * self._stride for k in lanes], self.outputs - first - column

    @contextmanager
    def _steps(self) -> Iterator[tuple[Value, Pointer, Value]]:
        """Go through `order` by squares where rows are adjacent, and otherwise by single rows."""
        row = self._b.variable(0)
        with self._b.repeat() as loop:
            loop.only_while(row < self._rows)
            entry = self._order + row * 3
            is_square = entry[2] >= self._side
            yield entry[0], entry + 1, is_square
            with self._b.when(is_square):  # a branch, which is predicted, and not a dependency
                row += self._side - 1
            row += 1

    def _place(self, places: Pointer, row: int) -> Value:
        return places[3 * row] * self.width
