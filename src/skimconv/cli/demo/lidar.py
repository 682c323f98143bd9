"""A LiDAR scan seen from above, masked to its occupied cells.

A `.bin` does not record its layout, so what is read is checked.
"""

import errno
from dataclasses import dataclass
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

Points = NDArray[np.float64]
"""x, y and z, `[points, 3]`."""

DTYPES = ("float32", "float64")

_KITTI_COLUMNS = 4  # x, y, z, reflectance
_NUSCENES_COLUMNS = 5  # and the laser's number
_ADVICE = "--columns sets the numbers in a point, and --dtype their type"
_MOST_ATTRIBUTES = 32  # An array with more columns than this, and no more rows, lies on its side.

# Bits of another type, read as floats, give magnitudes outside this range.
_LEAST_METRES, _MOST_METRES = 1e-20, 1e8
_MOST_ABSURD_SHARE = 0.05
# The gap between the distributions of x and z. It is over 0.4 in street scans, and under 0.01
# when those are read with the wrong number of columns.
_LEAST_GAP = 0.15
_FEWEST_TO_COMPARE = 32


@dataclass(frozen=True)
class Layout:
    """What the user has said of a `.bin`."""

    columns: int | None = None
    dtype: str | None = None


def read(path: Path, layout: Layout) -> Scene:
    is_bin = path.suffix.lower() == ".bin"
    stored, doubt = _read_bin(path, layout) if is_bin else (_read_npy(path), "")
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


def _read_bin(path: Path, layout: Layout) -> tuple[Points, str]:
    """Also why they are implausible, if so. A true scan may be, so that is no error."""
    is_nuscenes = path.name.lower().endswith(".pcd.bin")
    columns = layout.columns or (_NUSCENES_COLUMNS if is_nuscenes else _KITTI_COLUMNS)
    dtype = np.dtype(layout.dtype or "float32").newbyteorder("<")
    reading, size = f"{columns} {dtype.name} each", path.stat().st_size
    if size % (columns * dtype.itemsize):
        raise ValueError(
            f"it is truncated or has another layout: {size:,} bytes are not a whole number of "
            f"points of {reading}; {_ADVICE}"
        )
    points = _coordinates(np.fromfile(path, dtype).reshape(-1, columns))
    if not (oddity := _oddity(points)):
        return points, ""
    return points, f"it is implausible as points of {reading}: {oddity}; {_ADVICE}"


def _read_npy(path: Path) -> Points:
    try:
        # Mapping compares the header with the file's size before anything is allocated.
        stored: NDArray[np.number] = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:  # What Windows calls it.
            raise
        raise ValueError(f"it is truncated or not a NumPy array of numbers ({error})") from error
    found = f"{stored.dtype} of shape {list(stored.shape)}"
    if stored.ndim != 2 or stored.shape[1] < 3 or stored.dtype.kind not in "fiu":
        raise ValueError(
            "a scan must be real numbers of shape [points, 3 or more], x, y and z first; "
            f"this is {found}"
        )
    if len(stored) <= _MOST_ATTRIBUTES < stored.shape[1]:
        raise ValueError(f"a scan must have a row for each point; this is {found}, so transpose it")
    return _coordinates(stored)


def _coordinates(stored: NDArray[np.number]) -> Points:
    with np.errstate(invalid="ignore"):  # Sensors report a missing return as NaN.
        return np.array(stored[:, :3], np.float64)


def _oddity(points: Points) -> str:
    """What a scan of a street would not show, or nothing."""
    returns = points[np.isfinite(points).all(axis=1) & (points != 0).any(axis=1)]
    sizes = np.abs(returns)
    absurd = (sizes > _MOST_METRES) | ((sizes > 0) & (sizes < _LEAST_METRES))
    if absurd.sum() > _MOST_ABSURD_SHARE * absurd.size:
        return f"{absurd.mean():.0%} of its coordinates are too large or too small to be metres"
    # With rows of the wrong length, the same mix of attributes passes through both columns.
    if len(returns) >= _FEWEST_TO_COMPARE and _gap(returns[:, 0], returns[:, 2]) < _LEAST_GAP:
        return "its heights are spread just as its distances ahead are"
    return ""


def _gap(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """The Kolmogorov-Smirnov distance of two samples of one size, from 0 to 1."""
    first, second = np.sort(first), np.sort(second)
    both = np.concatenate([first, second])
    below = first.searchsorted(both, "right") - second.searchsorted(both, "right")
    return float(np.abs(below).max()) / len(first)
