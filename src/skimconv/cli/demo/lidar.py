"""A LiDAR scan seen from above, masked to its occupied cells."""

from pathlib import Path

import numpy as np
import torch

from skimconv.cli.demo.points import Layout, read_bin, read_npy
from skimconv.cli.demo.scene import Scene

SUFFIXES = (".bin", ".npy")

# The space that KITTI detectors look at, in metres: x ahead, y to the left, z up.
_LOW = (0.0, -40.0, -3.0)
_HIGH = (70.4, 40.0, 1.0)
_CELL = 0.2
_ROWS, _COLUMNS = (round((_HIGH[axis] - _LOW[axis]) / _CELL) for axis in (0, 1))
_FULL_CELL = 16  # A cell with this many points is drawn at full brightness.


def read(path: Path, layout: Layout) -> Scene:
    is_bin = path.suffix.lower() == ".bin"
    stored, doubt = read_bin(path, layout) if is_bin else (read_npy(path), "")
    points = stored[((stored >= _LOW) & (stored < _HIGH)).all(axis=1)]
    if not len(points):
        ranges = (f"{axis} {_LOW[i]:g} to {_HIGH[i]:g}" for i, axis in enumerate("xyz"))
        raise ValueError(
            doubt or f"none of its {len(stored):,} points lies in {', '.join(ranges)} m"
        )

    picture = _view_from_above(torch.from_numpy((points - _LOW) / np.subtract(_HIGH, _LOW)))
    source = (
        f"{path.name}, {len(points):,} of {len(stored):,} points seen from above, "
        f"{_COLUMNS} x {_ROWS}"
    )
    return Scene(picture, picture[1] > 0, source, f"occupied cells of {_CELL} m", doubt)


def _view_from_above(points: torch.Tensor) -> torch.Tensor:
    """Each cell's top, number of points and depth below the ceiling, for points in the unit cube.

    Ahead is up in the picture and left is left. Empty cells are 0.
    """
    ahead, left, height = points.unbind(1)
    row = (_ROWS - 1 - (ahead * _ROWS).long()).clamp(min=0)
    column = (_COLUMNS - 1 - (left * _COLUMNS).long()).clamp(min=0)
    cell = row * _COLUMNS + column

    empty = points.new_zeros(_ROWS * _COLUMNS)
    top = empty.scatter_reduce(0, cell, height, "amax")
    depth = empty.scatter_reduce(0, cell, 1 - height, "amax")
    count = torch.bincount(cell, minlength=len(empty))
    fullness = (count / _FULL_CELL).clamp(max=1).sqrt()
    return torch.stack([top, fullness, depth]).float().view(3, _ROWS, _COLUMNS)
