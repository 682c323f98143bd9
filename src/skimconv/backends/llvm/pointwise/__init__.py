"""Launches the per-pixel kernels. Maps are [N, C, *spatial] of one shape and dtype, not empty.

A map that is written is dense in either layout.
"""

from typing import Any

import torch
from torch import Tensor

from skimconv.backends.llvm import tiling
from skimconv.backends.llvm.pointwise import kernel as kernels
from skimconv.backends.llvm.region import ActiveRows
from skimconv.core import memory
from skimconv.core.activation import IDENTITY, Activation
from skimconv.jit import threads
from skimconv.jit.types import TYPE_OF

_ELEMENT_PRODUCTS = 8  # the time of reading and writing one


def _map(name: str, tensor: Tensor | None) -> dict[str, Any]:
    flat = None if tensor is None else tensor.flatten(2)
    sample, channel, pixel = (0, 1, 0) if flat is None else flat.stride()
    return {
        name: flat,
        f"{name}_sample": sample,
        f"{name}_channel": channel,
        f"{name}_pixel": pixel,
    }


def _rows(x: Tensor, active: ActiveRows | None) -> dict[str, Any]:
    batch, channels = x.shape[:2]
    count = x.numel() // channels if active is None else active.count
    tasks = tiling.task_count(count * channels * _ELEMENT_PRODUCTS, threads.count())
    return {
        "tasks": tasks,
        "rows": None if active is None else active.listed(),
        "count": count,
        "chunk": tiling.ceil_div(count, tasks),
        "pixels": x.numel() // (batch * channels),
        "channels": channels,
    }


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
    given = scaling is not None, residual is not None, slopes is not None
    kernels.affine(TYPE_OF[x.dtype], *given, activation).launch(
        scale=scale,
        shift=shift,
        slopes=slopes,
        **_rows(x, active),
        **_map("x", x),
        **_map("residual", residual),
        **_map("out", out),
    )


def hold(x: Tensor, active: ActiveRows | None, held: Tensor, threshold: float) -> Tensor:
    """Take the active pixels that moved by more than `threshold` into `held`, and mark them."""
    changed = x.new_zeros((len(x), 1, *x.shape[2:]), dtype=torch.bool)
    kernels.hold(TYPE_OF[x.dtype]).launch(
        changed=changed,
        limit=x.new_full((1,), threshold, dtype=memory.wide_dtype(x)),
        **_rows(x, active),
        **_map("x", x),
        **_map("held", held),
    )
    return changed
