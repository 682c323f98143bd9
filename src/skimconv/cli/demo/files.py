"""From a file to a scene, by the reader that its suffix names."""

from pathlib import Path

from skimconv.cli.demo import image, lidar, video
from skimconv.cli.demo.points import Layout
from skimconv.cli.demo.scene import Scene
from skimconv.cli.errors import check_has_content, errors_of_reading


def read_scene(path: Path, layout: Layout | None = None) -> Scene:
    # A reader raises OSError or ValueError for a file that it cannot use.
    with errors_of_reading(path):
        check_has_content(path)
        suffix = path.suffix.lower()
        if suffix in video.SUFFIXES:
            return video.read(path)
        if suffix in image.SUFFIXES:
            return image.read(path)
        if suffix in lidar.SUFFIXES:
            return lidar.read(path, layout or Layout())
        known = ", ".join([*video.SUFFIXES, *image.SUFFIXES, *lidar.SUFFIXES])
        raise ValueError(f"its suffix must be one of {known}")
