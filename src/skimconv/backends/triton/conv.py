"""Launches a dense convolution or its transpose."""

from collections.abc import Hashable

from torch import Tensor

from skimconv.backends.triton import tiles, weights
from skimconv.backends.triton.arguments import (
    as_epilogue,
    as_map,
    as_walk,
    farthest,
    index_type,
    vector,
)
from skimconv.backends.triton.kernels.gather import gather
from skimconv.backends.triton.launch import card_of, ceil_div, launch
from skimconv.backends.triton.rows import ActiveRows, row_arguments
from skimconv.geometry import Geometry
from skimconv.operands.activation import IDENTITY, Activation
from skimconv.operands.layout import in_layout, rows_of
from skimconv.operands.rounding import Rounding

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
    whose weight never changes may pass the same `packings` each time, to keep it packed. Sums
    are direct, which suits every `rounding`.
    """
    x, card = staged(x, geometry, active), card_of(x.device)
    grouped = weights.by_output(weight, geometry.groups, geometry.transposed)
    groups, outputs, inputs = grouped.shape[:3]
    packings = {} if packings is None else packings
    for walk in geometry.walks():
        if (taps := walk.kernel_coordinates) not in packings:
            packings[taps] = weights.packed(weights.taps_of(grouped, walk))
        total, added = len(x) * walk.rows, None if residual is None else rows_of(residual, walk)
        tile = tiles.product(total, outputs, groups, x.dtype, card)
        needed = ceil_div(total, tile.rows) * groups * ceil_div(outputs, tile.outputs)
        launch(
            gather,
            needed if active is None else min(needed, card.programs),
            x.device,
            x=as_map(x, inputs),
            weight=packings[taps],
            out=as_map(rows_of(out, walk), outputs),
            epilogue=as_epilogue(bias, added, activation),
            walk=as_walk(walk),
            groups=groups,
            inputs=inputs,
            outputs=outputs,
            depth=walk.taps * inputs,
            VECTOR=vector(x, inputs),
            INDEX=index_type(x, weight, out, farthest(walk)),
            ROWS=tile.rows,
            STEP=tiles.step(x.dtype),
            **row_arguments(None if active is None else active.of(walk), total),
            **tiles.product_options(tile, x.dtype, card),
        )


def staged(x: Tensor, geometry: Geometry, active: ActiveRows | None) -> Tensor:
    """`x`, or a channels-last copy where every tap will read all of it: only that loads vectors."""
    is_reread = active is None and geometry.taps > 1
    is_wide = x.shape[1] // geometry.groups >= _FEWEST_STAGED_CHANNELS
    return in_layout(x, True) if is_reread and is_wide and x.stride(1) != 1 else x
