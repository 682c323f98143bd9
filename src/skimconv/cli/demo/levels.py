"""Brings a grey image of more than 8 bits to 8, so that what it shows stays visible."""

import numpy as np
from numpy.typing import NDArray

_STRAY_SHARE = 0.001  # At each end: hot pixels and highlights.
_LEAST_FILL = 0.25  # Of a range, by the other pixels. 14 bits stored in 16 fill just less.


def to_bytes(values: NDArray[np.number]) -> tuple[NDArray[np.uint8], str]:
    """The grey levels, in which NaN is black, and the range that they show."""
    with np.errstate(invalid="ignore"):
        exact = values.astype(np.float64)
    usual = (0.0, 1.0 if values.dtype.kind == "f" else 65535.0)
    black, white = _shown_range(exact[np.isfinite(exact)], usual)
    shares = np.nan_to_num((exact - black) / (white - black)).clip(0, 1)
    return (255 * shares).round().astype(np.uint8), f"{black:g} as black and {white:g} as white"


def _shown_range(values: NDArray[np.float64], usual: tuple[float, float]) -> tuple[float, float]:
    """The usual one if the picture fills it: sensors and depth maps seldom do."""
    if not values.size or values.min() == values.max():
        return usual
    whole = float(values.min()), float(values.max())
    low, high = map(float, np.quantile(values, [_STRAY_SHARE, 1 - _STRAY_SHARE]))
    if low == high:  # A small thing on a flat ground is no stray.
        low, high = whole
    for black, white in usual, whole:
        if black <= low and high <= white and high - low > _LEAST_FILL * (white - black):
            return black, white
    return low, high
