"""Pooling windows. A window is a box, so each axis describes its own side of it."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]


class Spans(NamedTuple):
    """For each position, `count` positions on the other side, `step` apart from the `first`."""

    first: Integers
    count: Integers  # type: ignore[assignment]
    step: int


class SlidingAxis(NamedTuple):
    """Windows of one size at a stride. With `ceil_mode` the last may pass the padding's end."""

    input: int
    output: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    counts_padding: bool = True

    def _taps_between(self, low: int, high: int) -> Spans:
        start = np.arange(self.output, dtype=np.int64) * self.stride - self.before
        skipped = np.maximum(-((start - low) // self.dilation), 0)
        stop = np.minimum(-((start - high) // self.dilation), self.kernel)
        return Spans(start + skipped * self.dilation, np.maximum(stop - skipped, 0), self.dilation)

    def windows(self) -> Spans:
        """The inputs of each output."""
        return self._taps_between(0, self.input)

    def divisors(self) -> Integers:
        """What an average divides by along this axis, for each output."""
        before, after = (self.before, self.after) if self.counts_padding else (0, 0)
        return np.maximum(self._taps_between(-before, self.input + after).count, 1)

    def readers(self) -> Spans:
        """The outputs of each input."""
        common = math.gcd(self.stride, self.dilation)
        step = self.dilation // common
        at = np.arange(self.input, dtype=np.int64) + self.before
        low = np.maximum(-(((self.kernel - 1) * self.dilation - at) // self.stride), 0)
        high = np.minimum(at // self.stride, self.output - 1)
        # Readers solve o * stride = at (mod dilation), so they are `step` apart.
        first = low + (at // common % step * pow(self.stride // common, -1, step) - low) % step
        count = np.where(at % common == 0, np.maximum((high - first) // step + 1, 0), 0)
        return Spans(first, count, step)


class AdaptiveAxis(NamedTuple):
    """`output` windows that cover the input evenly."""

    input: int
    output: int

    def windows(self) -> Spans:
        edges = np.arange(self.output + 1, dtype=np.int64) * self.input
        first = edges[:-1] // self.output
        return Spans(first, -(-edges[1:] // self.output) - first, 1)

    def divisors(self) -> Integers:
        return self.windows().count

    def readers(self) -> Spans:
        return AdaptiveAxis(self.output, self.input).windows()


class Pooling(NamedTuple):
    axes: tuple[SlidingAxis | AdaptiveAxis, ...]
    divisor: int | None = None  # replaces the product of the axes' divisors

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(axis.input for axis in self.axes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return tuple(axis.output for axis in self.axes)
