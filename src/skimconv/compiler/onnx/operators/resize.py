"""`Resize`: `F.interpolate` wherever that is the same, and otherwise one axis at a time."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from skimconv.compiler.onnx.operators import sampling
from skimconv.compiler.onnx.operators.padding import as_map
from skimconv.compiler.onnx.operators.sampling import Axis, Coordinates, Mode, Rounding
from skimconv.compiler.onnx.operators.table import axis_of, operator

_Policy = Literal["stretch", "not_larger", "not_smaller"]
_TORCH_MODES = {
    "nearest": {3: "nearest", 4: "nearest", 5: "nearest"},
    "linear": {3: "linear", 4: "bilinear", 5: "trilinear"},
    "cubic": {4: "bicubic"},
}
_TORCH_CUBIC = -0.75
_CENTRED = {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"}
_MOST_BLIND_FACTOR = 32  # PyTorch multiplies by 1 / factor, and 41 * (1 / 41) is below 1


class _Manner(NamedTuple):
    mode: Mode
    coordinates: Coordinates
    rounding: Rounding
    cubic: float = _TORCH_CUBIC
    antialias: bool = False
    exclude_outside: bool = False
    outside: float = 0.0

    def torch_mode(self, x: Tensor, changed: int) -> str | None:
        is_other_cubic = self.cubic != _TORCH_CUBIC or self.exclude_outside
        if self.coordinates == "tf_crop_and_resize" or (self.mode == "cubic" and is_other_cubic):
            return None
        is_map = x.is_floating_point() and changed <= x.ndim - 2
        return _TORCH_MODES[self.mode].get(x.ndim) if is_map else None

    @property
    def suits_whole_factors(self) -> bool:
        """Whether PyTorch then takes the same inputs at every size."""
        if self.mode != "nearest":
            return self.coordinates in {*_CENTRED, "align_corners"}
        if self.rounding == "floor":
            return self.coordinates in ("asymmetric", "tf_half_pixel_for_nn")
        return self.rounding != "ceil" and self.coordinates in _CENTRED


@operator("Upsample")
def upsample(
    x: Tensor, scales: list[float], *, mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> Tensor:
    manner = _Manner("nearest" if mode == "nearest" else "linear", "asymmetric", "floor")
    return _scaled(x, dict(enumerate(scales)), manner, {})


@operator("Resize")
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = _TORCH_CUBIC,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: _Policy = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:  # then the scales came second, and a shrinking axis rounded up
        for rounding, is_shrinking in ("floor", False), ("ceil", True):
            part = {at: each for at, each in enumerate(roi or []) if (each < 1) == is_shrinking}
            x = _scaled(x, part, _Manner(mode, "asymmetric", rounding), {})  # type: ignore[arg-type]
        return x
    filtering = cubic_coeff_a, bool(antialias), bool(exclude_outside), extrapolation_value
    manner = _Manner(mode, coordinate_transformation_mode, nearest_mode, *filtering)
    listed = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    parts: dict[int, tuple[float, float]] = {}
    if roi and manner.coordinates == "tf_crop_and_resize":
        parts = {axis: (roi[at], roi[at + len(listed)]) for at, axis in enumerate(listed)}
    if len(sizes or scales or []) != len(listed):
        raise ValueError(f"it has the sizes or scales {sizes or scales} for {len(listed)} axes")
    if not sizes:
        return _scaled(x, dict(zip(listed, scales or [], strict=True)), manner, parts)
    olds = [x.shape[axis] for axis in listed]
    ratios = [new / old if old else 1.0 for new, old in zip(sizes, olds, strict=True)]
    if keep_aspect_ratio_policy != "stretch":
        ratio = min(ratios) if keep_aspect_ratio_policy == "not_larger" else max(ratios)
        ratios, sizes = [ratio] * len(olds), [math.floor(ratio * old + 0.5) for old in olds]
    changes = zip(listed, olds, sizes, ratios, strict=True)
    return _resized(x, {at: Axis(*rest, *parts.get(at, ())) for at, *rest in changes}, manner)  # type: ignore[arg-type]


def _scaled(
    x: Tensor, scales: dict[int, float], manner: _Manner, parts: dict[int, tuple[float, float]]
) -> Tensor:
    scales = {at: each for at, each in scales.items() if each != 1 or at in parts}
    if not scales:
        return x
    if min(scales.values()) <= 0:
        raise ValueError(f"its scales are {[*scales.values()]}, but must be positive")
    are_whole = all(each % 1 == 0 and each <= _MOST_BLIND_FACTOR for each in scales.values())
    if are_whole and manner.suits_whole_factors and (mode := manner.torch_mode(x, len(scales))):
        # The size is not asked for, so that a capture holds for all.
        corners = None if mode == "nearest" else manner.coordinates == "align_corners"

        def enlarged(x: Tensor, spatial: list[int]) -> Tensor:
            factors = [float(scales.get(at, 1)) for at in spatial]
            return F.interpolate(x, None, factors, mode, corners)

        return as_map(x, scales, enlarged)
    axes = {}
    for at, scale in scales.items():
        new = int(np.float32(scale) * np.float32(x.shape[at]))
        axes[at] = Axis(x.shape[at], new, scale, *parts.get(at, ()))
    return _resized(x, axes, manner)


def _resized(x: Tensor, axes: dict[int, Axis], manner: _Manner) -> Tensor:
    axes = {at: axis for at, axis in axes.items() if axis != Axis(axis.old, axis.old, 1)}
    if manner.coordinates != "tf_crop_and_resize" and all(a.old == a.new for a in axes.values()):
        return x
    if (settings := next(_equal_interpolations(x, axes, manner), None)) is not None:

        def interpolated(y: Tensor, spatial: list[int]) -> Tensor:
            each = [axes.get(at, Axis(x.shape[at], x.shape[at], 1.0)) for at in spatial]
            mode, corners, by_scale = settings
            sizes = None if by_scale else [axis.new for axis in each]
            factors = [axis.scale for axis in each] if by_scale else None
            return F.interpolate(y, sizes, factors, mode, corners)

        return as_map(x, axes, interpolated)
    y = x if x.is_floating_point() or manner.mode == "nearest" else x.double()
    for at, axis in axes.items():
        y = _resampled(y, at, axis, manner)
    if manner.coordinates == "tf_crop_and_resize":
        for at, axis in axes.items():
            sources = axis.sources(manner.coordinates)
            is_outside = _along(y, at, (sources < 0) | (sources > axis.old - 1))
            y = y.masked_fill(is_outside, manner.outside)
    if y.dtype == x.dtype or x.is_floating_point():
        return y
    return y.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max).to(x.dtype)


def _equal_interpolations(
    x: Tensor, axes: dict[int, Axis], manner: _Manner
) -> Iterator[tuple[str, bool | None, bool]]:
    """Each as its mode, `align_corners`, and whether it takes the scales instead of the sizes."""
    mode = manner.torch_mode(x, len(axes))
    is_filtered = manner.antialias and any(axis.scale < 1 for axis in axes.values())
    if mode is None or is_filtered or any(axis.new in (0, axis.old) for axis in axes.values()):
        return
    keeps_sizes = all(math.floor(axis.old * axis.scale) == axis.new for axis in axes.values())
    for by_scale in (False, True) if keeps_sizes else (False,):
        for is_other in False, True:
            if all(_is_as_in_torch(axis, manner, by_scale, is_other) for axis in axes.values()):
                if mode == "nearest":
                    yield "nearest-exact" if is_other else mode, None, by_scale
                else:
                    yield mode, is_other, by_scale


def _is_as_in_torch(axis: Axis, manner: _Manner, by_scale: bool, is_other: bool) -> bool:
    """`is_other` stands for "nearest-exact", or for `align_corners`."""
    sources, at = axis.sources(manner.coordinates), np.arange(axis.new, dtype=np.float32)
    step = 1 / axis.scale if by_scale else axis.old / axis.new
    if manner.mode == "nearest":
        wanted, at = sampling.nearest(axis, sources, manner.rounding), at + 0.5 * is_other
        # Its kernels differ in precision, and some ignore the scale where the size doubles.
        steps: list[Any] = [np.float32(step), np.float64(step), *[0.5] * (axis.new == 2 * axis.old)]
        return all((sampling.nearest(axis, at * each, "floor") == wanted).all() for each in steps)
    own = Axis(axis.old, axis.new, 1 / step).sources("align_corners" if is_other else "half_pixel")
    return bool(np.allclose(own, sources, rtol=1e-6, atol=1e-6))


def _resampled(x: Tensor, at: int, axis: Axis, manner: _Manner) -> Tensor:
    def taken(indices: Any) -> Tensor:
        return x.index_select(at, torch.from_numpy(indices).to(x.device))

    sources = axis.sources(manner.coordinates)
    if manner.mode == "nearest":
        return taken(sampling.nearest(axis, sources, manner.rounding))
    cubic = manner.cubic if manner.mode == "cubic" else None
    taps = sampling.taps(axis, sources, cubic, manner.antialias, manner.exclude_outside)
    first, *others = (
        taken(indices) * _along(x, at, weights).to(x.dtype)
        for indices, weights in zip(*taps, strict=True)
    )
    return sum(others, first)


def _along(x: Tensor, at: int, numbers: Any) -> Tensor:
    return torch.from_numpy(numbers).to(x.device).reshape(-1, *[1] * (x.ndim - 1 - at))
