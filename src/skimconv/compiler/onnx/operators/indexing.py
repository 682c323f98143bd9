"""Operators that select or replace elements. Regular selections become views."""

import itertools
import math
from typing import Literal

import torch
from torch import Tensor

from skimconv.compiler.onnx.operators.table import operator
from skimconv.compiler.onnx.values import Operand, Place, is_on_host, number

_Combining = Literal["none", "add", "mul", "max", "min"]
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _sliced(x: Tensor, axis: int, kept: range) -> Tensor:
    if len(kept) > 1 and kept.step < 0:
        return _sliced(x, axis, kept[::-1]).flip(axis)
    part = slice(kept[0], kept[-1] + 1, kept.step if kept[1:] else 1) if kept else slice(0)
    return x[(*[slice(None)] * (axis % x.ndim), part)]


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


@operator("Slice")
def slice_of(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    along = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in along:
        size = x.shape[axis]
        # Going backwards, Python would find nothing from a start before the first element.
        x = _sliced(x, axis, range(size)[max(start, -size) : end : step])
    return x


@operator("Gather")
def gather(x: Tensor, indices: Operand, *, axis: int = 0, place: Place) -> Tensor:
    axis, size = axis % x.ndim, x.shape[axis]
    if is_on_host(indices):
        if not indices.ndim:
            return x.select(axis, number(indices))
        kept = _as_range(indices.flatten().tolist(), size)
    else:
        kept = None
    if kept is None:
        found = x.index_select(axis, _from_start(place.tensor(indices).flatten(), size))
    else:
        found = _sliced(x, axis, kept)
    return found.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _as_range(indices: list[int], size: int) -> range | None:
    places = [index + size if index < 0 else index for index in indices]
    steps = {after - before for before, after in itertools.pairwise(places)} or {1}
    if not places or len(steps) > 1 or min(steps) < 1 or places[0] < 0 or places[-1] >= size:
        return None
    return range(places[0], places[-1] + 1, min(steps))


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(size, device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    # With a further axis, no index is a scalar, which PyTorch would read.
    return x[tuple(each.unsqueeze(0) for each in (*batches, *indices.unbind(-1)))].squeeze(0)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: _Combining = "none"
) -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@operator("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: _Combining = "none"
) -> Tensor:
    indexed, rows = x.shape[: indices.shape[-1]], indices.new_zeros(indices.shape[:-1])
    for size, along in zip(indexed, indices.unbind(-1), strict=True):
        rows = rows * size + _from_start(along, size)
    width = math.prod(x.shape[len(indexed) :])
    table, updates = x.reshape(math.prod(indexed), width), updates.reshape(rows.numel(), width)
    places = rows.reshape(-1, 1).expand(updates.shape)
    return scatter_elements(table, places, updates, reduction=reduction).reshape(x.shape)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Operand, values: Tensor, *, axis: int = -1) -> Tensor:
    count = int(number(depth))
    classes = torch.arange(count, device=indices.device)
    is_hot = _from_start(indices.long(), count).unsqueeze(-1) == classes
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return torch.atleast_1d(x).nonzero().T  # type: ignore[no-any-return]


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    kept = condition.nonzero().flatten()
    return x.flatten().index_select(0, kept) if axis is None else x.index_select(axis, kept)
