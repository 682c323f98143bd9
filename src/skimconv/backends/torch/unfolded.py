"""Convolution at the active positions only: gather their patches, multiply, and scatter.

    for each phase, and each chunk of its active rows:
        patches[row, tap, channel] = x at that row and tap, or 0 on padding
        out[row] = activation(patches[row] @ matrix + bias + residual[row])

The gradients take the same chunks. Sums are float32, or float64 for such operands. No operand is
empty.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from skimconv.backends.torch.padding import source_of
from skimconv.backends.torch.pointwise import finished
from skimconv.backends.torch.region import ActiveRows, Chunk, Place, chunks, numbered, read, write
from skimconv.core import memory
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.layout import in_layout, is_channels_last, rows_of
from skimconv.core.problem import Rounding
from skimconv.geometry import Geometry, Phase

# Costs, in the products that PyTorch's dense convolution does in the same time on a CPU.
_GATHERED_PRODUCT = 1.5
_GATHERED_ELEMENT = 180  # from a channels-first input; half of that from a channels-last one
_GATHERED_TAP = 900  # its coordinates, and the start of a copy
_DENSE_ELEMENT = 30  # an output, written and then masked
_WALK = 30e6  # the calls for a few chunks

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def repays(
    geometry: Geometry, in_channels: int, out_channels: int, batch: int, share: float
) -> bool:
    """Whether gathering that share of the outputs beats a dense convolution and masking it."""
    outputs = batch * math.prod(geometry.output_shape)
    narrow = batch * math.prod(geometry.input_shape) if geometry.transposed else outputs
    taps, products = narrow * geometry.taps, in_channels * out_channels / geometry.groups
    is_depthwise = geometry.groups == in_channels > 1
    each_tap = _GATHERED_TAP + _GATHERED_PRODUCT * products
    each_tap += _GATHERED_ELEMENT * (out_channels if is_depthwise else in_channels)
    gathered = taps * each_tap + outputs * out_channels * _GATHERED_ELEMENT
    phases = math.prod(axis.stride for axis in geometry.axes) if geometry.transposed else 1
    dense = taps * products + outputs * out_channels * _DENSE_ELEMENT
    return share * gathered + phases * _WALK < dense


class _Patches(NamedTuple):
    """Where the taps of some rows fall."""

    place: Place  # broadcasts to [rows, *kernel], and is inside the input
    kept: Tensor | None  # [rows, taps], false on padding; None if all are

    def cleared(self, values: Tensor) -> Tensor:
        """Fresh [rows, taps, channels], with zeros for the taps that are not kept."""
        if self.kept is not None:
            # A product would keep NaN, and `masked_fill_` takes as long as the multiplication.
            bits = _BITS[values.itemsize]
            values.view(bits).bitwise_and_(self.kept.to(bits).neg_()[:, :, None])
        return values

    def of(self, x: Tensor) -> Tensor:
        return self.cleared(read(x, self.place).flatten(1, -2)).to(memory.wide_dtype(x))


def _patches(phase: Phase, chunk: Chunk, counted: Tensor | None = None) -> _Patches:
    """Rows that are not `counted` keep no tap."""
    sample, *coordinates = (each.view(-1, *[1] * len(phase.legs)) for each in chunk.place)
    place, kept = [sample], None if counted is None else counted.view(sample.shape)
    for number, (leg, row) in enumerate(zip(phase.legs, coordinates, strict=True), 1):
        taps = torch.arange(len(leg.taps), device=row.device) * leg.reach + leg.origin
        at = torch.add(taps.view(-1, *[1] * (len(phase.legs) - number)), row, alpha=leg.step)
        reach, travel = (len(leg.taps) - 1) * leg.reach, (len(leg.rows) - 1) * leg.step
        if leg.origin + min(reach, 0) >= 0 and leg.origin + travel + max(reach, 0) < leg.size:
            place.append(at)
            continue
        place.append(source_of(at, leg.size, phase.padding_mode))
        if phase.padding_mode == "zeros":
            kept = place[-1] == at if kept is None else kept & (place[-1] == at)
    if kept is not None:
        kept = kept.expand(-1, *map(len, phase.kernel_coordinates)).flatten(1)
    return _Patches(place, kept)


def _chunks_of(phase: Phase, active: ActiveRows | None, x: Tensor, out: Tensor) -> Iterator[Chunk]:
    grid = len(x), *(len(leg.rows) for leg in phase.legs)
    rows = None if active is None else active.of(phase)
    return chunks(rows, grid, phase.taps, max(x.shape[1], out.shape[1]), x)


def _taps_of(phase: Phase, weight: Tensor, geometry: Geometry) -> Tensor:
    """A view [groups, *kernel, inputs, outputs] of the taps that `phase` uses."""
    taps = (slice(each.start, each.stop, each.step) for each in phase.kernel_coordinates)
    grouped = torch.unflatten(weight[(slice(None), slice(None), *taps)], 0, (geometry.groups, -1))
    return grouped.movedim((1, 2), (-2, -1) if geometry.transposed else (-1, -2))


class _Matrices:
    """The three products of a phase, on patches [rows, taps, C] and on rows [rows, K]."""

    def __init__(self, taps: Tensor) -> None:
        self._groups, *_, self._inputs, _ = taps.shape
        self._matrices = taps.flatten(1, -2).to(memory.wide_dtype(taps)).contiguous()

    def _by_group(self, values: Tensor) -> Tensor:
        """[rows, ..., channels] as [groups, rows, all else]."""
        return torch.unflatten(values, -1, (self._groups, -1)).movedim(-2, 0).flatten(2)

    def forward(self, patches: Tensor) -> Tensor:
        return (self._by_group(patches) @ self._matrices).transpose(0, 1).flatten(1)

    def for_patches(self, grad: Tensor) -> Tensor:
        parts = torch.unflatten(self._by_group(grad) @ self._matrices.mT, 2, (-1, self._inputs))
        return parts.movedim(0, 2).flatten(2).contiguous()

    def for_taps(self, patches: Tensor, grad: Tensor) -> Tensor:
        """In the order of `_taps_of`."""
        return self._by_group(patches).mT @ self._by_group(grad)


class _PerChannel:
    """The same with one input channel in each group, where matrices would be tiny."""

    def __init__(self, taps: Tensor) -> None:
        weights = taps.flatten(1, -2).to(memory.wide_dtype(taps))
        self._weights = weights.permute(2, 1, 0).contiguous()  # [multiplier, taps, groups]

    def _by_output(self, grad: Tensor) -> tuple[Tensor, ...]:
        return grad.view(len(grad), 1, -1, len(self._weights)).unbind(3)

    def forward(self, patches: Tensor) -> Tensor:
        return torch.stack([(patches * each).sum(1) for each in self._weights], 2).flatten(1)

    def for_patches(self, grad: Tensor) -> Tensor:
        parts = map(torch.mul, self._by_output(grad), self._weights)
        return sum(parts, next(parts)).contiguous()

    def for_taps(self, patches: Tensor, grad: Tensor) -> Tensor:
        return torch.stack([(patches * each).sum(0).T for each in self._by_output(grad)], 2)


def _products(taps: Tensor) -> _Matrices | _PerChannel:
    return _PerChannel(taps) if len(taps) > 1 == taps.shape[-2] else _Matrices(taps)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    active: ActiveRows | None,
    out: Tensor,
    activation: Activation = IDENTITY,
    residual: Tensor | None = None,
    packings: object = None,
    rounding: Rounding = Rounding.ANY,
) -> None:
    """Write the active positions of `out`. `residual` is added before the activation.

    Nothing is kept in `packings`, and sums are direct, which suits every `rounding`.
    """
    for phase in geometry.phases():
        products, rows = _products(_taps_of(phase, weight, geometry)), rows_of(out, phase)
        for chunk in _chunks_of(phase, active, x, out):
            y = products.forward(_patches(phase, chunk).of(x))
            added = None if residual is None else read(rows_of(residual, phase), chunk.place)
            y = finished(y if bias is None else y.add_(bias), added, activation)
            write(rows, chunk.place, chunk.repeating(y))


def gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    active: ActiveRows | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those of `x`, `weight` and the bias that are wanted. Padding is zeros."""
    (for_x, for_weight, for_bias), wide = wanted, memory.wide_dtype(x)
    grad_x = memory.zeros(x, x.shape, True, wide) if for_x else None
    grad_weight = weight.new_zeros(weight.shape, dtype=wide) if for_weight else None
    grad_bias = grad.new_zeros(grad.shape[1], dtype=wide) if for_bias else None
    for phase in geometry.phases():
        products = _products(_taps_of(phase, weight, geometry))
        for chunk in _chunks_of(phase, active, x, grad):
            rows, counted = read(rows_of(grad, phase), chunk.place).to(wide), None
            if chunk.real < chunk.size:
                counted = chunk.is_real()
                rows.masked_fill_(~counted[:, None], 0)
            if grad_bias is not None:
                grad_bias += rows.sum(0)
            if not phase.taps:
                continue
            patches = _patches(phase, chunk, counted)
            if grad_weight is not None:
                taps = _taps_of(phase, grad_weight, geometry)
                taps += products.for_taps(patches.of(x), rows).view(taps.shape)
            if grad_x is not None:
                parts = patches.cleared(products.for_patches(rows)).flatten(0, 1)
                pixels = grad_x.movedim(1, -1).view(-1, x.shape[1])
                pixels.index_add_(0, numbered(patches.place, x).flatten(), parts)
    return (
        None if grad_x is None else in_layout(grad_x.to(x.dtype), is_channels_last(x)),
        None if grad_weight is None else grad_weight.to(x.dtype),
        None if grad_bias is None else grad_bias.to(x.dtype),
    )
