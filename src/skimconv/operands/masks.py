"""The sites that a mask marks on a dense tensor, pixel by pixel or patch by patch."""

from torch import Tensor

from skimconv.core.checks import as_flags, check_mask_shape, check_strided
from skimconv.operands.sites import Sites, check_readable, checked_shape


def marked_sites(x: Tensor, mask: Tensor | None) -> Sites:
    """Without a mask, those with a non-zero channel."""
    batch, spatial = _grid(x)
    if mask is None:
        return _flagged((x != 0).any(1, keepdim=True))
    check_strided("mask", mask)
    check_readable("mask", mask)
    check_mask_shape(mask.shape, batch, spatial)
    return _flagged(as_flags(mask.to(x.device), batch, spatial))


def patch_sites(x: Tensor, visible: Tensor) -> Sites:
    batch, spatial = _grid(x)
    check_strided("visible", visible)
    check_readable("visible", visible)
    leading, patches = visible.shape[: -len(spatial)], visible.shape[-len(spatial) :]
    if (
        leading not in ((), (batch,), (batch, 1), (1,), (1, 1))
        or len(patches) != len(spatial)
        or any(not count or size % count for size, count in zip(spatial, patches, strict=True))
    ):
        raise ValueError(
            f"visible has shape {list(visible.shape)}, but must be [{batch}, *patches], with a "
            f"number of patches that divides each axis of x's grid, {list(spatial)}"
        )
    flags = as_flags(visible.to(x.device), batch, patches)
    for axis, (size, count) in enumerate(zip(spatial, patches, strict=True)):
        flags = flags.repeat_interleave(size // count, 2 + axis)
    return _flagged(flags)


def _grid(x: Tensor) -> tuple[int, tuple[int, ...]]:
    check_strided("x", x)
    check_readable("x", x)
    if x.ndim < 3:
        raise ValueError(f"x has shape {list(x.shape)}, but must be [N, C, *spatial]")
    return x.shape[0], checked_shape(x.shape[2:])


def _flagged(flags: Tensor) -> Sites:
    """In ascending order, from booleans [N, 1, *spatial]."""
    return Sites(flags.flatten().nonzero().flatten(), flags.shape[0], tuple(flags.shape[2:]))
