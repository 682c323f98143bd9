"""SBNet's ways of writing sizes, maps and block lists, checked and turned into skimconv's."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skimconv.core.checks import check_mask_dtype, check_memory, check_strided
from skimconv.ops.arguments import MAX_STEP, integer
from skimconv.ops.blocks.grid import Grid

R = TypeVar("R")
Vector: TypeAlias = Sequence[int] | Tensor | NDArray[np.integer[Any]]
Pair: TypeAlias = tuple[int, int]

_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Indices(Protocol):
    """What `reduce_mask` returns, or anything with the same attributes."""

    @property
    def active_block_indices(self) -> Tensor: ...
    @property
    def bin_counts(self) -> Tensor: ...


def with_old_keywords(function: Callable[..., R]) -> Callable[..., R]:
    """Accept `bsize=` for `dynamic_bsize=` and so on, as SBNet did until May 2018."""

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> R:
        for old in named.keys() & {"bcount", "bsize", "bstride", "boffset"}:
            if f"dynamic_{old}" in named:
                raise TypeError(f"{old} and dynamic_{old} are one argument, but both were given")
            named[f"dynamic_{old}"] = named.pop(old)
        return function(*arguments, **named)

    return call


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, (Tensor, np.ndarray)) else value


def number(name: str, value: int | Tensor, least: int) -> int:
    return integer(name, _plain(value), least)


def real(name: str, value: float | Tensor) -> float:
    plain = _plain(value)
    if not isinstance(plain, numbers.Real):
        raise TypeError(f"{name} is {plain!r}, but must be a real number")
    return float(plain)


def check_fields(name: str, value: object, fields: Sequence[str]) -> None:
    if not all(hasattr(value, field) for field in fields):
        raise TypeError(
            f"{name} is a {type(value).__name__}, but needs the attributes {', '.join(fields)}"
        )


def listed_in(indices: Indices) -> tuple[Tensor, Tensor]:
    """The count and the list, in the order that the copies take them."""
    check_fields("indices", indices, ["active_block_indices", "bin_counts"])
    return indices.bin_counts, indices.active_block_indices


def vector(name: str, value: Vector, length: int, least: int) -> list[int]:
    entries = _plain(value)
    if not isinstance(entries, (tuple, list)) or len(entries) != length:
        raise ValueError(f"{name} is {entries!r}, but must be a vector of length {length}")
    return [integer(name, _plain(entry), least, entries) for entry in entries]


def spatial(name: str, value: Vector) -> Pair:
    """The middle of `[1, height, width, 1]`."""
    first, height, width, last = entries = vector(name, value, 4, 1)
    if (first, last) != (1, 1):
        raise ValueError(f"{name} is {entries}, but its first and last entries must be 1")
    return height, width


def grid_of(bsize: Vector, bstride: Vector, boffset: Vector) -> Grid:
    return Grid(
        vector("bsize", bsize, 2, 1),
        vector("bstride", bstride, 2, 1),
        vector("boffset", boffset, 2, -MAX_STEP),
    )


def check_4d(name: str, tensor: Tensor, axes: str) -> None:
    check_strided(name, tensor)
    if tensor.ndim != 4:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [{axes}]")


def from_nhwc(name: str, tensor: Tensor) -> Tensor:
    check_4d(name, tensor, "N, H, W, C")
    return tensor.permute(0, 3, 1, 2)


def to_nhwc(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1)


def from_hwio(name: str, weight: Tensor) -> Tensor:
    check_4d(name, weight, "kh, kw, Cin, Cout")
    return weight.permute(3, 2, 0, 1)


def plane_of(mask: Tensor) -> Tensor:
    """The mask as [N, H, W]."""
    check_strided("mask", mask)
    if mask.ndim < 3 or mask.shape[3:] not in ((), (1,)):
        raise ValueError(
            f"mask has shape {list(mask.shape)}, but must be [N, H, W] or [N, H, W, 1]"
        )
    check_mask_dtype(mask)
    if mask.is_complex():
        raise TypeError(f"mask is {mask.dtype}, but must be real, since its values are compared")
    check_memory(mask=mask)
    return mask.flatten(2)


def triples(name: str, value: Tensor, axes: Sequence[str]) -> Tensor:
    """Integers shaped [*axes, 3], as int64."""
    tensor = torch.as_tensor(value) if isinstance(value, (list, tuple, np.ndarray)) else value
    check_strided(name, tensor)
    if tensor.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"{name} is {tensor.dtype}, but must hold integers: uint8 or signed ones")
    if tensor.shape[len(axes) :] != (3,):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but must be [{', '.join(axes)}, 3]"
        )
    check_memory(**{name: tensor})
    return tensor.long()


def check_range(name: str, rows: Tensor, limits: list[int]) -> None:
    wrong = (rows < 0) | (rows >= rows.new_tensor(limits))
    if wrong.any():
        raise ValueError(
            f"{name} holds {rows[wrong.any(-1)][0].tolist()}, which is out of range: entries must "
            f"be from 0 and below {limits}"
        )


def listed_corners(bin_counts: Vector, indices: Tensor, grid: Grid, x: Tensor) -> Tensor:
    """The corners in `x` [N, C, H, W] of the first `bin_counts[0]` blocks."""
    (count,) = vector("bin_counts", bin_counts, 1, 0)
    rows = triples("active_block_indices", indices, ["M"])
    if count > len(rows):
        raise ValueError(f"bin_counts is [{count}], but active_block_indices has {len(rows)} rows")
    # A grid may reach past the map, so refuse only positions that are far out at any stride.
    sides = zip(x.shape[2:], grid.extent, grid.offset, strict=True)
    limits = [len(x), *(size + extent + abs(offset) for size, extent, offset in sides)]
    check_range("active_block_indices", rows[:count], limits)
    return grid.corners(rows[:count].to(x.device))
