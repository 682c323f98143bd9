"""An image, masked to its edges."""

import warnings
from pathlib import Path

import numpy as np

from skimconv.cli.demo.scene import Scene, describe_size, fitted_size, scene_of_edges
from skimconv.cli.extras import require_extra

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".ppm", ".tif", ".tiff", ".webp")


def read(path: Path) -> Scene:
    require_extra("image")
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Damage that reaches the pixels raises as well.
            with Image.open(path) as stored:
                image = ImageOps.exif_transpose(stored)
    except UnidentifiedImageError as error:
        raise ValueError("it is not an image, or it is damaged") from error
    except (SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(str(error)) from error

    if image.mode.startswith("I;16"):  # `convert` would clip these to 255 instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    # Transparent pixels hold arbitrary colours, so show them as a viewer does.
    opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = np.asarray(opaque.convert("RGB").resize(fitted_size(*image.size)))
    return scene_of_edges(pixels, f"{path.name}, {describe_size(*image.size)}")
