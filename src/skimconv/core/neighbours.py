"""Which sites each tap of a kernel connects, and the operations on sparse input that follow it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from skimconv.core.activation import IDENTITY, Activation
from skimconv.geometry import Geometry

if TYPE_CHECKING:
    from skimconv.operands.sites import Sites


class NeighbourMap(ABC):
    """The plan of sparse input: built from the sites, in a form that only its own backend reads.

    A tap connects a target to at most one source, and a source to at most one target. Features are
    [rows, channels], results are fresh, and a map holds no reference to its sites.
    """

    def __init__(
        self, source: Sites, target: Sites, geometry: Geometry, taps: Tensor | None
    ) -> None:
        """For the kernel's flat indices `taps`, or for all."""
        self.targets, self.taps = len(target), geometry.taps if taps is None else len(taps)

    @staticmethod
    def fits(entries: int) -> bool:
        """Whether a map of so many taps times sites is of a sensible size."""
        return True

    @staticmethod
    @abstractmethod
    def reached_keys(source: Sites, geometry: Geometry) -> Tensor:
        """The ascending keys of every output whose window holds a source site."""

    @property
    @abstractmethod
    def pair_count(self) -> int: ...

    @abstractmethod
    def conv(
        self, features: Tensor, weight: Tensor, bias: Tensor | None, groups: int, inputs_first: bool
    ) -> Tensor:
        """`weight` is [K, C / groups, taps], or [C, K / groups, taps] if `inputs_first`."""

    @abstractmethod
    def weight_gradient(self, grad: Tensor, features: Tensor, groups: int) -> Tensor:
        """[K, C / groups, taps]."""

    @abstractmethod
    def pruned_conv(
        self, features: Tensor, values: Tensor, entries: Tensor, outputs: int, bias: Tensor | None
    ) -> Tensor:
        """`entries` [3, nnz] has each value's output channel, input channel and tap."""

    @abstractmethod
    def pruned_gradient(self, grad: Tensor, features: Tensor, entries: Tensor) -> Tensor: ...

    @abstractmethod
    def sum_pool(self, features: Tensor) -> Tensor: ...

    @abstractmethod
    def max_pool(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The maxima and their source rows; 0 and -1 for a target without sources."""

    @abstractmethod
    def max_pool_gradient(self, grad: Tensor, winners: Tensor) -> Tensor:
        """On the map of the adjoint."""


class RowEpilogue(NamedTuple):
    """activation(batch_norm(sum) + residual). All its tensors are contiguous."""

    # [K], in the dtype of sums. Without the first two there is no norm.
    mean: Tensor | None = None
    variance: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0
    residual: Tensor | None = None  # like the result
    activation: Activation = IDENTITY


class FusingMap(NeighbourMap):
    """For models, whose weights stay and whose norms and activations join the convolution."""

    @abstractmethod
    def fused_conv(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        groups: int,
        inputs_first: bool,
        epilogue: RowEpilogue,
        packed: dict[Hashable, Tensor] | None,
    ) -> Tensor:
        """What it derives from the weight and the bias, it keeps in `packed`."""

    def conv(
        self, features: Tensor, weight: Tensor, bias: Tensor | None, groups: int, inputs_first: bool
    ) -> Tensor:
        return self.fused_conv(features, weight, bias, groups, inputs_first, RowEpilogue(), None)
