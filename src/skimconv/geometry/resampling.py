"""Which inputs each output of an interpolation or a padding takes, axis by axis."""

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from skimconv.geometry.pooling import AdaptiveAxis, Integers, SlidingAxis
from skimconv.geometry.windows import Ranges, of_interpolation

Method: TypeAlias = Literal["nearest", "nearest-exact", "linear", "cubic"]

_REACH = {"nearest": 0, "nearest-exact": 0, "linear": 1, "cubic": 2}
_CUBIC = -0.75  # PyTorch's parameter of Keys's kernel


class Taps(NamedTuple):
    """Each output takes the first `counts` entries of its row."""

    counts: Integers
    sources: Integers  # [outputs, most]
    weights: NDArray[np.float64]  # likewise


def single_taps(sources: Integers, exists: Any = True) -> Taps:
    counts = np.ones_like(sources) * exists
    return Taps(counts, (sources * counts)[:, None], np.ones((len(sources), 1)))


def pooling_taps(axis: SlidingAxis | AdaptiveAxis) -> Taps:
    """The weights are what an average divides by."""
    first, counts, step = axis.windows()
    sources = first[:, None] + step * np.arange(max(int(counts.max()), 1))
    return Taps(
        counts, sources, np.broadcast_to(axis.divisors()[:, None], sources.shape).astype(np.float64)
    )


def padding_taps(inputs: int, outputs: int, before: int, mode: str) -> Taps:
    at, last = np.arange(outputs) - before, inputs - 1
    if mode == "reflect":
        return single_taps(last - np.abs(last - np.abs(at)))
    if mode == "zeros":
        return single_taps(at, (at >= 0) & (at <= last))
    return single_taps(at % inputs if mode == "circular" else at.clip(0, last))


class InterpolatedAxis(NamedTuple):
    input: int
    output: int
    method: Method
    aligns_corners: bool
    factor: float | None  # if the user gave one, and not a size

    def _sources(self, step: float, real: Any) -> Any:
        """Where each output lies among the inputs, in the arithmetic of the type `real`."""
        at, half = np.arange(self.output, dtype=real), real(0.5)
        if self.aligns_corners:
            found = at * (real(self.input - 1) / real(max(self.output - 1, 1)))
        elif self.method == "nearest":
            found = at * real(step)
        else:
            found = (at + half) * real(step) - (half if _REACH[self.method] else 0)
        return found

    @property
    def _steps(self) -> list[float]:
        """Some of PyTorch's kernels go by the factor, and some by the sizes."""
        return [self.input / self.output, *([1 / self.factor] if self.factor else [])]

    def ranges(self) -> Ranges:
        reach = _REACH[self.method]
        found = [of_interpolation(self.input, self._sources(s, float), reach) for s in self._steps]
        first, last = found[0], found[-1]
        return Ranges(
            self.input, np.minimum(first.low, last.low), np.maximum(first.high, last.high)
        )

    def taps(self, real: Any) -> Taps | None:
        """None where PyTorch's own kernels disagree."""
        (by_sizes, step), reach, last = (self._steps * 2)[:2], _REACH[self.method], self.input - 1
        if step != by_sizes and self.output in (self.input, 2 * self.input):
            return None
        sources = self._sources(step, real)
        if not reach:
            wide, narrow = (self._sources(step, each) for each in (np.float64, np.float32))
            taken = narrow.astype(np.int64)
            agrees = (wide.astype(np.float32).astype(np.int64) == taken).all()
            return single_taps(taken.clip(0, last)) if agrees else None
        if self.output == self.input:
            return single_taps(np.arange(self.output))
        sources = sources.clip(0) if reach == 1 else sources
        low = np.minimum(np.floor(sources), last)
        around = np.arange(1 - reach, reach + 1)
        distance = np.abs((sources - low).clip(0, 1).astype(np.float64)[:, None] - around)
        weights = 1 - distance if reach == 1 else _cubic(distance)
        taken = (low.astype(np.int64)[:, None] + around).clip(0, last)
        return Taps(np.full(self.output, 2 * reach), taken, weights)


def _cubic(d: NDArray[np.float64]) -> NDArray[np.float64]:
    near = ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1
    return np.where(d <= 1, near, _CUBIC * (((d - 5) * d + 8) * d - 4))
