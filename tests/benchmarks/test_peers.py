"""The peers that the benchmarks assemble themselves, and the work that dense rows count."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from benchmarks.case import Layout
from benchmarks.workloads.dense import Dense
from benchmarks.workloads.layer import Layer, random
from benchmarks.workloads.pooling import Pooling4d, pool_twice
from benchmarks.workloads.sliced import SlicedConv


def windows(x, kernel, stride, padding):
    """[N, C, *output, taps], with zeros as padding."""
    rank = x.ndim - 2
    x = F.pad(x, (padding,) * 2 * rank)
    for axis in range(2, 2 + rank):
        x = x.unfold(axis, kernel, stride)
    return x.flatten(-rank)


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize("size", [(4, 3, 2, 5), (3, 4, 2, 3, 2), (2, 3, 4, 2, 1, 3)])
def test_sliced_conv3d_is_the_convolution(size, layout):
    x, weight, bias = Layer(2, 3, size, batch=2).operands(layout)
    expected = torch.einsum("nc...t,kct->n...k", windows(x, 3, 1, 1), weight.flatten(2)) + bias
    torch.testing.assert_close(SlicedConv(weight, bias, layout)(x), expected.movedim(-1, 1))


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 3, 0), (3, 2, 1)])
@pytest.mark.parametrize(
    ("pool2d", "reduce"), [(F.max_pool2d, torch.amax), (F.avg_pool2d, torch.mean)]
)
def test_two_2d_poolings_are_the_4d_pooling(pool2d, reduce, window, layout):
    shape = (2, 3, 6, 7, 4, 9)
    x = random(shape, layout, seed=0) + 2  # above the reference's padding
    pooled = pool_twice(x, lambda planes: pool2d(planes, *window), layout)
    torch.testing.assert_close(pooled, reduce(windows(x, *window), -1))
    assert pooled.stride() == layout.empty(Pooling4d("max", shape, *window).output_shape).stride()


def test_products_with_padding_are_not_counted():
    for size, kernel, stride in itertools.product([(7,), (4, 5), (3, 2, 4, 3)], [3, 9], [1, 2]):
        layer = Layer(4, 6, size, kernel, stride, groups=2, batch=3)
        pairs = windows(torch.ones(3, 1, *size), kernel, stride, kernel // 2).sum()
        assert layer.work(backward=False).flops == 2 * pairs * 2 * 6
        assert layer.work(backward=True).flops == 3 * 2 * pairs * 2 * 6


def test_a_training_step_yields_every_layers_output_and_gradients():
    first, second = Layer(4, 4, (9,), 5, 2, groups=4), Layer(2, 3, (6,), bias=False)
    outputs = Dense((first, second), backward=True).prepare(Layout.CHANNELS_LAST).peer(None)
    assert [output.shape for output in outputs] == [
        *[(1, 4, 5), (1, 4, 9), (4, 1, 5), (4,)],
        *[(1, 3, 6), (1, 2, 6), (3, 2, 3)],
    ]
