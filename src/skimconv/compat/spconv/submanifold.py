"""Submanifold convolution of rows that share sites, with the pairs of spconv's CPU build.

There, every row pairs with itself at the centre tap, and in both directions with the first row of
each neighbouring site that comes later in row-major order.

Extra rows are few. So one convolution takes all the rows as they lie, with each extra row moved
to a sample of its own, and a small second one adds the pairs that the extra rows lost by that.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from skimconv.compat.spconv.repeats import Repeats
from skimconv.core.private import eager
from skimconv.operands.sites import MAX_CELLS, Sites, kept_in, ravel, unravel
from skimconv.operands.sparse import at_sites, without_channels
from skimconv.ops.conv import conv

_LOOK_UPS_AT_ONCE = 2**20


class _ExtraPairs(NamedTuple):
    """Laid out in samples of the kernel's size, two for each extra row.

    In one it stands at the centre as the only target, and in the other as the only source.
    """

    sources: Sites
    source_rows: Tensor
    targets: Sites
    target_rows: Tensor


@eager
def conv_with_repeats(
    features: Tensor,
    repeats: Repeats,
    weight: Tensor,
    bias: Tensor | None,
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    window = tuple(weight.shape[2:]), tuple(dilation)
    rows = at_sites(features, kept_in(repeats.cache, "apart", lambda: _set_apart(repeats)))
    y = conv(rows, weight, bias, 1, "same", dilation, groups, sites=rows).features
    pairs = kept_in(repeats.cache, window, lambda: _extra_pairs(repeats, *window))
    sources = at_sites(features.index_select(0, pairs.source_rows), pairs.sources)
    targets = without_channels(pairs.targets)
    lost = conv(sources, weight, None, 1, "same", 1, groups, sites=targets).features
    return y.index_add_(0, pairs.target_rows, lost)


def _set_apart(repeats: Repeats) -> Sites:
    sites, count = repeats.sites, len(repeats.extras)
    if (sites.batch_size + count) * sites.cells > MAX_CELLS:
        raise ValueError(
            f"indices has {count} repeated rows and spatial_shape is {list(sites.spatial_shape)}, "
            "but batch_size and those rows together, times the cells, must be at most 2^62"
        )
    keys = sites.keys[repeats.places]
    samples = torch.arange(count, device=keys.device) + sites.batch_size
    keys[repeats.extras] = samples * sites.cells
    return Sites(keys, sites.batch_size + count, sites.spatial_shape)


@torch.inference_mode(False)  # autograd saves row numbers
def _extra_pairs(
    repeats: Repeats, kernel: tuple[int, ...], dilation: tuple[int, ...]
) -> _ExtraPairs:
    count, volume = len(repeats.extras), math.prod(kernel)
    owners, taps, neighbours = _later_neighbours(repeats, kernel, dilation)
    around = owners * volume + taps
    centres = torch.arange(count, device=around.device) * volume + volume // 2
    second_half = count * volume
    return _ExtraPairs(
        Sites(torch.cat([around, centres + second_half]), 2 * count, kernel),
        torch.cat([neighbours, repeats.extras]),
        Sites(torch.cat([centres, around + second_half]), 2 * count, kernel),
        torch.cat([repeats.extras, neighbours]),
    )


def _later_neighbours(
    repeats: Repeats, kernel: tuple[int, ...], dilation: tuple[int, ...]
) -> list[Tensor]:
    """For each: the number of the extra row, the tap, and the neighbour's first row."""
    sites, volume = repeats.sites, math.prod(kernel)
    keys = sites.keys[repeats.places[repeats.extras]]
    taps = torch.arange(volume // 2 + 1, volume, device=keys.device)
    axes = zip(unravel(taps, kernel), kernel, dilation, strict=True)
    offsets = torch.stack([taps * 0, *((tap - size // 2) * gap for tap, size, gap in axes)])
    ends = keys.new_tensor(sites.grid)[:, None, None]
    found, step = [], max(_LOOK_UPS_AT_ONCE // volume, 1)
    for start in range(0, len(keys), step):
        centres = torch.stack(unravel(keys[start : start + step], sites.grid))
        cells = centres[:, :, None] + offsets[:, None]
        is_inside = ((cells >= 0) & (cells < ends)).all(0)
        places = sites.rows_of(ravel(cells, sites.grid))
        owners, which = (is_inside & (places >= 0)).nonzero().unbind(1)
        found.append(torch.stack([owners + start, taps[which], places[owners, which]]))
    owners, used, places = torch.cat(found, 1)
    return [owners, used, repeats.firsts[places]]
