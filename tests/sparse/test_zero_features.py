"""The kernel that skips the zeros among the features, and the table that all threads fill."""

from unittest import mock

import pytest
import torch

import skimconv as sc
from skimconv.backends.llvm import sparse as llvm_sparse
from skimconv.backends.llvm.sparse import nonzeros
from skimconv.jit.target import TARGETS, use_target
from sparse.checks import check_conv, random_coords, random_sparse
from support.tensors import GUARDED_SIDES, guarded, integers

pytestmark = pytest.mark.usefixtures("llvm")


@pytest.fixture
def marked(monkeypatch):
    """Small layers skip too. The mock counts how many did."""
    monkeypatch.setattr(nonzeros, "_LEAST_PRODUCTS", 0)
    monkeypatch.setattr(nonzeros, "_LEAST_PRODUCTS_EACH", 0)
    with mock.patch.object(llvm_sparse, "marked", side_effect=nonzeros.marked) as calls:
        yield calls


def after_relu(channels, dtype=torch.float32):
    x = random_sparse((13, 15), channels, 0.7, dtype=dtype)
    features = x.features.relu()
    features[0], features[1], features[2, :-1] = 0, 1, 1
    return x.with_features(features)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.machine.name)
def test_channels_around_words_and_panels(target, marked):
    cases = [(32, 48), (34, 63), (62, 64), (64, 65), (66, 96), (130, 129)]
    with use_target(target.on_host()):
        for number, (inputs, outputs) in enumerate(cases):
            x, side = after_relu(inputs), GUARDED_SIDES[number % len(GUARDED_SIDES)]
            weight, bias = guarded(integers(outputs, inputs, 3, 2), side), integers(outputs)
            check_conv(x.with_features(guarded(x.features, side)), weight, bias)
            assert marked.call_count == number + 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_and_transposes(dtype, marked):
    check_conv(
        after_relu(40, dtype), integers(40, 48, 2, 2, dtype=dtype), transposed=True, stride=2
    )
    assert marked.called


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_spreads_as_in_pytorch(bad, marked):
    x, weight = after_relu(32), integers(48, 32, 3, 3)
    x.features[5, 7] = bad
    for skips in True, False:
        y = sc.conv(x, weight, padding=1, sites=x)
        with sc.backend("torch"):
            expected = sc.conv(x, weight, padding=1, sites=x)
        torch.testing.assert_close(y.features, expected.features, equal_nan=True)
        assert marked.called == skips
        marked.reset_mock()
        weight[3, 4, 1, 1] = bad


def test_dense_features_are_not_marked(marked):
    x = random_sparse((9, 9), 64)
    sc.conv(x.with_features(torch.randn_like(x.features)), integers(64, 64, 3, 3))
    assert not marked.called


@pytest.mark.parametrize("shape", [(300, 300), (30000, 3), (3, 300000)])
@pytest.mark.parametrize(("name", "stride"), [("conv", 1), ("conv", 2), ("conv_transpose", 9)])
def test_many_sites_in_no_order(shape, name, stride):
    """They take several tasks, and a transpose outgrows its first table."""
    coords = random_coords(2, shape, 20000)
    x, weight = sc.SparseTensor(integers(20000, 1), coords, shape, 2), integers(1, 1, 5, 3)
    found = getattr(sc, name)(x, weight, stride=stride, padding=1)
    with sc.backend("torch"):
        fresh = sc.SparseTensor(x.features, coords, shape, 2)
        expected = getattr(sc, name)(fresh, weight, stride=stride, padding=1)
    assert torch.equal(found.coords, expected.coords)
    assert torch.equal(found.features, expected.features)
