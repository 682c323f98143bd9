"""LiDAR scans as voxels. Each seed shifts the points, so no two calls have the same sites."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import skimconv as sc
from benchmarks.workloads.masks import data_file

# The space that KITTI detectors look at, in metres along z, y and x.
LOW, HIGH = (-3.0, -40.0, 0.0), (1.0, 40.0, 70.4)


class Voxels(NamedTuple):
    """The arguments of `sc.SparseTensor`, and of spconv's tensor."""

    features: Tensor
    coords: Tensor
    spatial_shape: tuple[int, ...]
    batch_size: int

    def sample(self, index: int) -> Voxels:
        rows = self.coords[:, 0] == index
        coords = self.coords[rows]
        coords[:, 0] = 0
        return Voxels(self.features[rows], coords, self.spatial_shape, 1)


@dataclass(frozen=True)
class Scans:
    """Rows come in the order of each voxel's first point, as from a detector's voxeliser."""

    names: tuple[str, ...]
    voxel: tuple[float, float, float]
    spatial_shape: tuple[int, int, int]
    # The scans are one sample with a time axis, rather than a batch.
    as_time: bool = False

    def draw(self, seed: int) -> Voxels:
        generator = torch.Generator().manual_seed(seed)
        low, high, voxel = map(torch.tensor, (LOW, HIGH, self.voxel))
        features, coords = [], []
        for number, name in enumerate(self.names):
            points = torch.from_numpy(np.fromfile(data_file(name), "<f4").reshape(-1, 4))
            where = points[:, [2, 1, 0]] + bool(seed) * voxel * torch.rand(3, generator=generator)
            cells = ((where - low) / voxel).floor()
            inside = ((cells >= 0) & (cells < ((high - low) / voxel).round())).all(1)
            leading = torch.tensor([0, number] if self.as_time else [number])
            coords.append(torch.cat([leading.expand(len(cells), -1), cells.long()], 1)[inside])
            features.append(points[inside])
        shape = (len(self.names), *self.spatial_shape) if self.as_time else self.spatial_shape
        x = sc.SparseTensor(torch.cat(features), torch.cat(coords), shape, reduce="mean")
        return Voxels(x.features, x.coords.int(), shape, x.batch_size)
