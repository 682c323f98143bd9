"""`voxelize` against a loop over the points."""

import collections

import numpy as np
import pytest
import torch

import skimconv as sc
from skimconv.compat.spconv.utils import PointToVoxel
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


SINGLE = {
    "tensor": torch.tensor,
    "NumPy": lambda values: np.array(values, np.float32),
    "scalars": lambda values: [np.float32(values[0]), *map(torch.tensor, values[1:])],
    "widened": lambda values: torch.tensor(values).double(),
    "listed": lambda values: torch.tensor(values).tolist(),
}
HALF = {
    "float16": lambda values: torch.tensor(values, dtype=torch.float16),
    "NumPy's float16": lambda values: np.array(values, np.float16),
}


def grid(size, low, high):
    return sc.voxelize(torch.zeros(0, len(low)), size, bounds=(low, high))[0].spatial_shape


@pytest.mark.parametrize("convert", SINGLE.values(), ids=SINGLE)
@pytest.mark.parametrize("origin", [0, 50, -700, 123_000])
def test_float32_numbers_give_the_grid_that_was_meant(convert, origin):
    size = [0.1, 0.05, 0.16]
    for tenths in range(10):
        low, counts = [origin + tenths / 10] * 3, (11, 1408 + tenths, 3 + tenths)
        high = [start + count * step for start, count, step in zip(low, counts, size, strict=True)]
        assert grid(convert(size), convert(low), convert(high)) == counts
        assert grid(size, low, convert(high)) == grid(size, convert(low), high) == counts
        generator = PointToVoxel(convert(size), convert(low + high), 3, 1, 1)
        assert tuple(generator.grid_size[::-1]) == counts


@pytest.mark.parametrize("convert", HALF.values(), ids=HALF)
def test_float16_numbers_give_the_grid_that_was_meant(convert):
    size, low, high = [0.05, 0.16, 0.1], [0, -39.68, -3], [70.4, 39.68, 1]
    for each in size, convert(size):
        assert grid(each, low, high) == grid(each, convert(low), convert(high)) == (1408, 496, 40)


@pytest.mark.parametrize(
    ("size", "low", "high", "count"),
    [
        (0.1, torch.tensor([50.1]), torch.tensor([51.2001]), 12),
        (100, [2**23], [2**23 + 101], 2),
        (1, [4e6 + 0.1], [4e6 + 10.11], 11),
        (torch.tensor(0.75).bfloat16(), [0], torch.tensor([100]).bfloat16(), 134),
        (2**-10, [0], [1 + 2**-13], 1025),
    ],
)
def test_a_partial_voxel_that_rounding_does_not_explain_is_kept(size, low, high, count):
    assert grid(size, low, high) == (count,)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_points_on_the_bounds(dtype):
    low, high = torch.tensor([50.1, 51.2], dtype=dtype)
    points = torch.stack([low.nextafter(-low), low, high.nextafter(low), high])[:, None]
    x, rows = sc.voxelize(points, 0.1, bounds=(low, high))
    assert (x.spatial_shape, x.coords[:, 1].tolist()) == ((11,), [0, 10])
    assert rows.tolist() == [-1, 0, 1, -1]


def test_gradients_reach_the_points_inside():
    points = torch.tensor([[0.1], [0.2], [1.5], [1e30]], requires_grad=True)
    sc.voxelize(points, 1, bounds=(0, 2))[0].features.sum().backward()
    assert_exact(points.grad, [[0.5], [0.5], [1], [0]])


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_bounds_drop_points_that_are_not_finite(reduce):
    points = torch.tensor([[0.5, torch.nan], [1.5, 0.5], [torch.inf, 0], [0.5, -torch.inf]])
    x, rows = sc.voxelize([points.requires_grad_()] * 2, 1, bounds=(0, 2), reduce=reduce)
    x.features.sum().backward()
    assert (x.coords.tolist(), x.features.tolist()) == ([[0, 1, 0], [1, 1, 0]], [[1.5, 0.5]] * 2)
    assert rows.tolist() == [-1, 0, -1, -1, -1, 1, -1, -1]
    assert_exact(points.grad, [[0, 0], [2, 2], [0, 0], [0, 0]])


@pytest.mark.parametrize(("bounds", "expected"), [(None, [-2.5, 0.25]), ((-4, 8), [-4, -4])])
def test_the_origin_leads_back_from_cells_to_points(bounds, expected):
    clouds = [torch.tensor([[1.0, 0.25], [3.1, 7.7]]), torch.tensor([[-2.5, 4.2]])]
    x, rows, origin = sc.voxelize(clouds, 0.5, bounds=bounds, return_origin=True)
    centres = origin + (x.coords[rows, 1:] + 0.5) * 0.5
    assert origin.tolist() == expected
    assert (centres - torch.cat(clouds)).abs().max() <= 0.25


@pytest.mark.parametrize("bounds", [None, (0, 1)])
def test_no_points(bounds):
    x, rows = sc.voxelize(torch.zeros(0, 3), 1, bounds=bounds)
    assert (x.dense_shape, x.features.shape, rows.shape) == ((1, 3, 1, 1, 1), (0, 3), (0,))
