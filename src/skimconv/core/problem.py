"""What is to be computed, without the data: all that an algorithm may decide by.

A problem is valid, immutable and hashable. Each kind names the inputs that its plans take.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from skimconv.core import memory
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.cache import lazy
from skimconv.core.layout import TensorSpec, dense_spec
from skimconv.core.operations import Operation
from skimconv.core.quantization import Requantization
from skimconv.core.strips import Strips
from skimconv.geometry import Geometry, Pooling

if TYPE_CHECKING:
    from skimconv.operands.pattern import Pattern

I = TypeVar("I")  # noqa: E741
R = TypeVar("R")


class Problem(Generic[I, R]):
    """Its plans take inputs `I`, the first of which is a tensor, and give `R`."""

    @property
    def is_empty(self) -> bool:
        """Whether an operand has no elements. No kernel is asked about such a problem."""
        return False

    @property
    def kind(self) -> Hashable:
        """Problems of one kind share their timings."""
        return self

    def layer(self, inputs: I) -> Hashable:
        """Tells apart the callers of one plan, whose masks resemble their own earlier ones."""
        return None


class Mode(enum.Enum):
    """Who asks for a convolution. In all three wrappers the weights never change."""

    CALL = enum.auto()
    WHOLE = enum.auto()
    MASKED = enum.auto()  # the input is stale, or NaN, outside the windows of the region
    STREAM = enum.auto()  # results outlive the input, so an outlier must stay in its windows


# In a stream, an input up to about this many times the size of an output's own may be mixed in.
MOST_CONTRAST = 64


class ConvInputs(NamedTuple):
    x: Tensor
    weight: Tensor  # with a pattern, its values
    bias: Tensor | None = None  # contiguous
    pattern: Pattern | None = None
    residual: Tensor | None = None  # with the strides of the result
    packed: dict[Hashable, Tensor] | None = None  # what plans derive from weights that never change
    scales: Tensor | None = None  # of a weight of integers


@dataclass(frozen=True)
class Conv(Problem[ConvInputs, Tensor]):
    """out = activation(conv(x, weight) + bias + residual), transposed if the geometry is."""

    x: TensorSpec
    weight: TensorSpec  # for a pruned one, that of its contiguous dense form
    out: TensorSpec
    geometry: Geometry
    nonzeros: int | None = None  # of a pruned weight, by `rounded_count`
    is_into: bool = False  # whether the caller gives `out`
    activation: Activation = IDENTITY
    has_residual: bool = False
    mode: Mode = Mode.CALL
    exact: bool = False  # nothing may round more than a direct sum does

    @property
    def is_empty(self) -> bool:
        return 0 in self.x.shape or 0 in self.weight.shape

    @property
    def is_depthwise(self) -> bool:
        return self.geometry.groups == self.x.shape[1] > 1

    @property
    def has_fixed_weights(self) -> bool:
        """Plans may then keep what they derive from them in the inputs' `packed`."""
        return self.mode is not Mode.CALL

    @property
    def is_zero_padded(self) -> bool:
        return self.geometry.padding_mode == "zeros"

    @lazy
    def positions(self) -> int:
        """At which the whole weight is used once."""
        return math.prod((self.x if self.geometry.transposed else self.out).mask_shape)

    @lazy
    def products(self) -> int:
        """The multiply-adds of the dense convolution, those with padding included."""
        return self.positions * self.weight.elements

    @lazy
    def adapted(self) -> dict[object, tuple[Conv, float] | None]:
        """What adapters have made of it."""
        return {}

    @lazy
    def kind(self) -> Hashable:
        """Sizes within a factor of two count as one, so that varying inputs are seldom timed."""
        windows = tuple(axis[2:5] for axis in self.geometry.axes)
        sizes = self.positions.bit_length(), self.nonzeros and self.nonzeros.bit_length()
        layer = self.geometry[1:], self.weight.shape, self.x.dtype, self.x.is_planar
        return windows, sizes, layer, self.is_into, self.mode, self.exact, self.has_residual

    def layer(self, inputs: ConvInputs) -> Hashable:
        return inputs.weight.data_ptr() if inputs.packed is None else id(inputs.packed)

    def fresh(self, like: Tensor, is_cleared: bool) -> Tensor:
        """Memory for the result, where the caller gives none."""
        allocate = memory.zeros if is_cleared else memory.empty
        return allocate(like, self.out.shape, self.is_channels_last)

    @lazy
    def is_channels_last(self) -> bool:
        return self.out.is_channels_last


@dataclass(frozen=True)
class QuantizedConv(Problem[ConvInputs, Tensor]):
    """Of uint8 with int8 weights, summed exactly. The bias is float32."""

    conv: Conv
    steps: Requantization


@dataclass(frozen=True)
class StripConv(Problem[ConvInputs, Tensor]):
    """Of tensors that only mark where strips start. Its `nonzeros` count words."""

    conv: Conv
    steps: Requantization | None
    x: Strips
    out: Strips  # and of a residual, which has its dtype too


@dataclass(frozen=True)
class Restriping(Problem[Sequence[Tensor], Tensor]):
    map: TensorSpec
    strips: Strips
    is_into: bool  # the strips


def rounded_count(count: int) -> int:
    """To five bits, so that a new pattern seldom makes a new problem."""
    dropped = max(count.bit_length() - 5, 0)
    return (count + (1 << dropped >> 1)) >> dropped << dropped


class GradientInputs(NamedTuple):
    grad: Tensor
    x: Tensor
    weight: Tensor
    pattern: Pattern | None = None


# Of x, the weight and the bias, in any layout; `None` for each that is not wanted.
Gradients: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None]


@dataclass(frozen=True)
class ConvGradients(Problem[GradientInputs, Gradients]):
    """A region is of the convolution's output, and `grad` counts as 0 outside it."""

    conv: Conv  # whose `out` is the spec of `grad`
    wanted: tuple[bool, ...]

    @property
    def is_empty(self) -> bool:
        return self.conv.is_empty

    @property
    def kind(self) -> Hashable:
        return self.conv.kind, self.wanted

    def layer(self, inputs: GradientInputs) -> Hashable:
        return inputs.weight.data_ptr()

    def adjoint(self, grad: TensorSpec) -> Conv:
        """The convolution of `grad` that gives the gradient of x, in its layout."""
        x = self.conv.x
        out = dense_spec(x.shape, x.is_channels_last, x.dtype)
        return replace(self.conv, x=grad, out=out, geometry=self.conv.geometry.adjoint())


Pooled: TypeAlias = tuple[Tensor, Tensor | None]  # a map, and the indices of its maxima


@dataclass(frozen=True)
class Pool(Problem[Pooled, Pooled]):
    """A window that lies wholly in the padding gives -inf and the index -1, or an average of 0."""

    planes: tuple[int, ...]  # batch and channels
    dtype: torch.dtype
    pooling: Pooling
    channels_last: bool  # of the result; inputs may have any strides
    average: bool
    training: bool = False  # a gradient will follow, so a maximum gives its indices too
    backward: bool = False  # this is that gradient

    @property
    def is_empty(self) -> bool:
        return 0 in self.planes

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result."""
        pooling = self.pooling
        return (*self.planes, *(pooling.input_shape if self.backward else pooling.output_shape))

    @property
    def gives_indices(self) -> bool:
        return self.training and not (self.average or self.backward)

    @property
    def kind(self) -> Hashable:
        sizes = (*self.planes, *self.pooling.input_shape, *self.pooling.output_shape)
        windows = tuple(axis[2:5] for axis in self.pooling.axes)  # an adaptive axis has none
        options = self.dtype, self.channels_last, self.average, self.training, self.backward
        return windows, tuple(map(int.bit_length, sizes)), options

    def fresh(self, like: Tensor) -> Pooled:
        y = memory.empty(like, self.shape, self.channels_last)
        if not self.gives_indices:
            return y, None
        return y, memory.empty(like, self.shape, self.channels_last, torch.int64)


@dataclass(frozen=True)
class Apply(Problem[Sequence[Tensor], Tensor]):
    """out = operation(*inputs), between a model's convolutions. `out` overlaps no input."""

    operation: Operation
    inputs: tuple[TensorSpec, ...]
    out: TensorSpec

    @property
    def elements(self) -> int:
        """That are read or written."""
        return self.out.elements + sum(each.elements for each in self.inputs)


@dataclass(frozen=True)
class Fused(Problem[Sequence[Any], Tensor]):
    """Problems of which each gives the first input of the next, and that nothing else reads.

    Its plans take the inputs of each part; a later part's first is None. A region is given only
    where all later parts are pointwise, so it is that of every part.
    """

    parts: tuple[Conv | Apply, ...]

    @property
    def out(self) -> TensorSpec:
        return self.parts[-1].out


class Move(enum.Enum):
    GATHER = enum.auto()
    SCATTER = enum.auto()
    ADD = enum.auto()


class BlockInputs(NamedTuple):
    source: Tensor
    corners: Tensor  # int64 [blocks, 1 + rank]: each box's sample and first cell


@dataclass(frozen=True)
class BlockCopy(Problem[BlockInputs, Tensor]):
    """Boxes of a map into a fresh stack, or a stack into the map `out`, block after block.

    Boxes may pass the map's edges, and one whose sample does not exist lies wholly outside. An
    added stack may be of a narrower dtype.
    """

    map: TensorSpec
    block: TensorSpec  # a stack of one
    move: Move

    def operands(self, inputs: BlockInputs, out: Tensor | None) -> tuple[Tensor, Tensor]:
        """The map and the stack."""
        if out is not None:
            return out, inputs.source
        shape = len(inputs.corners), *self.block.shape[1:]
        return inputs.source, memory.empty(inputs.source, shape, self.map.is_channels_last)
