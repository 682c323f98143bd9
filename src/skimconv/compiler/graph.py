"""A captured model: a list of nodes, each of which knows how regions pass through it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.checks import FLOAT_DTYPES
from skimconv.core.layout import TensorSpec, dense_spec
from skimconv.geometry import Geometry, Pooling
from skimconv.geometry.windows import Windows, of_convolution


@dataclass(eq=False)
class Value:
    """A node's result. One that is no tensor, a tuple say, has no shape and no dtype."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    device: torch.device | None = None

    @classmethod
    def like(cls, example: object) -> Value:
        if isinstance(example, Tensor):
            return cls(tuple(example.shape), example.dtype, example.device)
        return cls()

    @property
    def is_map(self) -> bool:
        """Whether it can be read as [N, C, *spatial], and so have regions."""
        return len(self.shape) >= 3 and 0 not in self.shape

    @property
    def suits_kernels(self) -> bool:
        return self.is_map and self.dtype in FLOAT_DTYPES

    def spec(self, channels_last: bool) -> TensorSpec:
        assert self.dtype is not None
        return dense_spec(self.shape, channels_last, self.dtype)

    @property
    def mask_shape(self) -> tuple[int, ...]:
        return (self.shape[0], 1, *self.shape[2:])


@dataclass(eq=False, kw_only=True)
class Node:
    """Only the first input is read through `windows`; the others are read pixel for pixel."""

    inputs: list[Value]
    output: Value
    name: str = ""  # of the user's layer
    origins: list[tuple[str, str]] = field(default_factory=list)  # traced nodes: name, operation

    @property
    def is_global(self) -> bool:
        """Whether any output may depend on any input."""
        return False

    @property
    def windows(self) -> Windows | None:
        return None


@dataclass(eq=False, kw_only=True)
class Fusable(Node):
    """Ends with the sum of a residual, which is the second input if any, and an activation."""

    activation: Activation = IDENTITY

    @property
    def has_residual(self) -> bool:
        return len(self.inputs) > 1


@dataclass(eq=False, kw_only=True)
class Conv(Fusable):
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    nonzeros: int  # of the weight, before any scale was folded in

    @property
    def windows(self) -> Windows:
        return of_convolution(self.geometry)


@dataclass(eq=False, kw_only=True)
class Affine(Fusable):
    """A scale and a shift for each channel. `slopes` are those of a PReLU at the end."""

    scaling: tuple[Tensor, Tensor] | None = None
    slopes: Tensor | None = None


@dataclass(eq=False, kw_only=True)
class Call(Node):
    """Any function of the inputs. Nothing is known of it, unless a subclass says more."""

    function: Callable[..., Any]
    is_random: bool = False

    @property
    def is_global(self) -> bool:
        return type(self) is Call


@dataclass(eq=False, kw_only=True)
class PerPixel(Call):
    """Gives the same result on any selection of pixels, passed as [pixels, C, 1, ...]."""


@dataclass(eq=False, kw_only=True)
class Resample(Call):
    axes: Windows

    @property
    def windows(self) -> Windows:
        return self.axes


@dataclass(eq=False, kw_only=True)
class Pool(Node):
    pooling: Pooling
    average: bool

    @property
    def windows(self) -> Windows:
        return self.pooling.axes


@dataclass(eq=False, kw_only=True)
class Pad(Resample):
    before: list[int]
    mode: str | None  # as a convolution's `padding_mode`, if one can do the same


@dataclass(eq=False, kw_only=True)
class Hold(Node):
    """Passes a pixel on only when it has moved by more than `threshold`."""

    threshold: float


@dataclass
class Graph:
    inputs: list[Value]
    nodes: list[Node]  # each after those that it reads
    outputs: list[Value]

    def uses(self) -> Counter[Value]:
        return Counter([*self.outputs, *(value for node in self.nodes for value in node.inputs)])

    def without_unused(self) -> Graph:
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.output in needed:
                needed.update(node.inputs)
                kept.append(node)
        return Graph(self.inputs, kept[::-1], self.outputs)
