"""Cases that other libraries have got wrong, with the values written out."""

import itertools

import pytest
import torch

import skimconv as sc
from sparse.checks import listed, random_sparse
from support.compare import assert_exact
from support.tensors import integers

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.interpreted
def test_submanifold():
    x = listed([1] * 5, [(0, 0), (0, 2), (1, 1), (2, 0), (3, 3)], (4, 4))
    y = sc.conv(x, torch.ones(1, 1, 3, 3), padding="same", sites=x)
    assert y.features.flatten().tolist() == [2, 2, 4, 2, 1]


@pytest.mark.interpreted
def test_an_even_kernel():
    y = sc.conv(
        listed([2, 1, 3], [(0, 1), (1, 0), (1, 1)], (2, 2)), torch.ones(1, 1, 2, 2), padding=1
    )
    assert y.to_dense()[0, 0].tolist() == [[0, 2, 2], [1, 6, 5], [1, 4, 3]]
    assert len(y.features) == 8


@pytest.mark.interpreted
def test_a_site_under_no_window():
    x = listed([1], [(7, 153, 142)], (8, 200, 200))
    y = sc.conv(x, torch.ones(1, 1, 3, 3, 3), stride=2, padding=(0, 1, 1))
    assert (y.spatial_shape, y.coords.shape) == ((3, 100, 100), (0, 4))


def test_a_kernel_that_does_not_fit():
    with pytest.raises(ValueError, match="on spatial axis 0 the kernel spans 3"):
        sc.conv(listed([1], [(0, 0, 0)], (2, 188, 188)), torch.ones(1, 1, 3, 1, 1))


@pytest.mark.parametrize(
    ("batch", "shape"),
    [(32, (65536, 65536)), (1, (2**31, 2**31)), (4, (2**20,) * 3), (1, (2**62,)), (2**40, (8, 8))],
)
@pytest.mark.interpreted(every=9)
def test_the_far_corner_of_a_huge_grid(batch, shape):
    """It behaves as a small grid does, moved there."""
    small = random_sparse((6,) * len(shape), 3, 0.5, batch=1)
    shift = torch.tensor([batch - 1, *(size - 6 for size in shape)])
    x = sc.SparseTensor(small.features, small.coords + shift, shape, batch)
    weight = integers(3, 3, *[3] * len(shape))
    for run in (
        lambda s: sc.conv(s, weight, padding=1, sites=s),
        lambda s: sc.conv_transpose(sc.max_pool(s, 2), weight, None, 2, 1, sites=s),
        lambda s: sc.conv(s, weight, padding=[(0, 2)] * len(shape)).at(s),
    ):
        assert_exact(run(x).features, run(small).features)
    assert torch.equal(x.coords, small.coords + shift)


@pytest.mark.parametrize("size", [612, 662, 1224, 1324])
@pytest.mark.interpreted
def test_a_transposed_site_does_not_depend_on_the_grid(size):
    x = listed([1], [(285, 280, 256)], (size,) * 3)
    y = sc.conv_transpose(x, torch.ones(1, 1, 2, 2, 2), stride=2)
    expected = itertools.product([0], (570, 571), (560, 561), (512, 513))
    assert list(map(tuple, y.coords.tolist())) == list(expected)


@pytest.mark.interpreted
def test_the_maximum_of_negative_values():
    assert sc.max_pool(listed([-3, -1], [(0, 0), (1, 1)], (2, 2)), 2).features.tolist() == [[-1]]


def test_different_kernels_on_the_same_sites():
    x = listed([1, 10, 100, 1000], [(1, 1), (1, 2), (2, 1), (1, 3)], (4, 4))
    for kernel, dilation, first in ((1, 3), 1, 11), ((3, 1), 1, 101), ((1, 3), 2, 1001):
        y = sc.conv(x, torch.ones(1, 1, *kernel), padding="same", dilation=dilation, sites=x)
        assert y.features[0].item() == first


def test_bias_in_eval():
    layer = sc.nn.SubmanifoldConv2d(1, 3, 3).eval()
    assert_exact(layer(listed([0], [(1, 1)], (3, 3))).features[0], layer.bias)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_features_with_float32_weights_under_autocast(dtype):
    x, weight = random_sparse((6, 6), 4, dtype=dtype), integers(4, 4, 3, 3).requires_grad_()
    with torch.autocast(torch.get_default_device().type, dtype):
        y = sc.conv(x, weight, integers(4) * 0)
        from_pruned = sc.conv(x, sc.PrunedWeight.from_dense(weight))
    y.features.sum().backward()
    assert (y.dtype, from_pruned.dtype, weight.grad.dtype) == (dtype, dtype, torch.float32)
    assert_exact(y.features, sc.conv(x.to(torch.float32), weight).features.to(dtype))
    assert_exact(from_pruned.features, y.features)
