"""Operators that ask for sizes, make tensors from them, or rearrange elements."""

import math
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from skimconv.compiler.onnx.operators.table import axis_of, operator
from skimconv.compiler.onnx.values import Array, Operand, Place, number


@operator("Shape")
def shape_of(x: Operand, *, start: int = 0, end: int | None = None) -> Array:
    return np.array([int(size) for size in x.shape[start:end]], np.int64)


@operator("Size")
def size_of(x: Operand) -> Array:
    return np.array(int(math.prod(x.shape)), np.int64)


@operator("ConstantOfShape")
def constant_of_shape(
    shape: list[int], *, value: float = 0.0, dtype: int = 1, place: Place
) -> Tensor:
    """The file's one attribute, a tensor, has been taken apart into these two."""
    return torch.full(shape, value, dtype=place.dtype(dtype), device=place.device)


@operator("Range")
def steps(start: Tensor, limit: Operand, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    count = max(math.ceil((number(limit) - number(start)) / number(delta)), 0)
    return (start + torch.arange(count, device=start.device) * delta).to(start.dtype)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0, place: Place) -> Tensor:
    return torch.ones_like(x, dtype=place.dtype(dtype) if dtype else None).triu(k).tril(k)


@operator("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    if not allowzero:
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    return x.reshape(shape)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if x.ndim > 1 and axis in (1, 1 - x.ndim):
        return x.flatten(1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: list[int] | int | None = None) -> Tensor:
    axes = _listed(axes)
    if any(x.shape[axis] != 1 for axis in axes):
        raise ValueError(f"the axes {axes} of {list(x.shape)} are not all of size 1")
    return x.squeeze(axes) if axes else x.squeeze()


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    rank = x.ndim + len(_listed(axes))
    for axis in sorted(axis_of(axis, rank) for axis in _listed(axes)):
        x = x.unsqueeze(axis)
    return x


def _listed(axes: list[int] | int | None) -> list[int]:
    return [axes] if isinstance(axes, int) else axes or []


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or [*reversed(range(x.ndim))])


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@operator("Split", outputs=None)
def split_up(
    x: Tensor, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    if not split:
        size = x.shape[axis]
        each = -(-size // outputs)
        split = [max(min(each, size - each * part), 0) for part in range(outputs)]
    return tuple(x.split(split, axis))


@operator("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    return x.expand(np.broadcast_shapes(tuple(x.shape), tuple(shape)))


@operator("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    # Keras enlarges images so. Unlike `repeat`, these steps are views and one copy.
    pairs = [*zip(repeats, x.shape, strict=True)]
    spaced = x.reshape([each for size in x.shape for each in (1, size)])
    expanded = spaced.expand([each for pair in pairs for each in pair])
    return expanded.contiguous().reshape([count * size for count, size in pairs])


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "CRD":
        return F.pixel_shuffle(x, blocksize)
    apart = torch.unflatten(x, 1, (blocksize, blocksize, -1)).permute(0, 3, 4, 1, 5, 2)
    return apart.flatten(4, 5).flatten(2, 3)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "CRD":
        return F.pixel_unshuffle(x, blocksize)
    apart = torch.unflatten(x.unflatten(3, (-1, blocksize)), 2, (-1, blocksize))
    return apart.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


@operator("Trilu")
def triangle(x: Tensor, k: Operand | None = None, *, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else number(k)
    return x.triu(diagonal) if upper else x.tril(diagonal)
