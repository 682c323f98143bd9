"""The scatter kernel, for a huge sparse kernel on few inputs: only the products that exist.

    for each non-zero (k, c, tap), for each input of channel c that it meets:
        out[n, k, output] += value * x[n, c, input]

It reads the pattern as it is, so a new one costs nothing to prepare. A task is one sample's range
of output channels, or for the gradients, of input channels or of non-zeros; so sums have a fixed
order. The tensors are dense and channels-first, and those added to are float32 or float64.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.types import I64, Type
from skimconv.jit.values import Value, Variable, ceil_div, maximum, minimum, where


class Result(Enum):
    """The convolution joins a wide grid to a narrow one; the transposed one goes the other way."""

    NARROW = auto()
    WIDE = auto()
    VALUES = auto()


class _Axis(NamedTuple):
    wide: Value
    narrow: Value
    kernel: Value
    stride: Value
    dilation: Value
    before: Value


class _Meetings:
    """The positions that one tap joins: a box of the narrow grid, found axis by axis."""

    # From `find`: the box's first offset in either plane, and its number of lines.
    _narrow: Variable
    _wide: Variable
    _count: Variable

    def __init__(self, b: Builder) -> None:
        self._b, self._axes, self._rank = b, b.pointer("axes", I64), b.integer("rank")
        self._steps = b.scratch("steps", I64)  # for each axis: count, narrow step, wide step

    def find(self, position: Value) -> Value:
        """Takes the tap off a non-zero's position, and returns what remains."""
        b, remaining = self._b, self._b.variable(position)
        self._narrow, self._wide, self._count = b.variable(0), b.variable(0), b.variable(1)
        narrow_stride, wide_stride = b.variable(1), b.variable(1)
        with b.loop(self._rank) as number:
            axis = _Axis(
                *(self._axes[number * len(_Axis._fields) + n] for n in range(len(_Axis._fields)))
            )
            shift = remaining % axis.kernel * axis.dilation - axis.before
            remaining.set(remaining // axis.kernel)
            first, stop = b.variable(maximum(-shift, 0)), b.variable(maximum(axis.wide - shift, 0))
            with b.when(axis.stride > 1):
                first.set(ceil_div(first, axis.stride))
                stop.set(ceil_div(stop, axis.stride))
            steps, count = self._steps + number * 3, maximum(minimum(stop, axis.narrow) - first, 0)
            steps[0], steps[1], steps[2] = count, narrow_stride, wide_stride * axis.stride
            self._narrow += first * narrow_stride
            self._wide += (first * axis.stride + shift) * wide_stride
            self._count.set(self._count * where(number > 0, count, minimum(count, 1)))
            narrow_stride.set(narrow_stride * axis.narrow)
            wide_stride.set(wide_stride * axis.wide)
        return remaining.get()

    @contextmanager
    def each(self) -> Iterator[tuple[Value, Value]]:
        """The offsets in the narrow and in the wide plane."""
        b = self._b
        length, wide_step = self._steps[0], self._steps[2]
        with b.loop(self._count) as line:
            narrow = b.variable(self._narrow)
            wide = b.variable(self._wide)
            remaining = b.variable(line)
            with b.span(1, self._rank) as number:
                steps, at = self._steps + number * 3, b.variable(remaining.get())
                with b.when(number + 1 < self._rank):
                    at.set(remaining % steps[0])
                    remaining.set(remaining // steps[0])
                narrow += at * steps[1]
                wide += at * steps[2]
            with b.loop(length) as step:
                yield narrow + step, wide + step * wide_step


@kernel
def scatter(b: Builder, DTYPE: Type, RESULT: Result) -> None:
    """The weight is [narrow channels, wide channels of a group, *kernel] either way."""
    narrow, wide, values = (
        b.pointer(each.name.lower(), DTYPE.widened if each is RESULT else DTYPE) for each in Result
    )
    positions = b.pointer("positions", I64)
    entries, batch, parts = b.integers("entries batch parts")
    narrow_channels, narrow_plane = b.integers("narrow_channels narrow_plane")
    wide_channels, wide_plane, groups = b.integers("wide_channels wide_plane groups")
    meetings = _Meetings(b)
    group_wide = wide_channels // groups
    group_narrow = narrow_channels // groups
    counts = {Result.NARROW: narrow_channels, Result.WIDE: wide_channels, Result.VALUES: entries}
    shared = counts[RESULT]
    with b.tasks() as task:
        sample, part = task // parts, task % parts
        low, high = part * shared // parts, (part + 1) * shared // parts
        samples = (0, batch) if RESULT is Result.VALUES else (sample, sample + 1)
        with b.span(low, high) if RESULT is Result.VALUES else b.loop(entries) as entry:
            rest = meetings.find(positions[entry])
            k = rest // group_wide
            c = k // group_narrow * group_wide + rest % group_wide
            own = {Result.NARROW: k, Result.WIDE: c, Result.VALUES: entry}[RESULT]
            total = b.variable(0.0, DTYPE.widened)
            with b.when((own >= low) & (own < high)), b.span(*samples) as n:
                narrows = narrow + (n * narrow_channels + k) * narrow_plane
                wides = wide + (n * wide_channels + c) * wide_plane
                with meetings.each() as (at_narrow, at_wide):
                    if RESULT is Result.NARROW:
                        narrows.add(at_narrow, values[entry] * wides[at_wide])
                    elif RESULT is Result.WIDE:
                        wides.add(at_wide, values[entry] * narrows[at_narrow])
                    else:
                        total.add_product(narrows[at_narrow], wides[at_wide])
            if RESULT is Result.VALUES:
                values[entry] = total
