"""Launches the kernels for a pruned weight. Padding is zeros; input and output are not empty."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm import scatter
from skimconv.backends.llvm import tiling as plan
from skimconv.backends.llvm.pruned import blocking
from skimconv.backends.llvm.pruned import kernel as kernels
from skimconv.backends.llvm.pruned.launches import kept, steps_of
from skimconv.backends.llvm.region import ActiveRows
from skimconv.core import memory
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.layout import dense_spec, is_channels_last, spec_of
from skimconv.geometry import Axis, Geometry
from skimconv.jit.kernel import Launch
from skimconv.jit.plans import planned
from skimconv.jit.tables import table
from skimconv.jit.target import current_target
from skimconv.jit.types import TYPE_OF
from skimconv.operands.pattern import Pattern

_DENSIFY_CHUNK = 1 << 13
_FEWEST_THINNED = 1 << 21  # elements; a smaller input does not repay a call into PyTorch
_MOST_PHASES = 64  # of a transposed stride, each of which is packed and launched on its own
_PACKING_CYCLES = 150  # for each non-zero, and 10,000 times to start; scattering needs none


def _out_channels(pattern: Pattern, geometry: Geometry) -> int:
    return pattern.shape[1] * geometry.groups if geometry.transposed else pattern.shape[0]


@planned
def _estimate(
    x: tuple[int, ...], dtype: torch.dtype, shape: tuple[int, ...], entries: int, geometry: Geometry
) -> tuple[float, bool]:
    """The cost over the dense convolution's, and whether the scatter kernel has the lower."""
    lanes = current_target().lanes(TYPE_OF[dtype])
    scattered = scatter.cycles(x[0], entries, geometry)
    outputs = shape[1] * geometry.groups if geometry.transposed else shape[0]
    phases = math.prod(axis.stride for axis in geometry.axes) if geometry.transposed else 1
    # A pattern with fewer non-zeros than taps is a signal rather than a layer, and seldom reused.
    tiled = _PACKING_CYCLES * (entries + 10_000.0) if entries < geometry.taps else 0.0
    if phases > _MOST_PHASES:
        tiled = math.inf
    else:
        for phase in geometry.phases():
            own = entries * phase.taps // geometry.taps
            counts = x[1], outputs, own, min(phase.taps, own)
            tiling = blocking.choose_tiling(phase, x[0], lanes, False, *counts)
            tiled += blocking.cycles(tiling, lanes, *counts[:3])
    narrow = geometry.input_shape if geometry.transposed else geometry.output_shape
    pairs = x[0] * math.prod(narrow) * geometry.taps
    weights = math.prod(shape)
    dense = (
        pairs * shape[0] * shape[1] / (1.9 * lanes)
        + weights / 2
        + x[0] * (math.prod(x[1:]) + outputs * math.prod(geometry.output_shape)) / 4
    )
    return min(tiled, scattered) / dense, scattered < tiled


def _scatters(x: Tensor, pattern: Pattern, geometry: Geometry) -> bool:
    return _estimate(x.shape, x.dtype, pattern.shape, pattern.positions.shape[0], geometry)[1]


def relative_cost(
    x: Tensor, pattern: Pattern, geometry: Geometry, active: ActiveRows | None
) -> float:
    """An estimate of `conv`'s time over that of the unmasked dense convolution."""
    cost, scatters = _estimate(
        x.shape, x.dtype, pattern.shape, pattern.positions.shape[0], geometry
    )
    if active is None or scatters:
        return cost
    out = dense_spec(
        (len(x), _out_channels(pattern, geometry), *geometry.output_shape),
        is_channels_last(x),
        x.dtype,
    )
    step = steps_of(spec_of(x), out, pattern, geometry, (IDENTITY, False))[0]
    return cost * step.active_tiles(active).share


def conv(
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    bias: Tensor | None,
    geometry: Geometry,
    active: ActiveRows | None,
    out: Tensor,
    activation: Activation = IDENTITY,
    residual: Tensor | None = None,
) -> None:
    """Write the active positions of `out`. The rest is as in the dense `conv`."""
    values = values.contiguous()
    is_plain = activation is IDENTITY and residual is None
    if is_plain and _scatters(x, pattern, geometry):
        y = scatter.conv(x, values, pattern, geometry, out.shape[1])
        if bias is not None:
            y += bias.view(-1, *[1] * geometry.rank)
        out.copy_(y if active is None else torch.where(active.flags, y, out))
        return
    bias = None if bias is None else bias.contiguous()
    if active is None:
        x, geometry = _without_stride(x, geometry)
    for step in steps_of(
        spec_of(x), spec_of(out), pattern, geometry, (activation, residual is not None)
    ):
        step.run(step.split(active), x=x, out=out, values=values, bias=bias, residual=residual)


def _without_stride(x: Tensor, geometry: Geometry) -> tuple[Tensor, Geometry]:
    """A planar input that one tap meets at a stride is thinned once, not by each slice singly."""
    axes = geometry.axes
    if geometry.taps > 1 or geometry.transposed or x.stride(-1) != 1 or axes[-1].stride == 1:
        return x, geometry
    if x.numel() < _FEWEST_THINNED or any(axis.before or axis.after > 0 for axis in axes):
        return x, geometry
    met = x[(slice(None),) * 2 + tuple(slice(0, a.output * a.stride, a.stride) for a in axes)]
    thinned = tuple(Axis(axis.output, axis.output, 1, 1, 1, 0) for axis in axes)
    return memory.empty(x, met.shape, False).copy_(met), geometry._replace(axes=thinned)


def gradients(
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    geometry: Geometry,
    active: ActiveRows | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those of `x`, `values` and the bias that are wanted."""
    for_x, for_values, for_bias = wanted
    grad_x = grad_values = None
    if active is not None:
        grad = torch.where(active.flags, grad, 0)
    if for_x:
        grad_x = memory.empty(x, x.shape, is_channels_last(x))
        conv(grad, values, pattern, None, geometry.adjoint(), None, grad_x)
    if for_values:
        grad_values = _values_gradient(grad, x, pattern, geometry, active).to(x.dtype)
    return grad_x, grad_values, grad.sum([0, *range(2, grad.ndim)]) if for_bias else None


def _values_gradient(
    grad: Tensor, x: Tensor, pattern: Pattern, geometry: Geometry, active: ActiveRows | None
) -> Tensor:
    if _scatters(x, pattern, geometry):
        return scatter.values_gradient(grad, x, pattern, geometry)
    steps = steps_of(spec_of(x), spec_of(grad), pattern, geometry, None)
    splits = [step.split(active) for step in steps]
    parts = max(split["parts"] for split in splits)
    sums = x.new_zeros((parts, len(pattern.positions)), dtype=memory.wide_dtype(x))
    for step, split in zip(steps, splits, strict=True):
        step.run(split, x=x, out=grad, sums=sums)
    return sums[0] if parts == 1 else sums.sum(0)


def densify(values: Tensor, pattern: Pattern) -> Tensor:
    """The dense weight, contiguous. It may share the memory of `values`."""
    size, values = math.prod(pattern.shape), values.detach().contiguous()

    def prepare() -> Launch | bool:
        positions, order = pattern.positions.numpy(), None
        if not (np.diff(positions) > 0).all():
            order = np.argsort(positions)
            positions = positions[order]
        elif len(positions) == size:
            return False
        return kernels.densify(TYPE_OF[values.dtype]).prepare(
            starts=table(
                np.searchsorted(positions, np.arange(0, size + _DENSIFY_CHUNK, _DENSIFY_CHUNK))
            ),
            order=None if order is None else table(order),
            places=torch.from_numpy((positions % _DENSIFY_CHUNK).astype(np.int16)),
            size=size,
            chunk=_DENSIFY_CHUNK,
        )

    launch = kept(pattern, "densify", (values.dtype, current_target()), prepare)
    if isinstance(launch, bool):
        return values.view(pattern.shape)
    dense = values.new_empty(pattern.shape)
    launch(plan.ceil_div(size, _DENSIFY_CHUNK), values=values, dense=dense)
    return dense
