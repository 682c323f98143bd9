"""Rules for the operations that read a window of their input. Each gives None if it cannot."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.capture.building import GraphBuilder, Space
from skimconv.compiler.capture.norms import reduced
from skimconv.compiler.capture.operation import Operation, Seen
from skimconv.compiler.capture.views import named
from skimconv.compiler.graph import Convolution, Value, Weights
from skimconv.core.operations import Interpolation, Padding, PixelShuffle, Pooled
from skimconv.core.quantization import IntegerWeight
from skimconv.geometry import AdaptiveAxis, Pooling
from skimconv.geometry.resampling import InterpolatedAxis
from skimconv.operands.pattern import Pattern
from skimconv.operands.pruned import PrunedWeight
from skimconv.ops.conv.rules import checked_shapes
from skimconv.ops.pool.rules import checked_pooling, sliding_windows

_MOST_PRUNED_ELEMENTS = 1 << 26  # a plan might densify a larger one, so it stays with its operator
_MOST_LINEAR_DENSITY = 0.3  # on a GPU, above it nothing of ours beats PyTorch's matrix product
_METHODS = {
    "nearest_exact": "nearest-exact",
    "nearest": "nearest",
    "linear": "linear",
    "cubic": "cubic",
}


def _per_axis(numbers: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(numbers) * (rank if len(numbers) == 1 else 1)


def _weights(
    weight: Tensor | PrunedWeight | IntegerWeight, bias: Tensor | None, rank: int
) -> Weights:
    """A linear layer's weight gets a kernel of `rank` ones."""
    bias = None if bias is None else bias.to(weight.dtype).contiguous()
    if isinstance(weight, PrunedWeight):
        shape, positions = (*weight.shape, *[1] * rank), weight.pattern.positions
        pattern = Pattern(shape, positions) if rank else weight.pattern
        return Weights(PrunedWeight(pattern, weight.values), bias, weight.nnz)
    if isinstance(weight, IntegerWeight):
        integers = weight.integers[(..., *[None] * rank)]
        return Weights(replace(weight, integers=integers), bias, int(integers.count_nonzero()))
    nonzeros = weight.numel() if weight.is_meta else int(weight.count_nonzero())
    return Weights(weight.contiguous()[(..., *[None] * rank)], bias, nonzeros)


def _pruned_weights(values: Tensor, positions: Tensor, shape: list[int], bias: Any) -> Weights:
    return _weights(PrunedWeight(Pattern(shape, positions), values.contiguous()), bias, 0)


def _convolution(
    x: Value, y: Value, weights: Weights, settings: dict[str, Any]
) -> Convolution | None:
    """`settings` has the names of PyTorch's arguments, and `padding` lies before each axis."""
    shape, bias = tuple(weights.weight.shape), weights.bias
    if len(shape) != len(x.shape) or weights.weight.dtype != x.dtype:
        return None
    rank, dilation = len(shape) - 2, _per_axis(settings.get("dilation", [1]), len(shape) - 2)
    padding = settings.get("padding", [0])
    if isinstance(padding, str):
        gaps = zip(shape[2:], dilation, strict=True)
        padding = [(size - 1) * gap // 2 if padding == "same" else 0 for size, gap in gaps]
    stride = _per_axis(settings.get("stride", [1]), rank)
    axes = y.shape[2:], stride, _per_axis(padding, rank), dilation
    kind = settings.get("groups", 1), settings.get("transposed", False)
    given = x.shape, shape, None if bias is None else bias.shape, None
    shapes = checked_shapes(*given, (*axes, *kind, settings.get("padding_mode", "zeros")))
    return Convolution(weights, shapes.geometry)


def _conv(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    settings, result = operation.arguments, operation.result
    settings.setdefault("transposed", "transpose" in operation.name)
    if settings.get("mask") is not None or not result.is_map:
        return None
    if (weight := settings.get("weight")) is not None:
        weights = g.derived(_weights, weight, settings["bias"], 0)
    elif math.prod(settings["shape"]) > _MOST_PRUNED_ELEMENTS:
        return None
    else:
        parts = (settings[each] for each in ("values", "positions", "shape", "bias"))
        weights = g.derived(_pruned_weights, *parts)
    conv = _convolution(source := g.value(x), result, weights, settings)
    return None if conv is None else Seen(g.add(conv, [source], result))


def _linear(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    """As a convolution over all its rows."""
    (_, weight, bias), result, rank = operation.arguments.values(), operation.result, len(x.axes)
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    is_of_a_map = x.axes[-1] == 1 and x.value.is_map
    space = Space((0, *range(2, rank), 1), rank) if rank > 2 else Space((2, 1)[-rank:], 3)
    space = Space.of(x) if is_of_a_map else space
    weights = g.derived(_weights, weight, bias, space.rank - 2)
    is_dense = weights.nonzeros > _MOST_LINEAR_DENSITY * math.prod(weight.shape)
    if is_dense and not (is_of_a_map or result.is_on_cpu):
        return None
    source = g.value(x, space)
    conv = _convolution(source, replace(result, shape=space.arranged(result.shape)), weights, {})
    return None if conv is None else g.add_in(space, conv, [source], result)


def _pooled(g: GraphBuilder, operation: Operation, x: Seen, pooling: Pooling) -> Seen | None:
    result, is_average = operation.result, "avg" in operation.name
    if pooling.output_shape != result.shape[2:]:
        return None
    if max(pooling.output_shape) == 1 and pooling.divisor is None:
        counts = [(axis.windows().count[0], axis.divisors()[0]) for axis in pooling.axes]
        if counts == [(size, size) for size in x.shape[2:]]:
            dims = [*range(2, len(x.axes))]
            return reduced(g, x, "mean" if is_average else "amax", dims, result.shape)
    return Seen(g.add(Pooled(pooling, is_average), [g.value(x)], result))


def _pool(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    given, shape, result = operation.arguments, x.shape, operation.result
    if operation.name.startswith("skimconv"):
        settings = list(given.values())[1:-1]
    elif (rank := int(operation.name[-2])) != len(shape) - 2:
        return None
    elif "adaptive" in operation.name:
        axes = map(AdaptiveAxis, shape[2:], result.shape[2:])
        return _pooled(g, operation, x, Pooling(tuple(axes)))
    else:
        sizes = [given.get(name, [1]) for name in ("kernel_size", "stride", "padding", "dilation")]
        kernel, stride, padding, dilation = (
            _per_axis([each] if isinstance(each, int) else each, rank) for each in sizes
        )
        ceil_mode = given["ceil_mode"]
        settings = [*sliding_windows(shape, kernel, stride, padding, dilation, ceil_mode, rank)]
        if "avg" in operation.name:
            settings += [given["count_include_pad"], given.get("divisor_override")]
    return _pooled(
        g, operation, x, checked_pooling(torch.empty(0, dtype=result.dtype), shape, settings)
    )


def _pad(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    given, result = operation.arguments, operation.result
    amounts = [*given["pad"], *[0] * (2 * len(x.axes) - len(given["pad"]))]
    mode, before = given.get("mode", "constant").replace("constant", "zeros"), amounts[-6::-2]
    if not any(amounts):
        return x
    if not result.is_map or any(amounts[-4:]) or (mode != "zeros" and min(amounts) < 0):
        return None
    if mode != "zeros" and len(before) > 3:
        return None
    on_host = replace(result, device=torch.device("cpu"))  # where PyTorch reads it without waiting
    inputs = [g.value(x), g.number(given["value"] or 0, on_host)]
    return Seen(g.add(Padding(tuple(before), mode), inputs, result))


def _interpolate(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    given, result = operation.arguments, operation.result
    if "scale_factors" not in given:
        return None
    factors = given["scale_factors"] or [None] * (len(x.axes) - 2)
    if x.shape == result.shape and {*factors} <= {None, 1}:
        return x
    method: Any = next(own for name, own in _METHODS.items() if name in operation.name)
    axes = tuple(
        InterpolatedAxis(old, new, method, bool(given.get("align_corners")), factor)
        for old, new, factor in zip(x.shape[2:], result.shape[2:], factors, strict=True)
    )
    return Seen(g.add(Interpolation(axes), [g.value(x)], result))


def _pixel_shuffle(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    if len(x.axes) != 4:
        return None
    return Seen(g.add(PixelShuffle(operation.positional[1]), [g.value(x)], operation.result))


def _ranks(*names: str) -> str:
    return " ".join(f"{name}{rank}d" for name in names for rank in (1, 2, 3))


# These take an only computed argument of floats.
RULES = {
    **named(_conv, _ranks("conv", "conv_transpose")),
    **named(_conv, "convolution skimconv::conv skimconv::pruned_conv"),
    **named(_pool, _ranks("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")),
    **named(_pool, "skimconv::max_pool skimconv::avg_pool"),
    **named(_interpolate, _ranks("upsample_nearest", "_upsample_nearest_exact")),
    **named(_interpolate, "upsample_linear1d upsample_bilinear2d upsample_trilinear3d"),
    **named(_pad, "pad constant_pad_nd"),
    "upsample_bicubic2d": _interpolate,
    "pixel_shuffle": _pixel_shuffle,
    "linear": _linear,
}
