"""Launches the kernels for a convolution's gradients. Padding is zeros and nothing is empty."""

from collections.abc import Sequence

import torch
from torch import Tensor

from skimconv.backends.triton import conv, tiles, weights
from skimconv.backends.triton.arguments import as_map, as_walk, farthest, index_type
from skimconv.backends.triton.backward import Gradients, gradients_by
from skimconv.backends.triton.kernels.gather import weight_gradient
from skimconv.backends.triton.launch import card_of, ceil_div, launch
from skimconv.backends.triton.rows import ActiveRows, row_arguments
from skimconv.geometry import Geometry
from skimconv.operands.allocate import wide_dtype
from skimconv.operands.layout import rows_of


def gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    active: ActiveRows | None,
    wanted: Sequence[bool],
) -> Gradients:
    return gradients_by(
        lambda grad, *rest: conv.conv(grad, weight, None, *rest),
        lambda grad: _of_weight(grad, x, weight, geometry, active),
        *(grad, x, geometry, active, wanted),
    )


def _of_weight(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, active: ActiveRows | None
) -> Tensor:
    x, grad = (conv.staged(each, geometry, active) for each in (x, grad))
    # A tap of a transposed convolution may belong to a phase that has no output.
    result = (torch.zeros_like if geometry.transposed else torch.empty_like)(weight)
    grouped = weights.by_output(result, geometry.groups, geometry.transposed)
    (groups, outputs, inputs), card = grouped.shape[:3], card_of(x.device)
    for walk in geometry.walks():
        if not walk.taps:
            continue
        total, depth, step = len(x) * walk.rows, walk.taps * inputs, tiles.step(x.dtype)
        tile = tiles.product(depth, outputs, groups, x.dtype, card)
        needed = groups * ceil_div(outputs, tile.outputs) * ceil_div(depth, tile.rows)
        parts = tiles.parts(needed, ceil_div(total, step), card)
        own = weights.taps_of(grouped, walk).movedim(2, -1)
        partial = x.new_empty((parts, *own.shape), dtype=wide_dtype(x))
        launch(
            weight_gradient,
            parts * needed,
            x.device,
            x=as_map(x, inputs),
            grad=as_map(rows_of(grad, walk), outputs),
            partial=partial,
            walk=as_walk(walk),
            groups=groups,
            inputs=inputs,
            outputs=outputs,
            depth=depth,
            parts=parts,
            INDEX=index_type(x, weight, grad, farthest(walk)),
            COLUMNS=tile.rows,
            STEP=step,
            **row_arguments(None if active is None else active.of(walk), total),
            **tiles.product_options(tile, x.dtype, card),
        )
        own.copy_(partial.sum(0))
    return result
