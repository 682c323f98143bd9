"""Families of 2-D masks: each seed gives another mask of the same kind and density."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from benchmarks.case import UnavailableError


class Masks(Protocol):
    def draw(self, size: tuple[int, ...], seed: int) -> Tensor: ...


@dataclass(frozen=True)
class Blocks:
    """Squares picked at random from a grid. A side of 1 gives scattered pixels."""

    density: float
    side: int

    def draw(self, size: tuple[int, ...], seed: int) -> Tensor:
        grid = np.zeros([math.ceil(length / self.side) for length in size], dtype=bool)
        count = round(self.density * grid.size)
        grid.flat[np.random.default_rng(seed).choice(grid.size, count, replace=False)] = True
        pixels = grid.repeat(self.side, axis=0).repeat(self.side, axis=1)
        return torch.from_numpy(pixels[: size[0], : size[1]].copy())


@dataclass(frozen=True)
class BirdsEye:
    """The occupied cells [y, x] of a LiDAR scan seen from above, rolled by `seed` cells."""

    scan: str
    low: tuple[float, float, float]
    high: tuple[float, float, float]

    def draw(self, size: tuple[int, ...], seed: int) -> Tensor:
        points = np.fromfile(data_file(self.scan), dtype="<f4").reshape(-1, 4)[:, :3]
        unit = (points - np.array(self.low)) / np.subtract(self.high, self.low)
        x, y, _ = unit[((unit >= 0) & (unit < 1)).all(axis=1)].T
        occupied = np.zeros(size, dtype=bool)
        occupied[(y * size[0]).astype(int), (x * size[1]).astype(int)] = True
        return torch.from_numpy(np.roll(occupied, seed, axis=1))


def data_file(name: str) -> Path:
    default = Path(__file__).parents[3] / "shared" / "data"
    path = Path(os.environ.get("SKIMCONV_DATA", default), name)
    if not path.is_file():
        raise UnavailableError(f"needs {name} in the folder that SKIMCONV_DATA names")
    return path
