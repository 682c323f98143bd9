"""`PrunedWeight`: a weight stored as its non-zeros."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from skimconv.core import private
from skimconv.core.checks import check_storage, check_strided
from skimconv.operands.container import Container
from skimconv.operands.pattern import Pattern, checked_shape, flat_positions


class PrunedWeight(Container):
    """A weight of `conv` or `conv_transpose` that stores, and multiplies by, only some elements.

    Make one with `from_dense`, `from_coo` or `from_sparse`. Its pattern never changes. Its `values`
    are read on every call, and gradients flow to them.
    """

    _LEAF, _FIELDS = "_values", ("pattern", "values")

    def __init__(self, pattern: Pattern, values: Any = None) -> None:
        # The default lets `PrunedWeight(dense)` reach this advice.
        if not isinstance(pattern, Pattern):
            raise TypeError(
                f"pattern is a {type(pattern).__name__}, but a PrunedWeight is made by "
                "PrunedWeight.from_dense, from_coo or from_sparse"
            )
        _check_floats("values", values)
        positions = pattern.positions
        if values.shape != positions.shape:
            raise ValueError(
                f"values has shape {list(values.shape)}, but must have {list(positions.shape)}: "
                "one value for each index"
            )
        if values.device != positions.device:
            raise ValueError(
                f"values is on {values.device}, but must be with the indices on {positions.device}"
            )
        self._pattern = pattern
        self._values: Tensor = values

    @classmethod
    def from_dense(cls, weight: Tensor) -> PrunedWeight:
        """The non-zeros of `weight`, copied in row-major order. Gradients flow back to `weight`."""
        if torch.compiler.is_dynamo_compiling():  # a pattern depends on data, so no graph holds it
            return cast("PrunedWeight", torch.compiler.disable(cls.from_dense)(weight))
        _check_floats("weight", weight)
        if weight.ndim == 0 or weight.is_meta:
            raise ValueError(
                f"weight has shape {list(weight.shape)} and is on {weight.device}, but needs at "
                "least one axis, and values among which to find the zeros"
            )
        check_storage("weight", weight)
        pattern = Pattern.of_nonzeros(weight)
        return cls(pattern, weight.take(pattern.positions))

    @classmethod
    def from_coo(cls, indices: Tensor, values: Tensor, shape: Sequence[int]) -> PrunedWeight:
        """Copies `indices`, `[len(shape), nnz]` and distinct, and keeps `values` itself."""
        _check_floats("values", values)
        return cls(Pattern.from_indices(indices, shape).to(values.device), values)

    @classmethod
    def from_sparse(cls, weight: Tensor) -> PrunedWeight:
        """The stored elements of a PyTorch sparse tensor, in row-major order; duplicates add up."""
        if not isinstance(weight, Tensor) or weight.layout == torch.strided:
            kind = "dense tensor" if isinstance(weight, Tensor) else type(weight).__name__
            raise TypeError(f"weight is a {kind}, but must be a sparse torch.Tensor")
        coo, shape = weight.to_sparse_coo(), checked_shape(weight.shape)
        outer, block = shape[: coo.sparse_dim()], math.prod(shape[coo.sparse_dim() :])
        flat_positions(private.uncoalesced_indices(coo), outer)  # PyTorch merges them unchecked
        coo = coo.coalesce()
        starts = flat_positions(coo.indices(), outer) * block
        positions = starts[:, None] + torch.arange(block, device=starts.device)
        return cls(Pattern(shape, positions.flatten()), coo.values().flatten())

    @property
    def pattern(self) -> Pattern:
        return self._pattern

    @property
    def values(self) -> Tensor:
        """`[nnz]`."""
        return self._values

    @property
    def indices(self) -> Tensor:
        """The coordinates of the values, `[len(shape), nnz]`, as a fresh tensor."""
        return self._pattern.indices()

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._pattern.shape)

    @property
    def ndim(self) -> int:
        return len(self._pattern.shape)

    @property
    def nnz(self) -> int:
        return self._pattern.nnz

    @property
    def density(self) -> float:
        """The share of the elements that are stored."""
        return self.nnz / max(math.prod(self._pattern.shape), 1)

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device

    def with_values(self, values: Tensor) -> PrunedWeight:
        """Other values in the same pattern, sharing what has been prepared for it."""
        return PrunedWeight(self._pattern, values)

    def to(self, *arguments: Any, **named: Any) -> PrunedWeight:
        """On another device or with another dtype, as `Tensor.to`."""
        values = self._values.to(*arguments, **named)
        if values is self._values:
            return self
        return PrunedWeight(self._pattern.to(values.device), values)

    def to_dense(self) -> Tensor:
        """A contiguous tensor with zeros outside the pattern. Gradients flow back to `values`."""
        values = self.with_values(self._values).values  # checked, or a lone one would broadcast
        flat = values.new_zeros(math.prod(self._pattern.shape))
        return flat.index_put((self._pattern.positions,), values).view(self._pattern.shape)

    def to_sparse(self) -> Tensor:
        """A coalesced PyTorch COO tensor. Gradients flow back to `values`."""
        coo = torch.sparse_coo_tensor(self.indices, self._values, self.shape, check_invariants=True)
        return coo.coalesce()

    def _places(self) -> tuple[tuple[int, ...], Tensor]:
        return self._pattern.shape, self._pattern.positions

    def _members_on(self, device: torch.device) -> dict[str, Any]:
        return {"_pattern": self._pattern.to(device)}

    def __reduce__(self) -> tuple[Any, ...]:
        return PrunedWeight, (self._pattern, self._values)

    def __repr__(self) -> str:
        if getattr(self._values, "ndim", None) != 1:  # what a map over a pytree left there
            return f"PrunedWeight(shape={list(self.shape)}, values={self._values!r})"
        return (
            f"PrunedWeight(shape={list(self.shape)}, nnz={self.nnz}, density={self.density:.3g}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )


def _check_floats(name: str, tensor: Tensor) -> None:
    check_strided(name, tensor)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} is {tensor.dtype}, but must have a floating-point dtype")
