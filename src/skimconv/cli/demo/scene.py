"""What the demo runs on: a picture, and the positions in it that are worth computing."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""RGB, `[height, width, 3]`."""

# One feature map of this size takes 118 MB; that of a 24-megapixel photograph would take 3 GB.
MAX_PIXELS = 1280 * 720
# The share of its range by which a channel must differ, between frames and across an edge.
CHANGE_THRESHOLD = 0.02
EDGE_THRESHOLD = 0.08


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
