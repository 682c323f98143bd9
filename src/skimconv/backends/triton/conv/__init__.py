"""Launches a dense convolution or its transpose."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from skimconv.backends.triton import arguments, tiles
from skimconv.backends.triton.arguments import (
    as_epilogue,
    as_map,
    as_phase,
    farthest,
    index_type,
    vector,
)
from skimconv.backends.triton.backward import Gradients, gradients_by
from skimconv.backends.triton.conv.kernel import direct, weight_gradient
from skimconv.backends.triton.launch import card_of, ceil_div, launch
from skimconv.backends.triton.region import ActiveRows, row_arguments
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.layout import in_layout, rows_of
from skimconv.core.memory import wide_dtype
from skimconv.core.problem import Rounding
from skimconv.geometry import Geometry

_FEWEST_STAGED_CHANNELS = 8


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    active: ActiveRows | None,
    out: Tensor,
    activation: Activation = IDENTITY,
    residual: Tensor | None = None,
    packings: dict[Hashable, Tensor] | None = None,
    rounding: Rounding = Rounding.ANY,
) -> None:
    """Write the active positions of `out`. No operand is empty.

    `residual` is another tensor with the strides of `out`, added before the activation. A caller
    whose weight never changes may pass the same `packings` each time, to keep it packed.
    Accumulators are direct, which suits every `rounding`.
    """
    x, card = staged(x, geometry, active), card_of(x.device)
    grouped = arguments.by_output(weight, geometry.groups, geometry.transposed)
    groups, outputs, inputs = grouped.shape[:3]
    packings = {} if packings is None else packings
    for phase in geometry.phases():
        if (taps := phase.kernel_coordinates) not in packings:
            packings[taps] = arguments.packed(arguments.taps_of(grouped, phase))
        total, added = len(x) * phase.rows, None if residual is None else rows_of(residual, phase)
        tile = tiles.product(total, outputs, groups, x.dtype, card)
        needed = ceil_div(total, tile.rows) * groups * ceil_div(outputs, tile.outputs)
        launch(
            direct,
            needed if active is None else min(needed, card.programs),
            x.device,
            x=as_map(x, inputs),
            weight=packings[taps],
            out=as_map(rows_of(out, phase), outputs),
            epilogue=as_epilogue(bias, added, activation),
            phase=as_phase(phase),
            groups=groups,
            inputs=inputs,
            outputs=outputs,
            depth=phase.taps * inputs,
            VECTOR=vector(x, inputs),
            INDEX=index_type(x, weight, out, farthest(phase)),
            ROWS=tile.rows,
            STEP=tiles.step(x.dtype),
            **row_arguments(None if active is None else active.of(phase), total),
            **tiles.product_options(tile, x.dtype, card),
        )


def staged(x: Tensor, geometry: Geometry, active: ActiveRows | None) -> Tensor:
    """`x`, or a channels-last copy where every tap will read all of it: only that loads vectors."""
    is_reread = active is None and geometry.taps > 1
    is_wide = x.shape[1] // geometry.groups >= _FEWEST_STAGED_CHANNELS
    return in_layout(x, True) if is_reread and is_wide and x.stride(1) != 1 else x


def gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    active: ActiveRows | None,
    wanted: Sequence[bool],
) -> Gradients:
    return gradients_by(
        lambda grad, *rest: conv(grad, weight, None, *rest),
        lambda grad: _of_weight(grad, x, weight, geometry, active),
        *(grad, x, geometry, active, wanted),
    )


def _of_weight(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, active: ActiveRows | None
) -> Tensor:
    x, grad = (staged(each, geometry, active) for each in (x, grad))
    # A tap of a transposed convolution may belong to a phase that has no output.
    result = (torch.zeros_like if geometry.transposed else torch.empty_like)(weight)
    grouped = arguments.by_output(result, geometry.groups, geometry.transposed)
    (groups, outputs, inputs), card = grouped.shape[:3], card_of(x.device)
    for phase in geometry.phases():
        if not phase.taps:
            continue
        total, depth, step = len(x) * phase.rows, phase.taps * inputs, tiles.step(x.dtype)
        tile = tiles.product(depth, outputs, groups, x.dtype, card)
        needed = groups * ceil_div(outputs, tile.outputs) * ceil_div(depth, tile.rows)
        parts = tiles.parts(needed, ceil_div(total, step), card)
        own = arguments.taps_of(grouped, phase).movedim(2, -1)
        partial = x.new_empty((parts, *own.shape), dtype=wide_dtype(x))
        launch(
            weight_gradient,
            parts * needed,
            x.device,
            x=as_map(x, inputs),
            grad=as_map(rows_of(grad, phase), outputs),
            partial=partial,
            phase=as_phase(phase),
            groups=groups,
            inputs=inputs,
            outputs=outputs,
            depth=depth,
            parts=parts,
            INDEX=index_type(x, weight, grad, farthest(phase)),
            COLUMNS=tile.rows,
            STEP=step,
            **row_arguments(None if active is None else active.of(phase), total),
            **tiles.product_options(tile, x.dtype, card),
        )
        own.copy_(partial.sum(0))
    return result
