"""Pooling of any rank and padding: PyTorch's own operator if it has one, else axis by axis.

The forward functions are differentiable, so PyTorch's transforms can see through them.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from skimconv.backends.torch.conv import NATIVE_RANK
from skimconv.core import memory
from skimconv.core.checks import check_indexed_cells, check_pooled_axes
from skimconv.core.layout import in_layout
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Pool, Pooled
from skimconv.core.region import Region
from skimconv.geometry import AdaptiveAxis, Pooling, SlidingAxis, Spans

aten = torch.ops.aten

_FEW_TAPS = 64
_LONGEST_WHOLE = 1 << 22
_FEWEST_LINES = 16  # along an axis, that together outweigh its tables


def tables_outweigh(problem: Pool) -> bool:
    """Making them takes up to 90 bytes for each position of an axis, on every backend.

    They list the outputs, and the inputs too where an average spreads its gradient. The gradient of
    a maximum has its indices instead.
    """
    pooling, spreads = problem.pooling, problem.average and problem.training
    if pooling.longest_axis <= _LONGEST_WHOLE or (problem.backward and not problem.average):
        return False
    longest = pooling.longest_axis if spreads else max(pooling.output_shape)
    cells = max(math.prod(pooling.input_shape), math.prod(pooling.output_shape))
    return longest > max(_LONGEST_WHOLE, math.prod(problem.planes) * cells // _FEWEST_LINES)


class NativePool(Plan[Pool, Pooled, Pooled]):
    """One of PyTorch's operators. Its time is the unit of all estimates of pooling."""

    name, solves, skips = "torch", Pool, False
    route, reason = "pool", "always the whole map"

    @staticmethod
    def estimate(problem: Pool, machine: Machine) -> Cost | None:
        pooling = problem.pooling
        is_plain = pooling.divisor in (None, 1) if problem.average else not problem.training
        applies = (is_plain and is_global(pooling)) or is_native(pooling, problem.average)
        return Cost.flat(1) if applies else None

    def run(self, inputs: Pooled, out: Tensor | None, region: Region | None) -> Pooled:
        (x, indices), problem = inputs, self.problem
        settings = problem.pooling, problem.channels_last
        if problem.average:
            return (avg_pool_gradient if problem.backward else avg_pool)(x, *settings), None
        if indices is not None:
            return max_pool_gradient(x, indices, *settings), None
        return max_pool(x, *settings, problem.training)


class PoolByAxes(NativePool):
    """What the functions below do where PyTorch has no operator."""

    name = "torch_by_axes"

    @staticmethod
    def estimate(problem: Pool, machine: Machine) -> Cost | None:
        return None if tables_outweigh(problem) else Cost.flat(4)


class _Sliding(NamedTuple):
    """The arguments of PyTorch's sliding pools."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool


def max_pool(
    x: Tensor, pooling: Pooling, channels_last: bool, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    """The maxima and their flat spatial indices: -inf and -1 for a window wholly in padding."""
    rank, indices = len(pooling.axes), None
    if is_global(pooling) and not with_indices:
        y = x.amax(tuple(range(2, x.ndim)), keepdim=True)
    elif not is_native(pooling, average=False):
        y, indices = _max_by_axes(x, pooling, with_indices)
    elif (sliding := _sliding(pooling, average=False)) is None:
        y, indices = getattr(aten, f"adaptive_max_pool{rank}d")(x, pooling.output_shape)
    elif with_indices:
        y, indices = getattr(aten, f"max_pool{rank}d_with_indices")(x, *sliding)
    else:
        y = getattr(torch, f"max_pool{rank}d")(x, *sliding)
    y = in_layout(y.to(x.dtype), channels_last)
    return y, in_layout(indices, channels_last) if with_indices and indices is not None else None


def max_pool_gradient(
    grad: Tensor, indices: Tensor, pooling: Pooling, channels_last: bool
) -> Tensor:
    """Adds each element of `grad` at its index. Indices out of range are ignored."""
    rank, size = len(pooling.axes), math.prod(pooling.input_shape)
    if rank == 1:
        lifted = grad[:, :, None], indices[:, :, None], _with_unit_axis(pooling)
        return in_layout(max_pool_gradient(*lifted, channels_last).squeeze(2), channels_last)
    wide = grad.to(memory.wide_dtype(grad))
    if is_native(pooling, average=False) and _can_trust(indices, size):
        x = _blank_input(wide, pooling, channels_last)
        if (sliding := _sliding(pooling, average=False)) is None:
            backward = getattr(aten, f"adaptive_max_pool{rank}d_backward")
            found = backward(wide, x, indices.contiguous())  # in 3-D it ignores their strides
        else:
            backward = getattr(aten, f"max_pool{rank}d_with_indices_backward")
            found = backward(wide, x, *sliding, indices)
    else:
        inside = indices.clamp(0, size - 1)
        terms = wide.masked_fill(inside != indices, 0).flatten(2)
        flat = wide.new_zeros(*grad.shape[:2], size).scatter_add_(2, inside.flatten(2), terms)
        found = torch.unflatten(flat, 2, pooling.input_shape)
    return in_layout(found.to(grad.dtype), channels_last)


def avg_pool(x: Tensor, pooling: Pooling, channels_last: bool) -> Tensor:
    rank, wide = len(pooling.axes), memory.wide_dtype(x)
    if is_global(pooling) and pooling.divisor in (None, 1):
        y = (x.mean if pooling.divisor is None else x.sum)(tuple(range(2, x.ndim)), keepdim=True)
    elif not is_native(pooling, average=True):
        check_pooled_axes(pooling)
        y = _sums(x.to(wide), [axis.windows() for axis in pooling.axes])
        y = y / _divisors(pooling, y)
    elif rank == 1:
        y = _native_average(x.unsqueeze(2), _with_unit_axis(pooling)).squeeze(2)
    else:
        # PyTorch's 3-D kernels for the CPU refuse 16-bit numbers, or add up in them.
        y = _native_average(x.to(wide) if rank == 3 and x.is_cpu else x, pooling)
    return in_layout(y.to(x.dtype), channels_last)


def avg_pool_gradient(grad: Tensor, pooling: Pooling, channels_last: bool) -> Tensor:
    rank, wide = len(pooling.axes), grad.to(memory.wide_dtype(grad))
    if is_global(pooling):
        share = wide / (pooling.divisor or math.prod(pooling.input_shape))
        return _blank_input(grad, pooling, channels_last).copy_(share)
    if not is_native(pooling, average=True):
        check_pooled_axes(pooling)
        found = _sums(wide / _divisors(pooling, wide), [axis.readers() for axis in pooling.axes])
    elif rank == 1:
        found = avg_pool_gradient(wide[:, :, None], _with_unit_axis(pooling), channels_last)
        found = found.squeeze(2)
    else:
        x = _blank_input(wide, pooling, channels_last)
        if (sliding := _sliding(pooling, average=True)) is None:
            found = getattr(aten, f"_adaptive_avg_pool{rank}d_backward")(wide, x)
        else:
            backward = getattr(aten, f"avg_pool{rank}d_backward")
            found = backward(wide, x, *_for_average(sliding, pooling))
    return in_layout(found.to(grad.dtype), channels_last)


def is_global(pooling: Pooling) -> bool:
    return all(isinstance(axis, AdaptiveAxis) and axis.output == 1 for axis in pooling.axes)


def is_native(pooling: Pooling, average: bool) -> bool:
    """Whether one of PyTorch's pooling operators does this in one call."""
    if len(pooling.axes) > NATIVE_RANK:
        return False
    if all(isinstance(axis, AdaptiveAxis) for axis in pooling.axes):
        return pooling.divisor is None
    return _sliding(pooling, average) is not None


@functools.lru_cache(maxsize=1024)
def _sliding(pooling: Pooling, average: bool) -> _Sliding | None:
    axes = [axis for axis in pooling.axes if isinstance(axis, SlidingAxis)]
    if len(axes) < len(pooling.axes):
        return None
    for axis in axes:
        # PyTorch gives a window that its dilation carries past every input a wild index.
        if axis.before > axis.kernel // 2 or (axis.before and axis.dilation > axis.input):
            return None
        # Its maxima also step through every tap that lies in the padding.
        if not average and axis.kernel > max(4 * axis.input, _FEW_TAPS):
            return None
        if average and (
            axis.dilation > 1
            or (axis.counts_padding and axis.before != axis.after)
            or (len(axes) == 3 and axis.kernel > axis.input)
        ):
            return None
    for ceil_mode in False, True:
        if all(axis.output == _native_output(axis, ceil_mode) for axis in axes):
            _, _, kernel, stride, dilation, padding, *_ = zip(*axes, strict=True)
            return _Sliding(kernel, stride, padding, dilation, ceil_mode)
    return None


def _native_output(axis: SlidingAxis, ceil_mode: bool) -> int:
    room = axis.input + 2 * axis.before - (axis.kernel - 1) * axis.dilation - 1
    if ceil_mode:
        room = min(room + axis.stride - 1, axis.input + axis.before - 1)
    return room // axis.stride + 1


def _native_average(x: Tensor, pooling: Pooling) -> Tensor:
    name = f"avg_pool{len(pooling.axes)}d"
    if (sliding := _sliding(pooling, average=True)) is None:
        y: Tensor = getattr(functional, f"adaptive_{name}")(x, pooling.output_shape)
    else:
        y = getattr(functional, name)(x, *_for_average(sliding, pooling))
    return y


def _for_average(sliding: _Sliding, pooling: Pooling) -> tuple[object, ...]:
    counts_padding = all(isinstance(a, SlidingAxis) and a.counts_padding for a in pooling.axes)
    return *sliding[:3], sliding.ceil_mode, counts_padding, pooling.divisor


def _with_unit_axis(pooling: Pooling) -> Pooling:
    """A 1-D pooling as a 2-D one, since PyTorch has most of its kernels from 2-D on."""
    (axis,) = pooling.axes
    if isinstance(axis, AdaptiveAxis):
        return pooling._replace(axes=(AdaptiveAxis(1, 1), axis))
    return pooling._replace(axes=(SlidingAxis(1, 1, 1, 1, 1, 0, 0, axis.counts_padding), axis))


def _blank_input(grad: Tensor, pooling: Pooling, channels_last: bool) -> Tensor:
    return memory.empty(grad, (*grad.shape[:2], *pooling.input_shape), channels_last)


def _can_trust(indices: Tensor, size: int) -> bool:
    """PyTorch's CPU kernels write wherever an index points."""
    if not indices.is_cpu:
        return True
    low, high = indices.aminmax()
    return int(low) >= 0 and int(high) < size


def _table(spans: Spans, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The positions of each span in a row, filled up with its last, and which are such filling."""
    longest = max(int(spans.count.max()), 1)
    check_indexed_cells("windows on one axis", len(spans.count), longest)
    taps, count = np.arange(longest), spans.count[:, None]
    at = (spans.first[:, None] + np.minimum(taps, count - 1) * spans.step).clip(0, size - 1)
    return torch.as_tensor(at, device=device), torch.as_tensor(taps >= count, device=device)


def _along(values: Tensor, dim: int, x: Tensor) -> Tensor:
    """`values`, shaped to broadcast against `x` from its axis `dim` on."""
    return values.view(*values.shape, *[1] * (x.ndim - dim - values.ndim))


def _sums(x: Tensor, spans: list[Spans]) -> Tensor:
    for dim, each in enumerate(spans, 2):
        at, is_filling = _table(each, x.shape[dim], x.device)
        terms = torch.unflatten(x.index_select(dim, at.flatten()), dim, at.shape)
        x = terms.masked_fill(_along(is_filling, dim, terms), 0).sum(dim + 1)
    return x


def _divisors(pooling: Pooling, like: Tensor) -> Tensor | int:
    if pooling.divisor is not None:
        return pooling.divisor
    factors = (axis.divisors().astype(np.float64) for axis in pooling.axes)
    product = functools.reduce(np.multiply.outer, factors)
    return torch.as_tensor(product, dtype=like.dtype, device=like.device)


def _max_by_axes(x: Tensor, pooling: Pooling, with_indices: bool) -> tuple[Tensor, Tensor | None]:
    """The last axis goes first, so that ties fall as in one row-major scan of the window."""
    check_pooled_axes(pooling)
    indices, inner_size = None, 1
    for dim, axis in reversed(list(enumerate(pooling.axes, 2))):
        at, is_filling = _table(axis.windows(), axis.input, x.device)
        columns = x.index_select(dim, at.flatten()).reshape(
            math.prod(x.shape[:dim]), at.numel(), -1
        )
        best, winners = aten.max_pool2d_with_indices(columns.mT[..., None], (at.shape[1], 1))
        shape = (*x.shape[:dim], axis.output, *x.shape[dim + 1 :])
        is_empty = _along(is_filling[:, 0], dim, x)
        x = best[..., 0].mT.reshape(shape).masked_fill(is_empty, -math.inf)
        if with_indices:
            position = at.flatten()[winners[..., 0].mT.reshape(shape)]
            inner = position.new_zeros(()) if indices is None else indices.gather(dim, position)
            indices = (position * inner_size + inner).masked_fill(is_empty | (inner < 0), -1)
            inner_size *= axis.input
    return x, indices
