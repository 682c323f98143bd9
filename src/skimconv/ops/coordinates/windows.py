"""Convolution and pooling from one `Coordinates` to another, as those of two aligned grids."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from skimconv.core.checks import check_strided
from skimconv.operands.pruned import PrunedWeight
from skimconv.operands.reduce import check_reduce
from skimconv.operands.sites import Sites
from skimconv.operands.sparse import at_sites, without_channels
from skimconv.ops.arguments import MAX_STEP, Ints, per_axis
from skimconv.ops.conv import conv, conv_transpose
from skimconv.ops.coordinates.box import Box
from skimconv.ops.coordinates.sets import (
    Coordinates,
    box_of,
    check_is_coordinates,
    reads_coordinates,
    sites_in,
)
from skimconv.ops.pool import avg_pool, max_pool


@reads_coordinates
def conv_between(
    features: Tensor,
    source: Coordinates,
    target: Coordinates,
    weight: Tensor | PrunedWeight,
    bias: Tensor | None = None,
    *,
    padding: Ints | None = None,
    dilation: Ints = 1,
    groups: int = 1,
    transposed: bool = False,
) -> Tensor:
    """Convolve features `[n, C]` at `source`, and return those at `target`, `[m, K]`.

    Tap `j` of an axis reads the source at `site + (j * dilation - padding) * source.stride`.

    Args:
        weight: As for `conv`, or for `conv_transpose` if `transposed`.
        padding: How far the window reaches back. By default an odd kernel is centred, and an even
            one starts at the site.
        transposed: The adjoint: tap `j` adds a source site's product to the target at
            `site + (j * dilation - padding) * target.stride`.
    """
    _check_sets(source, target)
    if not isinstance(weight, PrunedWeight):
        check_strided("weight", weight)
    if weight.ndim != 2 + len(source.stride) or 0 in weight.shape[2:]:
        raise ValueError(
            f"weight has shape {list(weight.shape)}, but must have two channel axes and the "
            f"{len(source.stride)} spatial axes of source, none of them empty"
        )
    if transposed:
        fine, coarse, stride, ends, gaps = _align(
            target, source, weight.shape[2:], padding, dilation
        )
        x, sites = at_sites(features, coarse), without_channels(fine)
        return conv_transpose(x, weight, bias, stride, ends, 0, groups, gaps, sites=sites).features
    fine, coarse, stride, ends, gaps = _align(source, target, weight.shape[2:], padding, dilation)
    x, sites = at_sites(features, fine), without_channels(coarse)
    return conv(x, weight, bias, stride, ends, gaps, groups, sites=sites).features


@reads_coordinates
def pool_between(
    features: Tensor,
    source: Coordinates,
    target: Coordinates,
    kernel_size: Ints,
    reduce: str = "mean",
    *,
    padding: Ints | None = None,
    dilation: Ints = 1,
) -> Tensor:
    """The `"mean"`, `"max"` or `"sum"` of the source sites in each window of `conv_between`.

    A window without any gives 0.
    """
    _check_sets(source, target)
    check_reduce(reduce)
    kernel = per_axis("kernel_size", kernel_size, len(source.stride), 1)
    fine, coarse, stride, ends, gaps = _align(source, target, kernel, padding, dilation)
    x, sites = at_sites(features, fine), without_channels(coarse)
    if reduce == "max":
        return max_pool(x, kernel, stride, ends, gaps, sites=sites).features
    divisor = 1 if reduce == "sum" else None
    pooled = avg_pool(x, kernel, stride, ends, divisor_override=divisor, dilation=gaps, sites=sites)
    return pooled.features


def _check_sets(source: Coordinates, target: Coordinates) -> None:
    check_is_coordinates("source", source)
    check_is_coordinates("target", target)
    if (len(target.stride), target.device) != (len(source.stride), source.device):
        raise ValueError(
            f"target has {len(target.stride)} spatial axes and is on {target.device}, but like "
            f"source it must have {len(source.stride)} and be on {source.device}"
        )


class _Aligned(NamedTuple):
    """Windows slide over the fine grid, and there is one for each cell of the coarse grid."""

    fine: Sites
    coarse: Sites
    stride: list[int]
    padding: list[tuple[int, int]]
    dilation: list[int]


def _align(
    fine: Coordinates,
    coarse: Coordinates,
    kernel: Sequence[int],
    padding: Ints | None,
    dilation: Ints,
) -> _Aligned:
    """On their own grids where padding can relate those, or else on a box around both."""
    gaps = per_axis("dilation", dilation, len(kernel), 1)
    spans = [(size - 1) * gap for size, gap in zip(kernel, gaps, strict=True)]
    back = [span // 2 if size % 2 else 0 for size, span in zip(kernel, spans, strict=True)]
    if padding is not None:
        back = per_axis("padding", padding, len(kernel), 0)
        if any(cells > span for cells, span in zip(back, spans, strict=True)):
            raise ValueError(
                f"padding is {padding!r}, but the window must hold its site: at most {spans}"
            )
    reaches = [
        (cells * step, (span - cells) * step)
        for cells, span, step in zip(back, spans, fine.stride, strict=True)
    ]
    unit = tuple(map(math.gcd, fine.stride, coarse.stride))
    under, over = box_of(fine), box_of(coarse)
    if unit != fine.stride or (ends := _padding(under, over, reaches)) is None:
        under = under.joined(over, unit)
        over = under.at_stride(coarse.stride)
        if (ends := _padding(under, over, reaches)) is None:
            raise ValueError(
                f"kernel_size is {list(kernel)} and dilation {gaps}, but a window must reach "
                "fewer than 2^31 cells each way"
            )
    stride = [step // cell for step, cell in zip(coarse.stride, unit, strict=True)]
    gaps = [gap * step // cell for gap, step, cell in zip(gaps, fine.stride, unit, strict=True)]
    return _Aligned(sites_in(under, fine), sites_in(over, coarse), stride, ends, gaps)


def _padding(
    under: Box, over: Box, reaches: Sequence[tuple[int, int]]
) -> list[tuple[int, int]] | None:
    """That of `under` for one window at each cell of `over`, if any gives exactly those."""
    if under.batch_size != over.batch_size:
        return None
    ends, under_last, over_last = [], under.last, over.last
    for axis, (back, ahead) in enumerate(reaches):
        cell = under.stride[axis]
        before = (under.origin[axis] - over.origin[axis] + back) // cell
        after = (over_last[axis] + ahead - under_last[axis]) // cell
        # The last window may stop short of the end, but not by so much that another would fit.
        if not (0 <= before <= MAX_STEP and -over.stride[axis] // cell < after <= MAX_STEP):
            return None
        ends.append((before, max(after, 0)))
    return ends
