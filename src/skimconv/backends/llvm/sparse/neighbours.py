"""Index work for sparse input: the sites that a convolution reaches, and its neighbour map."""

import functools
import math
from array import array
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm.sparse import site_table
from skimconv.backends.llvm.sparse.neighbour_kernels import find_keys, find_pairs
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.backends.torch.reach import FEW_TAPS, reached_by_axis
from skimconv.core import workspace
from skimconv.geometry import Geometry
from skimconv.geometry.pooling import Integers
from skimconv.jit import threads
from skimconv.jit.kernel import Variant
from skimconv.jit.tables import table
from skimconv.operands.sites import Sites

BLOCK_ROWS = 256  # enough that most taps fill several tiles; a multiple of 64
_LEAST_CHUNK = 4096  # keys
_EXPECTED_TAPS = 64  # of a site. Pages that stay unused cost nothing, and more costs a second pass


class _Hashed(NamedTuple):
    table: dict[str, Any]
    rows: Tensor
    buckets: int  # in use


def _cleared_table(like: Tensor, buckets: int) -> dict[str, Any]:
    """So many fill at most half of it."""
    bits = (2 * max(buckets, 1) - 1).bit_length()
    words = workspace.empty(like, (site_table.BUCKET_WORDS << bits,))
    return {"buckets": words.zero_(), "table_bits": bits}


def _in_chunks(keys: Tensor) -> tuple[int, dict[str, Any]]:
    chunk = max(ceil_div(len(keys), 4 * threads.count()), _LEAST_CHUNK)
    return ceil_div(len(keys), chunk), {"keys": keys, "count": len(keys), "chunk": chunk}


def _hashed(sites: Sites) -> _Hashed:
    found: _Hashed | None = sites.cache.get("hash table")
    if found is None:
        keys, used = sites.keys.numpy(), array("q", [0, 0])
        # Neighbouring rows mostly share a bucket, and a smaller table stays in cache.
        own = _cleared_table(sites.keys, int(np.count_nonzero(keys[1:] ^ keys[:-1] > 63)) + 1)
        rows = sites.keys.new_empty(len(keys) + 1, dtype=torch.int32)
        tasks, chunks = _in_chunks(sites.keys)
        site_table.add_keys().launch(tasks, **chunks, **own)
        site_table.reserve_rows().launch(tasks, used=used, owned=chunks["chunk"], **chunks, **own)
        site_table.note_rows().launch(tasks, rows=rows, **chunks, **own)
        found = sites.cache["hash table"] = _Hashed(own, rows, used[1])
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


def _collect(
    variant: Variant, keys: Tensor, most_each: int, capacity: int, **arguments: Any
) -> tuple[Tensor, int]:
    """The words that the kernel finds, at most `most_each` for a key; and their number.

    If that is beyond the `capacity`, they are not to be used.
    """
    pool, used = workspace.empty(keys, (capacity,)), array("q", [0])
    arguments["found"] = min(len(keys), BLOCK_ROWS) * most_each + 1
    sizes = {"count": len(keys), "capacity": capacity}
    variant.launch(
        ceil_div(len(keys), BLOCK_ROWS), keys=keys, pool=pool, used=used, **sizes, **arguments
    )
    return pool[: used[0]], used[0]


def reached_keys(source: Sites, geometry: Geometry) -> Tensor:
    """The ascending keys of every output whose window holds a source site."""
    if geometry.taps > FEW_TAPS:
        return reached_by_axis(source, geometry)
    adjoint = geometry.adjoint()
    windows, most = _small_windows(adjoint), _most_inputs(adjoint)
    shrinks = not geometry.transposed and any(axis.stride > 1 for axis in geometry.axes)
    expected = _hashed(source).buckets * (5 if shrinks else 16) // 4
    while True:
        own = _cleared_table(source.keys, expected)
        capacity = 1 << own["table_bits"] - 1
        firsts, count = _collect(find_keys(), source.keys, most, capacity, **windows, **own)
        if count <= capacity:
            break
        expected = 4 * capacity
    firsts = firsts.clone()  # NumPy would make the pool unfit for reuse
    firsts.numpy().sort()  # a key for each bucket, and all that one thread does alone
    (tasks, chunks), bits, ends = _in_chunks(firsts), *firsts.new_empty((2, count))
    site_table.read_buckets().launch(tasks, bits=bits, counts=ends, **chunks, **own)
    keys = firsts.new_empty(int(ends.cumsum_(0)[-1]) if count else 0)
    site_table.list_keys().launch(tasks, bits=bits, ends=ends, listed=keys, **chunks)
    return keys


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
    hashed, capacity = _hashed(source), targets * min(most, _EXPECTED_TAPS)
    arguments = {"starts": starts, "rows": hashed.rows, **hashed.table, **per_site, **windows}
    words, count = _collect(find_pairs(), target.keys, most, capacity, **arguments)
    if count > capacity:
        words, _ = _collect(find_pairs(), target.keys, most, count, **arguments)
    return words.view(torch.int32).view(count, 2), starts
