"""Where along one axis the results of `Resize` lie, and which inputs each of them mixes."""

import math
from typing import Literal, NamedTuple

import numpy as np

from skimconv.compiler.onnx.values import Array

Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


class Axis(NamedTuple):
    old: int
    new: int
    scale: float
    start: float = 0.0  # of the part that "tf_crop_and_resize" shows
    end: float = 1.0

    def sources(self, coordinates: Coordinates) -> Array:
        """In float32 and in the standard's order of steps, which decide ties as runtimes do."""
        at, scale = np.arange(self.new, dtype=np.float32), np.float32(self.scale)
        last, steps = np.float32(self.old - 1), np.float32(max(self.new - 1, 1))
        found: Array
        if coordinates == "asymmetric":
            found = at / scale
        elif coordinates == "tf_half_pixel_for_nn":
            found = (at + 0.5) / scale
        elif coordinates == "align_corners":
            found = at * last / steps
        elif coordinates == "tf_crop_and_resize" and self.new > 1:
            found = self.start * last + at * (self.end - self.start) * last / steps
        elif coordinates == "tf_crop_and_resize":
            found = at + (self.start + self.end) / 2 * last
        elif coordinates == "pytorch_half_pixel" and self.new == 1:
            found = at
        else:
            found = (at + 0.5) / scale - 0.5
        if coordinates == "half_pixel_symmetric":
            found = found + self.old / 2 * (1 - self.new / (self.scale * self.old))
        return found


def nearest(axis: Axis, sources: Array, rounding: Rounding) -> Array:
    if rounding.startswith("round"):
        is_up = rounding == "round_prefer_ceil"
        rounded = np.floor(sources + 0.5) if is_up else np.ceil(sources - 0.5)
    else:
        rounded = np.floor(sources) if rounding == "floor" else np.ceil(sources)
    return rounded.astype(np.int64).clip(0, axis.old - 1)  # type: ignore[no-any-return]


def taps(
    axis: Axis, sources: Array, cubic: float | None, antialias: bool, exclude_outside: bool
) -> tuple[Array, Array]:
    """Indices and weights, as `[tap, result]`. `cubic` is its coefficient; without, it is linear."""
    shrinking = min(axis.scale, 1.0) if antialias else 1.0
    reach = math.ceil((1 if cubic is None else 2) / shrinking)
    indices = np.floor(sources).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    away = np.abs(indices - sources.astype(np.float64)) * shrinking
    if cubic is None:
        weights = np.maximum(1 - away, 0)
    else:
        near = ((cubic + 2) * away - (cubic + 3)) * away**2 + 1
        weights = np.where(away <= 1, near, cubic * (away - 1) * (away - 2) ** 2 * (away < 2))
    if exclude_outside:
        weights = weights * ((indices >= 0) & (indices < axis.old))
    total = weights.sum(0)
    return indices.clip(0, axis.old - 1), weights / np.where(total == 0, 1, total)
