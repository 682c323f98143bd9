"""Convolution with a pruned weight, and the gradient of its values.

    out[k, position] = bias[k] + sum over the non-zeros (k, c, tap) of value * x[c, position + tap]

    task: a slice of the output channels by some groups of tiles, a tile in each lane
      group, block of input channels: copy the block's patches into L1
        visit, one for each output channel with non-zeros in the block: its tile in registers
          non-zero: one broadcast, then one aligned load and FMA for each position of the tile

Because lanes hold different tiles, no tap needs an unaligned load, a border test or a shifted
copy; and layout, dtype, stride and rank matter only while patches are copied (see `patches`).
Tiles wait in scratch between blocks. Where a group's tiles are one stretch of the output, as in a
planar 1 x 1 layer, a channel's first visit reads the residual and its last writes the output.
Sums are float32 or float64. Tiles that overlap write the same bits, so `residual` is not `out`.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from skimconv.backends.llvm.activation import activate
from skimconv.backends.llvm.pruned.patches import CHANNELS_AHEAD, Adjacent, Groups, Patch, Stretch
from skimconv.core.activation import Activation
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import CACHE_LINE, kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import BOOL, F32, I8, I32, I64, Type
from skimconv.jit.values import Value, Variable, fma, where

VISITS_AHEAD = 6


class Shape(NamedTuple):
    """A tile: the input slot of each position at the first tap, in rows of `width` positions."""

    slots: tuple[int, ...]
    width: int
    patch_width: int  # the slots in a row of its patch


def partial_sums(positions: int) -> int:
    """A small tile keeps several sums for each position, so that FMAs can overlap."""
    return min(max(8 // positions, 1), 4)


def sum_entries(
    b: Builder,
    sums: list[Variable],
    first: Value,
    stop: Value,
    add: Callable[[list[Variable], Value], None],
) -> None:
    """`add` adds one entry's products to `sums`, or to a set of partial sums that joins them."""
    if (copies := partial_sums(len(sums))) > 1:
        spares = [[b.variable(0, total.type) for total in sums] for _ in range(copies - 1)]
        whole = stop - (stop - first) % copies
        with b.span(first, whole, copies) as entry:
            for step, totals in enumerate([sums, *spares]):
                add(totals, entry + step)
        for total, *rest in zip(sums, *spares, strict=True):
            total.set(sum(rest, total.get()))
        first = whole
    with b.span(first, stop) as entry:
        add(sums, entry)


def _prefetch(first: Pointer, count: int, write: bool) -> None:
    line = CACHE_LINE // first.element.size
    for at in range(0, count + line - 1, line):
        first.prefetch(min(at, count - 1), write=write)


class _Task:
    """Walks a packed pattern, whose tables are ordered by slice, block, channel and non-zero.

    `slices`: first output channel, first block, first non-zero; and a last row that ends them.
    `blocks`: first input channel, channels, first visit, end of the visits.
    `visits`: first non-zero, output channel within the slice, and the first's place in `values`;
    then `VISITS_AHEAD` rows that end them. The first and the last block of a slice visit every
    channel, also those without a non-zero there.
    `offsets`: each non-zero's byte offset in the block's patches. `order`: its place in `values`.
    """

    # Inside `tasks`:
    slice: Value
    part: Value  # of the groups
    first_channel: Value
    channels: Value
    entries: tuple[Value, Value]
    _block_range: tuple[Value, Value]
    # Inside `visits`:
    opens: Value  # the block is the slice's first
    closes: Value  # or its last
    visit: Pointer
    channel: Value

    def __init__(
        self, b: Builder, DTYPE: Type, SHAPE: Shape, ADJACENT: tuple[Adjacent, Adjacent]
    ) -> None:
        self._b, self._shape, self.lanes = b, SHAPE, b.lanes(DTYPE)
        self._groups, self._is_flat = Groups(b, self.lanes), ADJACENT[0] is Adjacent.LANES
        self._x = Patch(self._groups, "x", DTYPE, ADJACENT[0])
        self.out = Patch(self._groups, "out", DTYPE, ADJACENT[1])
        self._mask = Patch(self._groups, "mask", I8, Adjacent.LANES)
        self._slices, self._blocks = b.pointer("slices", I64), b.pointer("blocks", I64)
        self._visits, self._offsets = b.pointer("visits", I32), b.pointer("offsets", I32)
        self.order = b.pointer("order", I32)
        self._parts = b.integer("parts")
        self._group_count = (self._groups.tiles + (self.lanes - 1)) // self.lanes
        self._patches = b.scratch("patches", DTYPE.widened)
        self.tiles = b.scratch("held", DTYPE.widened)
        self.tile_size = len(SHAPE.slots) * self.lanes

    @contextmanager
    def tasks(self) -> Iterator[None]:
        with self._b.tasks() as task:
            self.slice, self.part = task // self._parts, task % self._parts
            row = self._slices + self.slice * 3
            self.first_channel, self.channels = row[0], row[3] - row[0]
            self._block_range, self.entries = (row[1], row[4]), (row[2], row[5])
            yield

    @contextmanager
    def groups(self, *, only_own: bool) -> Iterator[None]:
        first, stop = ((self.part + n) * self._group_count // self._parts for n in (0, 1))
        with self._b.span(first, stop) as group:
            self._groups.move_to(group)
            self._x.locate()
            self.out.locate(only_own=only_own)
            with self._b.when(self._mask.data.is_given):
                self._mask.locate()
                self.out.keep_where(self._mask)
            yield

    @contextmanager
    def visits(self) -> Iterator[tuple[Pointer, tuple[Value, Value]]]:
        """Each visit's tile in scratch and its range of non-zeros, with its block copied."""
        stretch = self._x.as_stretch()
        with self._b.span(*self._block_range) as number:
            self.opens = number == self._block_range[0]
            self.closes = number + 1 == self._block_range[1]
            block = self._blocks + number * 4
            self._x.read(block[0], block[1], self._patches, self._shape.patch_width)
            # Each visit asks for one channel of the next block, or of the next group's first.
            following = self._blocks + where(self.closes, self._block_range[0], number + 1) * 4
            later = stretch.of(self._x.data, following[0]) + where(self.closes, self.tile_size, 0)
            later_count = following[1]
            with self._b.span(block[2], block[3]) as visit:
                self.visit = self._visits + visit * 3
                first, channel, stop = (self.visit[n].to(I64) for n in (0, 1, 3))
                self.channel = self.first_channel + channel
                if self._is_flat:
                    with self._b.when(visit - block[2] < later_count):
                        asked = later + (visit - block[2]) * stretch.channel
                        _prefetch(asked, self.tile_size, write=False)
                yield self.tiles + channel * self.tile_size, (first, stop)

    def inputs(self, entry: Value) -> Iterator[Value]:
        """What a non-zero multiplies at each position."""
        patch = (self._patches.view(I8) + self._offsets[entry].to(I64)).view(self._patches.element)
        start = patch.opaque()
        for slot in self._shape.slots:
            yield start.load(slot * self.lanes, self.lanes)


def _add_products(
    b: Builder, task: _Task, sums: list[Variable], values: Pointer, first: Value, stop: Value
) -> None:
    def add(totals: list[Variable], entry: Value) -> None:
        value = values.load(entry, 1, broadcast=task.lanes)
        for total, inputs in zip(totals, task.inputs(entry), strict=True):
            total.add_product(value, inputs)

    sum_entries(b, sums, first, stop, add)


@kernel
def pruned(
    b: Builder,
    DTYPE: Type,
    SHAPE: Shape,
    ADJACENT: tuple[Adjacent, Adjacent],
    ACTIVATION: Activation,
    RESIDUAL: bool,
) -> None:
    task, lanes, positions = _Task(b, DTYPE, SHAPE, ADJACENT), b.lanes(DTYPE), len(SHAPE.slots)
    values, bias = b.pointer("values", DTYPE), b.pointer("bias", DTYPE)
    residual = b.pointer("residual", DTYPE)
    # Whether each visit's values are adjacent, wide, and used too seldom to repay packing.
    in_place = b.integer("in_place") != 0
    packed, packed_slice = b.scratch("packed", DTYPE.widened), b.variable(-1)
    finish = functools.partial(activate, activation=ACTIVATION)

    def add(sums: list[Variable], source: Pointer) -> None:
        for n, total in enumerate(sums):
            total.set(total + source.load(n * lanes, lanes))

    def streamed(stretch: Stretch, tensor: Pointer, write: bool) -> Pointer:
        _prefetch(stretch.of(tensor, task.channel + CHANNELS_AHEAD), task.tile_size, write)
        return stretch.of(tensor, task.channel)

    with task.tasks():
        ordered = packed + -task.entries[0]
        with b.when((packed_slice != task.slice) & ~in_place), b.span(*task.entries) as entry:
            ordered[entry] = values[task.order[entry].to(I64)]
        packed_slice.set(task.slice)
        with task.groups(only_own=False):
            # A tile that is a stretch of the output streams from the residual and to the output
            # within its visits, so that memory and arithmetic overlap.
            stretch = task.out.as_stretch()
            streams = stretch.is_whole if ADJACENT[1] is Adjacent.LANES else b.constant(BOOL, 0)
            if RESIDUAL:
                with b.when(~streams):
                    channels = task.first_channel, task.channels
                    task.out.over(residual).read(*channels, task.tiles, SHAPE.width)
            with task.visits() as (tile, entries):
                sums = [b.variable(0.0, DTYPE.widened * lanes) for _ in range(positions)]
                with b.when(task.opens):
                    start = b.variable(0.0, DTYPE.widened)
                    with b.when(bias.is_given):
                        start.set(bias[task.channel])
                    for total in sums:
                        total.set(start.broadcast(lanes))
                    if RESIDUAL:
                        with b.when(streams):
                            add(sums, streamed(stretch, residual, write=False))
                        with b.when(~streams):
                            add(sums, tile)
                with b.when(~task.opens):
                    for n, total in enumerate(sums):
                        total.set(tile.load(n * lanes, lanes))
                own = values + (task.visit[2].to(I64) - entries[0])
                address = where(in_place, own.address, ordered.address)
                own_values = Pointer.at(address, DTYPE.widened)
                with b.when(in_place):
                    for ahead in 0, CACHE_LINE // DTYPE.size:
                        values.prefetch(task.visit[3 * VISITS_AHEAD + 2].to(I64) + ahead)
                _add_products(b, task, sums, own_values, *entries)
                with b.when(streams & task.closes):
                    target = streamed(stretch, task.out.data, write=True)
                    for n, total in enumerate(sums):
                        target.store(n * lanes, finish(total.get()))
                with b.when(~(streams & task.closes)):
                    for n, total in enumerate(sums):
                        tile.store(n * lanes, total)
            with b.when(~streams):
                task.out.write(task.tiles, task.first_channel, task.channels, SHAPE.width, finish)


@kernel
def pruned_gradient(
    b: Builder, DTYPE: Type, SHAPE: Shape, ADJACENT: tuple[Adjacent, Adjacent]
) -> None:
    """`out` is the output's gradient. Each part of the groups has its own row of `sums`."""
    task, lanes = _Task(b, DTYPE, SHAPE, ADJACENT), b.lanes(DTYPE)
    sums, row_size = b.pointer("sums", DTYPE.widened), b.integer("row_size")
    packed = b.scratch("packed", DTYPE.widened)
    with task.tasks():
        totals = packed + -task.entries[0]
        with b.span(*task.entries) as entry:
            totals[entry] = 0.0
        with task.groups(only_own=True):
            task.out.read(task.first_channel, task.channels, task.tiles, SHAPE.width)
            with task.visits() as (tile, entries):
                held = [tile.load(n * lanes, lanes) for n in range(len(SHAPE.slots))]
                with b.span(*entries) as entry:
                    chains: list[Value] = []  # two, so that one's FMAs overlap the other's
                    for n, (grad, inputs) in enumerate(zip(held, task.inputs(entry), strict=True)):
                        if n < 2:
                            chains.append(grad * inputs)
                        else:
                            chains[n % 2] = fma(grad, inputs, chains[n % 2])
                    totals.add(entry, sum(chains[1:], chains[0]).sum())
        with b.span(*task.entries) as entry:
            sums[task.part * row_size + task.order[entry].to(I64)] = totals[entry]


@kernel
def mark_tiles(b: Builder) -> None:
    """From a mask of positions to a mask of the pruned kernel's tiles.

    `flags` has a byte for each tile, and room for the spare lanes of the last group.

    Flag each tile that holds an active position of `mask`. A task is `task_groups` groups.
    """
    groups = Groups(b, b.lanes(F32))
    mask, flags = Patch(groups, "mask", I8, Adjacent.LANES), b.pointer("flags", I8)
    task_groups = b.integer("task_groups")
    with b.tasks() as task, b.span(task * task_groups, (task + 1) * task_groups) as group:
        with b.when(group * groups.lanes < groups.tiles):
            groups.move_to(group)
            mask.locate()
            mask.keep_where(mask)
            active = b.variable(mask.counts(0))
            with b.loop(mask.slots) as slot:
                active.set(active | mask.counts(slot))
            flags.store(group * groups.lanes, active.to(I8))
