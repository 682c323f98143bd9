"""Between the rows of a sparse tensor and its samples: spreading values, and joining batches."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from skimconv.core.checks import check_strided
from skimconv.operands.sites import Sites, check_cells, ravel, unravel


def sample_of_each_row(sites: Sites) -> Tensor:
    return sites.keys // sites.cells


def spread(rows: Tensor, sites: Sites) -> Tensor:
    """From [N, C] to [n, C]."""
    check_strided("rows", rows)
    if rows.ndim != 2 or rows.shape[0] != sites.batch_size:
        raise ValueError(
            f"rows has shape {list(rows.shape)}, but must be [{sites.batch_size}, C]: one row for "
            "each sample"
        )
    if rows.device != sites.keys.device:
        raise ValueError(f"rows is on {rows.device}, but must be with x on {sites.keys.device}")
    return rows.index_select(0, sample_of_each_row(sites))


def read_at(dense: Tensor, sites: Sites) -> Tensor:
    """[n, C] from a tensor that broadcasts to [N, C, *spatial], without expanding it."""
    batch, channels, *spatial = dense.shape
    if any(size not in (1, full) for size, full in zip((batch, *spatial), sites.grid, strict=True)):
        raise ValueError(
            f"an operand has shape {list(dense.shape)}, but must broadcast to batch size "
            f"{sites.batch_size} and grid {list(sites.spatial_shape)}"
        )
    if math.prod(spatial) == 1:
        rows = dense.reshape(batch, channels).to(sites.keys.device)
        return spread(rows.expand(sites.batch_size, channels), sites)
    columns, own = unravel(sites.keys, sites.grid), (batch, *spatial)
    if own == sites.grid:
        return dense.movedim(1, -1)[tuple(columns)]
    # The gradient of an expanded view would have the size of the whole grid.
    cells = torch.stack([column % size for column, size in zip(columns, own, strict=True)])
    return dense.movedim(1, -1).flatten(0, -2).index_select(0, ravel(cells, own))


def joined(batches: Sequence[Sites]) -> Sites:
    """One batch after another, with their coordinates, on the least grid that holds them all."""
    shape = tuple(map(max, zip(*(each.spatial_shape for each in batches), strict=True)))
    check_cells(sum(each.batch_size for each in batches), shape)
    keys, before = [], 0
    for each in batches:
        own = each.keys
        if each.spatial_shape != shape:
            own = ravel(torch.stack(unravel(own, each.grid)), (each.batch_size, *shape))
        keys.append(own + before * math.prod(shape))
        before += each.batch_size
    return Sites(torch.cat(keys), before, shape)
