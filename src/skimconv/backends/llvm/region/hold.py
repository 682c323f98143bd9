"""Holds the pixels of a map inside a stream's chain until they move.

    each pixel that was computed: compare it with the held one, and replace that if it has moved
    each of their lines: gather the flags, and for a relative hold the energy and the worst error
    each sample: from those, the limit for the next frame

A pixel's channels come from several tasks of the kernel before, so it cannot be that kernel's
epilogue. Energies and errors are sums of squares over a pixel's channels.
"""

import math
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.llvm import rows
from skimconv.backends.llvm.region.chained import ChainedRegion
from skimconv.backends.llvm.region.flags import RUNS, Flags, each_line
from skimconv.backends.llvm.region.following import is_beyond
from skimconv.backends.llvm.region.growth import shared_lines
from skimconv.backends.llvm.rows import Access, Extent, Line, Piece, pieces, row_offsets
from skimconv.core.layout import dense_spec, spec_of
from skimconv.core.machine import Machine
from skimconv.core.memory import wide_dtype
from skimconv.core.operations import Hold
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import CACHE_LINE, kernel
from skimconv.jit.types import F64, I8, I64, TYPE_OF, U8, Type
from skimconv.jit.values import Value, maximum, where

_SLACK = 1.25  # how far a held pixel may lie beyond the limit, once a fading map has lowered that
_AHEAD = 1024  # bytes


@kernel
def compare(b: Builder, X: Access, HELD: Access, LANES: int, MEASURE: str) -> None:
    """While the word `forced` is not 0, every pixel has moved."""
    x, held, WIDE = Line(b, "x", X), Line(b, "held", HELD), X.element.widened
    moved, limits, channels = (
        b.pointer("moved", I8),
        b.pointer("limits", WIDE),
        b.integer("channels"),
    )
    RELATIVE, SQUARED = MEASURE == "relative", MEASURE != "largest"
    is_forced = b.pointer("forced", I64)[0] != 0
    zero = b.integer("zero").to(WIDE)

    def inside(value: Value, piece: Piece) -> Value:
        return value if piece.flags is None else where(piece.flags, value, 0.0)

    with b.tasks() as task, row_offsets(b, task, 4) as (source, target, pixel, sample):
        limit, sums = limits[sample], [b.variable(0.0, WIDE * LANES) for _ in range(2)]
        beyond = b.variable(0)
        for piece in pieces(b, 0, channels, LANES):
            new, old = inside(x.load(source, piece), piece), inside(held.load(target, piece), piece)
            if LANES * WIDE.size * 2 >= CACHE_LINE:
                held.data.prefetch(target + piece.at + _AHEAD // HELD.element.size)
            if SQUARED:
                sums[0].add_product(new - old, new - old)
                size = inside(new - zero, piece) if X.element == U8 else new
                sums[1].add_product(size, size)
            else:
                beyond.set(beyond | is_beyond(new, old, limit).lane_bits())
        error = sums[0].get().sum()
        has_moved = is_forced | (~(error <= limit) if SQUARED else beyond != 0)
        moved[pixel] = has_moved.to(I8)
        if RELATIVE:
            b.pointer("errors", WIDE)[pixel] = where(has_moved, 0.0, error)
        with b.when(has_moved):
            if RELATIVE:
                energy = sums[1].get().sum()
                b.pointer("energies", WIDE)[pixel] = where(energy < math.inf, energy, 0.0)
            for piece in pieces(b, 0, channels, LANES):
                held.store(target, piece, x.load(source, piece))


@kernel
def gather(b: Builder, WIDE: Type, RELATIVE: bool) -> None:
    """`lines_of` has each line's energy and its worst error."""
    compared, changed, moved = Flags(b, "compared"), Flags(b, "changed"), b.pointer("moved", I8)
    width, lanes = b.integer("width"), b.lanes(F64)
    with each_line(b, changed) as line:
        is_met, start = compared.may_have(line), line * width
        with b.when(~is_met):
            changed.clear(line, width)
        with b.when(is_met):
            for at, count in b.cover(width, RUNS):
                both = compared.data.load(start + at, count) & moved.load(start + at, count)
                changed.data.store(start + at, both)
            changed.count(line, width)
            if RELATIVE:
                energy, worst = (b.variable(0.0, F64 * lanes) for _ in range(2))
                for at, _, _, flags in pieces(b, start, start + width, lanes):
                    own, error = (
                        (p.load(at, lanes) if flags is None else p.load_where(at, flags)).to(F64)
                        for p in (b.pointer(name, WIDE) for name in ("energies", "errors"))
                    )
                    energy += own
                    worst.set(maximum(worst.get(), error))
                largest = worst[0]
                for lane in range(1, lanes):
                    largest = maximum(largest, worst[lane])
                found = b.pointer("lines_of", F64) + line * 2
                found[0], found[1] = energy.get().sum(), largest


@kernel
def set_limits(b: Builder, WIDE: Type) -> None:
    """A task is a sample. It sets `overdue` if a pixel is held too far from the new limit."""
    found, count = b.pointer("lines_of", F64), b.integer("sample_lines")
    with b.tasks() as sample:
        energy, worst = b.variable(0.0, F64), b.variable(0.0, F64)
        with b.span(sample * count, (sample + 1) * count) as line:
            energy += found[line * 2]
            worst.set(maximum(worst.get(), found[line * 2 + 1]))
        limit = energy * b.pointer("share", F64)[0]
        b.pointer("limits", WIDE)[sample] = limit.to(WIDE)
        with b.when(worst > limit * _SLACK**2):
            b.pointer("overdue", I64)[0] = 1


class Holder:
    """What a hold keeps from frame to frame, beside the map."""

    def __init__(self, compared: ChainedRegion, hold: Hold, overdue: Tensor) -> None:
        self.compared, self._hold, self._overdue = compared, hold, overdue
        self.changed = compared.blank(compared.flags.shape)

    def record(self, x: Tensor, held: Tensor, machine: Machine) -> None:
        """For a branch that is taken if any pixel was computed."""
        compared, recorder, wide = self.compared, self.compared.recorder, wide_dtype(x)
        shape, pixels, threshold = (
            compared.flags.shape,
            compared.flags.numel(),
            self._hold.threshold,
        )
        is_relative = self._hold.measure == "relative"
        limit = threshold if self._hold.measure == "largest" else threshold**2 * x.shape[1]
        state: dict[str, Any] = {
            "moved": torch.zeros_like(compared.flags),
            "limits": x.new_full(shape[:1], limit, dtype=wide),
        }
        if is_relative:
            state |= {name: x.new_zeros(pixels, dtype=wide) for name in ("energies", "errors")}
            state["lines_of"] = x.new_zeros(pixels // shape[-1] * 2, dtype=torch.float64)
        specs = spec_of(x), spec_of(held), dense_spec(shape, False, torch.bool)
        batch, channels, *spatial = rows.extents(x.shape, specs)
        axes = [Extent(batch.size, (*batch.strides, 1))]
        axes += [Extent(size, (*strides, 0)) for size, strides in spatial]
        (reading, x_step), (writing, step) = (rows.access(specs[n], n, [channels]) for n in (0, 1))
        lanes = rows.lanes_for(channels.size, machine, specs[0])
        comparing = compare(reading, writing, lanes, self._hold.measure).prepare(
            x=x,
            held=held,
            x_step=x_step,
            held_step=step,
            channels=channels.size,
            forced=recorder.forced,
            zero=self._hold.zero,
            **rows.describe_rows(rows.merged(axes, 4)),
        )
        tasks, listed = rows.shared_out(pixels, 2 * x.numel(), machine, compared)
        recorder.add(comparing, tasks, **state, **listed)
        tasks, lines = shared_lines(pixels // shape[-1], shape[-1] * (8 if is_relative else 1))
        regions = compared.arguments("compared") | self.changed.arguments("changed")
        gathering = gather(TYPE_OF[wide], is_relative).prepare(width=shape[-1], **lines)
        recorder.add(gathering, tasks, **state, **regions)
        if is_relative:
            share = x.new_full((1,), threshold**2 * shape[0] / pixels, dtype=torch.float64)
            setting = set_limits(TYPE_OF[wide]).prepare(share=share, overdue=self._overdue)
            recorder.add(setting, shape[0], sample_lines=math.prod(shape[1:-1]), **state)
