"""`SparseTensor`, at integer sites, and `TensorField`, at points between them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.compat.minkowski.axes import Sizes, reverse_axes, sizes
from skimconv.compat.minkowski.manager import CoordinateManager, CoordinateMapKey
from skimconv.compat.minkowski.options import SparseTensorQuantizationMode as Mode
from skimconv.compat.minkowski.options import member_of
from skimconv.compat.minkowski.rows import (
    Operand,
    Operation,
    Rows,
    check_is,
    check_same_manager,
    checked_input,
)
from skimconv.core import private
from skimconv.core.private import eager
from skimconv.operands import sparse as native
from skimconv.operands.reduce import first_rows, reduce_rows, rows_or_zeros
from skimconv.operands.sparse import check_features
from skimconv.ops.coordinates import Coordinates, interpolate, splat
from skimconv.ops.coordinates.points import cells_of, check_points
from skimconv.ops.coordinates.sets import box_of, sites_in

_REDUCTIONS = {Mode.UNWEIGHTED_AVERAGE: "mean", Mode.UNWEIGHTED_SUM: "sum", Mode.MAX_POOL: "max"}


class SparseTensor(Rows):
    """Features `[n, C]` at `coordinates` `[n, 1 + D]`, or at those of a manager's key.

    Rows at equal coordinates are merged by `quantization_mode`, each where it first appears.
    `unique_index` then has each site's first row, and `inverse_mapping` each row's site.
    """

    _FIELDS = ("features", "coordinate_map_key", "coordinate_manager")

    unique_index: Tensor | None = None
    inverse_mapping: Tensor | None = None

    @eager
    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: Sizes = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: int = Mode.RANDOM_SUBSAMPLE,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
        requires_grad: bool | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.quantization_mode = member_of(Mode, "quantization_mode", quantization_mode)
        key = coordinate_map_key
        features, manager = checked_input(features, coordinates, key, coordinate_manager, device)
        if coordinates is not None:
            if coordinates.is_floating_point():
                message = f"coordinates is {coordinates.dtype}, so it is rounded down to integers"
                warnings.warn(message, stacklevel=3)
            key, maps = manager.insert_and_map(coordinates.to(features.device), tensor_stride)
            self.unique_index, self.inverse_mapping = maps
            features = _merged(features, maps[1], len(maps[0]), self.quantization_mode)
        assert key is not None
        check_features(features, manager.size(key), None, "coordinate_map_key")
        self._features, self._key, self.coordinate_manager = features, key, manager
        if requires_grad is not None:
            features.requires_grad_(requires_grad)

    @property
    def coordinate_map_key(self) -> CoordinateMapKey:
        return self._key

    @property
    def tensor_stride(self) -> list[int]:
        return self._key.get_tensor_stride()

    @property
    def coordinates(self) -> Tensor:
        """int32 `[n, 1 + D]`, as a fresh tensor."""
        return self.coordinate_manager.get_coordinates(self._key).to(self.device)

    @eager
    def dense(
        self,
        shape: Sequence[int] | None = None,
        min_coordinate: Any = None,
        contract_stride: bool = True,
    ) -> tuple[Tensor, Any, Tensor]:
        """`[B, C, *grid]` from `min_coordinate` or 0; that or the lowest coordinate; the stride."""
        coords, stride = (
            self.coordinates.long(),
            torch.tensor(self.tensor_stride, device="cpu").int(),
        )
        steps = stride.clamp(min=1).to(coords.device)
        if min_coordinate is None:
            lowest = coords[:, 1:].amin(0, keepdim=True) if len(coords) else steps[None] * 0
            min_coordinate, start = lowest.int(), [0] * self.D
        else:
            start = sizes("min_coordinate", _flat(min_coordinate), self.D, least=-(2**31))
        coords[:, 1:] -= coords.new_tensor(start)
        if (coords < 0).any() or (coords.new_tensor(start) % steps).any():
            raise ValueError(
                f"the grid starts at {start}, but that must be a multiple of the tensor stride, "
                f"{self.tensor_stride}, with no site before it: pass such a min_coordinate"
            )
        if contract_stride:
            coords[:, 1:] //= steps
        if shape is None:
            batch, *grid = private.listed(coords.amax(0) + 1) if len(coords) else [0] * (1 + self.D)
        elif len(shape) == 2 + self.D:
            batch, _, *grid = shape
        else:
            raise ValueError(f"shape is {list(shape)}, but must be [B, C] and {self.D} more sizes")
        if not len(coords):
            dense = self._features.sum() + self._features.new_zeros(batch, self.shape[1], *grid)
        else:
            dense = native.SparseTensor(self._features, coords, grid, batch).to_dense()
        return dense, min_coordinate, stride

    @eager
    def slice(self, X: TensorField | SparseTensor) -> TensorField:
        """For each point that `X` was made from, the row of its cell here, or 0."""
        field = _field_of(X)
        rows = _rows_under(field, sites_of(self))
        return field.with_features(rows_or_zeros(self._features, rows))

    @eager
    def cat_slice(self, X: TensorField | SparseTensor) -> TensorField:
        """`slice`, followed by the channels of `X`."""
        field = _field_of(X)
        return field.with_features(torch.cat([self.slice(field).F, field.F], 1))

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """Multilinear at `[P, 1 + D]`. A cell without a site counts as 0."""
        check_points("query_coordinates", query_coordinates, self.D)
        return interpolate(self._features, sites_of(self), reverse_axes(query_coordinates))

    def interpolate(self, X: TensorField) -> TensorField:
        check_is("X", X, TensorField)
        return X.with_features(self.features_at_coordinates(X.coordinates))

    @eager
    def _combine(self, operation: Operation, other: Operand) -> SparseTensor:
        """On other sites: a site that the right operand lacks keeps its value."""
        if not isinstance(other, SparseTensor) or other._key == self._key:
            return super()._combine(operation, other)
        check_same_manager("the right operand", other, self)
        key = self.coordinate_manager.union(self._key, other._key)
        sites = sites_of(self, key)
        rows = sites.rows_of(sites_of(other).coords)
        left = torch.nn.functional.pad(self._features, (0, 0, 0, len(sites) - len(self)))
        met = operation(left[rows], other._features)
        return at_key(
            left.to(met.dtype).expand(-1, met.shape[1]).index_copy(0, rows, met), self, key
        )

    def _places(self) -> tuple[tuple[int, ...], Tensor]:
        sites = self.coordinate_manager.sites(self._key)
        box = box_of(sites)
        return (box.batch_size, *box.origin, *box.last, *box.stride), sites_in(box, sites).keys


class TensorField(Rows):
    """Features `[P, C]` at floating-point `coordinates` `[P, 1 + D]`, in units of a voxel."""

    _FIELDS = ("features", "coordinate_field_map_key", "coordinate_manager", "quantization_mode")

    @eager
    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: Sizes = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: int = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
        requires_grad: bool | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.quantization_mode = member_of(Mode, "quantization_mode", quantization_mode)
        key = coordinate_field_map_key
        features, manager = checked_input(features, coordinates, key, coordinate_manager, device)
        if coordinates is not None:
            key = manager.insert_field(_as_points(coordinates).to(features.device))
        assert key is not None
        check_features(features, len(manager.get_coordinate_field(key)), None, "coordinates")
        self._features, self._key, self.coordinate_manager = features, key, manager
        if requires_grad is not None:
            features.requires_grad_(requires_grad)

    @property
    def coordinate_field_map_key(self) -> CoordinateMapKey:
        return self._key

    @property
    def coordinates(self) -> Tensor:
        return self.coordinate_manager.get_coordinate_field(self._key).to(self.device, copy=True)

    @eager
    def sparse(
        self,
        tensor_stride: Sizes = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: int | None = None,
    ) -> SparseTensor:
        """The points of each cell merged, in a new set of sites or in that of the key."""
        mode = self.quantization_mode if quantization_mode is None else quantization_mode
        mode, key = member_of(Mode, "quantization_mode", mode), coordinate_map_key
        if key is None:
            stride = sizes("tensor_stride", tensor_stride, self.D)
            cells = cells_of(self.coordinates, stride)
            key, (_, rows) = self.coordinate_manager.insert_and_map(cells, stride)
            features = self._features
        else:
            rows = _rows_under(self, sites_of(self, key))
            features, rows = self._features[rows >= 0], rows[rows >= 0]
        return at_key(_merged(features, rows, self.coordinate_manager.size(key), mode), self, key)

    @eager
    def splat(self) -> SparseTensor:
        """Each point spread linearly over the cells around it."""
        features, sites = splat(self._features, reverse_axes(self.coordinates))
        return at_key(features, self, self.coordinate_manager.insert(sites, [1] * self.D))

    def _places(self) -> tuple[tuple[int, ...], Tensor]:
        return self._key.tensor_stride, self.coordinate_manager.get_coordinate_field(self._key)


def sites_of(x: Rows, key: CoordinateMapKey | None = None) -> Coordinates:
    """Those of `x`, or of another key of its manager, on its device."""
    return x.coordinate_manager.sites(x._key if key is None else key).to(x.device)


def at_key(features: Tensor, like: Rows, key: CoordinateMapKey) -> SparseTensor:
    return SparseTensor(features, None, 1, key, like.coordinate_manager)


def _merged(features: Tensor, rows: Tensor, count: int, mode: Mode) -> Tensor:
    """`[count, C]`, from the features that belong in each of `rows`."""
    if mode in _REDUCTIONS:
        return reduce_rows(features, rows, count, _REDUCTIONS[mode])
    if mode is Mode.SPLAT_LINEAR_INTERPOLATION:
        raise ValueError(f"quantization_mode is {mode.name}, but that takes TensorField.splat()")
    first = first_rows(rows, count)
    if mode is Mode.NO_QUANTIZATION and (repeats := len(rows) - int((first >= 0).sum())):
        raise ValueError(f"quantization_mode is {mode.name}, but {repeats} coordinates repeat")
    return rows_or_zeros(features, first)


def _rows_under(field: TensorField, sites: Coordinates) -> Tensor:
    return sites.rows_of(cells_of(reverse_axes(field.coordinates), sites.stride))


def _field_of(x: TensorField | SparseTensor) -> TensorField:
    """A sparse tensor stands for the rows that it was made from."""
    check_is("X", x)
    if isinstance(x, TensorField):
        return x
    rows = slice(None) if x.inverse_mapping is None else x.inverse_mapping.to(x.device)
    return TensorField(x.F[rows], x.C[rows], coordinate_manager=x.coordinate_manager)


def _as_points(coordinates: Tensor) -> Tensor:
    """A private copy in float32, or in float64 where that would move a point."""
    if len(coordinates) and coordinates[:, 0].min() < 0:
        raise ValueError(
            f"coordinates has the batch index {coordinates[:, 0].min().item()}, but none may be "
            "negative"
        )
    points = coordinates.detach().double()
    is_exact = coordinates.dtype != torch.float64 and torch.equal(points.float().double(), points)
    return points.float() if is_exact else points.clone()


def _flat(value: Any) -> Any:
    return value.flatten() if isinstance(value, Tensor) else value
