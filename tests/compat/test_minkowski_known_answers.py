"""Results recorded from MinkowskiEngine 0.5.4's CPU build: one channel, one sample."""

import pytest
import torch

import skimconv.compat.minkowski as me

X = {-3: 1, -2: 2, 0: 3, 1: 4, 5: 5}
Y = {-2: 1, 0: 2, 4: 3}
Mode = me.SparseTensorQuantizationMode


def coordinates(sites):
    return torch.tensor([(0, *site) if isinstance(site, tuple) else (0, site) for site in sites])


def column(values):
    return torch.tensor([float(value) for value in values])[:, None]


def tensor(values, **named):
    return me.SparseTensor(column(values.values()), coordinates(values).int(), **named)


def values_of(x):
    sites = [tuple(site[1:]) if x.D > 1 else site[1] for site in x.C.tolist()]
    assert len(set(sites)) == len(sites)
    return dict(zip(sites, x.F.flatten().tolist(), strict=True))


def with_taps(layer, taps):
    layer.load_state_dict({"kernel": column(taps)[: len(layer.kernel), None]})
    return layer


def decimal(kind, *window, **named):
    return with_taps(kind(1, 1, *window, dimension=1, **named), [1, 10, 100, 1000])


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ((3,), {-3: 210, -2: 21, 0: 430, 1: 43, 5: 50}),
        ((2,), {-3: 21, -2: 2, 0: 43, 1: 4, 5: 5}),
        ((4,), {-3: 3021, -2: 4302, 0: 43, 1: 4, 5: 5}),
        ((3, 1, 2), {-3: 10, -2: 320, 0: 32, 1: 40, 5: 50}),
        ((2, 2), {-4: 10, -2: 2, 0: 43, 4: 50}),
        ((3, 2), {-4: 100, -2: 21, 0: 430, 4: 500}),
        ((3, 3), {-3: 210, 0: 430, 3: 0}),
    ],
)
def test_convolution(window, expected, backend):
    assert values_of(decimal(me.MinkowskiConvolution, *window)(tensor(X))) == expected


def test_expanding_convolution():
    y = decimal(me.MinkowskiConvolution, 2, expand_coordinates=True)(tensor(X))
    assert values_of(y) == {-3: 21, -2: 2, -1: 30, 0: 43, 1: 4, 2: 0, 5: 5, 6: 0}


def test_offsets_follow_the_tensor_stride():
    y = decimal(me.MinkowskiConvolution, 3)(tensor(Y, tensor_stride=2))
    assert values_of(y) == {-2: 210, 0: 21, 4: 30}


def test_transpose_without_a_stride():
    y = decimal(me.MinkowskiConvolutionTranspose, 3)(tensor(X))
    assert values_of(y) == {-3: 12, -2: 120, 0: 34, 1: 340, 5: 50}


def test_transposes_return_to_the_encoders_sites(backend):
    pooled = me.MinkowskiSumPooling(2, 2, dimension=1)(tensor(X))
    assert values_of(pooled) == {-4: 1, -2: 2, 0: 7, 4: 5}
    even, odd = (decimal(me.MinkowskiConvolutionTranspose, size, 2) for size in (2, 3))
    assert values_of(even(pooled)) == {-3: 10, -2: 2, 0: 7, 1: 70, 5: 50}
    assert values_of(odd(pooled)) == {-3: 102, -2: 20, 0: 70, 1: 700, 5: 500}
    copied = me.MinkowskiPoolingTranspose(2, 2, dimension=1)(pooled)
    assert values_of(copied) == {-3: 1, -2: 2, 0: 7, 1: 7, 5: 5}


@pytest.mark.parametrize(
    "kind", [me.MinkowskiGenerativeConvolutionTranspose, me.MinkowskiConvolutionTranspose]
)
@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (2, {-2: 1, -1: 10, 0: 2, 1: 20, 4: 3, 5: 30}),
        (3, {-3: 1, -2: 10, -1: 102, 0: 20, 1: 200, 3: 3, 4: 30, 5: 300}),
        (4, {-2: 1, -1: 10, 0: 102, 1: 1020, 2: 200, 3: 2000, 4: 3, 5: 30, 6: 300, 7: 3000}),
    ],
)
def test_transposes_without_an_encoder(kind, size, expected):
    y = decimal(kind, size, 2)(tensor(Y, tensor_stride=2))
    assert values_of(y) == expected
    assert y.tensor_stride == [1]


@pytest.mark.parametrize(
    ("kind", "window", "expected"),
    [
        (me.MinkowskiMaxPooling, (3, 2), {-4: -1, -2: -1, 0: -3, 4: -5}),
        (me.MinkowskiAvgPooling, (3, 2), {-4: -1, -2: -1.5, 0: -3.5, 4: -5}),
        (me.MinkowskiSumPooling, (3, 3), {-3: -3, 0: -7, 3: -5}),
    ],
)
def test_pooling(kind, window, expected, backend):
    assert values_of(kind(*window, dimension=1)(-tensor(X))) == expected


def test_instance_norm():
    y = me.MinkowskiInstanceNorm(1)(tensor(X))
    assert y.F.flatten().tolist() == pytest.approx([-1.4142, -0.7071, 0, 0.7071, 1.4142], abs=1e-4)


def test_product_over_different_sites():
    left = tensor({0: 2, 1: 3})
    right = tensor({1: 5, 2: 7}, coordinate_manager=left.coordinate_manager)
    assert values_of(left * right) == {0: 2, 1: 15, 2: 0}


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ({}, [1, 2, 7]),
        ({"quantization_mode": Mode.UNWEIGHTED_AVERAGE}, [3, 2, 7]),
        ({"quantization_mode": Mode.UNWEIGHTED_SUM}, [6, 2, 7]),
    ],
)
def test_repeated_sites(named, expected):
    x = me.SparseTensor(column([1, 2, 5, 7]), coordinates([4, 1, 4, -2]).int(), **named)
    assert list(values_of(x).items()) == list(zip([4, 1, -2], expected, strict=True))
    assert x.inverse_mapping.tolist() == [0, 1, 0, 2]
    assert x.unique_index.tolist() == [0, 1, 3]


def test_field():
    field = me.TensorField(column([1, 2, 4, 8]), coordinates([-0.5, 0.2, 0.9, 2.5]))
    x = field.sparse()
    assert values_of(x) == {-1: 1, 0: 3, 2: 8}
    assert x.slice(field).F.flatten().tolist() == [1, 3, 3, 8]
    assert values_of(field.splat()) == pytest.approx({-1: 0.5, 0: 2.5, 1: 4, 2: 4, 3: 4})
    # MinkowskiEngine itself mixes up the rows of a coarser level.
    pooled = me.MinkowskiSumPooling(2, 2, dimension=1)(x)
    assert pooled.slice(field).F.flatten().tolist() == [1, 3, 3, 8]


def test_reading_between_sites():
    x = tensor({0: 10, 2: 20, 6: 40}, tensor_stride=2)
    read = x.features_at_coordinates(coordinates([0.5, 3, 5.5, 20]))
    assert read.flatten().tolist() == [12.5, 10, 30, 0]


def test_dense():
    dense, lowest, stride = tensor({2: 1, 6: 2}, tensor_stride=2).dense()
    assert (dense.tolist(), lowest.tolist(), stride.tolist()) == ([[[0, 1, 0, 2]]], [[2]], [2])


def test_tap_order_of_a_convolution():
    layer = with_taps(me.MinkowskiConvolution(1, 1, 3, dimension=2), range(1, 10))
    y = layer(tensor({(0, 0): 1, (1, 0): 0, (0, 1): 0}))
    assert values_of(y) == {(0, 0): 5, (1, 0): 4, (0, 1): 2}


@pytest.mark.parametrize(
    ("size", "region", "sites_by_tap"),
    [
        ((2, 2), 0, [(0, 0), (1, 0), (0, 1), (1, 1)]),
        ((3, 2), 0, [(-1, 0), (0, 0), (1, 0), (-1, 1), (0, 1), (1, 1)]),
        ((2, 2, 2), 0, [(x, y, z) for z in (0, 1) for y in (0, 1) for x in (0, 1)]),
        ((5, 5), 1, [(0, 0), (1, 0), (2, 0), (-2, 0), (-1, 0), (0, 1), (0, 2), (0, -2), (0, -1)]),
    ],
)
def test_tap_order_of_a_generative_transpose(size, region, sites_by_tap):
    rank = len(size)
    kernel = me.KernelGenerator(size, 2, region_type=region, dimension=rank)
    layer = me.MinkowskiGenerativeConvolutionTranspose(1, 1, kernel_generator=kernel)
    y = with_taps(layer, range(1, 10))(tensor({(0,) * rank: 1}, tensor_stride=2))
    assert values_of(y) == {site: tap + 1 for tap, site in enumerate(sites_by_tap)}
