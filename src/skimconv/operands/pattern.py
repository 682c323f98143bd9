"""Where a pruned weight's values lie. Kernels trust a pattern, so only valid ones exist."""

from __future__ import annotations

import math
import numbers
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from skimconv.core.cache import Cache
from skimconv.core.checks import check_storage, check_strided
from skimconv.core.private import version_of

_MOST_ELEMENTS = 2**62
_NUMPY_COMPARES_FAST = (torch.float32, torch.float64, torch.bool)

# By the id of their `positions`, which they keep alive.
_patterns: dict[int, weakref.ref[Pattern]] = {}
# By the id of a tensor that no pattern owns: its version when it was copied, and the copy.
_copies: dict[int, tuple[int | None, Pattern]] = {}


class Pattern:
    """Distinct elements of a tensor of `shape`, in the order of the values that go there.

    `positions` are their row-major flat indices: int64, contiguous, and a copy of what was given.
    Backends keep what they derive from them in `cache`, which is neither pickled nor copied.
    """

    __slots__ = ("__weakref__", "_edits", "cache", "positions", "shape")

    shape: tuple[int, ...]
    positions: Tensor
    cache: dict[Any, Any]
    _edits: int

    def __init__(self, shape: Sequence[int], positions: Tensor) -> None:
        sizes, own = checked_shape(shape), _integer_copy("positions", positions)
        if own.ndim != 1:
            raise ValueError(f"positions has shape {list(own.shape)}, but must have one axis")
        _check_range("positions", own, math.prod(sizes), sizes)
        _check_distinct("positions", own, sizes)
        self._adopt(sizes, own)

    @classmethod
    def from_indices(cls, indices: Tensor, shape: Sequence[int]) -> Pattern:
        """From coordinates `[len(shape), nnz]`."""
        sizes = checked_shape(shape)
        positions = flat_positions(indices, sizes)
        _check_distinct("indices", positions, sizes)
        return cls._of_valid(sizes, positions)

    @classmethod
    def of_nonzeros(cls, dense: Tensor) -> Pattern:
        """The elements of `dense` that are not zero, in row-major order. NaN is not zero."""
        if not dense.is_cpu:
            return cls._of_valid(tuple(dense.shape), dense.flatten().nonzero().flatten())
        # NumPy skips runs of false booleans, and needs a tenth of the time of `torch.nonzero`.
        if dense.dtype in _NUMPY_COMPARES_FAST:
            flags = dense.numpy(force=True) != 0
        else:
            flags = dense.bool().numpy()
        return cls._of_valid(tuple(dense.shape), torch.from_numpy(flags.ravel().nonzero()[0]))

    @classmethod
    def _of_valid(cls, shape: tuple[int, ...], positions: Tensor) -> Pattern:
        pattern = cls.__new__(cls)
        pattern._adopt(shape, positions)
        return pattern

    def _adopt(self, shape: tuple[int, ...], positions: Tensor) -> None:
        if positions.is_inference():  # it would count no edits, and autograd could not save it
            with torch.inference_mode(False):
                positions = positions.clone()
        assign = object.__setattr__
        assign(self, "shape", shape)
        assign(self, "positions", positions.contiguous())
        assign(self, "cache", {})
        assign(self, "_edits", version_of(self.positions))
        key, forget = id(self.positions), _patterns.pop
        _patterns[key] = weakref.ref(self, lambda _: forget(key, None))

    @property
    def nnz(self) -> int:
        return self.positions.shape[0]

    def indices(self) -> Tensor:
        """Fresh coordinates `[len(shape), nnz]`."""
        rows, rest = [], self.positions
        for size in self.shape[:0:-1]:
            rows.append(rest % size)
            rest = rest // size
        return torch.stack([rest, *rows[::-1]])

    def kept(self, kind: str, most: int) -> Cache[Any, Any]:
        """A part of `cache`, for what takes many forms."""
        if (found := self.cache.get(kind)) is None:
            found = self.cache[kind] = Cache(most)
        return found

    def to(self, device: torch.device) -> Pattern:
        moved = self.positions.to(device)
        return self if moved is self.positions else self._of_valid(self.shape, moved)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a pattern cannot change, so {name} cannot be set")

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self.shape, self.positions)  # so what is loaded is validated

    def __repr__(self) -> str:
        return f"Pattern(shape={self.shape}, nnz={self.nnz})"


def owner_of(positions: Tensor) -> Pattern | None:
    """The pattern whose own tensor this is, unless it has been edited."""
    reference = _patterns.get(id(positions))
    pattern = None if reference is None else reference()
    return pattern if pattern is not None and pattern._edits == version_of(positions) else None


def pattern_of(positions: Tensor, shape: tuple[int, ...]) -> Pattern:
    """The pattern that an operator's arguments stand for, validated once for each tensor."""
    pattern = owner_of(positions)
    if pattern is not None and pattern.shape == shape:
        return pattern
    key, version = id(positions), None if positions.is_inference() else version_of(positions)
    known = _copies.get(key)
    if known is not None and known[0] == version and known[1].shape == shape:
        pattern = known[1]
        if version is not None or torch.equal(pattern.positions, positions):
            return pattern
    pattern = Pattern(shape, positions)
    if known is None:
        weakref.finalize(positions, _copies.pop, key, None)
    _copies[key] = version, pattern
    return pattern


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shape, (tuple, list)) or not all(
        isinstance(size, numbers.Integral) and not isinstance(size, bool) for size in shape
    ):
        raise TypeError(f"shape is {shape!r}, but must be a tuple or list of integers")
    sizes = tuple(map(int, shape))
    if not sizes or min(sizes) < 0 or math.prod(size or 1 for size in sizes) > _MOST_ELEMENTS:
        raise ValueError(
            f"shape is {list(sizes)}, but needs at least one axis, no negative size, "
            "and at most 2**62 elements"
        )
    return sizes


def flat_positions(indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The row-major flat indices of coordinates `[len(shape), nnz]`, which must lie in `shape`."""
    rows = _integer_copy("indices", indices)
    if rows.ndim != 2 or len(rows) != len(shape):
        raise ValueError(
            f"indices has shape {list(rows.shape)}, but must have [{len(shape)}, nnz]: "
            f"a row for each axis of shape {list(shape)}"
        )
    positions = rows.new_zeros(rows.shape[1])
    for axis, size in enumerate(shape):
        _check_range(f"indices[{axis}]", rows[axis], size, shape)
        positions = torch.add(rows[axis], positions, alpha=size)
    return positions


def _integer_copy(name: str, given: Tensor) -> Tensor:
    check_strided(name, given)
    check_storage(name, given)
    if given.is_floating_point() or given.is_complex() or given.dtype == torch.bool:
        raise TypeError(f"{name} is {given.dtype}, but must hold integers")
    return given.detach().to(torch.int64, copy=True, memory_format=torch.contiguous_format)


def _check_range(name: str, found: Tensor, size: int, shape: tuple[int, ...]) -> None:
    if found.numel() and not found.is_meta:
        for extreme in map(int, torch.aminmax(found)):
            if not 0 <= extreme < size:
                raise ValueError(
                    f"{name} holds {extreme}, which is outside the shape {list(shape)}: "
                    f"it must be at least 0 and below {size}"
                )


def _check_distinct(name: str, positions: Tensor, shape: tuple[int, ...]) -> None:
    if positions.is_meta or (positions[1:] > positions[:-1]).all():
        return
    ordered = positions.sort().values
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated):
        element = [int(index) for index in np.unravel_index(int(repeated[0]), shape)]
        raise ValueError(
            f"{name} has a duplicate of the element {element}, but each may appear only once"
        )
