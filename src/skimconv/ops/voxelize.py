"""`voxelize`: from points to the cells that hold them."""

import functools
import itertools
import math
import reprlib
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, overload

import numpy as np
import torch
from torch import Tensor

from skimconv.core import private
from skimconv.core.checks import check_strided
from skimconv.core.tracing import untraceable
from skimconv.operands.reduce import check_reduce, reduce_rows
from skimconv.operands.sites import MAX_CELLS, Sites, check_readable, first_true, ravel
from skimconv.operands.sparse import SparseTensor, at_sites, check_features

Vector: TypeAlias = float | Sequence[float] | Tensor

# What float32 arithmetic may have added to a number of voxels: a share of it, and at most.
_ARITHMETIC_ERROR, _MOST_ARITHMETIC_ERROR = 1e-6, 0.1
_MOST_SLACK = 0.45  # half a voxel counts, however coarse the numbers are


@overload
def voxelize(
    points: Tensor | Sequence[Tensor],
    voxel_size: Vector,
    *,
    features: Tensor | Sequence[Tensor] | None = ...,
    bounds: tuple[Vector, Vector] | None = ...,
    reduce: str = ...,
    return_origin: Literal[False] = ...,
) -> tuple[SparseTensor, Tensor]: ...


@overload
def voxelize(
    points: Tensor | Sequence[Tensor],
    voxel_size: Vector,
    *,
    features: Tensor | Sequence[Tensor] | None = ...,
    bounds: tuple[Vector, Vector] | None = ...,
    reduce: str = ...,
    return_origin: Literal[True],
) -> tuple[SparseTensor, Tensor, Tensor]: ...


@untraceable("voxelize", "call it beforehand, and pass features and coords")
def voxelize(
    points: Tensor | Sequence[Tensor],
    voxel_size: Vector,
    *,
    features: Tensor | Sequence[Tensor] | None = None,
    bounds: tuple[Vector, Vector] | None = None,
    reduce: str = "mean",
    return_origin: bool = False,
) -> tuple[SparseTensor, Tensor] | tuple[SparseTensor, Tensor, Tensor]:
    """Merge points into the cells of a grid, whose axes are those of the points.

    Args:
        points: `[P, D]`, or a list of such for a batch.
        voxel_size: A number, or one for each axis.
        features: `[P, C]`, or a list like `points`. By default, the points themselves.
        bounds: `(low, high)`, each a number or one for each axis. Points with `low <= p < high`
            are kept, so never one that is not finite. By default the grid starts at the lowest
            point and holds them all.
        reduce: How a voxel's features are merged: `"mean"`, `"max"` or `"sum"`.
        return_origin: Adds a third result, `[D]`: the point at which the grid starts.

    Returns:
        The voxels in ascending order, and int64 `[P]`: the row of each point, cloud after cloud,
        or -1 outside the bounds.
    """
    check_reduce(reduce)
    clouds = _clouds(points, must_be_finite=bounds is None)
    joined = torch.cat(clouds)
    precision = joined.dtype if joined.is_floating_point() else torch.float64
    where = joined.detach().to(torch.promote_types(precision, torch.float32))
    if features is not None:
        values = _joined_features(features, clouds)
    else:
        values = joined if joined.is_floating_point() else joined.to(torch.get_default_dtype())
    cells, shape, inside, origin = _cells(where.T.contiguous(), voxel_size, bounds)
    lengths = torch.tensor([len(cloud) for cloud in clouds], device=joined.device)
    columns = torch.cat([torch.repeat_interleave(lengths)[None], cells])
    keys = ravel(columns, (len(clouds), *shape))[inside]
    keys, places = keys.unique(return_inverse=True)
    sites = Sites(keys, len(clouds), shape)
    rows = torch.full_like(inside, -1, dtype=torch.int64).masked_scatter_(inside, places)
    voxels = at_sites(reduce_rows(values[inside], places, len(sites), reduce), sites)
    return (voxels, rows, origin) if return_origin else (voxels, rows)


def _cells(
    columns: Tensor, voxel_size: Vector, bounds: tuple[Vector, Vector] | None
) -> tuple[Tensor, tuple[int, ...], Tensor, Tensor]:
    """For points [D, P]: their cells, the grid's shape, which lie on it, and its origin."""
    size = _vector("voxel_size", voxel_size, len(columns))
    if not (size.to(columns.dtype) > 0).all():
        raise ValueError(f"voxel_size is {voxel_size!r}, but must be positive")
    if bounds is None:
        spanned = columns if columns.numel() else columns.new_zeros(len(columns), 1)
        low, high = spanned.aminmax(dim=1, keepdim=True)
        counts = ((high - low) / size.to(columns)).floor().cpu().double() + 1
        inside = columns.new_ones(columns.shape[1], dtype=torch.bool)
    else:
        low, high = _bounds(bounds, len(columns))
        counts = _counts((high - low) / size, size, voxel_size, bounds)
        low, high = low.to(columns), high.to(columns)
        inside = ((columns >= low) & (columns < high)).all(0)
    if not counts.prod() <= MAX_CELLS:
        raise ValueError(
            f"voxel_size is {voxel_size!r}, which gives a grid of "
            f"{reprlib.repr(counts.flatten().tolist())} for the {len(columns)} columns of points, "
            "but it must have at most 2^62 cells: use larger voxels or narrower bounds"
        )
    counts = counts.to(columns.device, torch.int64)
    cells = ((columns - low) / size.to(columns)).floor().long()
    # Rounding can carry a point just below `high` into the next cell.
    return (
        cells.minimum(counts - 1),
        tuple(private.listed(counts.flatten())),
        inside,
        low[:, 0].clone(),
    )


def _counts(
    exact: Tensor, size: Tensor, voxel_size: Vector, bounds: tuple[Vector, Vector]
) -> Tensor:
    """`exact` voxels [D, 1], rounded up unless the arguments' own rounding explains the excess."""
    errors = (itertools.cycle(_rounding(each)) for each in (voxel_size, *bounds))
    axes, least = zip(private.listed(exact), private.listed(size), *errors, strict=False), []
    for (voxels,), (step,), in_step, in_low, in_high in axes:
        slack = (in_low + in_high + voxels * in_step) / step
        slack += min(voxels * _ARITHMETIC_ERROR, _MOST_ARITHMETIC_ERROR)
        least.append([max(voxels - min(_MOST_SLACK, slack), 1)])
    return exact.new_tensor(least).ceil()


def _bounds(bounds: Any, rank: int) -> tuple[Tensor, Tensor]:
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError(f"bounds is {bounds!r}, but must be a pair (low, high)")
    low, high = (_vector("a bound", bound, rank) for bound in bounds)
    if not (low < high).all():
        raise ValueError(f"bounds is {bounds!r}, but low must be below high on every axis")
    return low, high


def _vector(name: str, value: Vector, rank: int) -> Tensor:
    """float64 [rank, 1]."""
    try:
        vector = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {value!r}, but must be made of numbers") from None
    if vector.shape not in ((), (1,), (rank,)) or not vector.isfinite().all():
        raise ValueError(
            f"{name} is {value!r}, but must be a finite number, or one for each of {rank} axes: "
            "every column of points is an axis, so pass any others as features="
        )
    return vector.expand(rank)[:, None]


def _rounding(value: Any) -> list[float]:
    """How far each entry may lie from the number that it was rounded from."""
    if hasattr(value, "dtype"):
        given = torch.as_tensor(value, device="cpu")
        return [_half_spacing(float(each), given.dtype) for each in private.listed(given.flatten())]
    if hasattr(value, "__len__"):
        return [error for entry in value for error in _rounding(entry)]
    return [_half_spacing(float(value), torch.float64)]


@functools.lru_cache(maxsize=64)
def _half_spacing(number: float, dtype: torch.dtype) -> float:
    """0 for a whole number or a short decimal, which is exact as it stands."""
    if number.is_integer():
        return 0
    if dtype == torch.float64 and float(np.float32(number)) == number:  # widened, as by `tolist`
        dtype = torch.float32
    spacing = torch.finfo(dtype).eps
    if float(f"{number:.{int(-math.log10(spacing))}g}") == number:
        return 0
    return math.ldexp(spacing, math.frexp(number)[1] - 2)


def _clouds(points: Tensor | Sequence[Tensor], must_be_finite: bool) -> list[Tensor]:
    is_batch = isinstance(points, (tuple, list))
    clouds: list[Any] = list(points) if is_batch else [points]
    if not clouds:
        raise ValueError("points is an empty list, but must hold at least one cloud")
    for number, cloud in enumerate(clouds):
        name = f"points[{number}]" if is_batch else "points"
        check_strided(name, cloud)
        check_readable(name, cloud)
        if cloud.is_complex() or cloud.dtype == torch.bool:
            raise TypeError(f"{name} is {cloud.dtype}, but must hold real numbers")
        if cloud.ndim != 2 or not cloud.shape[1] or cloud.shape[1] != clouds[0].shape[1]:
            raise ValueError(
                f"{name} has shape {list(cloud.shape)}, but must be [P, D], with the same "
                "positive D in every cloud; a batch is a list of clouds"
            )
        if cloud.device != clouds[0].device:
            raise ValueError(f"{name} is on {cloud.device}, but must be on {clouds[0].device}")
        if must_be_finite and not (finite := cloud.isfinite()).all():
            row = first_true(~finite.all(1))
            raise ValueError(
                f"{name}[{row}] is {cloud[row].tolist()}, but must be finite: with bounds= such "
                "points are dropped"
            )
    return clouds


def _joined_features(features: Tensor | Sequence[Tensor], clouds: list[Tensor]) -> Tensor:
    parts: list[Any] = list(features) if isinstance(features, (tuple, list)) else [features]
    if len(parts) != len(clouds):
        raise ValueError(
            f"features has {len(parts)} tensors, but needs one for each of {len(clouds)} clouds"
        )
    for number, (part, cloud) in enumerate(zip(parts, clouds, strict=True)):
        name = f"points[{number}]" if len(clouds) > 1 else "points"
        check_features(part, len(cloud), cloud.device, name)
        check_readable("features", part)
        if part.shape[1] != parts[0].shape[1]:
            raise ValueError(
                f"features[{number}] has {part.shape[1]} channels, but must have those of "
                f"features[0], {parts[0].shape[1]}"
            )
    return torch.cat(parts)
