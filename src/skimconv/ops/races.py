"""What "auto" chooses by on a GPU: both routes are timed once for each kind of layer.

A masked layer is timed with an empty and a full mask, which gives the share of active outputs at
which it breaks even. The device alone knows a call's share, so the previous call's stands in.
Where timing would break a promise (deterministic algorithms) or is impossible (while a CUDA graph
is captured), fixed rules choose instead.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from skimconv.backends import timing
from skimconv.backends.engines import engine
from skimconv.backends.torch import conv as torch_conv
from skimconv.backends.triton.tables import is_capturing
from skimconv.core import memory
from skimconv.core.layout import is_channels_last
from skimconv.geometry import Geometry, Pooling
from skimconv.operands.pattern import Pattern
from skimconv.operands.pruned import PrunedWeight
from skimconv.ops.conv.rules import Problem
from skimconv.ops.conv_costs import Route
from skimconv.ops.pruned_costs import is_huge

T = TypeVar("T")

_MOST_REMEMBERED = 4096
_EVERY_GRADIENT = True, True, False

_results: dict[Hashable, Any] = {}
_counts: dict[Hashable, timing.LatestCount] = {}


def _remember(known: dict[Hashable, T], key: Hashable, value: T) -> T:
    if len(known) >= _MOST_REMEMBERED:
        known.clear()
    known[key] = value
    return value


def _raced(key: Hashable, device: torch.device, race: Callable[[], T]) -> T | None:
    """None where a fixed rule must choose."""
    if torch.are_deterministic_algorithms_enabled():
        return None
    found: T | None = _results.get((key, device))
    if found is None and not is_capturing(device):
        with torch.no_grad():
            found = _remember(_results, (key, device), race())
    return found


def _kind(problem: Problem, x: Tensor, backward: bool) -> Hashable:
    """Sizes within a factor of two count as one, so that varying inputs are seldom timed."""
    geometry, positions = problem.geometry, math.prod(problem.output_shape[2:]) * problem.batch
    return (
        tuple((axis.kernel, axis.stride, axis.dilation) for axis in geometry.axes),
        (geometry.groups, geometry.transposed, problem.in_channels, problem.out_channels),
        (positions.bit_length(), x.dtype, x.stride(1) == 1, backward),
        torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
    )


def break_even(
    problem: Problem, x: Tensor, weight: Tensor, own: Route, is_masked: bool, backward: bool
) -> float | None:
    """The share of active outputs up to which `own` beats PyTorch; 1 or more for always.

    None where a fixed rule must choose. No operand is empty.
    """
    key = _kind(problem, x, backward), is_masked
    return _raced(key, x.device, lambda: _race(problem, x, weight, own, is_masked, backward))


def previous_share(problem: Problem, layer: Hashable, active: Any) -> float:
    """That of the last call of `layer`. A new layer starts from the last of its shape."""
    device = active.flags.device
    shape = problem, device
    count = _counts.get((shape, layer))
    if is_capturing(device):
        return 0.0  # a graph is replayed on any mask, and only our kernels gain from a sparse one
    if count is None:
        alike = _counts.get(shape)
        count = timing.LatestCount(0 if alike is None else alike.read(), active.count)
        _remember(_counts, shape, _remember(_counts, (shape, layer), count))
    share: float = count.read() / active.flags.numel()
    count.request(active.count)
    return share


def _in_torch(y: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, backward: bool) -> object:
    if backward:
        return torch_conv.gradients(y, x, weight, geometry, *_EVERY_GRADIENT[:2])
    return torch_conv.conv(x, weight, None, geometry)


def _race(
    problem: Problem, x: Tensor, weight: Tensor, own: Route, is_masked: bool, backward: bool
) -> float:
    kernels, geometry = engine("triton"), problem.geometry._replace(padding_mode="zeros")
    is_depthwise = own is Route.DEPTHWISE
    y = memory.zeros(x, problem.output_shape, is_channels_last(x))
    flags = x.new_zeros((problem.batch, 1, *geometry.output_shape), dtype=torch.bool)

    def ours() -> None:
        active = kernels.rows.ActiveRows(flags) if is_masked else None
        if backward:
            module = kernels.depthwise if is_depthwise else kernels.gather_gradients
            module.gradients(y, x, weight, geometry, active, _EVERY_GRADIENT)
        else:
            module = kernels.depthwise if is_depthwise else kernels.gather
            module.conv(x, weight, None, geometry, active, y)

    def theirs() -> None:
        _in_torch(y, x, weight, geometry, backward)
        if is_masked:
            y.masked_fill_(~flags, 0)

    rival, fixed = timing.seconds(theirs, x.device), 0.0
    if is_masked:
        fixed = timing.seconds(ours, x.device)
        flags.fill_(True)
    full = timing.seconds(ours, x.device)
    return (rival - fixed) / (full - fixed) if full > fixed else float(rival >= full)


def is_pruned_faster(
    problem: Problem, x: Tensor, values: Tensor, pattern: Pattern, backward: bool
) -> bool:
    """Than the densified weight. Both skip what a mask leaves out, so they are timed without."""
    geometry = problem.geometry
    if is_huge(pattern, geometry):
        return True

    def race() -> bool:
        pruned = engine("triton").pruned
        y = memory.zeros(x, problem.output_shape, is_channels_last(x))

        def ours() -> object:
            if backward:
                return pruned.gradients(y, x, values, pattern, geometry, None, _EVERY_GRADIENT)
            return pruned.conv(x, values, pattern, None, geometry, None, y)

        def theirs() -> object:
            return _in_torch(y, x, PrunedWeight(pattern, values).to_dense(), geometry, backward)

        return timing.seconds(ours, x.device) < timing.seconds(theirs, x.device)

    return bool(
        _raced((_kind(problem, x, backward), "pruned", pattern.nnz.bit_length()), x.device, race)
    )


def is_pooling_faster(
    pooling: Pooling, like: Tensor, channels_last: bool, average: bool, training: bool
) -> bool:
    """Than PyTorch's, several of whose gradients are not deterministic."""
    shape = (*like.shape[:2], *pooling.input_shape)

    def run(kernels: Any, x: Tensor) -> None:
        if average:
            y = kernels.avg_pool(x, pooling, channels_last)
            if training:
                kernels.avg_pool_gradient(y, pooling, channels_last)
        else:
            y, indices = kernels.max_pool(x, pooling, channels_last, training)
            if training:
                kernels.max_pool_gradient(y, indices, pooling, channels_last)

    def race() -> bool:
        x = memory.zeros(like, shape, channels_last)
        ours, theirs = engine("triton").pool, engine("torch").pool
        own = timing.seconds(lambda: run(ours, x), x.device)
        return own < timing.seconds(lambda: run(theirs, x), x.device)

    sizes = (*shape, *pooling.output_shape)
    # Kernel, stride and dilation, which an adaptive axis does not have.
    windows = tuple(axis[2:5] for axis in pooling.axes)
    key = windows, tuple(map(int.bit_length, sizes)), like.dtype, channels_last, average, training
    return _raced(key, like.device, race) is not False
