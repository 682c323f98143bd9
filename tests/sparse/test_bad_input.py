"""Bad input raises before any kernel runs, and shows the first offending row."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import skimconv as sc
from sparse.checks import listed, random_sparse, with_grad
from support.kernels import variants_used

X = listed([1, 2, 3], [(0, 0), (1, 2), (3, 3)], (4, 4))
OTHER_GRID = listed([1], [(0, 0)], (4, 5))
PAIR = torch.cat([X, X])
W, POINTS = torch.ones(2, 1, 3, 3), torch.zeros(5, 2)


def make(coords, rows=None, shape=(4, 4), **options):
    features = torch.ones(len(coords) if rows is None else rows, 2)
    return sc.SparseTensor(features, torch.tensor(coords), shape, **options)


def coo(indices):
    return torch.sparse_coo_tensor(indices, [[1.0]], (1, 4, 1), check_invariants=False)


VALUE_ERRORS = {
    "coords[2] is [0, 3, 1], as is coords[1]": lambda: make(
        [[0, 2, 2], [0, 3, 1], [0, 3, 1], [0, 2, 2]]
    ),
    "coords[1] is [0, -1, 0]": lambda: make([[0, 0, 0], [0, -1, 0], [0, 9, 9]]),
    "coords[1] is [0, 0, 4]": lambda: make([[0, 0, 0], [0, 0, 4]], reduce="sum"),
    "coords[0] is [-1, 0, 0]": lambda: make([[-1, 0, 0]]),
    "coords[0] is [2, 0, 0]": lambda: make([[2, 0, 0]], batch_size=2),
    "coords[0] is [0, 4]": lambda: sc.SparseTensor.from_sparse(coo([[0], [4]])),
    "features has 3 rows and coords has 1, but they must match: row 1": lambda: make(
        [[0, 0, 0]], 3
    ),
    "coords has shape [1, 2], but must be [n, 3]": lambda: make([[0, 0]]),
    "at most 2^62 cells": lambda: make([[1, 0, 0]], shape=(2**31, 2**31)),
    "spatial_shape is [4, 0]": lambda: make([[0, 0, 0]], shape=(4, 0)),
    "batch_size is -1": lambda: make([[0, 0, 0]], batch_size=-1),
    "reduce is 'min'": lambda: make([[0, 0, 0]], reduce="min"),
    "features has 2 rows and coords has 3": lambda: X.with_features(torch.ones(2, 1)),
    "features has shape [3]": lambda: X.with_features(torch.ones(3)),
    "x has shape [4, 4]": lambda: sc.SparseTensor.from_dense(torch.ones(4, 4)),
    "mask has shape [2, 2]": lambda: sc.SparseTensor.from_dense(W, torch.ones(2, 2)),
    "rows[2] is 0 again": lambda: X.select(torch.tensor([0, 1, 0])),
    "rows[1] is 3": lambda: X.drop(torch.tensor([0, 3])),
    "rows has shape [2]": lambda: X.select(torch.tensor([True, False])),
    "index is 1": lambda: X.sample(1),
    "another operand has batch size 1 and grid [4, 5]": lambda: X + OTHER_GRID,
    "features are [3, 1] and [2, 1]": lambda: X + torch.ones(2, 1),
    "x.broadcast(rows) gives each site": lambda: PAIR * sc.global_pool(PAIR),
    "features are [3, 2] and [3]": lambda: torch.cat([X, X], 1) + torch.ones(3),
    "rows has shape [6, 1], but must be [2, C]": lambda: PAIR.broadcast(PAIR.features),
    "rows is on meta": lambda: X.broadcast(torch.ones(1, 1, device="meta")),
    "an operand has shape [3, 1, 1, 1]": lambda: X * torch.ones(3, 1, 1, 1),
    "an operand has shape [1, 1, 4, 5]": lambda: X * torch.ones(1, 1, 4, 5),
    "tensors[1] has dense_shape [1, 1, 4]": lambda: torch.cat([X, listed([1], [[0]], [4])]),
    "tensors[1] has dense_shape [1, 2, 4, 4]": lambda: torch.cat([X, torch.cat([X, X], 1)]),
    "spatial_shape is [4611686018427387904, 4]": lambda: torch.cat(
        [X, listed([1], [(0, 0)], (2**62, 1))]
    ),
    "visible has shape [2, 3]": lambda: sc.SparseTensor.from_patches(W, torch.ones(2, 3)),
    "visible has shape [3, 1, 1]": lambda: sc.SparseTensor.from_patches(W, torch.ones(3, 1, 1)),
    "visible has shape [3]": lambda: sc.SparseTensor.from_patches(W, torch.ones(3)),
    "num_groups is 2": lambda: F.group_norm(X, 2),
    "weight has shape [2], but must have [1]": lambda: torch.nn.GroupNorm(1, 2)(X),
    "input has shape [1, 1, 4, 4], but must be [N, 2": lambda: sc.nn.InstanceNorm(2)(X),
    "input has shape [3, 1], but must have 2 channels": lambda: sc.nn.SyncBatchNorm(2)(X),
    "dim is 2": lambda: torch.cat([X, X], 2),
    "must have batch size 1 and grid [2, 2]": lambda: sc.conv(X, W, sites=X),
    "sites has batch size 2": lambda: sc.conv(X, W, padding=1, sites=random_sparse((4, 4), 1)),
    "sites has 1 spatial axes": lambda: sc.conv(X, W, sites=random_sparse((4,), 1)),
    "size must be from 9 to 10": lambda: sc.conv_transpose(X, W[:1], stride=2, sites=X),
    "must have batch size 1 and grid [10, 10]": lambda: sc.conv_transpose(
        X, W[:1], stride=2, output_padding=1, sites=listed([1], [(0, 0)], (9, 9))
    ),
    "spatial_shape is [9223372036854775808]": lambda: sc.conv_transpose(
        listed([1], [[0]], [2**62]), torch.ones(1, 1, 2), stride=2
    ),
    "mask= is for dense input": lambda: sc.conv(X, W, mask=torch.ones(2, 2)),
    "out= is for dense input": lambda: sc.conv_transpose(X, W, out=torch.ones(2, 2)),
    "sites= is for a SparseTensor": lambda: sc.conv(X.to_dense(), W, sites=X),
    "padding_mode is 'reflect'": lambda: sc.conv(X, W, padding_mode="reflect"),
    "weight has shape [2, 1, 3, 3, 1]": lambda: sc.conv(X, W[..., None]),
    "x has 1 channels": lambda: sc.conv(X, W.transpose(0, 1)),
    "bias has shape [3]": lambda: sc.conv(X, W, torch.ones(3)),
    "the arguments give 3 spatial axes, but x has 2": lambda: sc.max_pool(X, (1, 1, 1)),
    "stride is 2": lambda: sc.nn.SubmanifoldConv2d(1, 1, 3, 2),
    "padding is 1": lambda: sc.nn.SubmanifoldConv2d(1, 1, 5, padding=1),
    "points[1][2] is [0.0, nan]": lambda: sc.voxelize(
        [POINTS, torch.tensor([[0, 0], [0, 0], [0, math.nan], [math.inf, 0]])], 1
    ),
    "features has 4 rows and points has 5": lambda: sc.voxelize(POINTS, 1, features=POINTS[1:]),
    "points[1] has shape [5, 1]": lambda: sc.voxelize([POINTS, POINTS[:, :1]], 1),
    "voxel_size is 0,": lambda: sc.voxelize(POINTS, 0),
    "voxel_size is (1, 1, 1)": lambda: sc.voxelize(POINTS, (1, 1, 1)),
    "voxel_size is 1e-20": lambda: sc.voxelize(POINTS, 1e-20, bounds=(0, 1)),
    "low must be below high": lambda: sc.voxelize(POINTS, 1, bounds=((0, 1), (1, 1))),
}
TYPE_ERRORS = {
    "coords is torch.float32": lambda: make([[0.0, 0, 0]]),
    "coords is a list": lambda: sc.SparseTensor(torch.ones(1, 1), [[0, 0]], [4]),
    "spatial_shape is (4.0, 4)": lambda: make([[0, 0, 0]], shape=(4.0, 4)),
    "x is a torch.strided tensor": lambda: sc.SparseTensor.from_sparse(W),
    "rows is a SparseTensor": lambda: X.broadcast(X),
    "x is torch.int64": lambda: F.group_norm(X.to(torch.int64), 1),
    "sites is a Tensor": lambda: sc.conv(X, W, sites=X.coords),
    "weight is torch.float64": lambda: sc.conv(X, W.double()),
    "x is torch.int32": lambda: sc.avg_pool(X.to(torch.int32), 2),
    "x is a Tensor": lambda: sc.nn.SubmanifoldConv2d(1, 1, 3)(X.to_dense()),
    "x is a SparseTensor": lambda: sc.adaptive_avg_pool(X, 2),
    "voxel_size is 'fine'": lambda: sc.voxelize(POINTS, "fine"),
}


@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_errors(message):
    error = ValueError if message in VALUE_ERRORS else TypeError
    with variants_used() as used, pytest.raises(error, match=re.escape(message)):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()
    assert not used


def test_pytorchs_instance_norm_points_to_ours():
    with pytest.raises(AttributeError, match=re.escape("skimconv.nn.InstanceNorm")):
        torch.nn.InstanceNorm1d(3)(X)


@pytest.mark.parametrize(
    "run", [lambda x: sc.conv(x, W), lambda x: sc.max_pool(x, 2), sc.global_pool]
)
def test_features_that_changed_after_construction(run, backend):
    x = random_sparse((4, 4), 1)
    x.features.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its storage holds 0"):
        run(x)
    x.features.data = torch.ones(1, 1)
    with pytest.raises(ValueError, match="features has 1 rows"):
        run(x)


def test_features_that_changed_before_the_backward_pass(backend):
    x = with_grad(random_sparse((4, 4), 1))
    y = sc.conv(x, W.clone().requires_grad_())
    x.features.data = torch.ones(1, 1)
    with pytest.raises(ValueError, match=re.escape("x has shape [1, 1]")):
        y.features.sum().backward()
