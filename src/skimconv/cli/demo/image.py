"""An image, masked to its edges."""

import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from skimconv.cli.demo.scene import Scene, describe_size, fitted_size, scene_of_edges
from skimconv.cli.errors import require_extra

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp")

_UNSIGNED = 1  # TIFF's sample format, and its default.

_STRAY_SHARE = 0.001  # At each end: hot pixels and highlights.
_LEAST_FILL = 0.25  # Of a range, by the other pixels. 14 bits stored in 16 fill just less.


def read(path: Path) -> Scene:
    require_extra("image")
    from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Damage that reaches the pixels raises as well.
            with Image.open(path) as stored:
                samples = stored.getexif().get(ExifTags.Base.SampleFormat, _UNSIGNED)
                image = ImageOps.exif_transpose(stored)
    except UnidentifiedImageError as error:
        raise ValueError(
            "it is not an image, or it is damaged, or Pillow does not read its kind of pixel, "
            "such as float64 or colour in floats"
        ) from error
    except (SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(str(error)) from error

    source = f"{path.name}, {describe_size(*image.size)}"
    if image.mode.startswith(("I", "F")):  # `convert` would clip these instead of scaling them.
        values = np.asarray(image)
        if image.mode == "I" and samples == _UNSIGNED:  # Pillow holds 32 bits only with a sign.
            values = values.view(np.uint32)
        grey, shown = _to_bytes(values)
        image, source = Image.fromarray(grey), f"{source}, with {shown}"
    # Transparent pixels hold arbitrary colours, so show them as a viewer does.
    opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = np.asarray(opaque.convert("RGB").resize(fitted_size(*image.size)))
    return scene_of_edges(pixels, source)


def _to_bytes(values: NDArray[np.number]) -> tuple[NDArray[np.uint8], str]:
    """8 bits that keep a deeper picture visible, with NaN as black, and the range they show."""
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
