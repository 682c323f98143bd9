"""Steps between buffers repeat their launches, which must see each call's data."""

from unittest import mock

import pytest
import torch
from torch import nn

import skimconv as sc
from skimconv.backends.llvm import conv, depthwise, pruned


def network(padding_mode):
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(16, 16, 3, padding=1, padding_mode=padding_mode, groups=g)
        for g in (1, 1, 16, 1, 1)
    ]
    with torch.no_grad():
        layers[3].weight.mul_(torch.rand_like(layers[3].weight) < 0.1)
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU()))).eval()


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
def test_later_calls_follow_their_input(padding_mode, llvm):
    """Reflected padding is a copy by PyTorch before some kernels, which a replay would miss."""
    model = network(padding_mode)
    fast = sc.optimize(model)
    for x in torch.randn(3, 1, 16, 14, 14):
        torch.testing.assert_close(fast(x), model(x), atol=1e-5, rtol=0)


def test_inner_layers_no_longer_pass_through_their_launchers(llvm):
    fast, x = sc.optimize(network("zeros")), torch.randn(1, 16, 14, 14)
    first = fast(x)
    with (
        mock.patch.object(depthwise, "conv", side_effect=AssertionError),
        mock.patch.object(pruned, "conv", side_effect=AssertionError),
        mock.patch.object(conv, "conv", wraps=conv.conv) as dense,
    ):
        assert torch.equal(fast(x), first)
    assert dense.call_count == 2  # those that touch the caller's tensors
