"""`voxelize` against a loop over the points."""

import collections

import pytest
import torch

import skimconv as sc
from support.compare import assert_exact
from support.tensors import integers


@pytest.mark.parametrize("reduce", ["mean", "max", "sum"])
def test_a_batch_with_bounds(reduce):
    clouds = [torch.randn(count, 2) for count in (200, 0, 150)]
    features = [integers(len(cloud), 3) for cloud in clouds]
    bounds = (-1, -0.5), (1, 1.25)
    x, rows = sc.voxelize(clouds, (0.25, 0.5), features=features, bounds=bounds, reduce=reduce)

    members, cells = collections.defaultdict(list), []
    for sample, cloud in enumerate(clouds):
        for (a, b), row in zip(cloud.tolist(), features[sample], strict=True):
            inside = -1 <= a < 1 and -0.5 <= b < 1.25
            cells.append((sample, (a + 1) // 0.25, (b + 0.5) // 0.5) if inside else None)
            members[cells[-1]].append(row)
    del members[None]
    voxels, merge = sorted(members), getattr(torch, "amax" if reduce == "max" else reduce)
    assert x.dense_shape == (3, 3, 8, 4)
    assert list(map(tuple, x.coords.tolist())) == voxels
    assert rows.tolist() == [-1 if cell is None else voxels.index(cell) for cell in cells]
    expected = torch.stack([merge(torch.stack(members[voxel]), 0) for voxel in voxels])
    torch.testing.assert_close(x.features, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int64])
def test_the_default_grid_holds_every_point(dtype):
    x, rows = sc.voxelize(torch.tensor([[4, -2], [0, 0], [1, 1], [0, 6]], dtype=dtype), 2)
    assert (x.spatial_shape, rows.tolist()) == ((3, 5), [2, 0, 0, 1])
    assert x.features.tolist() == [[0.5, 0.5], [0, 6], [4, -2]]


@pytest.mark.parametrize("convert", [tuple, torch.tensor])
def test_rounding_opens_no_further_voxel(convert):
    low, high = convert((0, -40, -3.0)), convert((70.4, 40, 1))
    last = torch.tensor([70.4, 40, 1]).nextafter(torch.zeros(3))
    points = torch.stack([last, torch.tensor([0, -40.0, -3]), torch.tensor([0, 40.0, 0])])
    x, rows = sc.voxelize(points, convert((0.05, 0.05, 0.1)), bounds=(low, high))
    assert (x.spatial_shape, rows.tolist()) == ((1408, 1600, 40), [1, 0, -1])
    assert x.coords.tolist() == [[0, 0, 0, 0], [0, 1407, 1599, 39]]


def test_gradients_reach_the_points_inside():
    points = torch.tensor([[0.1], [0.2], [1.5], [1e30]], requires_grad=True)
    sc.voxelize(points, 1, bounds=(0, 2))[0].features.sum().backward()
    assert_exact(points.grad, [[0.5], [0.5], [1], [0]])


@pytest.mark.parametrize("bounds", [None, (0, 1)])
def test_no_points(bounds):
    x, rows = sc.voxelize(torch.zeros(0, 3), 1, bounds=bounds)
    assert (x.dense_shape, x.features.shape, rows.shape) == ((1, 3, 1, 1, 1), (0, 3), (0,))
