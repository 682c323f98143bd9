"""Launches block copies. `corners` is int64 [blocks, 1 + rank]: each box's sample and first cell.

Boxes may pass the tensor's edges, and one whose sample does not exist lies wholly outside.
"""

from typing import Any

from torch import Tensor

from skimconv.backends.triton import tiles
from skimconv.backends.triton.arguments import as_map, is_planar
from skimconv.backends.triton.blocks import kernel as kernels
from skimconv.backends.triton.launch import ceil_div, launch

_NUMBERED_TOGETHER = 512


def _cells(tensor: Tensor, stack: Tensor) -> dict[str, Any]:
    return {
        "sizes": (len(tensor), *tensor.shape[2:]),
        "extents": tuple(stack.shape[2:]),
        "cells": stack.numel() // stack.shape[1],
    }


def _copy(kernel: Any, tensor: Tensor, stack: Tensor, /, **rest: Any) -> None:
    cells, channels, tile = _cells(tensor, stack), stack.shape[1], tiles.patch(is_planar(tensor))
    launch(
        kernel,
        ceil_div(cells["cells"], tile.positions) * ceil_div(channels, tile.channels),
        stack.device,
        stack=as_map(stack, channels),
        channels=channels,
        POSITIONS=tile.positions,
        CHANNELS=tile.channels,
        **cells,
        **rest,
    )


def gather(x: Tensor, corners: Tensor, stack: Tensor) -> None:
    """Fill `stack` [blocks, C, *extents] from `x`, with zeros outside it."""
    if stack.numel():
        _copy(
            kernels.gather_blocks, x, stack, x=as_map(x, x.shape[1]), corners=corners.contiguous()
        )


def scatter(stack: Tensor, corners: Tensor, base: Tensor, add: bool) -> None:
    """Write or add each block to `base`, in order. An added stack may be of a narrower dtype."""
    if not (stack.numel() and base.numel()):
        return
    cells = _cells(base, stack)
    pixels = corners.new_empty(cells["cells"])
    launch(
        kernels.number_pixels,
        ceil_div(len(pixels), _NUMBERED_TOGETHER),
        base.device,
        pixels=pixels,
        corners=corners.contiguous(),
        POSITIONS=_NUMBERED_TOGETHER,
        **cells,
    )
    pixels, order = pixels.sort(stable=True)
    target = as_map(base, base.shape[1])
    _copy(kernels.scatter_blocks, base, stack, base=target, pixels=pixels, order=order, ADDS=add)
