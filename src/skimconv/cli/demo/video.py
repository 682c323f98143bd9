"""A typical pair of a video's frames, masked to what changed between the two."""

import statistics
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

from skimconv.cli import decoding
from skimconv.cli.decoding import Pixels
from skimconv.cli.demo.scene import (
    Scene,
    changed_pixels,
    describe_size,
    fitted_size,
    scene_of_motion,
)

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts")

_FRAMES_SEARCHED = 100
# A frame in which fewer pixels change is still; choosing one would flatter the mask.
_STILL_SHARE = 0.01


def read(path: Path) -> Scene:
    decoding.check_complete(path)
    index = _typical_change(islice(frames(path), _FRAMES_SEARCHED))
    # Decoding twice is quick, and keeps two frames in memory instead of all that were searched.
    before, after = islice(frames(path), index, index + 2)
    size = describe_size(*decoding.shown_size(path))
    return scene_of_motion(before, after, f"{path.name}, frames {index} and {index + 1}, {size}")


def frames(path: Path) -> Iterator[Pixels]:
    return decoding.frames(path, fitted_size)


def _typical_change(searched: Iterator[Pixels]) -> int:
    """Where the pair starts whose change is the median among the pairs that move, if any do."""
    shares = [float(changed_pixels(*pair).mean()) for pair in pairwise(searched)]
    if not shares:
        raise ValueError("a video needs at least two frames")
    moving = [share for share in shares if share >= _STILL_SHARE]
    return shares.index(statistics.median_high(moving) if moving else max(shares))
