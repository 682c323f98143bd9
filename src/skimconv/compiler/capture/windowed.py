"""Recognises the operations that read a window of their input. A rule gives None if it cannot."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skimconv.compiler.capture.operation import Operation, View
from skimconv.compiler.graph import Conv, Node, Pad, Pool, Resample, Value
from skimconv.geometry import Axis, windows
from skimconv.ops.conv.rules import checked_shapes
from skimconv.ops.pool.rules import checked_pooling, sliding_windows

_MOST_DENSIFIED = 1 << 26  # elements of a pruned weight; a larger one stays with its operator
_INTERPOLATION_REACH = {"nearest": 0, "linear": 1, "cubic": 2}


def _per_axis(numbers: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(numbers) * (rank if len(numbers) == 1 else 1)


def convolution(
    x: Value, output: Value, weight: Tensor, bias: Tensor | None, settings: dict[str, Any]
) -> Conv | None:
    """`settings` has the names of PyTorch's arguments, and `padding` lies before each axis."""
    if weight.ndim != len(x.shape) or not (weight.dtype == x.dtype == output.dtype):
        return None
    rank, dilation = weight.ndim - 2, _per_axis(settings.get("dilation", [1]), weight.ndim - 2)
    padding = settings.get("padding", [0])
    if isinstance(padding, str):
        gaps = zip(weight.shape[2:], dilation, strict=True)
        padding = [(size - 1) * gap // 2 if padding == "same" else 0 for size, gap in gaps]
    stride = _per_axis(settings.get("stride", [1]), rank)
    axes = output.shape[2:], stride, _per_axis(padding, rank), dilation
    kind = settings.get("groups", 1), settings.get("transposed", False)
    given = x.shape, weight.shape, None if bias is None else bias.shape, None
    shapes = checked_shapes(*given, (*axes, *kind, settings.get("padding_mode", "zeros")))
    return Conv(
        inputs=[x],
        output=output,
        weight=weight,
        bias=None if bias is None else bias.to(weight.dtype).contiguous(),
        geometry=shapes.geometry,
        nonzeros=weight.numel() if weight.is_meta else int(weight.count_nonzero()),
    )


def _conv(operation: Operation, x: View) -> Node | None:
    settings = operation.arguments
    settings.setdefault("transposed", "transpose" in operation.name)
    if settings.get("mask") is not None:
        return None
    weight = settings.get("weight")
    if weight is None:
        values, size = settings["values"], math.prod(settings["shape"])
        if size > _MOST_DENSIFIED:
            return None
        weight = values.new_zeros(size).index_put_((settings["positions"],), values)
        weight = weight.view(settings["shape"])
    return convolution(x.value, operation.output(), weight, settings["bias"], settings)


def _pool(operation: Operation, x: View) -> Node | None:
    given, shape, is_average = operation.arguments, x.value.shape, "avg" in operation.name
    if operation.name.startswith("skimconv"):
        settings = list(given.values())[1:-1]
    elif (rank := int(operation.name[-2])) != len(shape) - 2:
        return None
    else:
        sizes = [given.get(name, [1]) for name in ("kernel_size", "stride", "padding", "dilation")]
        kernel, stride, padding, dilation = (
            _per_axis([each] if isinstance(each, int) else each, rank) for each in sizes
        )
        ceil_mode = given["ceil_mode"]
        settings = [*sliding_windows(shape, kernel, stride, padding, dilation, ceil_mode, rank)]
        if is_average:
            settings += [given["count_include_pad"], given.get("divisor_override")]
    pooling = checked_pooling(torch.empty(0, dtype=x.value.dtype), shape, settings)
    if pooling.output_shape != operation.output().shape[2:] or max(pooling.output_shape) == 1:
        return None
    return Pool(inputs=[x.value], output=operation.output(), pooling=pooling, average=is_average)


def _pad(operation: Operation, x: View) -> Node | None:
    given, output = operation.arguments, operation.output()
    amounts = [*given["pad"], *[0] * (2 * len(output.shape) - len(given["pad"]))]
    mode, before = given.get("mode", "constant").replace("constant", "zeros"), amounts[-6::-2]
    if any(amounts[-4:]) or (mode != "zeros" and min(amounts) < 0):
        return None
    sizes = zip(x.value.shape[2:], output.shape[2:], before, strict=True)
    return Pad(
        inputs=[x.value],
        output=output,
        function=operation.function(),
        axes=tuple(windows.of_axis(Axis(i, o, 1, 1, 1, start), mode) for i, o, start in sizes),
        before=before,
        mode=None if given["value"] or min(amounts) < 0 else mode,
    )


def _resample(operation: Operation, x: View, axes: Sequence[windows.AxisWindows]) -> Node:
    function = operation.function()
    return Resample(inputs=[x.value], output=operation.output(), function=function, axes=(*axes,))


def _interpolate(operation: Operation, x: View) -> Node | None:
    given, axes = operation.arguments, []
    if "scale_factors" not in given:
        return None
    reach = next(far for kind, far in _INTERPOLATION_REACH.items() if kind in operation.name)
    sizes = zip(x.value.shape[2:], operation.output().shape[2:], strict=True)
    for number, (inputs, outputs) in enumerate(sizes):
        at: Any = np.arange(outputs)
        steps = [inputs / outputs]
        if given["scale_factors"]:  # some of PyTorch's kernels go by the factor, some by the sizes
            steps.append(1 / given["scale_factors"][number])
        if given.get("align_corners"):
            sources = [at * (inputs - 1) / max(outputs - 1, 1)]
        elif reach or "exact" in operation.name:
            sources = [(at + 0.5) * step - (0.5 if reach else 0) for step in steps]
        else:
            sources = [at * step for step in steps]
        found = [windows.of_interpolation(inputs, each, reach) for each in sources]
        low, high = (
            np.minimum(found[0].low, found[-1].low),
            np.maximum(found[0].high, found[-1].high),
        )
        axes.append(windows.Ranges(inputs, low, high))
    return _resample(operation, x, axes)


def _crop(operation: Operation, x: View) -> Node | None:
    given, shape = operation.arguments, x.value.shape
    if (dim := given["dim"] % len(shape)) < 2:
        return None
    kept = [np.arange(size) for size in shape[2:]]
    kept[dim - 2] = kept[dim - 2][given["start"] : given["end"] : given["step"]]
    axes = [windows.Ranges(size, at, at) for size, at in zip(shape[2:], kept, strict=True)]
    return _resample(operation, x, axes)


def _pixel_shuffle(operation: Operation, x: View) -> Node | None:
    if len(x.value.shape) != 4:
        return None
    factor, sizes = operation.positional[1], x.value.shape[2:]
    sources = [np.arange(size * factor) // factor for size in sizes]
    return _resample(operation, x, list(map(windows.Ranges, sizes, sources, sources)))


def _ranks(*names: str) -> list[str]:
    return [f"{name}{rank}d" for name in names for rank in (1, 2, 3)]


_CONVOLUTIONS = "convolution", "skimconv::conv", "skimconv::pruned_conv"
_POOLS = "skimconv::max_pool", "skimconv::avg_pool"
_INTERPOLATIONS = "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"
_RULES: dict[str, Callable[[Operation, View], Node | None]] = {
    **dict.fromkeys([*_ranks("conv", "conv_transpose"), *_CONVOLUTIONS], _conv),
    **dict.fromkeys([*_ranks("max_pool", "avg_pool"), *_POOLS], _pool),
    **dict.fromkeys(_ranks("upsample_nearest", "_upsample_nearest_exact"), _interpolate),
    **dict.fromkeys([*_INTERPOLATIONS, "upsample_bicubic2d"], _interpolate),
    **dict.fromkeys(["pad", "constant_pad_nd"], _pad),
    "slice": _crop,
    "pixel_shuffle": _pixel_shuffle,
}


def recognise(operation: Operation) -> Node | None:
    rule, x = _RULES.get(operation.name), operation.only_map()
    return None if rule is None or x is None or x.moved else rule(operation, x)
