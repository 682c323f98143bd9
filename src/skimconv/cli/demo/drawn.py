"""The scene for a demo without a file: balls that fly over a still landscape."""

import numpy as np

from skimconv.cli.demo.scene import Pixels, Scene, describe_size, scene_of_motion

_WIDTH, _HEIGHT = 1280, 720

# The centre, the radius and the step per frame, in pixels; and the colour.
_BALLS = [
    ((300, 440), 105, (14, -9), (230, 70, 60)),
    ((700, 230), 80, (-12, 11), (250, 200, 60)),
    ((1020, 500), 95, (-16, -5), (150, 90, 220)),
]
_STRIPE_WIDTH = 16


def draw_scene() -> Scene:
    size = describe_size(_WIDTH, _HEIGHT)
    source = f"a drawn scene of three moving balls, as no FILE was given, {size}"
    return scene_of_motion(_frame(0), _frame(1), source)


def _frame(time: int) -> Pixels:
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
