"""The sites that a large window reaches, found on the host in time that follows their number.

A window is a box, so the sites grow along one axis at a time, each into a run of outputs.
"""

import math
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from skimconv.geometry import Axis, Geometry
from skimconv.geometry.pooling import Integers
from skimconv.operands.sites import Sites

FEW_TAPS = 1024  # up to here the backends find the sites tap by tap
_MOST_REACHED = 2**29  # finding each takes about 40 bytes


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
    for axis, at in zip(geometry.axes, source.coords.cpu().numpy().T[1:], strict=True):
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


def reached_by_axis(source: Sites, geometry: Geometry) -> Tensor:
    """Ascending keys. Axes that shrink go first, so no grid on the way outgrows both ends."""
    if geometry.taps > _MOST_REACHED:
        _check_reach(_widest_reach(source, geometry))
    keys, shape = source.keys.cpu().numpy(), list(source.spatial_shape)
    by_growth = sorted(enumerate(geometry.axes), key=lambda a: Fraction(a[1].output, a[1].input))
    for number, axis in by_growth:
        keys = _grown(keys, axis, math.prod(shape[number + 1 :]), geometry.transposed)
        shape[number] = axis.output
    return torch.from_numpy(np.sort(keys)).to(source.keys.device)
