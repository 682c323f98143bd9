"""Masks say which output positions to compute."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_mask_shape(shape: Sequence[int], batch: int, spatial: Sequence[int]) -> None:
    leading = list(shape[: -len(spatial)])
    if list(shape[-len(spatial) :]) != list(spatial) or leading not in ([], [batch], [batch, 1], [1], [1, 1]):
        raise ValueError(
            f"mask has shape {list(shape)}, but it marks output positions, so its shape must be "
            f"{list(spatial)}, {[batch, *spatial]} or {[batch, 1, *spatial]}"
        )


def as_flags(mask: Tensor, batch: int, spatial: Sequence[int]) -> Tensor:
    """A mask of any accepted form as booleans [N, 1, *spatial]."""
    flags = mask if mask.dtype == torch.bool else mask.bool()
    if flags.ndim == len(spatial) + 1:
        flags = flags.unsqueeze(1)
    return flags.expand(batch, 1, *spatial)
