"""`Pad`, and the padding that convolutions and pools imply."""

from collections.abc import Callable, Collection, Sequence
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from skimconv.compiler.onnx.graph import PAD_SAME
from skimconv.compiler.onnx.operators.table import axis_of, operator
from skimconv.compiler.onnx.values import Operand, Place, is_on_host, number

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]
Pads = list[tuple[int, int]]  # before and after each axis
_TORCH_MODES = {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}


def paired(pads: Sequence[int]) -> Pads:
    return [*zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)]


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    """Only "SAME_UPPER" puts the odd one at the end."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def extents(kernel: Sequence[int], dilations: Sequence[int] | None) -> list[int]:
    gaps = dilations or [1] * len(kernel)
    return [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]


def fixed_pads(
    extent: Sequence[int], strides: Sequence[int], pads: Sequence[int] | None, auto_pad: str
) -> Pads | None:
    """Those of a sliding window, or None if they depend on the input's size."""
    if not auto_pad.startswith("SAME"):
        return paired(pads) if pads and auto_pad != "VALID" else [(0, 0)] * len(extent)
    if any(stride > 1 and size > 1 for size, stride in zip(extent, strides, strict=True)):
        return None
    return [halves(size - 1, auto_pad) for size in extent]


def same_pads(x: Tensor, extent: Sequence[int], strides: Sequence[int], auto_pad: str) -> Pads:
    axes = zip(x.shape[2:], extent, strides, strict=True)
    return [halves(max(span - 1 - (size - 1) % step, 0), auto_pad) for size, span, step in axes]


def is_symmetric(pads: Pads) -> bool:
    return all(before == after >= 0 for before, after in pads)


def padded(x: Tensor, pads: Pads, value: float = 0) -> Tensor:
    """Of the last axes."""
    return F.pad(x, _flat(pads), value=value) if any(_flat(pads)) else x


def _flat(pads: Pads) -> list[int]:
    return [amount for pair in reversed(pads) for amount in pair]


def as_map(
    x: Tensor, changed: Collection[int], function: Callable[[Tensor, list[int]], Tensor]
) -> Tensor:
    """Calls `function` with the axes that follow two unchanged ones, as in NCHW, from any order."""
    kept = [axis for axis in range(x.ndim) if axis not in changed][:2]
    spatial = [axis for axis in range(x.ndim) if axis not in kept]
    if kept == [0, 1]:
        return function(x, spatial)
    order = kept + spatial
    return function(x.permute(order), spatial).permute([order.index(at) for at in range(x.ndim)])


@operator(PAD_SAME)
def pad_same(x: Tensor, *, extent: list[int], strides: list[int], auto_pad: str) -> Tensor:
    return padded(x, same_pads(x, extent, strides, auto_pad))


@operator("Pad")
def pad(
    x: Tensor,
    pads: list[int],
    value: Operand | None = None,
    axes: list[int] | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    place: Place,
) -> Tensor:
    listed = zip(range(x.ndim) if axes is None else axes, paired(pads), strict=True)
    amounts = {axis_of(axis, x.ndim): pair for axis, pair in listed if any(pair)}
    if not amounts:
        return x
    if mode == "constant" and any(min(pair) < 0 < max(pair) for pair in amounts.values()):
        # One side may cut into what the other adds, which PyTorch refuses.
        x = pad(x, [max(each, 0) for each in pads], value, axes, place=place)
        return pad(x, [min(each, 0) for each in pads], value, axes, place=place)
    if mode != "constant":
        return _continued(x, amounts, mode)
    if is_on_host(value):
        return _filled(x, amounts, 0 if value is None or not np.size(value) else number(value))
    is_inside = _filled(torch.ones_like(x, dtype=torch.bool), amounts, False)
    return torch.where(is_inside, _filled(x, amounts, 0), place.tensor(value))


@operator("CenterCropPad")
def centred(x: Tensor, shape: list[int], *, axes: list[int] | None = None) -> Tensor:
    amounts = {}
    for axis, size in zip(axes or range(x.ndim), shape, strict=True):
        before = int((size - x.shape[axis]) / 2)
        amounts[axis % x.ndim] = before, size - x.shape[axis] - before
    return _filled(x, amounts, 0)


def _filled(x: Tensor, amounts: dict[int, tuple[int, int]], value: float) -> Tensor:
    if [*amounts] == [1] and min(amounts[1]) >= 0:  # more channels, which need not be copied
        before, after = (x.new_full((len(x), size, *x.shape[2:]), value) for size in amounts[1])
        return torch.cat([before, x, after], 1)
    if x.ndim - len(amounts) < 2:
        return padded(x, [amounts.get(axis, (0, 0)) for axis in range(x.ndim)], value)
    return as_map(x, amounts, lambda x, axes: padded(x, _along(amounts, axes), value))


def _along(amounts: dict[int, tuple[int, int]], axes: list[int]) -> Pads:
    return [amounts.get(axis, (0, 0)) for axis in axes]


def _continued(
    x: Tensor, amounts: dict[int, tuple[int, int]], mode: Literal["edge", "reflect", "wrap"]
) -> Tensor:
    fits = all(min(pair) >= 0 and max(pair) < x.shape[axis] for axis, pair in amounts.items())
    if fits and x.is_floating_point() and len(amounts) + 2 <= x.ndim <= 5:
        own = _TORCH_MODES[mode]
        return as_map(x, amounts, lambda x, axes: F.pad(x, _flat(_along(amounts, axes)), own))
    for axis, (before, after) in amounts.items():
        kept = np.arange(max(-before, 0), x.shape[axis] - max(-after, 0))
        sources = np.pad(kept, (max(before, 0), max(after, 0)), mode)
        x = x.index_select(axis, torch.from_numpy(sources).to(x.device))
    return x
