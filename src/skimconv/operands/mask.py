"""Masks say which output positions to compute."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

# Of the integers, floats and bits that PyTorch names, those that it can compare with zero.
_NUMBERS = re.compile(r"torch\.(bool|u?int(8|16|32|64)|b?float(8_\w+|16|32|64)|complex\d+)")
_DTYPES = frozenset(
    each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype) and _NUMBERS.fullmatch(str(each))
)


def check_mask_dtype(mask: Tensor) -> None:
    if mask.dtype not in _DTYPES:
        raise TypeError(
            f"mask is {mask.dtype}, but must hold booleans or numbers that are neither quantised "
            "nor packed"
        )


def check_mask_shape(shape: Sequence[int], batch: int, spatial: Sequence[int]) -> None:
    leading = list(shape[: -len(spatial)])
    accepted: tuple[list[int], ...] = [], [batch], [batch, 1], [1], [1, 1]
    if list(shape[-len(spatial) :]) != list(spatial) or leading not in accepted:
        raise ValueError(
            f"mask has shape {list(shape)}, but it marks output positions, so its shape must be "
            f"{list(spatial)}, {[batch, *spatial]} or {[batch, 1, *spatial]}"
        )


def as_flags(mask: Tensor, batch: int, spatial: Sequence[int]) -> Tensor:
    """A mask of any accepted form as booleans [N, 1, *spatial]."""
    check_mask_dtype(mask)
    flags = mask if mask.dtype == torch.bool else mask.bool()
    if flags.ndim == len(spatial) + 1:
        flags = flags.unsqueeze(1)
    return flags.expand(batch, 1, *spatial)
