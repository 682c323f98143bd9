"""From a file to a scene, by the reader that its suffix names."""

import stat
from collections.abc import Callable
from pathlib import Path

from skimconv.cli.demo import image, lidar, video
from skimconv.cli.demo.scene import Scene
from skimconv.cli.errors import CommandError, reason

# A reader raises OSError or ValueError for a file that it cannot use.
_READERS: dict[str, Callable[[Path], Scene]] = {
    suffix: reader.read for reader in (video, image, lidar) for suffix in reader.SUFFIXES
}


def read_scene(path: Path) -> Scene:
    try:
        return _reader_for(path)(path)
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot read {path}: {reason(error)}") from error


def _reader_for(path: Path) -> Callable[[Path], Scene]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if status.st_size == 0:
        raise ValueError("the file is empty")
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise ValueError(f"its suffix must be one of {', '.join(_READERS)}")
    return _READERS[suffix]
