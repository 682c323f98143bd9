"""Index work for sparse input: the sites that a convolution reaches, and its neighbour map."""

import functools
import math
from array import array
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm.jit.kernel import Variant, table
from skimconv.backends.llvm.kernels.neighbours import (
    BUCKET_WORDS,
    RECENT_KEYS,
    find_keys,
    find_pairs,
    hash_sites,
)
from skimconv.backends.llvm.plan import ceil_div
from skimconv.geometry import Axis, Geometry
from skimconv.geometry.pooling import Integers
from skimconv.operands.pairs import PairMap
from skimconv.operands.sites import Sites

_BLOCK_ROWS = 256  # enough that most taps fill several tiles; a multiple of 64
_EXPECTED_TAPS = 32  # of a site. Pages that stay unused cost nothing, and more costs a second pass
_FEW_TAPS = 1024  # a larger window's table is not kept, and its keys are not found tap by tap
_MOST_REACHED = 2**29  # by a larger window; finding each takes about 40 bytes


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
        "block_rows": _BLOCK_ROWS,
        "base_keys": _BLOCK_ROWS,
        "coordinates": 2 * geometry.rank * _BLOCK_ROWS,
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
    arguments["found"] = min(len(keys), _BLOCK_ROWS) * most_each + 1
    while True:
        pool, used = keys.new_empty(capacity), array("q", [0])
        sizes = {"count": len(keys), "capacity": capacity}
        variant.launch(
            ceil_div(len(keys), _BLOCK_ROWS), keys=keys, pool=pool, used=used, **sizes, **arguments
        )
        if used[0] <= capacity:
            return pool[: used[0]]
        capacity = used[0] + used[0] // 8  # the number of repeated keys varies a little


def _runs(axis: Axis, at: Integers, transposed: bool) -> tuple[Integers, Integers, int]:
    """The first and last output that each coordinate reaches, and the step between its outputs."""
    if transposed:
        step, low = axis.dilation, at * axis.stride - axis.before
        high, phase = low + (axis.window - 1), low % step
    else:
        common, at = math.gcd(axis.stride, axis.dilation), at + axis.before
        step, low = axis.dilation // common, -((axis.window - 1 - at) // axis.stride)
        high = np.where(at % common == 0, at // axis.stride, -1)
        # Solves `output * stride = at` modulo the dilation, in Python's integers if need be.
        rest = (at // common % step).astype(object if step >> 31 else np.int64)
        phase = (rest * pow(axis.stride // common, -1, step) % step).astype(np.int64)
    low, high = np.maximum(low, 0), np.minimum(high, axis.output - 1)
    return low + (phase - low) % step, high - (high - phase) % step, step


def _check_reach(count: int) -> None:
    if count > _MOST_REACHED:
        raise ValueError(
            f"the window reaches {count} sites or more on the way to its outputs, but there must "
            "be at most 2^29: use a smaller one, or give a convolution sites="
        )


def _widest_reach(source: Sites, geometry: Geometry) -> int:
    """The most outputs that one site reaches, which is known before any of them is made."""
    counts = np.ones(len(source), np.int64)
    for axis, at in zip(geometry.axes, source.coords.numpy().T[1:], strict=True):
        first, last, step = _runs(axis, at, geometry.transposed)
        counts *= np.maximum((last - first) // step + 1, 0)
    return int(counts.max(initial=0))


def _grown(keys: Integers, axis: Axis, inner: int, transposed: bool) -> Integers:
    """The distinct keys reached along one axis, after which come `inner` cells, in any order."""
    outer, at = np.divmod(keys // inner, axis.input)
    lines = outer * axis.output * inner + keys % inner
    first, last, step = _runs(axis, at, transposed)
    order = np.lexsort((at, first % step, lines))
    order = order[(first <= last)[order]]
    lines, first, last = lines[order], first[order], last[order]
    # Each run leaves out what the one before it holds, so no key is ever made twice.
    follows = (np.diff(lines) == 0) & (np.diff(first) % step == 0)
    first[1:] = np.where(follows, np.maximum(first[1:], last[:-1] + step), first[1:])
    counts = (last - first) // step + 1
    _check_reach(total := int(counts.sum()))
    places = np.arange(total) - np.repeat(counts.cumsum() - counts, counts)
    grown: Integers = np.repeat(lines + first * inner, counts) + places * step * inner
    return grown


def _reached_by_axis(source: Sites, geometry: Geometry) -> Integers:
    """A window is a box. Axes that shrink go first, so no grid on the way outgrows both ends."""
    if geometry.taps > _MOST_REACHED:
        _check_reach(_widest_reach(source, geometry))
    keys, shape = source.keys.numpy(), list(source.spatial_shape)
    by_growth = sorted(enumerate(geometry.axes), key=lambda a: Fraction(a[1].output, a[1].input))
    for number, axis in by_growth:
        keys = _grown(keys, axis, math.prod(shape[number + 1 :]), geometry.transposed)
        shape[number] = axis.output
    return keys


def reached_keys(source: Sites, geometry: Geometry) -> Tensor:
    """The ascending keys of every output whose window holds a source site."""
    if geometry.taps > _FEW_TAPS:
        return torch.from_numpy(np.sort(_reached_by_axis(source, geometry)))
    adjoint = geometry.adjoint()
    windows, most = _small_windows(adjoint), _most_inputs(adjoint)
    keys = _collect(find_keys(), source.keys, most, recent=RECENT_KEYS, **windows).numpy()
    keys.sort()
    return torch.from_numpy(keys[np.diff(keys, prepend=-1) != 0])


def neighbours(source: Sites, target: Sites, geometry: Geometry, taps: Tensor | None) -> PairMap:
    """`taps` are the flat kernel indices to use; None means all."""
    if taps is None and geometry.taps <= _FEW_TAPS:
        windows = _small_windows(geometry)
    else:
        windows = _windows(geometry, np.arange(geometry.taps) if taps is None else taps.numpy())
    most = min(windows["taps"], len(source), _most_inputs(geometry))
    targets, per_site = len(target.keys), dict.fromkeys(("tags", "bits", "ends"), _BLOCK_ROWS)
    starts = target.keys.new_empty((ceil_div(targets, _BLOCK_ROWS), windows["taps"] + 1))
    words = _collect(
        find_pairs(), target.keys, most, starts=starts, **per_site, **windows, **_hashed(source)
    )
    pairs = words.view(torch.int32).view(len(words), 2)
    return PairMap(pairs, starts, _BLOCK_ROWS, len(source.keys), targets)
