"""A LiDAR scan seen from above, masked to its occupied cells."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from skimconv.cli.demo.scene import Scene

SUFFIXES = (".bin", ".npy")

# The space that KITTI detectors look at, in metres: x ahead, y to the left, z up.
_LOW = (0.0, -40.0, -3.0)
_HIGH = (70.4, 40.0, 1.0)
_CELL = 0.2
_ROWS, _COLUMNS = (round((_HIGH[axis] - _LOW[axis]) / _CELL) for axis in (0, 1))
_FULL_CELL = 16  # A cell with this many points is drawn at full brightness.

_BIN_POINT = np.dtype(("<f4", 4))  # x, y, z, reflectance


def read(path: Path) -> Scene:
    stored = _read_bin(path) if path.suffix.lower() == ".bin" else _read_npy(path)
    with np.errstate(invalid="ignore"):  # Sensors report a missing return as NaN.
        points = stored[:, :3].astype(np.float64)
    points = points[((points >= _LOW) & (points < _HIGH)).all(axis=1)]
    if not len(points):
        ranges = (f"{axis} {_LOW[i]:g} to {_HIGH[i]:g}" for i, axis in enumerate("xyz"))
        raise ValueError(f"none of its {len(stored):,} points lies in {', '.join(ranges)} m")

    picture = _view_from_above(torch.from_numpy((points - _LOW) / np.subtract(_HIGH, _LOW)))
    source = (
        f"{path.name}, {len(points):,} of {len(stored):,} points seen from above, "
        f"{_COLUMNS} x {_ROWS}"
    )
    return Scene(picture, picture[1] > 0, source, f"occupied cells of {_CELL} m")


def _read_bin(path: Path) -> NDArray[np.number]:
    size = path.stat().st_size
    if size % _BIN_POINT.itemsize:
        raise ValueError(
            f"it is truncated or not a scan: {size:,} bytes are not a whole number of points "
            "(x, y, z and reflectance as float32)"
        )
    return np.fromfile(path, _BIN_POINT)


def _read_npy(path: Path) -> NDArray[np.number]:
    try:
        # Mapping compares the header with the file's size before anything is allocated.
        points: NDArray[np.number] = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"it is truncated or not a NumPy array of numbers ({error})") from error
    if points.ndim != 2 or points.shape[1] < 3 or points.dtype.kind not in "fiu":
        raise ValueError(
            "a scan must be real numbers of shape [points, 3 or more], x, y and z first; "
            f"this is {points.dtype} of shape {list(points.shape)}"
        )
    return np.array(points)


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
