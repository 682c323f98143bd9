"""Sizes and coordinates as MinkowskiEngine's callers give them, and the order of the axes.

Its tap numbers run fastest along the first axis, and PyTorch's along the last. So all that goes to
skimconv has its spatial axes reversed, and a layer's kernel serves as the weight without a copy.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from skimconv.core.checks import check_strided
from skimconv.ops.arguments import per_axis
from skimconv.ops.coordinates.points import cells_of, check_points

Sizes: TypeAlias = int | Sequence[int] | np.ndarray[Any, Any] | Tensor


def sizes(name: str, value: Sizes, rank: int, least: int = 1) -> list[int]:
    plain: Any = value.tolist() if isinstance(value, (np.ndarray, Tensor)) else value
    return per_axis(name, plain, rank, least)


def reverse_axes(coordinates: Tensor) -> Tensor:
    """Of `[n, 1 + D]`. The batch index stays first."""
    return torch.cat([coordinates[:, :1], coordinates[:, 1:].flip(1)], 1)


def floored(name: str, coordinates: Tensor, rank: int | None = None) -> Tensor:
    """`[n, 1 + D]` of any real dtype, as int64."""
    check_points(name, coordinates, rank)
    return cells_of(coordinates, [1] * (coordinates.shape[1] - 1))


def as_int32(name: str, coordinates: Tensor) -> Tensor:
    """Rounded down. A plain cast would wrap around."""
    check_strided(name, coordinates)
    whole = coordinates.detach().floor() if coordinates.is_floating_point() else coordinates
    exact = whole.double()
    if not (fits := (exact >= -(2**31)) & (exact < 2**31)).all():
        raise ValueError(f"{name} holds {whole[~fits][0].item()}, but must fit int32")
    return whole.int()
