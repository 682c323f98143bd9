"""Run and train the backbone of SECOND (Yan, Mao and Li, 2018) on a LiDAR scan.

The file holds float32 rows of x, y, z and reflectance, as KITTI's do; nuScenes' `.pcd.bin` has a
fifth column, and any other number needs `--columns`. The layers and their names are those of
OpenPCDet's VoxelBackBone8x. A scan has no labels, so the training task is to tell the height of
each output site. Run it with `python examples/second_backbone.py scan.bin`.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from skimconv.compat import spconv

RANGE = (0, -40, -3, 70.4, 40, 1)  # metres: the least x, y and z, then the greatest
VOXEL = (0.05, 0.05, 0.1)


def read_voxels(path: Path, columns: int | None = None) -> spconv.SparseConvTensor:
    """The mean of each voxel's first five points, at (batch, z, y, x)."""
    if columns is None:
        columns = 5 if path.name.lower().endswith(".pcd.bin") else 4
    if columns < 3:
        raise ValueError(f"--columns is {columns}, but must be at least 3")
    if (size := path.stat().st_size) % (4 * columns):
        raise ValueError(f"its {size} bytes are not a whole number of points: see --columns")
    rows = torch.from_numpy(np.fromfile(path, "<f4")).view(-1, columns)
    generator = spconv.utils.PointToVoxel(VOXEL, RANGE, 4, 100_000, 5)
    points, cells, counts = generator(F.pad(rows, (0, 4 - columns)))  # cut or fill to four
    if len(cells) < 2:
        raise ValueError(f"its points fill {len(cells)} voxels in {RANGE}, but batch norm needs 2")
    depth, height, width = generator.grid_size
    features, indices = points.sum(1) / counts[:, None], F.pad(cells, (1, 0))
    return spconv.SparseConvTensor(features, indices, (depth + 1, height, width), batch_size=1)


def block(conv: nn.Module) -> spconv.SparseSequential:
    norm = nn.BatchNorm1d(conv.out_channels, eps=1e-3, momentum=0.01)
    return spconv.SparseSequential(conv, norm, nn.ReLU())


def same_sites(inputs: int, outputs: int) -> spconv.SparseSequential:
    return block(spconv.SubMConv3d(inputs, outputs, 3, bias=False))


def stage(inputs: int, width: int, padding: int | Sequence[int]) -> spconv.SparseSequential:
    down = block(spconv.SparseConv3d(inputs, width, 3, 2, padding, bias=False))
    return spconv.SparseSequential(down, same_sites(width, width), same_sites(width, width))


def backbone() -> spconv.SparseSequential:
    return spconv.SparseSequential(
        conv_input=same_sites(4, 16),
        conv1=spconv.SparseSequential(same_sites(16, 16)),
        conv2=stage(16, 32, padding=1),
        conv3=stage(32, 64, padding=1),
        conv4=stage(64, 64, padding=(0, 1, 1)),
        conv_out=block(spconv.SparseConv3d(64, 128, (3, 1, 1), (2, 1, 1), bias=False)),
    )


def train(model: nn.Module, x: spconv.SparseConvTensor, steps: int) -> list[float]:
    head, losses = nn.Linear(128, 2), []
    optimizer = torch.optim.Adam([*model.train().parameters(), *head.parameters()], lr=0.003)
    for step in range(steps):
        y = model(x)
        loss = F.cross_entropy(head(y.features), y.indices[:, 1].long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"step {step}  loss {losses[-1]:.3f}")
    return losses


def main(arguments: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path)
    parser.add_argument("--steps", type=int, default=3, help="training steps (default: 3)")
    parser.add_argument("--columns", type=int, help="numbers in a point (default: by the name)")
    options = parser.parse_args(arguments)
    try:
        x = read_voxels(options.scan, options.columns)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {options.scan}: {error}")

    torch.manual_seed(0)
    model, y = backbone().eval(), x
    with torch.no_grad():
        for name, child in model.named_children():
            y = child(y)
            sites, channels = y.features.shape
            print(f"{name:10} {sites:7,} sites, {channels:3} channels, grid {y.spatial_shape}")
    print(f"seen from above: {list(y.dense().flatten(1, 2).shape)}")
    return train(model, x, options.steps)


if __name__ == "__main__":
    main()
