"""Index work for sparse input: the sites that a convolution reaches, and its neighbour map."""

import functools
import math
from array import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm.sparse.neighbour_kernels import (
    BUCKET_WORDS,
    RECENT_KEYS,
    find_keys,
    find_pairs,
    hash_sites,
)
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.backends.torch.reach import FEW_TAPS, reached_by_axis
from skimconv.geometry import Geometry
from skimconv.geometry.pooling import Integers
from skimconv.jit.kernel import Variant
from skimconv.jit.tables import table
from skimconv.operands.sites import Sites

BLOCK_ROWS = 256  # enough that most taps fill several tiles; a multiple of 64
_EXPECTED_TAPS = 32  # of a site. Pages that stay unused cost nothing, and more costs a second pass


def _hashed(sites: Sites) -> dict[str, Any]:
    found: dict[str, Any] | None = sites.cache.get("hash table")
    if found is None:
        keys = sites.keys
        # Neighbouring rows mostly share a bucket, and a smaller table stays in cache.
        most_buckets = int(np.count_nonzero(np.diff(keys.numpy() >> 6))) + 1
        bits = (2 * most_buckets - 1).bit_length()
        found = {
            "buckets": keys.new_zeros(BUCKET_WORDS << bits),
            "rows": keys.new_zeros(len(keys) + 1, dtype=torch.int32),
            "table_bits": bits,
        }
        hash_sites().launch(1, keys=keys, count=len(keys), **found)
        sites.cache["hash table"] = found
    return found


@functools.lru_cache(maxsize=256)
def _small_windows(geometry: Geometry) -> dict[str, Any]:
    return _windows(geometry, np.arange(geometry.taps))


def _windows(geometry: Geometry, numbers: Integers) -> dict[str, Any]:
    """How the geometry's outputs find their inputs, as `_Windows` reads it."""
    coordinates = np.unravel_index(numbers, [axis.kernel for axis in geometry.axes])
    axes, columns, key_shifts, stride = [], [], np.zeros(len(numbers), np.int64), 1
    for axis, tap in zip(geometry.axes[::-1], coordinates[::-1], strict=True):
        if geometry.transposed:
            axes.append((axis.output, 1, axis.before, axis.stride, axis.input, stride))
            back, rest = np.divmod(tap * axis.dilation, axis.stride)
            columns += [-back, rest]
        else:
            axes.append((axis.output, axis.stride, 0, 1, axis.input, stride))
            columns += [tap * axis.dilation - axis.before, tap * 0]
        key_shifts += columns[-2] * stride  # may wrap around, but not for a key inside the grid
        stride *= axis.input
    return {
        "axes": table(axes),
        "tap_table": table(np.stack([key_shifts, *columns], 1)),
        "rank": geometry.rank,
        "taps": len(numbers),
        "sample_cells": math.prod(geometry.input_shape),
        "block_rows": BLOCK_ROWS,
        "base_keys": BLOCK_ROWS,
        "coordinates": 2 * geometry.rank * BLOCK_ROWS,
    }


def _most_inputs(geometry: Geometry) -> int:
    """That one output can meet."""
    return math.prod(
        min(a.kernel, a.input, ceil_div(a.window, a.stride if geometry.transposed else 1))
        for a in geometry.axes
    )


def _collect(variant: Variant, keys: Tensor, most_each: int, **arguments: Any) -> Tensor:
    """The 64-bit words that the kernel finds for all `keys`, at most `most_each` for one."""
    capacity = len(keys) * min(most_each, _EXPECTED_TAPS)
    arguments["found"] = min(len(keys), BLOCK_ROWS) * most_each + 1
    while True:
        pool, used = keys.new_empty(capacity), array("q", [0])
        sizes = {"count": len(keys), "capacity": capacity}
        variant.launch(
            ceil_div(len(keys), BLOCK_ROWS), keys=keys, pool=pool, used=used, **sizes, **arguments
        )
        if used[0] <= capacity:
            return pool[: used[0]]
        capacity = used[0] + used[0] // 8  # the number of repeated keys varies a little


def reached_keys(source: Sites, geometry: Geometry) -> Tensor:
    """The ascending keys of every output whose window holds a source site."""
    if geometry.taps > FEW_TAPS:
        return reached_by_axis(source, geometry)
    adjoint = geometry.adjoint()
    windows, most = _small_windows(adjoint), _most_inputs(adjoint)
    keys = _collect(find_keys(), source.keys, most, recent=RECENT_KEYS, **windows).numpy()
    keys.sort()
    return torch.from_numpy(keys[np.diff(keys, prepend=-1) != 0])


def find(
    source: Sites, target: Sites, geometry: Geometry, taps: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The pairs, and where each block's of each tap start."""
    if taps is None and geometry.taps <= FEW_TAPS:
        windows = _small_windows(geometry)
    else:
        windows = _windows(geometry, np.arange(geometry.taps) if taps is None else taps.numpy())
    most = min(windows["taps"], len(source), _most_inputs(geometry))
    targets, per_site = len(target.keys), dict.fromkeys(("tags", "bits", "ends"), BLOCK_ROWS)
    starts = target.keys.new_empty((ceil_div(targets, BLOCK_ROWS), windows["taps"] + 1))
    words = _collect(
        find_pairs(), target.keys, most, starts=starts, **per_site, **windows, **_hashed(source)
    )
    return words.view(torch.int32).view(len(words), 2), starts
