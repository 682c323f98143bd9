"""A video's frames, and a typical pair of them, masked to what changed between the two."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from skimconv.cli.demo.scene import (
    Pixels,
    Scene,
    changed_pixels,
    describe_size,
    fitted_size,
    scene_of_motion,
)
from skimconv.cli.errors import reason
from skimconv.cli.extras import require_extra

if TYPE_CHECKING:
    from av.container import InputContainer

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts")

_FRAMES_SEARCHED = 100
# A frame in which fewer pixels change is still; choosing one would flatter the mask.
_STILL_SHARE = 0.01
# Headers round the duration, and some count it from another origin than the packets do.
_COMPLETE_SHARE = 0.9


def read(path: Path) -> Scene:
    require_extra("video")
    with _open(path) as container:
        _check_complete(container)
    with _open(path) as container:
        index = _typical_change(islice(_frames(container), _FRAMES_SEARCHED))
    # Decoding twice is quick, and keeps two frames in memory instead of all that were searched.
    with _open(path) as container:
        before, after = islice(_frames(container), index, index + 2)
        stream = container.streams.video[0]
        size = describe_size(stream.width, stream.height)
    return scene_of_motion(before, after, f"{path.name}, frames {index} and {index + 1}, {size}")


def recorded_length(path: Path) -> int | None:
    """The number of frames, if the header has it."""
    with _open(path) as container:
        return container.streams.video[0].frames or None


def frames(path: Path) -> Iterator[Pixels]:
    with _open(path) as container:
        yield from _frames(container)


@contextmanager
def _open(path: Path) -> Iterator["InputContainer"]:
    import av

    try:
        # An absolute path, because FFmpeg takes the start of "12:30.mp4" for a protocol.
        with av.open(str(path.absolute()), metadata_errors="ignore") as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            yield container
    except PermissionError:
        raise
    except av.FFmpegError as error:
        raise ValueError(f"it is not a video, or it is damaged ({reason(error)})") from error


def _check_complete(container: "InputContainer") -> None:
    """Walk the packets without decoding them: FFmpeg ends a cut-off file without complaint."""
    import av

    end = 0.0
    for packet in container.demux():
        if packet.is_corrupt:
            raise ValueError("the video is truncated or damaged")
        if packet.pts is not None and packet.time_base is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
    duration = (container.duration or 0) / av.time_base
    if end < _COMPLETE_SHARE * duration:
        raise ValueError(f"the video is truncated: it ends after {end:.1f} of {duration:.1f} s")


def _frames(container: "InputContainer") -> Iterator[Pixels]:
    size = None
    for frame in container.decode(video=0):
        size = size or fitted_size(frame.width, frame.height)  # A stream may change its size.
        pixels = frame.reformat(*size, format="rgb24", interpolation="AREA").to_ndarray()
        yield pixels.astype("uint8", copy=False)


def _typical_change(searched: Iterator[Pixels]) -> int:
    """Where the pair starts whose change is the median among the pairs that move, if any do."""
    shares = [float(changed_pixels(*pair).mean()) for pair in pairwise(searched)]
    if not shares:
        raise ValueError("a video needs at least two frames")
    moving = [share for share in shares if share >= _STILL_SHARE]
    return shares.index(statistics.median_high(moving) if moving else max(shares))
