"""Launches the gather kernel for a convolution or its transpose."""

import functools
from array import array
from typing import Any

from torch import Tensor

from skimconv.backends.llvm import plan
from skimconv.backends.llvm.jit import threads
from skimconv.backends.llvm.jit.target import current_target
from skimconv.backends.llvm.jit.types import TYPE_OF
from skimconv.backends.llvm.kernels.gather import gather
from skimconv.backends.llvm.kernels.panels import describe_weight
from skimconv.backends.llvm.kernels.taps import TapTables, describe_walk
from skimconv.backends.llvm.rows import ActiveRows, rows_of
from skimconv.geometry import Geometry, Walk

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides


@functools.lru_cache(maxsize=256)
def _fixed_arguments(
    walk: Walk,
    groups: int,
    transposed: bool,
    x: Layout,
    weight: Layout,
    out_strides: tuple[int, ...],
    size: int,
) -> dict[str, Any]:
    (batch, channels, *_), x_strides = x
    x_bytes, out_bytes = [s * size for s in x_strides], [s * size for s in out_strides]
    return {
        "legs": describe_walk(walk, batch, x_bytes, out_bytes),
        "rank": len(walk.legs),
        "taps": walk.taps,
        "zeros": array("q", [0]) * channels,
        "x_channel": x_strides[1],
        "out_channel": out_strides[1],
        **TapTables.scratch_for(walk, plan.tiles_per_block(walk.taps)),
        **describe_weight(walk, *weight, groups, transposed),
    }


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    active: ActiveRows | None,
    out: Tensor,
) -> None:
    """Write the active positions of `out`. No operand is empty."""
    dtype, target, groups = TYPE_OF[x.dtype], current_target(), geometry.groups
    lanes, outputs = target.lanes(dtype), out.shape[1] // groups
    tile = plan.choose_tile(target, lanes, outputs)
    width = tile.vectors * lanes
    panels = groups * plan.ceil_div(outputs, width)
    planar = x.stride(1) != 1 and x.shape[1] > 1
    variant = gather(dtype, tile, planar, geometry.padding_mode)
    layouts = (x.shape, x.stride()), (weight.shape, weight.stride()), out.stride()
    for walk in geometry.walks():
        rows, row_count = rows_of(walk, len(x), active)
        if row_count == 0:
            continue
        fixed = _fixed_arguments(walk, groups, geometry.transposed, *layouts, dtype.size)
        panel_size = (1 + fixed["taps"] * fixed["inputs"]) * width
        split = plan.split(
            row_count, tile.rows, panels, panel_size, dtype.widened.size, threads.count()
        )
        variant.launch(
            split.slabs * split.chunks,
            x=x,
            weight=weight,
            bias=bias,
            bias_stride=0 if bias is None else bias.stride(0),
            out=out[(..., *walk.slices)] if geometry.transposed else out,
            rows=rows,
            row_count=row_count,
            chunk_rows=split.chunk_rows,
            chunks=split.chunks,
            block_rows=plan.tiles_per_block(fixed["taps"]) * tile.rows,
            panel_count=panels,
            slab_panels=split.slab_panels,
            slab=split.slab_panels * panel_size,
            **fixed,
        )
