"""The mistakes of a first day get an error that says what to do."""

import re
import sys

import pytest
import torch
from torch import nn

import skimconv as sc

FRAME = torch.zeros(6, 8, 3, dtype=torch.uint8)
IMAGE, WEIGHT = torch.ones(1, 3, 6, 8), torch.ones(2, 3, 3, 3)
SCAN = torch.arange(400.0).view(100, 4)


def voxels(columns=3):
    return sc.voxelize(SCAN[:, :columns], 1, features=SCAN)[0]


def layer():
    return nn.Conv2d(3, 2, 3).eval()


MISTAKES = [
    (lambda: sc.conv(IMAGE.numpy(), WEIGHT), TypeError, "torch.from_numpy"),
    (lambda: sc.conv(FRAME.permute(2, 0, 1), WEIGHT), TypeError, "x.float()"),
    (lambda: sc.conv(FRAME / 255, WEIGHT), ValueError, "channels come before"),
    (lambda: sc.conv(IMAGE, WEIGHT.to_sparse()), TypeError, "PrunedWeight.from_sparse"),
    (lambda: sc.PrunedWeight(WEIGHT), TypeError, "PrunedWeight.from_dense"),
    (lambda: sc.backend("cuda").__enter__(), ValueError, "triton those for GPUs"),
    (lambda: sc.Stream(sc.optimize(layer())), TypeError, "wrappers do not nest"),
    (lambda: sc.voxelize(SCAN, (1, 1, 1)), ValueError, "others as features="),
    (lambda: sc.voxelize(SCAN.T, 0.1), ValueError, "...] for the 100 columns"),
    (lambda: sc.voxelize(SCAN[None], 1), ValueError, "a batch is a list"),
    (lambda: sc.SparseTensor(SCAN, SCAN, (9, 9, 9)), TypeError, "skimconv.voxelize"),
    (lambda: sc.nn.Conv3d(4, 2, 3)(voxels(4)), ValueError, "others as features="),
    (lambda: sc.nn.SubmanifoldConv3d(4, 2, 3)((voxels(), None)), TypeError, "first result"),
    (lambda: sc.nn.SubmanifoldConv3d(4, 2, 3, 2), ValueError, "skimconv.nn.Conv takes"),
    (lambda: nn.Conv3d(4, 2, 3)(voxels()), TypeError, "skimconv.nn.SubmanifoldConv"),
    (lambda: nn.ConvTranspose3d(4, 2, 3)(voxels()), TypeError, "skimconv.nn.ConvTranspose"),
    (lambda: nn.MaxPool3d(2)(voxels()), TypeError, "skimconv.nn.MaxPool"),
    (lambda: nn.AvgPool3d(2)(voxels()), TypeError, "skimconv.nn.AvgPool"),
    (lambda: nn.AdaptiveAvgPool3d(1)(voxels()), TypeError, "skimconv.global_pool"),
    (lambda: torch.flip(voxels(), [0]), TypeError, "x.features or x.to_dense()"),
    (lambda: voxels().view, AttributeError, "dense_shape"),
]


@pytest.mark.parametrize(("call", "kind", "advice"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_the_error_says_what_to_do(call, kind, advice):
    with pytest.raises(kind, match=re.escape(advice)):
        call()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exceptions have no notes")
@pytest.mark.parametrize(("frame", "kind"), [(FRAME, RuntimeError), (FRAME.numpy(), TypeError)])
def test_a_stream_keeps_the_models_error_and_says_how_to_convert_a_frame(frame, kind):
    with pytest.raises(kind) as caught:
        sc.Stream(layer())(frame)
    assert "permute(2, 0, 1)[None] / 255" in caught.value.__notes__[0]
