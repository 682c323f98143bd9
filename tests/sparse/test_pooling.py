"""Pooling of sparse input looks at active sites only."""

import math

import pytest
import torch
import torch.nn.functional as F

import skimconv as sc
from sparse.checks import check_pool, listed, random_sparse, rows_at, spread, with_grad
from support import reference
from support.compare import assert_exact
from support.tensors import DTYPES, integers, sliced

pytestmark = pytest.mark.usefixtures("backend")
each_kind = pytest.mark.parametrize("kind", ["max", "avg"])


@each_kind
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("window", [(2,), (3, 2, 1), (3, 1, 1), (2, 3), (1, 2), (5, 2, 2)])
@pytest.mark.parametrize("shape", [(31,), (9, 12), (7, 6, 5)])
@pytest.mark.interpreted(every=9)
def test_windows(shape, window, ceil_mode, kind):
    check_pool(kind, random_sparse(shape, 5), *window, ceil_mode=ceil_mode)


@each_kind
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_on_thousands_of_sliced_rows(dtype, kind):
    x = random_sparse((70, 61), 11, 0.6, dtype=dtype)
    check_pool(kind, x.with_features(sliced(x.features)), 3, 2, 1)


@each_kind
@pytest.mark.interpreted
def test_no_sites_and_no_channels(kind):
    check_pool(kind, random_sparse((6, 6), 3, 0), 2)
    x = with_grad(random_sparse((6, 6), 0, 1))
    y = getattr(sc, f"{kind}_pool")(x, 2)
    y.features.sum().backward()
    assert (y.features.shape, x.features.grad.shape) == ((18, 0), (72, 0))


@pytest.mark.interpreted
def test_a_divisor_with_dilation_in_four_dimensions():
    x, window = random_sparse((5, 4, 6, 5), 3), {"stride": 2, "padding": "same", "dilation": 2}
    y = sc.avg_pool(x, 2, divisor_override=4, **window)
    sums = reference.conv(spread(x.features, x), torch.ones(3, 1, 2, 2, 2, 2), groups=3, **window)
    assert_exact(y.to_dense(), sums / 4)


@pytest.mark.interpreted
def test_indices_are_those_of_the_dense_grid():
    x = random_sparse((9, 8), 4)
    y, indices = sc.max_pool(x, 3, 2, 1, return_indices=True)
    _, expected = F.max_pool2d(spread(x.features, x, -math.inf), 3, 2, 1, return_indices=True)
    torch.testing.assert_close(indices, rows_at(expected, y))


@pytest.mark.interpreted
def test_nan_and_infinity():
    values = [1, math.nan, 5, -math.inf, -math.inf]
    y, indices = sc.max_pool(listed(values, [[0], [1], [2], [5], [6]], [8]), 4, return_indices=True)
    assert_exact(y.features, [[math.nan], [-math.inf]])
    assert indices.tolist() == [[1], [5]]


@pytest.mark.interpreted
def test_an_average_of_large_halves_does_not_overflow():
    x = listed([60000, 60000], [[0], [1]], [2]).to(torch.float16)
    assert sc.avg_pool(x, 2).features.item() == sc.global_pool(x).item() == 60000


@each_kind
def test_second_derivatives(kind):
    x = random_sparse((5, 5), 2, 0.5)
    features = torch.randn(25, 2, dtype=torch.float64, requires_grad=True)

    def run(features):
        return getattr(sc, f"{kind}_pool")(x.with_features(features), 3, 2, 1).features

    assert torch.autograd.gradgradcheck(run, [features], fast_mode=True)


@pytest.mark.parametrize("reduce", ["mean", "max", "sum"])
def test_global_pool_takes_each_sample_on_its_own(reduce):
    x = random_sparse((6, 5), 4, batch=4)
    x = with_grad(x.with_features(x.features - 4).drop(x.coords[:, 0] == 2))
    twin = x.features.detach().requires_grad_()
    function = {"mean": torch.mean, "sum": torch.sum, "max": lambda t, d: t.max(d).values}[reduce]
    rows = [twin[x.coords[:, 0] == sample] for sample in range(4)]
    expected = torch.stack([function(each, 0) if len(each) else torch.zeros(4) for each in rows])
    y, grad = sc.global_pool(x, reduce), integers(4, 4)
    y.backward(grad)
    expected.backward(grad)
    torch.testing.assert_close((y, x.features.grad), (expected, twin.grad))
    assert_exact(sc.global_pool(random_sparse((6, 5), 4, 0), reduce), torch.zeros(2, 4))


@each_kind
def test_pooling_at_given_sites(kind):
    x = with_grad(listed([-3, -1, 5], [(0,), (1,), (6,)], (9,)))
    sites = listed([0, 0, 0], [(7,), (3,), (1,)], (9,))
    y = getattr(sc.nn, f"{kind.title()}Pool1d")(3, 1, 1)(x, sites=sites)
    assert torch.equal(y.coords, sites.coords)
    assert y.features.flatten().tolist() == [5, 0, -1 if kind == "max" else -2]
    y.features.backward(torch.tensor([[1.0], [10.0], [100.0]]))
    assert x.features.grad.flatten().tolist() == ([0, 100, 1] if kind == "max" else [50, 50, 1])
    _, indices = sc.max_pool(x, 3, 1, 1, return_indices=True, sites=sites)
    assert indices.flatten().tolist() == [6, -1, 1]
    with pytest.raises(ValueError, match="sites has batch size 1 and grid"):
        getattr(sc, f"{kind}_pool")(x, 2, sites=sites)
    with pytest.raises(ValueError, match="sites= is for a SparseTensor"):
        getattr(sc, f"{kind}_pool")(x.to_dense(), 2, sites=sites)
