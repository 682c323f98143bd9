"""From a file to a scene, by the reader that its suffix names."""

from collections.abc import Callable
from pathlib import Path

from skimconv.cli.demo import image, lidar, video
from skimconv.cli.demo.scene import Scene
from skimconv.cli.errors import check_has_content, errors_of_reading

# A reader raises OSError or ValueError for a file that it cannot use.
_READERS: dict[str, Callable[[Path], Scene]] = {
    suffix: reader.read for reader in (video, image, lidar) for suffix in reader.SUFFIXES
}


def read_scene(path: Path) -> Scene:
    with errors_of_reading(path):
        return _reader_for(path)(path)


def _reader_for(path: Path) -> Callable[[Path], Scene]:
    check_has_content(path)
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise ValueError(f"its suffix must be one of {', '.join(_READERS)}")
    return _READERS[suffix]
