"""Block copies by indexing."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from skimconv.core.checks import check_indexed_cells
from skimconv.core.layout import in_layout
from skimconv.core.machine import Machine
from skimconv.core.memory import wide_dtype
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import BlockCopy, BlockInputs, Move
from skimconv.core.region import Region


class MoveBlocks(Plan[BlockCopy, BlockInputs, Tensor]):
    name, solves = "torch", BlockCopy

    @staticmethod
    def estimate(problem: BlockCopy, machine: Machine) -> Cost:
        return Cost.flat(1)

    def run(self, inputs: BlockInputs, out: Tensor | None, region: Region | None) -> Tensor:
        problem = self.problem
        if out is None:
            return in_layout(gather(*inputs, problem.block.shape[2:]), problem.map.is_channels_last)
        out.movedim(1, -1).index_put_(*_updates(*inputs, out, problem.move is Move.ADD))
        return out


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


def scattered(stack: Tensor, corners: Tensor, base: Tensor, add: bool) -> Tensor:
    """A copy of `base` with the blocks written or added, which `torch.func` can transform."""
    return base.movedim(1, -1).index_put(*_updates(stack, corners, base, add)).movedim(-1, 1)
