"""What a `SparseTensor` and a `TensorField` share: rows of features, each at some coordinates."""

# ruff: noqa: N802 - `F`, `C` and `D` are MinkowskiEngine's names

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias, TypeVar

import torch
from torch import Tensor

from skimconv.compat.minkowski.manager import CoordinateManager, CoordinateMapKey, manager_for_input
from skimconv.compat.minkowski.options import SparseTensorQuantizationMode
from skimconv.core import private
from skimconv.core.checks import check_strided
from skimconv.operands.container import Container
from skimconv.operands.sparse import check_features
from skimconv.ops.coordinates.points import check_points

R = TypeVar("R", bound="Rows")
Operand: TypeAlias = "Rows | Tensor | float"
Operation: TypeAlias = Callable[[Any, Any], Tensor]


class Rows(Container):
    """The manager has the coordinates, under a key. They follow the features to any device."""

    _LEAF = "_features"
    _FIELDS: ClassVar[tuple[str, ...]] = ("features",)

    _features: Tensor
    _key: CoordinateMapKey
    coordinate_manager: CoordinateManager
    quantization_mode: SparseTensorQuantizationMode

    @property
    def coordinates(self) -> Tensor:
        """`[n, 1 + D]`, the batch index first."""
        raise NotImplementedError

    @property
    def features(self) -> Tensor:
        return self._features

    @property
    def F(self) -> Tensor:
        return self._features

    @property
    def _F(self) -> Tensor:
        """Private in MinkowskiEngine, yet the only way for its programs to assign features."""
        return self._features

    @_F.setter
    def _F(self, features: Tensor) -> None:
        check_features(features, len(self), None, "coordinates")
        self._features = features

    @property
    def _manager(self) -> CoordinateManager:
        return self.coordinate_manager

    @property
    def C(self) -> Tensor:
        return self.coordinates

    @property
    def D(self) -> int:
        return self.coordinate_manager.D

    dimension = D

    @property
    def shape(self) -> torch.Size:
        return self._features.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._features.dtype

    @property
    def device(self) -> torch.device:
        return self._features.device

    @property
    def requires_grad(self) -> bool:
        return self._features.requires_grad

    def size(self) -> torch.Size:
        return self._features.shape

    def __len__(self) -> int:
        return self._features.shape[0]

    def with_features(self: R, features: Tensor) -> R:
        """Other features at the same coordinates."""
        check_features(features, len(self), None, "coordinates")
        made = object.__new__(type(self))
        vars(made).update(vars(self), _features=features)
        return made

    def _become(self: R, features: Tensor) -> R:
        self._features = features
        return self

    def requires_grad_(self: R, requires_grad: bool = True) -> R:
        return self._become(self._features.requires_grad_(requires_grad))

    def float(self: R) -> R:
        """Changes this object, as `double` and `detach` do."""
        return self._become(self._features.float())

    def double(self: R) -> R:
        return self._become(self._features.double())

    def detach(self: R) -> R:
        return self._become(self._features.detach())

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        """For each batch index up to the manager's highest, the numbers of its rows."""
        samples, rows = self.coordinates[:, 0].long().sort(stable=True)
        counts = samples.bincount(minlength=self.coordinate_manager.batch_size)
        return list(rows.split(private.listed(counts))) if len(counts) else []

    @property
    def decomposed_coordinates(self) -> list[Tensor]:
        coordinates = self.coordinates[:, 1:]
        return [coordinates[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[Tensor]:
        return [self._features[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Tensor], list[Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> Tensor:
        coordinates = self.coordinates
        return coordinates[coordinates[:, 0] == batch_index, 1:]

    def features_at(self, batch_index: int) -> Tensor:
        return self._features[self.coordinates[:, 0] == batch_index]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Tensor, Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    def _combine(self: R, operation: Operation, other: Operand) -> R:
        return self.with_features(operation(self._features, self._features_of(other)))

    def _update(self: R, operation: Operation, other: Operand) -> R:
        return self._become(operation(self._features, self._features_of(other)))

    def _features_of(self, other: Operand) -> Tensor | builtins.float:
        if not isinstance(other, Rows):
            return other
        check_same_rows("the right operand", other, self)
        return other._features

    def __add__(self: R, other: Operand) -> R:
        return self._combine(operator.add, other)

    def __sub__(self: R, other: Operand) -> R:
        return self._combine(operator.sub, other)

    def __mul__(self: R, other: Operand) -> R:
        return self._combine(operator.mul, other)

    def __truediv__(self: R, other: Operand) -> R:
        return self._combine(operator.truediv, other)

    def __iadd__(self: R, other: Operand) -> R:
        return self._update(operator.iadd, other)

    def __isub__(self: R, other: Operand) -> R:
        return self._update(operator.isub, other)

    def __imul__(self: R, other: Operand) -> R:
        return self._update(operator.imul, other)

    def __itruediv__(self: R, other: Operand) -> R:
        return self._update(operator.itruediv, other)

    def __neg__(self: R) -> R:
        return self.with_features(-self._features)

    def __repr__(self) -> str:
        if not isinstance(self._features, Tensor):  # what a map over a pytree left there
            return f"{type(self).__name__}(features={self._features!r})"
        return (
            f"{type(self).__name__}(shape={list(self.shape)}, key={self._key.get_key()}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def _members_on(self, device: torch.device) -> dict[str, Any]:
        return {}


def check_is(name: str, value: object, kind: type[Rows] = Rows) -> None:
    if not isinstance(value, kind):
        wanted = "SparseTensor or TensorField" if kind is Rows else kind.__name__
        raise TypeError(
            f"{name} is a {type(value).__module__}.{type(value).__name__}, but must be a {wanted} "
            "of skimconv.compat.minkowski"
        )


def check_same_manager(name: str, other: Rows, first: Rows) -> None:
    if other.coordinate_manager is not first.coordinate_manager:
        raise ValueError(
            f"{name} has another coordinate manager, but all operands must share one: make it with "
            "coordinate_manager=x.coordinate_manager"
        )


def check_same_rows(name: str, other: Rows, first: Rows) -> None:
    check_is(name, other)
    check_same_manager(name, other, first)
    if other._key != first._key or other._FIELDS != first._FIELDS:
        raise ValueError(f"{name} is {other}, but must have the kind and key of {first}")


def checked_input(
    features: Tensor,
    coordinates: Tensor | None,
    key: CoordinateMapKey | None,
    manager: CoordinateManager | None,
    device: torch.device | str | None,
) -> tuple[Tensor, CoordinateManager]:
    """A constructor's features on their device, and its manager."""
    check_strided("features", features)
    if (coordinates is None) == (key is None) or (key is not None and manager is None):
        raise ValueError("give either coordinates, or a key together with its coordinate_manager")
    if not isinstance(manager, (CoordinateManager, type(None))):
        raise TypeError(
            f"coordinate_manager is a {type(manager).__name__}, but must be a CoordinateManager"
        )
    if coordinates is not None:
        check_points("coordinates", coordinates, None if manager is None else manager.D)
        check_features(features, len(coordinates), None, "coordinates")
        manager = manager or manager_for_input(coordinates.shape[1] - 1)
    assert manager is not None
    return features if device is None else features.to(device), manager


def on_features(function: Callable[..., Tensor], x: R, /, *arguments: Any, **named: Any) -> R:
    check_is("input", x)
    return x.with_features(function(x.features, *arguments, **named))
