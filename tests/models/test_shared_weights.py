"""Layers that read one weight in different ways must not read each other's packed copies."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import skimconv as sc
from models.networks import Lambda, assert_same, ready
from skimconv.backends.llvm import passes
from support.algorithms import preferring
from support.tensors import channels_last

pytestmark = pytest.mark.cpu_only


def every_way(x, layer):
    shared, wide = (layer.weight, None), torch.cat([x, -2 * x], 1)
    padding = layer.weight.shape[-1] // 2
    return (
        F.conv2d(x, *shared, 1, padding),
        F.conv_transpose2d(x, *shared, 1, padding),
        F.conv2d(wide, *shared, 1, padding, groups=2),
        F.conv_transpose2d(x, *shared, 1, padding, groups=2),
        F.conv2d(x, *shared, 2, 2, 2),
        F.conv_transpose2d(x, *shared, 2),
    )


@pytest.mark.parametrize(
    ("algorithm", "channels", "kernel", "density"),
    [
        ("direct", 32, 3, 1),
        ("direct", 32, 1, 1),
        ("matrix", 32, 1, 1),
        ("winograd_2x2", 32, 3, 1),
        ("winograd_4x4", 32, 3, 1),
        ("blocked_winograd_2x2", 64, 3, 1),
        ("few_inputs", 4, 3, 1),
        ("few_outputs", 4, 3, 1),
        ("pruned_tiles", 32, 3, 0.1),
        ("strips", 32, 1, 0.1),
    ],
)
@pytest.mark.parametrize("wrap", [sc.optimize, sc.Stream])
def test_a_weight_that_is_read_in_every_way(wrap, algorithm, channels, kernel, density):
    model = ready(Lambda(every_way, nn.Conv2d(channels, channels, kernel)))
    weight = model.layers[0].weight
    weight *= torch.rand_like(weight) < density
    x = channels_last(torch.randn(1, channels, 12, 18))
    with preferring(algorithm):
        for found, expected in zip(wrap(model, strict=True)(x), model(x), strict=True):
            assert_same(found, expected)


def test_a_later_pass_has_the_taps_of_another_layers_phase_but_no_bias(monkeypatch):
    def three_strides(x, layer):
        return [F.conv_transpose1d(x, layer.weight, layer.bias, stride) for stride in (1, 2, 4)]

    monkeypatch.setattr(passes, "_WHOLE_SHARE", 0)
    monkeypatch.setattr(passes, "_PASS_SHARE", 1e-4)
    model = ready(Lambda(three_strides, nn.ConvTranspose1d(16, 16, 3)))
    x = channels_last(torch.randn(1, 16, 40))
    with preferring("direct"):
        for found, expected in zip(sc.optimize(model, strict=True)(x), model(x), strict=True):
            assert_same(found, expected)
