"""Which inputs each output of a layer reads, and the reverse, axis by axis.

Spans may name more positions than are read, which costs time, but never fewer.
"""

from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from skimconv.geometry import Axis, Geometry, SlidingAxis, Spans
from skimconv.geometry.pooling import Integers


class AxisWindows(Protocol):
    def windows(self) -> Spans:
        """The inputs of each output."""

    def readers(self) -> Spans:
        """The outputs of each input."""


Windows: TypeAlias = tuple[AxisWindows, ...]


class Ranges(NamedTuple):
    """Each output reads the inputs from its `low` to its `high`, as far as they exist."""

    input: int
    low: Integers
    high: Integers

    def windows(self) -> Spans:
        return _between(np.maximum(self.low, 0), np.minimum(self.high, self.input - 1))

    def readers(self) -> Spans:
        at = np.arange(self.input)
        first = np.searchsorted(np.maximum.accumulate(self.high), at)
        stop = np.searchsorted(np.minimum.accumulate(self.low[::-1])[::-1], at, side="right")
        return _between(first, stop - 1)


class _Circular(NamedTuple):
    """As `Ranges` on a ring, so that a span may go on from an axis's end to its start."""

    input: int
    low: Integers
    high: Integers

    def windows(self) -> Spans:
        return _on_ring(self.low, self.high, self.input)

    def readers(self) -> Spans:
        size, outputs = self.input, len(self.low)
        # Three copies of the input: the first outputs read the one before, the last the one after.
        found = Ranges(3 * size, self.low + size, self.high + size).readers()
        first = found.first.reshape(3, size) + np.array([[outputs], [0], [-outputs]])
        count = found.count.reshape(3, size)
        low = np.where(count > 0, first, 2 * outputs).min(0)
        return _on_ring(low, np.where(count > 0, first + count - 1, -outputs).max(0), outputs)


class _Reversed(NamedTuple):
    axis: AxisWindows

    def windows(self) -> Spans:
        return self.axis.readers()

    def readers(self) -> Spans:
        return self.axis.windows()


def _between(first: Integers, last: Integers) -> Spans:
    return Spans(first, np.maximum(last - first + 1, 0), 1)


def _on_ring(first: Integers, last: Integers, size: int) -> Spans:
    return Spans(first % size, np.clip(last - first + 1, 0, size), 1)


def of_convolution(geometry: Geometry) -> Windows:
    if geometry.transposed:
        return tuple(_Reversed(of_axis(axis.swapped(), "zeros")) for axis in geometry.axes)
    return tuple(of_axis(axis, geometry.padding_mode) for axis in geometry.axes)


def are_read(geometry: Geometry) -> list[np.ndarray]:
    """Along each axis, the inputs that some output reads. A stride or a crop passes over others."""
    return [axis.readers().count > 0 for axis in of_convolution(geometry)]


def of_axis(axis: Axis, padding_mode: str) -> AxisWindows:
    if padding_mode == "zeros":
        return SlidingAxis(*axis, after=axis.after)
    last, low = axis.input - 1, np.arange(axis.output) * axis.stride - axis.before
    high = low + axis.window - 1
    if padding_mode == "reflect":
        return Ranges(axis.input, np.minimum(low, 2 * last - high), np.maximum(high, -low))
    if padding_mode == "circular":
        return _Circular(axis.input, low, high)
    return Ranges(axis.input, np.minimum(low, last), np.maximum(high, 0))


def of_interpolation(inputs: int, sources: np.ndarray, reach: int) -> Ranges:
    """Outputs read `reach` inputs on each side of the real-valued `sources`; with 0, the floor."""
    slack = 1e-6 * (1 + np.abs(sources))  # PyTorch computes the sources in float32
    low = np.floor(sources - slack).astype(np.int64) - max(reach - 1, 0)
    high = np.floor(np.maximum(sources, 0) + slack).astype(np.int64) + reach
    return Ranges(inputs, np.minimum(low, inputs - 1), high)
