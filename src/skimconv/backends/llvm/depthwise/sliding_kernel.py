"""Depthwise convolution, its transpose and their gradients, with a channel in each lane.

    target[n, c, at] = bias[c] + sum over tap of source[n, c, meets(at, tap)] * w[c, tap]
    grad_w[c, tap] = sum over n, at of source[n, c, meets(at, tap)] * partner[n, c, at]

The gradients are the adjoint convolution with the output's gradient as `source` and `x` as
`partner`, so both come from one read of each.

    task: a block of channels by some boxes of positions
      box: copy its source into L2, widened, and padded along the last axis
        target line, vector of channels, tile of TILE positions
          run of taps along the line, tap of the other axes: slide the run's weights over the tile

A run's weights stay in registers, and each source vector is loaded once for all the taps that meet
it. No inner loop tests a bound: a run that lies wholly in the padding is skipped, and the rest of
the padding is zeros in scratch. Layout and dtype matter only while lines are copied.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from skimconv.backends.llvm.activation import activate
from skimconv.backends.llvm.depthwise.boxes import Box, SourceLine
from skimconv.backends.llvm.depthwise.lanes import Filters, LaneTensor
from skimconv.backends.llvm.tiles import clear
from skimconv.core.activation import IDENTITY, Activation
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I8, I64, Type
from skimconv.jit.values import Value, ceil_div, maximum, minimum, where

TILE = 8  # enough independent sums for two FMA units of latency four


class Slide(NamedTuple):
    """Position `r` of a tile and tap `j` of a run meet source pixel `r * step + j * reach`."""

    step: int
    reach: int
    phases: int  # target pixels from one position to the next: a transposed stride
    runs: tuple[int, ...]  # the lengths that occur

    def meetings(self, length: int) -> list[tuple[int, list[tuple[int, int]]]]:
        found = defaultdict(list)
        for r in range(TILE):
            for j in range(length):
                found[r * self.step + j * self.reach].append((r, j))
        return sorted(found.items())


class _Task:
    """What forward and backward share: channels, boxes, pieces of lines, weights and runs."""

    # Inside `places`:
    sample: Value
    piece: Value
    is_last_piece: Value
    first_target: Value
    targets: Value
    positions: Value  # targets of one phase
    advance: Value  # source pixels from piece to piece
    first_source: Value
    low: Value  # from this pixel of a packed line
    high: Value  # to this one, the source exists

    def __init__(self, b: Builder, DTYPE: Type, SLIDE: Slide, PLANAR: tuple[bool, bool]) -> None:
        self.b, self.slide, self.lanes = b, SLIDE, b.lanes(DTYPE)
        self.zero = b.constant(DTYPE.widened * self.lanes, 0.0)
        self.source = LaneTensor(b, "source", DTYPE, PLANAR[0])
        self.target = LaneTensor(b, "target", DTYPE, PLANAR[1])
        self.box, self.filters = Box(b), Filters(b, DTYPE, OVERLAPS=False)
        # Each phase has a range of `runs`, and each run its first source pixel, its first weight
        # and its length.
        self._phases, self._runs = b.pointer("phases", I64), b.pointer("runs", I64)
        self._places, self._task_places = b.integers("places task_places")
        self._pieces, self._piece, self.origin = b.integers("pieces piece origin")
        self.source_size, self._target_size = b.integers("source_size target_size")
        self.source_pitch, self.line_pitch = b.integers("source_pitch line_pitch")
        self.packed = b.scratch("packed", DTYPE.widened)
        self.line = b.scratch("line", DTYPE.widened)

    @contextmanager
    def tasks(self, *, with_sums: bool = False) -> Iterator[Value]:
        with self.filters.tasks(with_sums=with_sums) as part:
            self.source.select(self.filters)
            self.target.select(self.filters)
            yield part

    @contextmanager
    def places(self, part: Value) -> Iterator[None]:
        """A place is a box, and a piece of its lines."""
        first = part * self._task_places
        with self.b.span(first, minimum(first + self._task_places, self._places)) as place:
            self.sample, self.piece = self.box.move_to(place // self._pieces), place % self._pieces
            self.is_last_piece = self.piece + 1 == self._pieces
            self.first_target = self.piece * self._piece * self.slide.phases
            self.targets = minimum(
                self._target_size - self.first_target, self._piece * self.slide.phases
            )
            self.positions = ceil_div(self.targets, self.slide.phases)
            self.advance = self._piece * self.slide.step
            self.first_source = self.piece * self.advance + self.origin
            width = self.source_pitch // self.lanes
            self.low = minimum(maximum(-self.first_source, 0), width)
            self.high = maximum(minimum(self.source_size - self.first_source, width), self.low)
            yield

    @contextmanager
    def pack_source(self) -> Iterator[tuple[Pointer, SourceLine]]:
        """Yields each line once it is packed."""
        b, source, lanes = self.b, self.source, self.lanes
        start = source.data + self.sample * source.sample
        start = start + (self.first_source + self.low) * source.pixel
        with self.box.source_lines() as where_from:
            line = self.packed + where_from.packed
            with b.loop(self.filters.vectors) as vector:
                padded = line + vector * self.source_pitch
                clear(b, padded, self.low * lanes)
                clear(b, padded + self.high * lanes, self.source_pitch - self.high * lanes)
            source.read(
                start + where_from.source,
                self.high - self.low,
                line + self.low * lanes,
                self.source_pitch,
            )
            yield line, where_from

    def line_of(self, tensor: LaneTensor, offset: Value) -> Pointer:
        return tensor.data + self.sample * tensor.sample + offset + self.first_target * tensor.pixel

    def runs(self, phase: Value) -> Iterator[tuple[Value, Value, int]]:
        """Use with `for`: each run's first source pixel, first weight and length."""
        with self.b.span(self._phases[phase], self._phases[phase + 1]) as number:
            run = self._runs + number * 3
            for length in self.slide.runs:
                with self.b.when(run[2] == length):
                    yield run[0], run[1] * self.lanes, length

    def is_inside(self, pixel: Value, length: int) -> Value:
        last = (TILE - 1) * self.slide.step + (length - 1) * self.slide.reach
        return (pixel < self.high) & (pixel + last >= self.low)

    def convolve_line(self, activation: Activation = IDENTITY) -> None:
        b, slide, lanes = self.b, self.slide, self.lanes
        with b.loop(self.filters.vectors) as vector, b.loop(slide.phases) as phase:
            source = self.packed + vector * self.source_pitch
            weights = self.filters.weights(vector)
            with b.span(0, self.positions, TILE) as position:
                start = self.filters.bias(vector)
                sums = [b.variable(start) for _ in range(TILE)]
                for first_pixel, first_weight, length in self.runs(phase):
                    pixel = position * slide.step + first_pixel
                    pixels, run_weights = source + pixel * lanes, weights + first_weight
                    with b.when(self.is_inside(pixel, length)), self.box.taps() as (line, row):
                        held = [(run_weights + row).load(j * lanes, lanes) for j in range(length)]
                        for at, pairs in slide.meetings(length):
                            value = (pixels + line).load(at * lanes, lanes)
                            for r, j in pairs:
                                sums[r].add_product(value, held[j])
                results = (
                    self.line + vector * self.line_pitch + (position * slide.phases + phase) * lanes
                )
                for r, total in enumerate(sums):
                    results.store(r * slide.phases * lanes, activate(total.get(), activation))

    def correlate_line(self) -> None:
        """Add the products of the partner's line, in scratch, to each tap's total."""
        b, slide, lanes = self.b, self.slide, self.lanes
        with b.loop(self.filters.vectors) as vector, b.loop(slide.phases) as phase:
            partner = self.line + vector * self.line_pitch + phase * lanes
            for first_pixel, first_weight, length in self.runs(phase):
                source = self.packed + vector * self.source_pitch + first_pixel * lanes
                run_totals = self.filters.totals(vector) + first_weight
                outside = maximum(self.low - first_pixel - (length - 1) * slide.reach, 0)
                first_position = outside // (slide.step * TILE) * TILE
                inside = ceil_div(maximum(self.high - first_pixel, 0), slide.step)
                last_position = minimum(inside, self.positions)
                with b.when(first_position < last_position), self.box.taps() as (line, row):
                    # Short runs keep several sums for each tap, so that the FMAs can overlap.
                    copies = min(max(TILE // length, 1), 4)
                    sums = [[b.variable(self.zero) for _ in range(length)] for _ in range(copies)]
                    with b.span(first_position, last_position, TILE) as position:
                        pixels = source + line + position * slide.step * lanes
                        others, held = partner + position * slide.phases * lanes, {}
                        for at, pairs in slide.meetings(length):
                            value = pixels.load(at * lanes, lanes)
                            for r, j in pairs:
                                if r not in held:
                                    held[r] = others.load(r * slide.phases * lanes, lanes)
                                sums[r % copies][j].add_product(value, held[r])
                    for j, (first, *rest) in enumerate(zip(*sums, strict=True)):
                        (run_totals + row).add(j * lanes, sum(rest, first.get()))


def _count_active(b: Builder, flags: Pointer, count: Value) -> Value:
    active = b.variable(0)
    with b.loop(count) as pixel:
        active += (flags[pixel] != 0).to(I64)
    return active.get()


@kernel
def depthwise(
    b: Builder, DTYPE: Type, SLIDE: Slide, PLANAR: tuple[bool, bool], ACTIVATION: Activation
) -> None:
    """`PLANAR` tells of source and target whether their pixels are adjacent, not their channels.

    With a `mask`, only active pixels are written, and empty lines and boxes cost nothing.
    """
    task = _Task(b, DTYPE, SLIDE, PLANAR)
    mask, mask_sample = b.pointer("mask", I8), b.integer("mask_sample")
    with task.tasks() as part:
        with task.places(part):
            flags = mask + task.sample * mask_sample + task.first_target
            active = b.variable((~mask.is_given).to(I64))
            with b.when(mask.is_given), task.box.target_lines(with_taps=False) as line:
                with b.when(active == 0):
                    active.set(_count_active(b, flags + line.mask, task.targets))
            with b.when(active > 0):
                with task.pack_source():
                    pass
                with task.box.target_lines(with_taps=True) as line:
                    _write_active(task, ACTIVATION, flags + line.mask, mask.is_given, line.target)


def _write_active(
    task: _Task, ACTIVATION: Activation, flags: Pointer, is_masked: Value, offset: Value
) -> None:
    """Compute a line unless it is empty, and write each stretch of its active pixels."""
    b, start, stop = task.b, task.b.variable(0), task.b.variable(0)

    def skip(is_active: bool) -> None:
        with b.repeat() as loop:
            loop.only_while(stop < task.targets)
            loop.only_while((flags[stop] != 0) if is_active else (flags[stop] == 0))
            stop.set(stop + 1)

    with b.when(is_masked):
        skip(is_active=False)
    with b.when(stop < task.targets):
        task.convolve_line(ACTIVATION)
    with b.repeat() as loop:
        loop.only_while(stop < task.targets)
        start.set(stop)
        stop.set(where(is_masked, stop + 1, task.targets))
        skip(is_active=True)
        target = task.line_of(task.target, offset) + start * task.target.pixel
        task.target.write(task.line + start * task.lanes, task.line_pitch, target, stop - start)
        skip(is_active=False)


@kernel
def depthwise_backward(b: Builder, DTYPE: Type, SLIDE: Slide, PLANAR: tuple[bool, bool]) -> None:
    """The gradient of `x` goes to `target`, and those of weight and bias to each part's sums.

    With a `mask`, only active source pixels count, and a box that meets none is just cleared.
    """
    task = _Task(b, DTYPE, SLIDE, PLANAR)
    partner, filters, lanes = LaneTensor(b, "partner", DTYPE, PLANAR[1]), task.filters, task.lanes
    mask, mask_sample = b.pointer("mask", I8), b.integer("mask_sample")
    with task.tasks(with_sums=True) as part:
        partner.select(filters)
        with task.places(part):
            flags = mask + task.sample * mask_sample + task.first_source
            active = b.variable((~mask.is_given).to(I64))
            with b.when(mask.is_given), task.box.source_lines() as source, b.when(active == 0):
                active.set(_count_active(b, flags + source.mask + task.low, task.high - task.low))
            with b.when(active > 0), task.pack_source() as (packed, source):
                with b.when(mask.is_given), b.span(task.low, task.high) as pixel:
                    is_active = flags[source.mask + pixel] != 0
                    with b.loop(filters.vectors) as vector:
                        place = packed + vector * task.source_pitch + pixel * lanes
                        place.store(0, where(is_active, place.load(0, lanes), 0.0))
                with b.when(source.is_own & filters.wants_bias):
                    _add_to_biases(task, packed)
            with b.when(active == 0):
                clear(b, task.line, filters.vectors * task.line_pitch)
            with task.box.target_lines(with_taps=True) as line:
                with b.when(task.target.data.is_given):
                    with b.when(active > 0):
                        task.convolve_line()
                    target = task.line_of(task.target, line.target)
                    task.target.write(task.line, task.line_pitch, target, task.targets)
                with b.when(filters.wants_weight & (active > 0)):
                    used = ceil_div(task.positions, TILE) * TILE * SLIDE.phases
                    with b.loop(filters.vectors) as vector:
                        end = task.line + vector * task.line_pitch + task.targets * lanes
                        clear(b, end, (used - task.targets) * lanes)
                    pixels = task.line_of(partner, line.partner)
                    partner.read(pixels, task.targets, task.line, task.line_pitch)
                    task.correlate_line()


def _add_to_biases(task: _Task, packed: Pointer) -> None:
    """The pixels of a packed line that no later piece has."""
    b, stop = task.b, where(task.is_last_piece, task.high, minimum(task.advance, task.high))
    with b.loop(task.filters.vectors) as vector:
        total = b.variable(task.zero)
        with b.span(task.low, stop) as pixel:
            total += packed.load(vector * task.source_pitch + pixel * task.lanes, task.lanes)
        task.filters.add_to_bias(vector, total)
