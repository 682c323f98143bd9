"""Launches the gather kernel for a convolution or its transpose."""

import functools
import math
from array import array
from typing import Any

from torch import Tensor

from skimconv.backends.llvm import plan, relayout
from skimconv.backends.llvm.jit import threads
from skimconv.backends.llvm.jit.target import Tile, current_target
from skimconv.backends.llvm.jit.types import TYPE_OF
from skimconv.backends.llvm.kernels.gather import gather
from skimconv.backends.llvm.kernels.panels import describe_weight
from skimconv.backends.llvm.kernels.taps import TapTables, describe_walk
from skimconv.backends.llvm.rows import ActiveRows, rows_of
from skimconv.geometry import Geometry, Walk

_MOST_FETCHED_BYTES = 512  # of a row; beyond these the hardware's own prefetcher has caught on


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    active: ActiveRows | None,
    out: Tensor,
) -> None:
    """Write the active positions of `out`. No operand is empty."""
    dtype, groups = TYPE_OF[x.dtype], geometry.groups
    x = staged(x, out, geometry, active)
    tile, width, panels = tiling(x, out.shape[1], groups)
    variant = gather(dtype, tile, is_planar(x), geometry.padding_mode)
    for walk in geometry.walks():
        rows, row_count = rows_of(walk, x.shape[0], active)
        if row_count == 0:
            continue
        panel_size = (1 + walk.taps * x.shape[1] // groups) * width
        split = plan.split(
            row_count, tile.rows, panels, panel_size, dtype.widened.size, threads.count()
        )
        variant.launch(
            split.slabs * split.chunks,
            x=x,
            weight=weight,
            bias=bias,
            out=rows_view(out, walk, geometry),
            x_channel=x.stride(1),
            bias_stride=0 if bias is None else bias.stride(0),
            out_channel=out.stride(1),
            zeros=zero_row(x.shape[1]),
            fetched_bytes=fetched_bytes(x, rows),
            rows=rows,
            row_count=row_count,
            chunk_rows=split.chunk_rows,
            chunks=split.chunks,
            panel_count=panels,
            slab_panels=split.slab_panels,
            slab=split.slab_panels * panel_size,
            **table_arguments(walk, x, out, plan.gather_block_tiles(walk.taps)),
            **panel_arguments(walk, weight, groups, geometry.transposed),
        )


def is_planar(x: Tensor) -> bool:
    return x.stride(1) != 1 and x.shape[1] > 1


def staged(x: Tensor, out: Tensor, geometry: Geometry, active: ActiveRows | None) -> Tensor:
    """`x`, or a channels-last copy if its elements are used often enough to repay one."""
    if not is_planar(x):
        return x
    rows = math.prod(geometry.input_shape if geometry.transposed else geometry.output_shape)
    uses = rows / math.prod(geometry.input_shape) * geometry.taps * out.shape[1] / geometry.groups
    share = 1 if active is None else active.share
    return relayout.channels_last(x) if plan.repays_copy(x.shape[1], uses * share) else x


def tiling(x: Tensor, channels: int, groups: int) -> tuple[Tile, int, int]:
    """The register tile for `channels` results, a panel's width, and the number of panels."""
    target = current_target()
    lanes = target.lanes(TYPE_OF[x.dtype])
    tile = plan.choose_tile(target.tiles, lanes, channels // groups)
    width = tile.vectors * lanes
    return tile, width, groups * plan.ceil_div(channels // groups, width)


def rows_view(out: Tensor, walk: Walk, geometry: Geometry) -> Tensor:
    """A view that starts at the walk's first row."""
    return out[(..., *walk.slices)] if geometry.transposed else out


@functools.lru_cache(maxsize=64)
def zero_row(channels: int) -> "array[int]":
    """What a tap on zero padding reads, for any dtype."""
    return array("q", [0]) * channels


def fetched_bytes(x: Tensor, rows: Tensor | None) -> int:
    """Listed rows jump about, so the hardware cannot foresee them."""
    return 0 if rows is None or is_planar(x) else min(x.shape[1] * x.itemsize, _MOST_FETCHED_BYTES)


def table_arguments(walk: Walk, x: Tensor, out: Tensor, block_tiles: int) -> dict[str, Any]:
    strides = (x.stride(), x.itemsize), (out.stride(), out.itemsize)
    return _table_arguments(walk, x.shape[0], strides, block_tiles)


@functools.lru_cache(maxsize=1024)
def _table_arguments(
    walk: Walk, batch: int, strides: tuple[tuple[tuple[int, ...], int], ...], block_tiles: int
) -> dict[str, Any]:
    x_bytes, out_bytes = ([step * size for step in steps] for steps, size in strides)
    legs = describe_walk(walk, batch, x_bytes, out_bytes)
    return {"legs": legs, **TapTables.arguments(walk, block_tiles)}


def panel_arguments(walk: Walk, weight: Tensor, groups: int, inputs_first: bool) -> dict[str, Any]:
    taps = tuple([leg.taps for leg in walk.legs])
    return describe_weight(taps, weight.shape, weight.stride(), groups, inputs_first)
