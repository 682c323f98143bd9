"""Launches the per-pixel kernels. Maps are [N, C, *spatial] of one shape and dtype, not empty."""

from typing import Any

import torch
from torch import Tensor

from skimconv.backends.triton import tiles
from skimconv.backends.triton.arguments import as_epilogue, as_map, index_type, is_planar
from skimconv.backends.triton.launch import card_of, ceil_div, launch
from skimconv.backends.triton.pointwise import kernel as kernels
from skimconv.backends.triton.region import ActiveRows, row_arguments
from skimconv.core import memory
from skimconv.core.activation import IDENTITY, Activation


def _launch(
    kernel: Any, leader: Tensor, active: ActiveRows | None, maps: dict[str, Any], **rest: Any
) -> None:
    """The tiles lie as the memory of `leader` does."""
    channels, tile = leader.shape[1], tiles.patch(is_planar(leader))
    total = leader.numel() // channels
    needed = ceil_div(total, tile.positions) * ceil_div(channels, tile.channels)
    launch(
        kernel,
        min(needed, 4 * card_of(leader.device).programs),
        leader.device,
        sizes=tuple(leader.shape[2:]),
        channels=channels,
        INDEX=index_type(*(each for each in maps.values() if each is not None)),
        POSITIONS=tile.positions,
        CHANNELS=tile.channels,
        **{name: None if each is None else as_map(each, channels) for name, each in maps.items()},
        **row_arguments(active, total),
        **rest,
    )


def affine(
    x: Tensor,
    active: ActiveRows | None,
    out: Tensor,
    scaling: tuple[Tensor, Tensor] | None = None,
    residual: Tensor | None = None,
    slopes: Tensor | None = None,
    activation: Activation = IDENTITY,
) -> None:
    """Write the active pixels of `out`; with the defaults, a copy.

    The scale and shift in `scaling`, and `slopes`, are contiguous [C] of the dtype of sums.
    """
    scale, shift = scaling or (None, None)
    maps, epilogue = (
        {"x": x, "residual": residual, "out": out},
        as_epilogue(shift, None, activation),
    )
    _launch(kernels.affine, out, active, maps, scale=scale, slopes=slopes, epilogue=epilogue)


def hold(x: Tensor, active: ActiveRows | None, held: Tensor, threshold: float) -> Tensor:
    """Take the active pixels that moved by more than `threshold` into `held`, and mark them."""
    changed = x.new_zeros((len(x), 1, *x.shape[2:]), dtype=torch.bool)
    limit = x.new_full((1,), threshold, dtype=memory.wide_dtype(x))
    _launch(kernels.hold, x, active, {"x": x, "held": held}, changed=changed, limit=limit)
    return changed
