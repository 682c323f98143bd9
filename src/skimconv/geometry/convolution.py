"""Where a kernel's taps fall: one immutable description for any rank, forward and backward."""

from __future__ import annotations

import math
from typing import NamedTuple

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class Axis(NamedTuple):
    """One spatial axis. Output `o` and tap `t` meet input `o * stride + t * dilation - before`.

    In a transposed convolution input and output trade places in that formula.
    """

    input: int
    output: int
    kernel: int
    stride: int
    dilation: int
    before: int

    @property
    def window(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """How far the last window passes the input's end; negative if it stops short."""
        return (self.output - 1) * self.stride + self.window - self.before - self.input

    def swapped(self) -> Axis:
        return self._replace(input=self.output, output=self.input)

    def outputs_inside(self, tap: int) -> range:
        """The outputs for which `tap` falls on the input rather than on padding."""
        shift = tap * self.dilation - self.before
        stop = min(self.output, (self.input - 1 - shift) // self.stride + 1)
        return range(max(0, -(shift // self.stride)), stop)


class Leg(NamedTuple):
    """One axis of a phase. The r-th row and t-th tap read `origin + r * step + t * reach`."""

    rows: range  # the output coordinates that are computed
    taps: range  # the kernel coordinates that they use
    size: int  # of the input
    origin: int
    step: int
    reach: int


class Phase(NamedTuple):
    """A regular grid of outputs that all use the same taps."""

    legs: tuple[Leg, ...]
    padding_mode: str = "zeros"

    @property
    def rows(self) -> int:
        return math.prod(len(leg.rows) for leg in self.legs)

    @property
    def taps(self) -> int:
        return math.prod(len(leg.taps) for leg in self.legs)

    @property
    def kernel_coordinates(self) -> tuple[range, ...]:
        return tuple(leg.taps for leg in self.legs)

    @property
    def slices(self) -> tuple[slice, ...]:
        """Selects this phase's rows from the output's spatial axes."""
        return tuple(slice(leg.rows.start, None, leg.rows.step) for leg in self.legs)


class Geometry(NamedTuple):
    axes: tuple[Axis, ...]
    groups: int = 1
    transposed: bool = False
    padding_mode: str = "zeros"

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(axis.input for axis in self.axes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return tuple(axis.output for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)

    @property
    def most_phases(self) -> int:
        """At least the number of `phases`. As there, later axes do not split one without taps."""
        count = 1
        for axis in reversed(self.axes if self.transposed else ()):
            phases = min(axis.stride, axis.output)
            period = axis.stride // math.gcd(axis.stride, axis.dilation)
            with_taps = min(phases, period, axis.kernel)
            count = with_taps * count + phases - with_taps
        return count

    @property
    def untransposed_axes(self) -> tuple[Axis, ...]:
        """With the side that the windows slide over as `input`."""
        return tuple(axis.swapped() for axis in self.axes) if self.transposed else self.axes

    def adjoint(self) -> Geometry:
        """The convolution that takes the output's gradient to the input's, with the same weight."""
        assert self.padding_mode == "zeros"
        axes = tuple(axis.swapped() for axis in self.axes)
        return Geometry(axes, self.groups, not self.transposed)

    def padded(self) -> Geometry:
        """The same convolution on an input that already holds its padding."""
        axes = tuple(
            axis._replace(input=axis.before + axis.input + max(axis.after, 0), before=0)
            for axis in self.axes
        )
        return Geometry(axes, self.groups)

    def phases(self) -> tuple[Phase, ...]:
        """Phases that cover each output once.

        A convolution has one. A transposed one has a phase for each offset within its stride, with
        only the taps that meet an input there, so nothing is spent on inserted zeros.
        """
        if not self.transposed:
            return (Phase(tuple(map(_whole, self.axes)), self.padding_mode),)
        return tuple(map(Phase, _combined_phases(self.axes)))


def _whole(axis: Axis) -> Leg:
    rows, taps = range(axis.output), range(axis.kernel)
    return Leg(rows, taps, axis.input, -axis.before, axis.stride, axis.dilation)


def _combined_phases(axes: tuple[Axis, ...]) -> list[tuple[Leg, ...]]:
    """A phase without taps has none whatever the later axes do, so there they are not split."""
    if not axes:
        return [()]
    split = _combined_phases(axes[1:])
    whole = tuple(
        Leg(range(a.output), range(a.kernel, a.kernel), a.input, 0, 1, 1) for a in axes[1:]
    )
    return [(leg, *rest) for leg in _phases(axes[0]) for rest in (split if leg.taps else [whole])]


def _phases(axis: Axis) -> list[Leg]:
    common = math.gcd(axis.stride, axis.dilation)
    period = axis.stride // common
    first_tap = {
        (tap * axis.dilation - axis.before) % axis.stride: tap
        for tap in range(min(period, axis.kernel))
    }
    legs = []
    for phase in range(min(axis.stride, axis.output)):
        tap = first_tap.get(phase, axis.kernel)
        rows, taps = range(phase, axis.output, axis.stride), range(tap, axis.kernel, period)
        origin = (phase + axis.before - tap * axis.dilation) // axis.stride
        legs.append(Leg(rows, taps, axis.input, origin, 1, -axis.dilation // common))
    return legs
