"""What the demo runs on: a picture, and the positions in it that are worth computing."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from skimconv.cli.decoding import Pixels

# One feature map of this size takes 118 MB; that of a 24-megapixel photograph would take 3 GB.
MAX_PIXELS = 1280 * 720
# The share of its range by which a channel must differ, between frames and across an edge.
CHANGE_THRESHOLD = 0.02
EDGE_THRESHOLD = 0.08

# The drawn scene.
_WIDTH, _HEIGHT = 1280, 720

# The centre, the radius and the step per frame, in pixels; and the colour.
_BALLS = [
    ((300, 440), 105, (14, -9), (230, 70, 60)),
    ((700, 230), 80, (-12, 11), (250, 200, 60)),
    ((1020, 500), 95, (-16, -5), (150, 90, 220)),
]
_STRIPE_WIDTH = 16


@dataclass(frozen=True)
class Scene:
    picture: torch.Tensor  # float32 in [0, 1], [3, height, width]
    mask: torch.Tensor  # bool, [height, width]
    source: str  # What the picture shows.
    rule: str  # Which positions the mask holds.
    doubt: str = ""  # Why the file may have been misread.

    @property
    def density(self) -> float:
        return int(self.mask.sum()) / self.mask.numel()


def scene_of_motion(before: Pixels, after: Pixels, source: str) -> Scene:
    """The later frame, masked to the outputs that a 3 x 3 layer must compute anew."""
    changed = torch.from_numpy(changed_pixels(before, after))
    mask = _maximum_of_neighbours(changed[None].float())[0] > 0
    rule = f"pixels that changed by more than {CHANGE_THRESHOLD:.0%}, and their neighbours"
    return Scene(picture_of(after), mask, source, rule)


def scene_of_edges(pixels: Pixels, source: str) -> Scene:
    """The image, masked to the places that are not flat."""
    picture = picture_of(pixels)
    contrast = _maximum_of_neighbours(picture) + _maximum_of_neighbours(-picture)
    rule = f"edges: pixels whose 3 x 3 window varies by more than {EDGE_THRESHOLD:.0%}"
    return Scene(picture, contrast.amax(0) > EDGE_THRESHOLD, source, rule)


def changed_pixels(before: Pixels, after: Pixels) -> NDArray[np.bool_]:
    difference = np.maximum(before, after) - np.minimum(before, after)
    red, green, blue = np.moveaxis(difference > int(255 * CHANGE_THRESHOLD), -1, 0)
    return np.asarray(red | green | blue)  # Several times faster than `any` over a short axis.


def fitted_size(width: int, height: int) -> tuple[int, int]:
    """The width and height, shrunk in proportion where they exceed `MAX_PIXELS`."""
    scale = min(1.0, math.sqrt(MAX_PIXELS / (width * height)))
    return max(1, round(width * scale)), max(1, round(height * scale))


def describe_size(width: int, height: int) -> str:
    """The whole size and, where that differs, as used."""
    fitted = fitted_size(width, height)
    whole = f"{width} x {height}"
    return whole if fitted == (width, height) else f"{whole} shrunk to {fitted[0]} x {fitted[1]}"


def picture_of(pixels: Pixels) -> torch.Tensor:
    return torch.tensor(pixels).permute(2, 0, 1) / 255


def _maximum_of_neighbours(planes: torch.Tensor) -> torch.Tensor:
    return F.max_pool2d(planes, kernel_size=3, stride=1, padding=1)


def draw_scene() -> Scene:
    """For a demo without a file: balls that fly over a still landscape."""
    size = describe_size(_WIDTH, _HEIGHT)
    source = f"a drawn scene of three moving balls, as no FILE was given, {size}"
    return scene_of_motion(_drawn_frame(0), _drawn_frame(1), source)


def _drawn_frame(time: int) -> Pixels:
    y, x = np.mgrid[:_HEIGHT, :_WIDTH]
    depth = (y / _HEIGHT)[..., None]
    sky = (1 - depth) * (90, 150, 230) + depth * (235, 240, 250)
    hills = (1 - depth) * (150, 210, 120) + depth * (40, 110, 60)
    horizon = 430 + 45 * np.sin(x / 170) + 20 * np.sin(x / 61)
    frame: Pixels = np.where((y < horizon)[..., None], sky, hills).astype(np.uint8)

    for (start_x, start_y), radius, (step_x, step_y), colour in _BALLS:
        across, down = x - start_x - time * step_x, y - start_y - time * step_y
        inside = across**2 + down**2 < radius**2
        # Stripes make the inside of a ball change too, not its outline alone.
        shade = 0.8 + 0.2 * np.sin((across - down)[inside] / _STRIPE_WIDTH)
        frame[inside] = shade[:, None] * colour
    return frame
