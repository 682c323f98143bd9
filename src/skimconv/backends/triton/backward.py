"""What the gradients of dense, depthwise and pruned convolution share. Padding is zeros."""

from collections.abc import Callable, Sequence

from torch import Tensor

from skimconv.backends.triton import pointwise, tables
from skimconv.backends.triton.region import ActiveRows, Growth
from skimconv.core import memory
from skimconv.core.layout import is_channels_last
from skimconv.geometry import Geometry, SlidingAxis

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def gradients_by(
    convolve: Callable[[Tensor, Geometry, ActiveRows | None, Tensor], None],
    of_weight: Callable[[Tensor], Tensor],
    grad: Tensor,
    x: Tensor,
    geometry: Geometry,
    active: ActiveRows | None,
    wanted: Sequence[bool],
) -> Gradients:
    """Those of `x`, the weight and the bias that are wanted.

    Under a mask, the input's gradient is the adjoint at only the inputs that the mask reaches.
    """
    for_x, for_weight, for_bias = wanted
    last, reached, grad_x = is_channels_last(x), None, None
    if active is not None:
        given, grad = grad, memory.zeros(grad, grad.shape, last)
        pointwise.affine(given, active, grad)
    if for_x:
        if active is not None:
            growth = tables.kept(("reach", geometry), x.device, lambda: _reach(geometry))
            reached = ActiveRows(growth(active.flags))
        grad_x = (memory.empty if active is None else memory.zeros)(x, x.shape, last)
        convolve(grad, geometry.adjoint(), reached, grad_x)
    grad_bias = grad.sum([0, *range(2, grad.ndim)]) if for_bias else None
    return grad_x, of_weight(grad) if for_weight else None, grad_bias


def _reach(geometry: Geometry) -> Growth:
    """From outputs to the inputs that they read."""
    axes = [axis.swapped() if geometry.transposed else axis for axis in geometry.axes]
    sliding = [SlidingAxis(*axis, after=axis.after) for axis in axes]
    spans = [axis.windows() if geometry.transposed else axis.readers() for axis in sliding]
    return Growth((1, 1, *geometry.output_shape), spans)
