"""Block copies by indexing. `corners` is int64 [blocks, 1 + rank]: a sample and a first cell.

Boxes may pass the tensor's edges, and one whose sample does not exist lies wholly outside.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from skimconv.backends.torch.limits import check_indexed_cells
from skimconv.core.memory import wide_dtype


def _cells(corners: Tensor, extents: Sequence[int], of: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's number among all pixels `of` a tensor, and whether it is one of them."""
    check_indexed_cells("blocks", len(corners), math.prod(extents))
    if not len(corners):  # their extents may be huge
        none = corners.new_empty(0, *extents)
        return none, none.bool()
    pixel = corners[:, 0]
    inside = (pixel >= 0) & (pixel < len(of))
    for axis, (extent, size) in enumerate(zip(extents, of.shape[2:], strict=True), 1):
        at = corners[:, axis, None] + torch.arange(extent, device=corners.device)
        at = at.view(len(corners), *[1] * (axis - 1), extent)
        pixel, inside = pixel[..., None] * size + at, inside[..., None] & (at >= 0) & (at < size)
    return pixel, inside


def _coordinates(pixel: Tensor, of: Tensor) -> tuple[Tensor, ...]:
    # `torch.unravel_index` would import SymPy, which takes a second.
    found: list[Tensor] = []
    for size in reversed(of.shape[2:]):
        found.insert(0, pixel % size)
        pixel = pixel // size
    return pixel, *found


def gather(x: Tensor, corners: Tensor, extents: Sequence[int]) -> Tensor:
    """[blocks, C, *extents] in any layout, with zeros outside `x`."""
    if not x.numel():
        return x.new_zeros(len(corners), x.shape[1], *extents)
    pixel, inside = _cells(corners, extents, x)
    rows = x.movedim(1, -1)[_coordinates(pixel * inside, x)]
    return rows.masked_fill_(~inside[..., None], 0).movedim(-1, 1)


def _updates(
    stack: Tensor, corners: Tensor, base: Tensor, add: bool
) -> tuple[tuple[Tensor, ...], Tensor]:
    """Each pixel once, with its new channels: `index_put` has no order among repeated ones."""
    pixel, inside = _cells(corners, stack.shape[2:], base)
    pixels, slots = pixel[inside].unique(return_inverse=True)
    places, rows = _coordinates(pixels, base), stack.movedim(1, -1)[inside]
    if add:
        wide = wide_dtype(base)
        sums = base.movedim(1, -1)[places].to(wide).index_add(0, slots, rows.to(wide))
        return places, sums.to(base.dtype)
    order = torch.arange(len(slots), device=slots.device)
    return places, rows[torch.zeros_like(pixels).scatter_reduce_(0, slots, order, "amax")]


def scatter(stack: Tensor, corners: Tensor, base: Tensor, add: bool) -> None:
    """Write or add each block to `base`, in order. An added stack may be of a narrower dtype."""
    base.movedim(1, -1).index_put_(*_updates(stack, corners, base, add))


def scattered(stack: Tensor, corners: Tensor, base: Tensor, add: bool) -> Tensor:
    """`scatter` on a copy, in a form that `torch.func` can transform."""
    return base.movedim(1, -1).index_put(*_updates(stack, corners, base, add)).movedim(-1, 1)
