"""`MinkowskiEngine.utils`: quantising and batching point clouds, and initialising kernels."""

import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from skimconv.compat.minkowski.axes import as_int32
from skimconv.compat.minkowski.manager import CoordinateManager

__all__ = [
    "SparseCollation",
    "batch_sparse_collate",
    "batched_coordinates",
    "fnv_hash_vec",
    "kaiming_normal_",
    "sparse_collate",
    "sparse_quantize",
]

Array: TypeAlias = Tensor | np.ndarray[Any, Any]
Device: TypeAlias = torch.device | str | None

_FNV_BASIS, _FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3


def sparse_quantize(
    coordinates: Array,
    features: Array | None = None,
    labels: Array | None = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Device = "cpu",
) -> Any:
    """The first of the points `[P, D]` in each voxel.

    Returns:
        Coordinates, features, labels, index and inverse, as far as they were given or asked for;
        a lone result is no tuple. A voxel whose points' labels differ gets `ignore_label`.
    """
    points = _matrix("coordinates", coordinates)
    for name, each in ("features", features), ("labels", labels):
        if each is not None and len(each) != len(points):
            raise ValueError(f"{name} has {len(each)} rows, but coordinates has {len(points)}")
    if quantization_size is not None:
        points = _in_voxels(coordinates, quantization_size)
    cells = as_int32("coordinates", points).to(device)
    manager = CoordinateManager(cells.shape[1])
    _, (index, inverse) = manager.insert_and_map(nn.functional.pad(cells, (1, 0)))
    results: list[Any] = [cells[index], index, inverse]
    if labels is not None and isinstance(coordinates, np.ndarray):
        results = [each.cpu().numpy() for each in results]
    sites, *maps = results
    if return_maps_only:
        return tuple(maps) if return_inverse else maps[0]
    results = [sites]
    if features is not None:
        results.append(features[_like(index, features)])
    if labels is not None:
        given = _tensor("labels", labels).to(index.device)
        merged = given[index]
        is_disputed = (given != merged[inverse]).reshape(len(given), math.prod(given.shape[1:]))
        merged = merged.to(torch.promote_types(merged.dtype, torch.int32))
        merged[inverse[is_disputed.any(1)]] = ignore_label
        results.append(_like(merged, labels))
    results += itertools.compress(maps, (return_index, return_inverse))
    return results[0] if len(results) == 1 else tuple(results)


def _in_voxels(coordinates: Array, size: Any) -> Tensor:
    """Divided by the library that the points came from, since the two round differently."""
    steps = np.asarray(size.tolist() if isinstance(size, Tensor) else size, np.float64)
    if steps.shape not in ((), coordinates.shape[1:]) or not (steps > 0).all():
        raise ValueError(
            f"quantization_size is {steps.tolist()}, but must be a positive number, or one for "
            f"each of {coordinates.shape[1]} axes"
        )
    if isinstance(coordinates, np.ndarray):
        return _tensor("coordinates", coordinates / (steps if steps.ndim else float(steps)))
    points = coordinates if coordinates.is_floating_point() else coordinates.double()
    return points / (points.new_tensor(steps) if steps.ndim else float(steps))


def batched_coordinates(
    coords: Sequence[Array], dtype: torch.dtype = torch.int32, device: Device = None
) -> Tensor:
    """`[n, 1 + D]` from each sample's `[n, D]`, rounded down for int32. By default on the CPU."""
    if dtype != torch.int32 and not dtype.is_floating_point:
        raise TypeError(f"dtype is {dtype}, but must be torch.int32 or floating point")
    samples = [_matrix(f"coords[{number}]", each) for number, each in enumerate(coords)]
    if len(widths := {each.shape[1] for each in samples}) != 1:
        raise ValueError(f"coords has samples of {sorted(widths)} axes, but needs one such number")
    numbered = []
    for number, each in enumerate(samples):
        cast = as_int32(f"coords[{number}]", each) if dtype == torch.int32 else each.to(dtype)
        numbered.append(nn.functional.pad(cast.to(device or "cpu"), (1, 0), value=number))
    return torch.cat(numbered)


def sparse_collate(
    coords: Sequence[Array],
    feats: Sequence[Array],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Device = None,
) -> tuple[Any, ...]:
    """Batched coordinates, features and any labels. Labels that are no arrays stay a list."""
    if (counts := [*map(len, feats)]) != [*map(len, coords)]:
        raise ValueError(f"feats has {counts} rows, but coords has {[*map(len, coords)]}")
    if device is None and len(coords) and isinstance(coords[0], Tensor):
        device = coords[0].device
    batch = batched_coordinates(coords, dtype, device), _joined("feats", feats)
    if labels is None:
        return batch
    are_arrays = all(isinstance(each, (Tensor, np.ndarray)) for each in labels)
    return *batch, _joined("labels", labels) if are_arrays else list(labels)


def batch_sparse_collate(
    data: Sequence[Sequence[Any]], dtype: torch.dtype = torch.int32, device: Device = None
) -> tuple[Any, ...]:
    """`sparse_collate` of `(coords, feats)` or `(coords, feats, labels)` for each sample."""
    if (lengths := set(map(len, data))) not in ({2}, {3}):
        raise ValueError(
            f"data has samples of {sorted(lengths)} parts, but all must have the same 2 or 3"
        )
    coords, feats, *labels = zip(*data, strict=True)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """A `collate_fn` that leaves out the samples beyond `limit_numpoints`, if that is positive."""

    def __init__(
        self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Device = None
    ) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        limit = self.limit_numpoints if self.limit_numpoints > 0 else math.inf
        totals = list(itertools.accumulate(len(sample[0]) for sample in list_data))
        count = sum(total <= limit for total in totals)
        if totals and not count:
            raise ValueError(f"limit_numpoints is {limit}, but the first sample has {totals[0]}")
        if count < len(totals):
            message = "only %d of %d samples fit in limit_numpoints=%d"
            logging.getLogger(__name__).warning(message, count, len(totals), limit)
        return batch_sparse_collate(list_data[:count], self.dtype, self.device)


def fnv_hash_vec(arr: Array) -> np.ndarray[Any, Any]:
    """A uint64 for each row: 64-bit FNV-1, with an entry in place of a byte."""
    hashes = np.full(len(arr), _FNV_BASIS, np.uint64)
    for column in _matrix("arr", arr).long().cpu().numpy().astype(np.uint64).T:
        hashes = (hashes * np.uint64(_FNV_PRIME)) ^ column
    return hashes


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu"
) -> Tensor:
    """For a kernel `[K, Cin, Cout]`. As in 0.5.4, a matrix's columns count as its fan-in."""
    if tensor.ndim not in (2, 3):
        raise ValueError(f"tensor has shape {list(tensor.shape)}, but must have 2 or 3 axes")
    first, second, *third = tensor.shape
    fans = {
        "fan_in": first * second if third else second,
        "fan_out": first * math.prod(third),
    }
    if mode.lower() not in fans:
        raise ValueError(f'mode is {mode!r}, but must be "fan_in" or "fan_out"')
    gain = nn.init.calculate_gain(nonlinearity, a)
    return nn.init.normal_(tensor, 0, gain / math.sqrt(fans[mode.lower()]))


def _tensor(name: str, given: Array) -> Tensor:
    if isinstance(given, np.ndarray):
        return torch.from_numpy(given.copy())  # PyTorch takes no negative strides
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} is a {type(given).__name__}, but must be a tensor or NumPy array")
    return given


def _matrix(name: str, given: Array) -> Tensor:
    if (matrix := _tensor(name, given)).ndim != 2:
        raise ValueError(f"{name} has shape {list(matrix.shape)}, but must be [n, D]")
    return matrix


def _joined(name: str, parts: Sequence[Array]) -> Tensor:
    return torch.cat([torch.atleast_1d(_tensor(name, part)) for part in parts])


def _like(tensor: Tensor, model: Array) -> Any:
    return tensor.cpu().numpy() if isinstance(model, np.ndarray) else tensor.to(model.device)
