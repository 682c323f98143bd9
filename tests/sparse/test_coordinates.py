"""`Coordinates`, and the operations between two of them, against matrices of matching sites."""

import itertools
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import skimconv as sc
from skimconv.ops.coordinates.windows import _align


def scattered(stride=(1, 1), shift=0, batch=2, count=40):
    cells = (torch.randint(-4, 4, (count, len(stride))) + shift) * torch.tensor(stride)
    return sc.Coordinates(torch.cat([torch.randint(batch, (count, 1)), cells], 1), stride)


def listed(sites):
    return [tuple(site) for site in sites.coords.tolist()]


def taps(fine, coarse, kernel, padding, dilation):
    """`[taps, len(coarse), len(fine)]`, set where a tap joins two sites."""
    cells = torch.tensor(list(itertools.product(*map(range, kernel))))
    moves = (cells * torch.tensor(dilation) - torch.tensor(padding)) * torch.tensor(fine.stride)
    wanted = coarse.coords + torch.nn.functional.pad(moves, (1, 0))[:, None]
    return (wanted[:, :, None] == fine.coords).all(-1).double()


def pairs_of(values):
    return st.tuples(*[st.sampled_from(values)] * 2)


@settings(max_examples=60)
@given(
    strides=st.tuples(pairs_of([1, 2, 3]), pairs_of([1, 2, 4, 6])),
    kernel=pairs_of([1, 2, 3, 4]),
    dilation=pairs_of([1, 2]),
    relation=st.sampled_from(["strided", "overlapping", "larger batch", "same", "far"]),
    share=st.floats(0, 1),
)
def test_windows_between_any_two_sets(strides, kernel, dilation, relation, share):
    torch.manual_seed(0)
    fine = scattered(strides[0])
    coarse = {
        "strided": fine.strided(strides[1]),
        "overlapping": scattered(strides[1], shift=2),
        "larger batch": scattered(strides[1], shift=-1, batch=3),
        "same": fine,
        "far": scattered(strides[0], shift=2**20).union(fine).strided(strides[1]),
    }[relation]
    padding = [round(share * (size - 1) * gap) for size, gap in zip(kernel, dilation, strict=True)]
    window = {"padding": padding, "dilation": dilation}
    matrices = taps(fine, coarse, kernel, padding, dilation)
    x, weight = torch.randn(len(fine), 3).double(), torch.randn(2, 3, *kernel).double()
    y = sc.conv_between(x, fine, coarse, weight, **window)
    torch.testing.assert_close(y, torch.einsum("tuv,vc,kct->uk", matrices, x, weight.flatten(2)))
    back = sc.conv_between(y, coarse, fine, weight, transposed=True, **window)
    torch.testing.assert_close(back, torch.einsum("tuv,uk,kct->vc", matrices, y, weight.flatten(2)))
    sums = sc.pool_between(x, fine, coarse, kernel, "sum", **window)
    torch.testing.assert_close(sums, matrices.sum(0) @ x)


def test_sets_further_apart_than_padding_reaches():
    near, far = (
        sc.Coordinates(torch.tensor([[0, at], [0, 2**40]])) for at in (-(2**40), 2**40 - 1)
    )
    x, weight = torch.tensor([[1.0], [2.0]]), torch.tensor([[[1.0, 10.0, 100.0]]])
    assert sc.conv_between(x, near, far, weight).flatten().tolist() == [200, 20]
    assert sc.conv_between(x, far, near, weight).flatten().tolist() == [0, 21]


def test_a_unets_layers_stay_on_the_sites_that_hold_its_maps():
    fine = scattered()
    coarse = fine.strided(2)
    grown = coarse.expanded(torch.tensor([[-1, -1], [1, 1]]), 1)
    for lower, upper, size in (
        (fine, fine, 3),
        (fine, coarse, 2),
        (fine, coarse, 1),
        (grown, coarse, 3),
    ):
        aligned = _align(lower, upper, (size, size), None, 1)
        for sites, own in (aligned.fine, lower), (aligned.coarse, upper):
            assert sites is own.tensor(torch.ones(len(own), 1)).sites
    other = scattered(shift=5)
    first, second = (_align(fine, other, (3, 3), None, 1) for _ in range(2))
    assert first.fine is second.fine
    assert first.coarse is second.coarse


def test_groups_bias_and_pruned_weights():
    fine = scattered()
    coarse, x = fine.strided(2), torch.randn(len(fine), 4)
    weight, bias = torch.randn(2, 2, 3, 2).relu(), torch.randn(2)
    halves = [sc.conv_between(x[:, 2 * i : 2 * i + 2], fine, coarse, weight[[i]]) for i in (0, 1)]
    for each in weight, sc.PrunedWeight.from_dense(weight):
        y = sc.conv_between(x, fine, coarse, each, bias, groups=2)
        torch.testing.assert_close(y, torch.cat(halves, 1) + bias)


def test_sets():
    coords = torch.tensor([[1, 4, -3], [0, -2, 6], [1, 4, -3], [0, -6, 0]], dtype=torch.int16)
    sites = sc.Coordinates(coords, (2, 3))
    assert listed(sites) == [(1, 4, -3), (0, -2, 6), (0, -6, 0)]
    assert (sites.stride, sites.origin, sites.batch_size) == ((2, 3), (-6, -3), 2)
    assert sites.tensor(torch.ones(3, 1)).coords.tolist() == [[1, 5, 0], [0, 2, 3], [0, 0, 1]]
    absent = torch.tensor([[0, -1, 6], [0, -4, 18], [2, 4, -3], [-1, 0, 0], [0, -(2**63), 0]])
    assert sites.rows_of(torch.cat([coords, absent])).tolist() == [0, 1, 0, 2, *[-1] * 5]
    assert listed(sites.strided((2, 3))) == [(0, -8, 0), (0, -4, 0), (1, 4, -9)]
    last = sites.select(torch.tensor([2, 1]))
    assert listed(last.union(sites)) == listed(sites)[::-1]
    grown = last.expanded(torch.tensor([[4, 6], [-1, 0], [0, 0]]), (1, 3))
    assert listed(grown) == [(0, -7, 0), (0, -6, 0), (0, -3, 6), (0, -2, 6), (0, 2, 12)]
    assert (grown.stride, grown.batch_size) == ((1, 3), 2)
    assert listed(pickle.loads(pickle.dumps(grown))) == listed(grown)
    assert sites.to(sites.device.type) is sites
    assert sites.to("meta").coords.is_meta


def test_sets_without_sites():
    empty, full = sc.Coordinates(torch.zeros(0, 3, dtype=torch.int32)), scattered()
    assert len(empty.strided(2).expanded(torch.tensor([[1, 1]]), 1)) == 0
    y = sc.conv_between(torch.ones(0, 1), empty, full, torch.ones(2, 1, 3, 3), torch.ones(2))
    assert torch.equal(y, torch.ones(len(full), 2))
    assert sc.pool_between(y, full, empty, 3, "max").shape == (0, 2)
    assert sc.interpolate(torch.ones(0, 1), empty, torch.zeros(1, 3)).tolist() == [[0]]
    assert sc.splat(torch.ones(0, 4), torch.zeros(0, 3))[0].shape == (0, 4)


def test_reading_and_splatting_use_tent_weights():
    stride = (2, 1, 3)
    points = torch.cat([torch.randint(2, (30, 1)), torch.randn(30, 3) * 3], 1).double()

    def weights(sites):
        distances = (points[:, None] - sites.coords).abs() / torch.tensor((1, *stride))
        return (1 - distances).clamp(min=0).prod(2)

    source = scattered(stride, count=400)
    x = torch.randn(len(source), 2).double()
    read = sc.interpolate(x, source, points)
    assert read.count_nonzero() > 30
    torch.testing.assert_close(read, weights(source) @ x)
    spread, cells = sc.splat(read, points, stride)
    torch.testing.assert_close(spread, weights(cells).T @ read)
    torch.testing.assert_close(weights(cells).sum(1), torch.ones(30).double())


def test_gradients_reach_features_and_points():
    source = scattered(batch=1, count=30)

    def there_and_back(features, where):
        points = torch.nn.functional.pad(where, (1, 0))
        return sc.splat(sc.interpolate(features, source, points), points)[0]

    inputs = torch.randn(len(source), 1), torch.randn(4, 2)
    assert torch.autograd.gradcheck(there_and_back, [x.double().requires_grad_() for x in inputs])


def test_an_absent_corner_takes_nothing_from_other_rows():
    source = sc.Coordinates(torch.tensor([[0, 0], [0, 5]]))
    x = torch.tensor([[math.nan], [4.0]], dtype=torch.bfloat16)
    read = sc.interpolate(x, source, torch.tensor([[0, 4.5]]))
    assert (read.dtype, read.item()) == (torch.bfloat16, 2)


def at(*rows):
    return sc.Coordinates(torch.tensor(rows))


X, WEIGHT = torch.ones(1, 1), torch.ones(1, 1, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: at([0, 0.5]), TypeError, "coords is torch.float32"),
        (lambda c: at([0]), ValueError, "0 spatial axes"),
        (lambda c: at([0, 0], [-1, 0]), ValueError, r"coords\[1\] is \[-1, 0\]"),
        (lambda c: at([0, 2**60]), ValueError, r"2\^53"),
        (lambda c: at([0, 0, 0], [0, 2**31, 2**31]), ValueError, r"2\^62 cells"),
        (lambda c: sc.Coordinates(c.coords, 2), ValueError, "multiples of the stride"),
        (lambda c: c.strided(0), ValueError, "factor is 0"),
        (lambda c: c.expanded(torch.tensor([[2]]), 2), ValueError, "must divide"),
        (lambda c: c.expanded(torch.tensor([[0, 1]])), ValueError, "offsets has shape"),
        (lambda c: c.select(torch.tensor([0, 0])), ValueError, "distinct"),
        (lambda c: c.union(c.strided(2)), ValueError, r"other has stride \[2\]"),
        (lambda c: sc.conv_between(X, c, c.coords, WEIGHT), TypeError, "target is a Tensor"),
        (lambda c: sc.conv_between(X, c, at([0, 0, 0]), WEIGHT), ValueError, "2 spatial axes"),
        (lambda c: sc.conv_between(X, c, c, X), ValueError, "weight has shape"),
        (lambda c: sc.conv_between(X[:0], c, c, WEIGHT), ValueError, "features has 0 rows"),
        (lambda c: sc.conv_between(X, c, c, WEIGHT, padding=3), ValueError, "padding is 3"),
        (lambda c: sc.pool_between(X, c, c, 5, dilation=2**30), ValueError, r"2\^31 cells"),
        (lambda c: sc.pool_between(X, c, c, 3, "min"), ValueError, "reduce is 'min'"),
        (lambda c: sc.interpolate(X, c, c.coords / 0), ValueError, "must be finite"),
        (lambda c: sc.interpolate(X, c, X), ValueError, "points has shape"),
        (lambda c: sc.splat(X.long(), c.coords), TypeError, "floating point"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(at([0, -3]))
