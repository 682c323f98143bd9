"""Multilinear reading at points that lie between sites, and its adjoint."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from skimconv.core.checks import check_strided
from skimconv.core.memory import wide_dtype
from skimconv.operands.sites import check_readable, first_true
from skimconv.operands.sparse import check_features
from skimconv.ops.arguments import Ints, check_rank, per_axis
from skimconv.ops.coordinates.sets import (
    MAX_COORDINATE,
    Coordinates,
    check_is_coordinates,
    reads_coordinates,
)


@reads_coordinates
def interpolate(features: Tensor, source: Coordinates, points: Tensor) -> Tensor:
    """Features `[n, C]` at `source`, read at `points` `[P, 1 + D]`, the batch index first.

    Each point weighs the `2^D` cells around it linearly. A cell without a site counts as 0.
    """
    check_is_coordinates("source", source)
    _check_values(features, len(source), source.device, "source")
    check_points("points", points, len(source.stride))
    wide = features.to(wide_dtype(features))
    padded = torch.cat([wide.new_zeros(1, wide.shape[1]), wide])
    total = wide.new_zeros(len(points), wide.shape[1])
    for coords, weights in _corners(points.to(source.device), source.stride):
        total = total + padded.index_select(0, source.rows_of(coords) + 1) * weights.to(wide.dtype)
    return total.to(features.dtype)


@reads_coordinates
def splat(features: Tensor, points: Tensor, stride: Ints = 1) -> tuple[Tensor, Coordinates]:
    """Spread features `[P, C]` over the `2^D` cells around each point, as `interpolate` weighs.

    Returns:
        The sums `[n, C]`, and all those cells.
    """
    check_points("points", points)
    _check_values(features, len(points), None, "points")
    steps = per_axis("stride", stride, points.shape[1] - 1, 1)
    corners = list(_corners(points.to(features.device), steps))
    target = Coordinates(torch.cat([coords for coords, _ in corners]), steps)
    wide = features.to(wide_dtype(features))
    total = wide.new_zeros(len(target), wide.shape[1])
    for coords, weights in corners:
        total = total.index_add(0, target.rows_of(coords), wide * weights.to(wide.dtype))
    return total.to(features.dtype), target


def cells_of(points: Tensor, stride: Sequence[int]) -> Tensor:
    """Checked points rounded down to multiples of `stride`, as int64."""
    coords = (points.detach().floor() if points.is_floating_point() else points).long()
    return coords - coords % coords.new_tensor((1, *stride))


def check_points(name: str, points: Tensor, rank: int | None = None) -> None:
    check_strided(name, points)
    check_readable(name, points)
    if points.is_complex() or points.dtype == torch.bool:
        raise TypeError(f"{name} is {points.dtype}, but must hold real numbers")
    if points.ndim != 2 or rank not in (None, points.shape[1] - 1):
        raise ValueError(
            f"{name} has shape {list(points.shape)}, but must be [P, 1 + {rank or 'D'}], the "
            "batch index first"
        )
    check_rank(name, points.shape[1] - 1)
    if not (is_near := points.detach().double().abs() < MAX_COORDINATE).all():
        row = first_true(~is_near.all(1))
        raise ValueError(
            f"{name}[{row}] is {points[row].tolist()}, but must be finite and within 2^53 of 0"
        )


def _check_values(features: Tensor, rows: int, device: torch.device | None, of: str) -> None:
    check_features(features, rows, device, of)
    check_readable("features", features)
    if not features.is_floating_point():
        raise TypeError(f"features is {features.dtype}, but must be floating point")


def _corners(points: Tensor, stride: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each corner of the points' cells, its coordinates and its weights `[P, 1]`."""
    lowest = cells_of(points, stride)
    steps = lowest.new_tensor(stride)
    fractions = (points[:, 1:].double() - lowest[:, 1:]) / steps
    for corner in itertools.product((0, 1), repeat=len(stride)):
        is_far = lowest.new_tensor((0, *corner))
        weights = torch.where(is_far[1:].bool(), fractions, 1 - fractions).prod(1, keepdim=True)
        yield lowest + is_far * lowest.new_tensor((0, *stride)), weights
