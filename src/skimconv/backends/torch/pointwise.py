"""Work on each pixel by itself. Maps are [N, C, *spatial] of one shape and dtype, not empty."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from skimconv.backends.torch.region import ActiveRows, chunks, read, write
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.memory import wide_dtype

_MOST_GATHERED_SHARE = 0.25  # above it, gathering and scattering cost more than a whole pass
_LEAST_GATHERED_ELEMENTS = 1 << 16  # below it, so do their further calls

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "identity": lambda x: x,
    "clamp": torch.clamp,
    "leaky_relu": F.leaky_relu,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


def finished(y: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    y = y if residual is None else y + residual
    return _ACTIVATIONS[activation.kind](y, *activation.numbers)


def mapped(
    x: Tensor,
    scaling: tuple[Tensor, Tensor] | None,
    residual: Tensor | None,
    slopes: Tensor | None,
    activation: Activation,
) -> Tensor:
    """What `affine` writes, for all of `x`, which may also be rows [n, C]."""
    y = x
    if scaling is not None:
        scale, shift = (each.view(-1, *[1] * (x.ndim - 2)) for each in scaling)
        y = torch.addcmul(shift, x, scale)
    y = finished(y, residual, activation)
    return (y if slopes is None else F.prelu(y, slopes.to(y.dtype))).to(x.dtype)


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
    if active is None:
        out.copy_(mapped(x, scaling, residual, slopes, activation))
    elif active.share > _MOST_GATHERED_SHARE or x.numel() < _LEAST_GATHERED_ELEMENTS:
        torch.where(active.flags, mapped(x, scaling, residual, slopes, activation), out, out=out)
    else:
        for chunk in chunks(active, (len(x), *x.shape[2:]), 1, x.shape[1], x):
            added = None if residual is None else read(residual, chunk.place)
            rows = mapped(read(x, chunk.place), scaling, added, slopes, activation)
            write(out, chunk.place, chunk.repeating(rows))


def hold(x: Tensor, active: ActiveRows | None, held: Tensor, threshold: float) -> Tensor:
    """Take the active pixels that moved by more than `threshold` into `held`, and mark them.

    NaN on either side is beyond every threshold. Integers and booleans are taken too.
    """
    wide = wide_dtype(x) if x.is_floating_point() or x.is_complex() else torch.int64
    is_near = ((x.to(wide) - held.to(wide)).abs() <= threshold) | (x == held)
    changed = ~is_near.all(1, keepdim=True)
    if active is not None:
        changed &= active.flags
    torch.where(changed, x, held, out=held)
    return changed
