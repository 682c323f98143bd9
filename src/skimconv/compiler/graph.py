"""A captured model as plain data: values, and the nodes that compute them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.cache import lazy
from skimconv.core.checks import FLOAT_DTYPES
from skimconv.core.layout import TensorSpec, dense_spec, spec_of
from skimconv.core.operations import Dequantize, Hold, Operation, Quantize, Restripe
from skimconv.core.quantization import IntegerWeight, Requantization, Steps
from skimconv.core.strips import Strips, as_words
from skimconv.geometry import Geometry
from skimconv.operands.pruned import PrunedWeight

T = TypeVar("T")


@dataclass(eq=False)
class Value:
    """An input, a constant or a node's result. One that is no tensor has no shape and no dtype."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    constant: Tensor | None = None
    steps: Steps | None = None  # of bytes that the CPU's kernels keep between quantized layers
    strips: Strips | None = None  # if it lies so, whatever the strides of its buffer

    @classmethod
    def like(cls, example: object) -> Value:
        if isinstance(example, Tensor):
            return cls(tuple(example.shape), example.dtype, example.device)
        return cls()

    @classmethod
    def holding(cls, constant: Tensor) -> Value:
        return cls(tuple(constant.shape), constant.dtype, constant.device, constant)

    @property
    def is_map(self) -> bool:
        """Whether it can be read as [N, C, *spatial], and so have regions."""
        return len(self.shape) >= 3 and 0 not in self.shape

    @property
    def is_float(self) -> bool:
        """With some elements, of a dtype that kernels have."""
        return self.dtype in FLOAT_DTYPES and 0 not in self.shape

    @property
    def is_loadable(self) -> bool:
        return self.is_float or self.steps is not None

    @property
    def suits_kernels(self) -> bool:
        return self.is_map and self.is_loadable

    @property
    def is_on_cpu(self) -> bool:
        return self.device is not None and self.device.type == "cpu"

    @lazy
    def stand_in(self) -> Tensor:
        """Empty, with its dtype and device."""
        return torch.empty(0, dtype=self.dtype, device=self.device)

    def spec(self, channels_last: bool) -> TensorSpec:
        assert self.dtype is not None
        if self.constant is not None:
            return spec_of(self.constant)
        return dense_spec(self.shape, channels_last and self.is_map, self.dtype)

    @property
    def mask_shape(self) -> tuple[int, ...]:
        return (self.shape[0], 1, *self.shape[2:])


@dataclass(eq=False)
class Weights:
    """Of a convolution, which graphs for all sizes share."""

    weight: Tensor | PrunedWeight | IntegerWeight
    bias: Tensor | None
    nonzeros: int  # before any scale was folded in

    @lazy
    def dense(self) -> Tensor:
        return self.weight if isinstance(self.weight, Tensor) else self.weight.to_dense()

    @lazy
    def pruned(self) -> PrunedWeight:
        weight = self.weight
        return weight if isinstance(weight, PrunedWeight) else PrunedWeight.from_dense(self.dense)

    @lazy
    def nonzero_runs(self) -> int:
        """Of four input channels, if they are integers."""
        assert isinstance(self.weight, IntegerWeight)
        return int(as_words(self.weight.integers).count_nonzero())

    @lazy
    def _packed(self) -> dict[tuple[bool, int], dict[Hashable, Tensor]]:
        return {}

    def packed(self, geometry: Geometry) -> dict[Hashable, Tensor]:
        """What plans derive from them. Layers that share them may read their channels otherwise."""
        return self._packed.setdefault((geometry.transposed, geometry.groups), {})


@dataclass(frozen=True)
class Convolution:
    """A second input is a residual, which is added before the activation."""

    weights: Weights
    geometry: Geometry
    activation: Activation = IDENTITY
    steps: Requantization | None = None  # if it reads bytes


@dataclass(frozen=True)
class InTurn:
    """Each part gives the next one's first input. The node's inputs are all their others."""

    parts: tuple[Node, ...]


@dataclass(frozen=True)
class Rearrange:
    """The input's axis for each of the result's, or None for a new one.

    Axes of size 1 may be left out, and are repeated to fill the result.
    """

    axes: tuple[int | None, ...]


@dataclass(frozen=True)
class Slice:
    dim: int
    start: int
    step: int = 1


@dataclass(frozen=True)
class Reshape:
    pass


View: TypeAlias = Rearrange | Slice | Reshape


@dataclass(eq=False)
class Node:
    operation: Operation | Convolution | InTurn | Hold | View | Quantize | Dequantize | Restripe
    inputs: list[Value]
    output: Value
    name: str = ""  # of the user's layer
    origins: list[tuple[str, str]] = field(default_factory=list)  # traced nodes: name, operation

    @property
    def parts(self) -> tuple[Node, ...]:
        return self.operation.parts if isinstance(self.operation, InTurn) else (self,)

    @property
    def is_convolution(self) -> bool:
        """Or ends in one."""
        return isinstance(self.operation, (Convolution, InTurn))

    @property
    def has_residual(self) -> bool:
        """As its last input, which must have the strides of its result."""
        return self.is_convolution and len(self.parts[-1].inputs) > 1

    def by_part(self, inputs: Sequence[T], between: Callable[[Value], T]) -> list[list[T]]:
        """From an entry for each of its inputs, those of each part."""
        remaining, (first, *others) = iter(inputs), self.parts
        found = [[next(remaining) for _ in first.inputs]]
        return found + [
            [between(n.inputs[0]), *(next(remaining) for _ in n.inputs[1:])] for n in others
        ]


@dataclass
class Graph:
    inputs: list[Value]
    nodes: list[Node]  # each after those that it reads
    outputs: list[Value]
    derivations: list[object] = field(default_factory=list)  # of its constants, for a `Store`

    @property
    def batch(self) -> int:
        """The first size of its first input, or 0."""
        return self.inputs[0].shape[0] if self.inputs and self.inputs[0].shape else 0

    def uses(self) -> Counter[Value]:
        """How many nodes read each value, and how often it is an output."""
        return Counter([*self.outputs, *(value for node in self.nodes for value in {*node.inputs})])

    def with_nodes(self, nodes: list[Node]) -> Graph:
        """Those of them that the outputs need."""
        needed, kept = set(self.outputs), []
        for node in reversed(nodes):
            if node.output in needed:
                needed.update(node.inputs)
                kept.append(node)
        return replace(self, nodes=kept[::-1])

    def convolutions(self) -> list[tuple[Node, Convolution]]:
        return [(n, n.operation) for n in self.nodes if isinstance(n.operation, Convolution)]


def viewed(node: Node, x: Tensor) -> Tensor:
    """The result of a view. A reshape copies where it must."""
    view, shape = node.operation, node.output.shape
    if isinstance(view, Slice):
        stop = view.start + (shape[view.dim] - 1) * view.step + 1
        return x[(*[slice(None)] * view.dim, slice(view.start, stop, view.step))]
    if isinstance(view, Rearrange):
        kept = [axis for axis in view.axes if axis is not None]
        x = x.permute([axis for axis in range(x.ndim) if axis not in kept] + kept)
        own = [1 if axis is None else node.inputs[0].shape[axis] for axis in view.axes]
        return (x if [*x.shape] == own else x.view(own)).expand(shape)
    return x.reshape(shape)
