"""From masks to lists of blocks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from skimconv.compat.sbnet.arguments import (
    Vector,
    check_fields,
    grid_of,
    plane_of,
    real,
    spatial,
    triples,
    vector,
    with_old_keywords,
)
from skimconv.compat.sbnet.sizes import (
    BlockParams,
    axes_of,
    block_padding,
    block_params_of,
    calc_block_params,
)
from skimconv.core.private import eager
from skimconv.ops.blocks.grid import Grid


class ReduceMask(NamedTuple):
    active_block_indices: Tensor  # int32 [M, 3]: sample and grid position, ascending
    bin_counts: Tensor  # int32 [1] on the CPU: M


@with_old_keywords
@eager
def reduce_mask(
    mask: Tensor,
    dynamic_bcount: Vector,
    dynamic_bsize: Vector,
    dynamic_bstride: Vector,
    dynamic_boffset: Vector,
    tol: float,
    avgpool: bool = False,
    name: str | None = None,
) -> ReduceMask:
    """The blocks in which a value of `mask`, or with `avgpool` their mean, is above `tol`.

    The mean is over the whole block, with zeros for cells outside the mask.
    """
    values, counts = plane_of(mask).detach().float(), vector("bcount", dynamic_bcount, 2, 0)
    grid, tol = grid_of(dynamic_bsize, dynamic_bstride, dynamic_boffset), real("tol", tol)
    if avgpool:
        active = grid.sums(values, counts) / math.prod(grid.extent) > tol
    else:
        active = grid.holds_any(values > tol, counts)
    indices = active.nonzero().int().contiguous()
    return ReduceMask(indices, torch.tensor([len(indices)], dtype=torch.int32, device="cpu"))


def convert_mask_to_indices_custom(
    mask: Tensor, block_params: BlockParams, tol: float, avgpool: bool = False
) -> ReduceMask:
    """`reduce_mask` on the grid of `block_params`."""
    check_fields("block_params", block_params, BlockParams._fields)
    grid = block_params.bsize, block_params.bstrides, block_params.boffset
    return reduce_mask(mask, block_params.bcount, *grid, tol, avgpool)


def convert_mask_to_indices(
    mask: Tensor, bsize: Vector, ksize: Vector, strides: Vector, padding: str, tol: float
) -> Tensor:
    """int32 `[M, 3]`: the blocks of the zero-padded mask whose maximum is above `tol`."""
    values = plane_of(mask)
    axes = axes_of([*values.shape, 1], ksize, strides, padding)
    params = block_params_of(axes, spatial("bsize", bsize))
    rows, columns = block_padding(axes, params)
    padded = functional.pad(values, (*columns, *rows))
    sides = zip(padded.shape[1:], params.bsize, params.bstrides, strict=True)
    counts = [max((size - block) // step + 1, 0) for size, block, step in sides]
    found = reduce_mask(padded, counts, params.bsize, params.bstrides, (0, 0), tol)
    return found.active_block_indices


def upsample_indices(indices: Tensor, ksize: Vector, strides: Vector) -> Tensor:
    """int32 `[M, bh, bw, 3]`: each cell of the blocks of size `ksize` that lie `strides` apart."""
    height, width = size = spatial("ksize", ksize)
    grid = Grid(size, spatial("strides", strides), (0, 0))
    corners = grid.corners(triples("indices", indices, ["M"]))
    cells = corners.new_ones(1, height, width).nonzero().view(height, width, 3)
    return (corners[:, None, None] + cells).int().contiguous()


def convert_mask_to_block_indices(
    mask: Tensor, bsize: Vector, ksize: Vector, strides: Vector, padding: str, tol: float
) -> Tensor:
    """`convert_mask_to_indices` as `[M, bh, bw, 3]`: each cell's place in the padded input."""
    indices = convert_mask_to_indices(mask, bsize, ksize, strides, padding, tol)
    params = calc_block_params([*mask.shape[:3], 1], bsize, ksize, strides, padding)
    return upsample_indices(indices, bsize, [1, *params.bstrides, 1])
