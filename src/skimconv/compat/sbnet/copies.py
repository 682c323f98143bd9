"""Copies between a map and a stack of its blocks."""

from torch import Tensor

from skimconv.compat.sbnet.arguments import (
    Vector,
    from_nhwc,
    grid_of,
    listed_corners,
    to_nhwc,
    with_old_keywords,
)
from skimconv.core.checks import check_shape, check_strided
from skimconv.ops.blocks import grid as blocks_grid
from skimconv.ops.blocks.grid import Grid


@with_old_keywords
def sparse_gather(
    x: Tensor,
    bin_counts: Vector,
    active_block_indices: Tensor,
    dynamic_bsize: Vector,
    dynamic_bstride: Vector,
    dynamic_boffset: Vector,
    transpose: bool = False,
    name: str | None = None,
) -> Tensor:
    """The blocks of `x` as `[M, bh, bw, C]`, or transposed `[M, C, bh, bw]`; 0 outside `x`."""
    source, grid = from_nhwc("x", x), grid_of(dynamic_bsize, dynamic_bstride, dynamic_boffset)
    corners = listed_corners(bin_counts, active_block_indices, grid, source)
    stack = blocks_grid.gather(source, corners, grid.extent)
    return stack if transpose else to_nhwc(stack)


@with_old_keywords
def sparse_scatter(
    x: Tensor,
    bin_counts: Vector,
    active_block_indices: Tensor,
    ybase: Tensor,
    dynamic_bsize: Vector,
    dynamic_bstride: Vector,
    dynamic_boffset: Vector,
    add: bool,
    atomic: bool = False,
    transpose: bool = False,
    name: str | None = None,
) -> Tensor:
    """A copy of `ybase` with the blocks of the stack `x` written or added, in their order."""
    grid = grid_of(dynamic_bsize, dynamic_bstride, dynamic_boffset)
    _check_overlap(grid, add, atomic)
    operands = _operands(x, bin_counts, active_block_indices, ybase, grid, transpose)
    return to_nhwc(blocks_grid.scatter(*operands, bool(add), inplace=False))


@with_old_keywords
def sparse_scatter_var(
    x: Tensor,
    bin_counts: Vector,
    active_block_indices: Tensor,
    ybase: Tensor,
    dynamic_bsize: Vector,
    dynamic_bstride: Vector,
    dynamic_boffset: Vector,
    add: bool,
    atomic: bool = False,
    transpose: bool = False,
    name: str | None = None,
) -> Tensor:
    """`sparse_scatter` into `ybase` itself, which is returned. It records no gradient."""
    grid = grid_of(dynamic_bsize, dynamic_bstride, dynamic_boffset)
    _check_overlap(grid, add, atomic)
    operands = _operands(x, bin_counts, active_block_indices, ybase, grid, transpose)
    blocks_grid.scatter(*operands, bool(add), inplace=True)
    return ybase


def _check_overlap(grid: Grid, add: bool, atomic: bool) -> None:
    overlaps = any(step < size for step, size in zip(grid.stride, grid.extent, strict=True))
    if add and overlaps and not atomic:
        raise ValueError(
            f"bstride {grid.stride} is below bsize {grid.extent}, so add=True needs atomic=True"
        )


def _operands(
    x: Tensor, bin_counts: Vector, indices: Tensor, ybase: Tensor, grid: Grid, transpose: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The stack, its corners and the base."""
    check_strided("x", x)
    base = from_nhwc("ybase", ybase)
    corners, channels = listed_corners(bin_counts, indices, grid, base), base.shape[1]
    block = (channels, *grid.extent) if transpose else (*grid.extent, channels)
    check_shape("x", x, (len(corners), *block))
    return x if transpose else from_nhwc("x", x), corners, base
