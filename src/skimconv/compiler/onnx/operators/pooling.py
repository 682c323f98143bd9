"""Pools, as PyTorch's own wherever its padding can say the same."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from skimconv.compiler.onnx.operators.padding import (
    AutoPad,
    Pads,
    extents,
    fixed_pads,
    is_symmetric,
    padded,
    same_pads,
)
from skimconv.compiler.onnx.operators.table import cast, operator
from skimconv.compiler.onnx.values import Place

_Pools = dict[int, Callable[..., Any]]
_MAXIMA: _Pools = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}
_AVERAGES: _Pools = {1: F.avg_pool1d, 2: F.avg_pool2d, 3: F.avg_pool3d}


class _Windows(NamedTuple):
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: Pads
    ceil_mode: bool

    @classmethod
    def of(
        cls,
        x: Tensor,
        kernel: list[int],
        strides: list[int] | None,
        dilations: list[int] | None,
        pads: list[int] | None,
        auto_pad: str,
        ceil_mode: int,
    ) -> "_Windows":
        if len(kernel) not in _MAXIMA or len(kernel) != x.ndim - 2:
            raise ValueError(f"a window of {kernel} does not suit an input of {x.ndim} axes")
        ones, extent = [1] * len(kernel), extents(kernel, dilations)
        strides = strides or ones
        amounts = fixed_pads(extent, strides, pads, auto_pad)
        amounts = amounts or same_pads(x, extent, strides, auto_pad)
        is_ceil = bool(ceil_mode) and not auto_pad.startswith("SAME")
        return cls(kernel, strides, dilations or ones, amounts, is_ceil)

    @property
    def before(self) -> list[int]:
        return [before for before, _ in self.pads]

    def counts(self, x: Tensor) -> list[int]:
        found, extent = [], extents(self.kernel, self.dilations)
        axes = zip(x.shape[2:], extent, self.strides, self.pads, strict=True)
        for size, span, stride, (before, after) in axes:
            count = (size + before + after - span + (stride - 1) * self.ceil_mode) // stride + 1
            found.append(count - (self.ceil_mode and (count - 1) * stride >= size + before))
        return found

    def as_own(self, x: Tensor, may_change_padding: bool) -> "_Windows | None":
        """The same windows with the padding that PyTorch has, the same on both sides."""
        if any(before > size // 2 for before, size in zip(self.before, self.kernel, strict=True)):
            return None
        if is_symmetric(self.pads):
            return self
        even = [(before, before) for before in self.before]
        others = (self._replace(pads=even, ceil_mode=each) for each in (False, True))
        fitting = (each for each in others if each.counts(x) == self.counts(x))
        return next(fitting, None) if may_change_padding else None

    def covered(self, x: Tensor, value: float) -> Tensor:
        """Padded as far as the last window reaches."""
        extent = extents(self.kernel, self.dilations)
        axes = zip(x.shape[2:], self.counts(x), self.strides, extent, self.before, strict=True)
        pads = [
            (before, max((count - 1) * stride + span - size - before, 0))
            for size, count, stride, span, before in axes
        ]
        return padded(x, pads, value)

    def means(self, x: Tensor) -> Tensor:
        """Over whole windows, with zeros outside."""
        x = self.covered(x, 0)
        if max(self.dilations) == 1:
            return _AVERAGES[len(self.kernel)](x, self.kernel, self.strides)  # type: ignore[no-any-return]
        axes = zip(extents(self.kernel, self.dilations), self.strides, self.dilations, strict=True)
        for axis, (span, stride, gap) in enumerate(axes, 2):
            x = x.unfold(axis, span, stride)[..., ::gap].mean(-1)
        return x

    def shares(self, x: Tensor, counts_padding: bool) -> Any:
        """Of each window's taps, those that count."""
        along = []
        for axis, (size, count) in enumerate(zip(x.shape[2:], self.counts(x), strict=True)):
            before, after = self.pads[axis]
            starts = np.arange(count)[:, None] * self.strides[axis] - before
            taps = starts + np.arange(self.kernel[axis]) * self.dilations[axis]
            is_counted = taps < size + after if counts_padding else (taps >= 0) & (taps < size)
            along.append(np.maximum(is_counted.sum(1), 1) / self.kernel[axis])
        return functools.reduce(np.multiply.outer, along)


@operator("MaxPool", outputs=2)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: int = 0,
    strides: list[int] | None = None,
    outputs: int,
) -> Tensor | tuple[Tensor, Tensor]:
    windows = _Windows.of(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    pool, floats = _MAXIMA[len(kernel_shape)], x if x.is_floating_point() else x.float()
    if outputs == 1 and (own := windows.as_own(x, may_change_padding=True)):
        y = pool(floats, own.kernel, own.strides, own.before, own.dilations, own.ceil_mode)
        return cast(y, x.dtype)
    whole = windows.covered(floats, -math.inf)
    settings = kernel_shape, windows.strides, 0, windows.dilations
    if outputs == 1:
        return cast(pool(whole, *settings), x.dtype)
    y, places = pool(whole, *settings, return_indices=True)
    # ONNX numbers the elements of the whole unpadded tensor.
    indices = torch.arange(x.shape[0] * x.shape[1], device=x.device)
    indices = indices.reshape(*x.shape[:2], *[1] * len(kernel_shape))
    for axis in range(2, x.ndim)[:: -1 if storage_order else 1]:
        along = places // math.prod(whole.shape[axis + 1 :]) % whole.shape[axis]
        indices = indices * x.shape[axis] + along - windows.before[axis - 2]
    return cast(y, x.dtype), indices


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    place: Place,
) -> Tensor:
    windows = _Windows.of(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    counts_padding = bool(count_include_pad)
    own = windows.as_own(x, may_change_padding=not counts_padding)
    # In three dimensions PyTorch refuses an input that is smaller than the window.
    if own and x.ndim == 5 and any(own.before):
        own = own if all(np.greater_equal(x.shape[2:], kernel_shape)) else None
    if own and max(own.dilations) == 1:
        settings = own.kernel, own.strides, own.before, own.ceil_mode, counts_padding
        return _AVERAGES[len(kernel_shape)](x, *settings)  # type: ignore[no-any-return]
    y, shares = windows.means(x), windows.shares(x, counts_padding)
    return y if (shares == 1).all() else y * torch.from_numpy(1 / shares).to(place.device, y.dtype)


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    p: int = 2,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = _Windows.of(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return (windows.means(x.abs() ** p) * math.prod(kernel_shape)) ** (1 / p)  # type: ignore[no-any-return]


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean([*range(2, x.ndim)], keepdim=True) if x.ndim > 2 else x


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax([*range(2, x.ndim)], keepdim=True) if x.ndim > 2 else x


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: list[int] | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    if output_shape is None:
        strides = strides or [1] * len(kernel_shape)
        amounts = fixed_pads(kernel_shape, strides, pads, "NOTSET") or []
        axes = zip(x.shape[2:], strides, kernel_shape, amounts, strict=True)
        sizes = [(size - 1) * stride + span - sum(pair) for size, stride, span, pair in axes]
        output_shape = [*x.shape[:2], *sizes]
    empty = x.new_zeros(math.prod(output_shape))
    return empty.scatter(0, indices.flatten(), x.flatten()).reshape(output_shape)
