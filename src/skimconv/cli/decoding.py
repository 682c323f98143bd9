"""A video file's frames, as a player shows them. A bad file raises `OSError` or `ValueError`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skimconv.cli.errors import reason, require_extra

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

Pixels = NDArray[np.uint8]
"""RGB, `[height, width, 3]`."""

# Headers round the duration, and some count it from another origin than the packets do.
_COMPLETE_SHARE = 0.9


class _Turn(NamedTuple):
    """How a player shows the stored frames: a phone stores them as its sensor lay."""

    swaps_axes: bool = False
    row_step: int = 1
    column_step: int = 1

    @classmethod
    def of(cls, frame: "VideoFrame") -> "_Turn":
        """To the nearest quarter turn. `frame.rotation` would take a mirror image for a turn."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        x_to_x, x_to_y, _, y_to_x, y_to_y = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        swaps_axes = abs(x_to_y) > abs(x_to_x)
        down, right = (x_to_y, y_to_x) if swaps_axes else (y_to_y, x_to_x)
        return cls(swaps_axes, -1 if down < 0 else 1, -1 if right < 0 else 1)

    def size(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self.swaps_axes else (width, height)

    def apply(self, pixels: Pixels) -> Pixels:
        swapped = pixels.swapaxes(0, 1) if self.swaps_axes else pixels
        return np.ascontiguousarray(swapped[:: self.row_step, :: self.column_step])


def recorded_length(path: Path) -> int | None:
    """The number of frames, if the header has it."""
    with _open(path) as container:
        return container.streams.video[0].frames or None


def check_complete(path: Path) -> None:
    """Walk the packets without decoding them: FFmpeg ends a cut-off file without complaint."""
    require_extra("video")
    import av

    with _open(path) as container:
        end = 0.0
        for packet in container.demux():
            if packet.is_corrupt:
                raise ValueError("the video is truncated or damaged")
            if packet.pts is not None and packet.time_base is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        duration = (container.duration or 0) / av.time_base
    if end < _COMPLETE_SHARE * duration:
        raise ValueError(f"the video is truncated: it ends after {end:.1f} of {duration:.1f} s")


def shown_size(path: Path) -> tuple[int, int]:
    """The width and height."""
    with _open(path) as container:
        first = next(container.decode(video=0))
        return _Turn.of(first).size(first.width, first.height)


def frames(
    path: Path, resized: Callable[[int, int], tuple[int, int]], start: int = 0
) -> Iterator[Pixels]:
    """Upright, from frame `start` on. `resized` takes their width and height to those wanted."""
    with _open(path) as container:
        decoded = container.decode(video=0)
        if (first := next(decoded, None)) is None:
            return
        # A stream may change its size, and may record its turn in the first frame alone.
        turn = _Turn.of(first)
        size = turn.size(*resized(*turn.size(first.width, first.height)))
        for frame in islice(chain([first], decoded), start, None):
            pixels = frame.reformat(*size, format="rgb24", interpolation="AREA").to_ndarray()
            yield turn.apply(pixels.astype("uint8", copy=False))


@contextmanager
def _open(path: Path) -> Iterator["InputContainer"]:
    import av

    is_strict = int(av.__version__.partition(".")[0]) < 19  # about tags that are not UTF-8
    options: dict[str, Any] = {"metadata_errors": "ignore"} if is_strict else {}
    try:
        # An absolute path, because FFmpeg takes the start of "12:30.mp4" for a protocol.
        with av.open(str(path.absolute()), **options) as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            yield container
    except PermissionError:
        raise
    except av.FFmpegError as error:
        raise ValueError(f"it is not a video, or it is damaged ({reason(error)})") from error
