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

    @classmethod
    def identity(cls, size: int) -> Spans:
        return cls(np.arange(size), np.ones(size, np.int64), 1)

    @classmethod
    def tiles(cls, size: int, width: int) -> Spans:
        starts = np.arange(0, size, width)
        return cls(starts, np.minimum(size - starts, width), 1)

    def is_identity(self, sources: int) -> bool:
        return np.array_equal(self.first, np.arange(sources)) and bool((self.count == 1).all())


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

    @property
    def overlap(self) -> int:
        """How far a window reaches past the start of the next."""
        return max((self.kernel - 1) * self.dilation + 1 - self.stride, 0)

    def _reach(self, outputs: range) -> tuple[int, int]:
        """Where the first of these windows starts and the last one stops, padding included."""
        start, last = (each * self.stride - self.before for each in (outputs[0], outputs[-1]))
        return start, last + (self.kernel - 1) * self.dilation + 1

    def inputs_of(self, outputs: range) -> range:
        """No other inputs lie in the windows of these outputs."""
        start, stop = self._reach(outputs)
        return range(max(start, 0), min(stop, self.input))

    def outputs_of(self, inputs: range) -> range:
        """No other outputs have these inputs in their windows."""
        start = -(((self.kernel - 1) * self.dilation - self.before - inputs.start) // self.stride)
        return range(max(start, 0), min((inputs[-1] + self.before) // self.stride + 1, self.output))

    def piece(self, outputs: range) -> SlidingAxis:
        """These outputs alone, on their `inputs_of`."""
        (start, stop), inputs = self._reach(outputs), self.inputs_of(outputs)
        before, after = inputs.start - start, min(stop - inputs.stop, self.after)
        return self._replace(input=len(inputs), output=len(outputs), before=before, after=after)


class AdaptiveAxis(NamedTuple):
    """`output` windows that cover the input evenly."""

    input: int
    output: int

    def windows(self) -> Spans:
        return _even_spans(self, range(self.output), range(self.input))

    def divisors(self) -> Integers:
        return self.windows().count

    def readers(self) -> Spans:
        return self.swapped().windows()

    def swapped(self) -> AdaptiveAxis:
        return AdaptiveAxis(self.output, self.input)

    @property
    def overlap(self) -> int:
        return int(self.input % self.output > 0)

    def inputs_of(self, outputs: range) -> range:
        start, stop = outputs.start * self.input, outputs.stop * self.input
        return range(start // self.output, -(-stop // self.output))

    def outputs_of(self, inputs: range) -> range:
        return self.swapped().inputs_of(inputs)

    def piece(self, outputs: range) -> AdaptivePiece:
        return AdaptivePiece(self, self.inputs_of(outputs), outputs)


class AdaptivePiece(NamedTuple):
    """Some outputs of an adaptive axis, and the inputs in their windows."""

    whole: AdaptiveAxis
    inputs: range
    outputs: range

    @property
    def input(self) -> int:
        return len(self.inputs)

    @property
    def output(self) -> int:
        return len(self.outputs)

    def windows(self) -> Spans:
        return _even_spans(self.whole, self.outputs, self.inputs)

    def divisors(self) -> Integers:
        return self.windows().count

    def readers(self) -> Spans:
        return _even_spans(self.whole.swapped(), self.inputs, self.outputs)


def _even_spans(axis: AdaptiveAxis, outputs: range, inputs: range) -> Spans:
    """The windows of some outputs, as far as they lie in `inputs`, and counted from its start."""
    edges = np.arange(outputs.start, outputs.stop + 1, dtype=np.int64) * axis.input
    first = np.maximum(edges[:-1] // axis.output, inputs.start)
    stop = np.minimum(-(-edges[1:] // axis.output), inputs.stop)
    return Spans(first - inputs.start, stop - first, 1)


class Pooling(NamedTuple):
    axes: tuple[SlidingAxis | AdaptiveAxis, ...]
    divisor: int | None = None  # replaces the product of the axes' divisors

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(axis.input for axis in self.axes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return tuple(axis.output for axis in self.axes)

    @property
    def longest_axis(self) -> int:
        """Of the input and the output."""
        longest = 0
        for axis in self.axes:
            if axis.input > longest or axis.output > longest:  # `max` alone slows a warm call
                longest = max(axis.input, axis.output)
        return longest
