"""An image, masked to its edges."""

import warnings
from pathlib import Path

import numpy as np

from skimconv.cli.demo import levels
from skimconv.cli.demo.scene import Scene, describe_size, fitted_size, scene_of_edges
from skimconv.cli.extras import require_extra

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp")

_UNSIGNED = 1  # TIFF's sample format, and its default.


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
        grey, shown = levels.to_bytes(values)
        image, source = Image.fromarray(grey), f"{source}, with {shown}"
    # Transparent pixels hold arbitrary colours, so show them as a viewer does.
    opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = np.asarray(opaque.convert("RGB").resize(fitted_size(*image.size)))
    return scene_of_edges(pixels, source)
