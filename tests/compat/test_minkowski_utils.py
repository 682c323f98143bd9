"""Quantising, batching and initialising with the drop-in's `utils`."""

import numpy as np
import pytest
import torch

from skimconv.compat.minkowski import utils

POINTS = np.array([[0.7, -0.1], [-1.2, 0.3], [0.9, -0.4], [-1.4, 0.1], [3.0, 3.0]])
CELLS, INDEX, INVERSE = [[1, -1], [-3, 0], [6, 6]], [0, 1, 4], [0, 1, 0, 1, 2]
KINDS = pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])


@KINDS
def test_quantize_with_labels(kind):
    features, labels = kind(np.arange(5.0)[:, None]), kind(np.array([1, 2, 1, 3, 4], np.int32))
    results = utils.sparse_quantize(
        kind(POINTS), features, labels, 255, True, True, quantization_size=0.5
    )
    expected = [CELLS, [[0], [1], [4]], [1, 255, 4], INDEX, INVERSE]
    assert [each.tolist() for each in results] == expected
    assert {type(each) for each in results} == {type(features)}
    assert labels.tolist() == [1, 2, 1, 3, 4]


@KINDS
def test_quantize_without_labels(kind):
    points = kind(POINTS)
    cells = utils.sparse_quantize(points, quantization_size=[0.5, 4])
    assert (cells.dtype, cells.tolist()) == (torch.int32, [[1, -1], [-3, 0], [6, 0]])
    cells, index = utils.sparse_quantize(points * 2, return_index=True)
    assert (cells.tolist(), points[index].tolist()) == (CELLS, POINTS[INDEX].tolist())
    assert utils.sparse_quantize(points * 2, return_maps_only=True).tolist() == INDEX
    maps = utils.sparse_quantize(points * 2, return_maps_only=True, return_inverse=True)
    assert [each.tolist() for each in maps] == [INDEX, INVERSE]


@KINDS
def test_collation(kind):
    samples = [(kind(POINTS[rows]), kind(POINTS[rows]), kind(rows)) for rows in ([0, 1], [4])]
    coords, features, labels = utils.batch_sparse_collate(samples)
    assert (coords.dtype, coords.tolist()) == (torch.int32, [[0, 0, -1], [0, -2, 0], [1, 3, 3]])
    assert (features.tolist(), labels.tolist()) == (POINTS[INDEX].tolist(), INDEX)
    points, _ = utils.batch_sparse_collate([each[:2] for each in samples], torch.float32)
    assert torch.equal(points[:, 1:], features.float())
    assert [len(utils.SparseCollation(limit)(samples)[0]) for limit in (-1, 2, 3)] == [3, 2, 3]
    assert utils.sparse_collate([POINTS], [POINTS], ["chair"])[2] == ["chair"]


def test_hashes_are_fnv_1():
    published = {b"a": 0xAF63BD4C8601B7BE, b"foobar": 0x340D8765A4DDA9C2}
    for text, expected in published.items():
        assert utils.fnv_hash_vec(np.array([list(text)])).tolist() == [expected]
    assert utils.fnv_hash_vec(np.array([[-1.0]])).tolist() == [0xAF63BD4C8601B7DF ^ (2**64 - 1)]


@pytest.mark.parametrize(
    ("shape", "mode", "fan"),
    [
        ((27, 16, 64), "fan_in", 27 * 16),
        ((27, 16, 64), "fan_out", 27 * 64),
        ((64, 256), "fan_in", 256),
        ((64, 256), "fan_out", 64),
    ],
)
def test_kaiming_normal(shape, mode, fan):
    kernel = torch.nn.Parameter(torch.empty(shape))
    utils.kaiming_normal_(kernel, mode=mode, nonlinearity="relu")
    assert kernel.std().item() == pytest.approx((2 / fan) ** 0.5, rel=0.03)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: utils.sparse_quantize(POINTS.tolist()), TypeError, "coordinates is a list"),
        (lambda: utils.sparse_quantize(POINTS, POINTS[1:]), ValueError, "features has 4 rows"),
        (lambda: utils.sparse_quantize(POINTS, quantization_size=0), ValueError, "positive"),
        (lambda: utils.sparse_quantize(POINTS * 1e10), ValueError, "must fit int32"),
        (lambda: utils.batched_coordinates([POINTS * np.nan]), ValueError, "holds nan"),
        (lambda: utils.batched_coordinates([POINTS, POINTS.T]), ValueError, r"\[2, 5\] axes"),
        (lambda: utils.batched_coordinates([POINTS], torch.int8), TypeError, "dtype is"),
        (lambda: utils.sparse_collate([POINTS], [POINTS[1:]]), ValueError, r"feats has \[4\]"),
        (lambda: utils.SparseCollation(4)([(POINTS, POINTS)]), ValueError, "limit_numpoints"),
        (lambda: utils.kaiming_normal_(torch.empty(2, 2), mode="in"), ValueError, "mode is"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
