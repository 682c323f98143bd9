"""What lies between a model's convolutions, as plain data without sizes of batches or channels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

from skimconv.core.activation import Activation
from skimconv.core.quantization import Steps
from skimconv.geometry import Pooling
from skimconv.geometry.resampling import InterpolatedAxis


@dataclass(frozen=True)
class Formula:
    """A function of each element, whose inputs broadcast. Each step rounds by itself.

    A `step` is the number of an input, a dtype to round to, an activation, "affine" for
    `x * scale + shift`, "quantize" for `round(clamp(x, low, high)) + zero`, "dequantize" for
    `(x - zero) * scale`, or the name of a function of PyTorch's. Numbers are inputs too.
    """

    step: int | torch.dtype | Activation | str
    operands: tuple[Formula, ...] = ()

    @classmethod
    def of(cls, step: torch.dtype | Activation | str, *operands: Formula | int) -> Formula:
        return cls(step, tuple(cls(x) if isinstance(x, int) else x for x in operands))

    def given(self, inputs: Sequence[Formula]) -> Formula:
        if isinstance(self.step, int):
            return inputs[self.step]
        return Formula(self.step, tuple(each.given(inputs) for each in self.operands))

    def steps(self) -> Iterator[Formula]:
        """All that compute, each after its operands, as often as it is named."""
        for operand in self.operands:
            yield from operand.steps()
        if self.operands:
            yield self


COPY = Formula(0)


@dataclass(frozen=True)
class Quantize:
    """From float32 to uint8. It and `Dequantize` join a convolution, or become formulas."""

    steps: Steps
    divides: bool = False  # by the scale; otherwise it multiplies by its reciprocal


@dataclass(frozen=True)
class Dequantize:
    steps: Steps


@dataclass(frozen=True)
class Restripe:
    """A copy into strips, or out of them."""


@dataclass(frozen=True)
class Reduction:
    """The `dims` stay, with a size of 1. "norm" is the root of the sum of squares."""

    kind: Literal["sum", "mean", "amax", "amin", "norm"]
    dims: tuple[int, ...]


@dataclass(frozen=True)
class Normalisation:
    """Along one axis. The last two kinds also take a weight and a bias for each place on it."""

    kind: Literal["softmax", "log_softmax", "layer_norm", "rms_norm"]
    dim: int
    eps: float = 0.0


@dataclass(frozen=True)
class GroupScaling:
    """From a map, a weight and a bias: group norm's scales and then its shifts, [N, 2C, 1, ...]."""

    groups: int
    eps: float
    as_moments: bool = False  # instead, mean / deviation and then the deviations


@dataclass(frozen=True)
class Pooled:
    pooling: Pooling
    average: bool


@dataclass(frozen=True)
class Interpolation:
    axes: tuple[InterpolatedAxis, ...]


@dataclass(frozen=True)
class Padding:
    """`mode` is a convolution's, but "zeros" fills with the second input."""

    before: tuple[int, ...]  # may be negative
    mode: str


@dataclass(frozen=True)
class PixelShuffle:
    factor: int


@dataclass(frozen=True)
class Concatenation:
    dim: int


@dataclass(frozen=True)
class Hold:
    """Passes a pixel on only when its channels have moved by more than `threshold`.

    That is measured as their "largest" move, or as the "rms" of all; a "relative" one is that over
    the root mean square of the sample's whole map.
    """

    threshold: float
    measure: Literal["largest", "rms", "relative"] = "largest"
    zero: int = 0  # of a map of bytes


@dataclass(frozen=True)
class Slot:
    """Stands for an input among an operator's arguments."""

    number: int


@dataclass(frozen=True, eq=False)
class Operator:
    """Any of `torch.ops`, such as "aten.flip.default"; or "getitem"."""

    name: str
    positional: tuple[Any, ...]
    named: dict[str, Any]
    is_random: bool = False
    is_per_pixel: bool = False  # it may be given any selection of pixels, as [n, C, 1, ...]


Operation: TypeAlias = (
    Formula
    | Reduction
    | Normalisation
    | GroupScaling
    | Pooled
    | Interpolation
    | Padding
    | PixelShuffle
    | Concatenation
    | Operator
)


def is_per_pixel(operation: object) -> bool:
    """Whether no pixel of a map affects another."""
    match operation:
        case Reduction(dims=dims):
            return dims == (1,)
        case Normalisation(dim=dim) | Concatenation(dim=dim):
            return dim == 1
        case Operator():
            return operation.is_per_pixel
    return isinstance(operation, Formula)
