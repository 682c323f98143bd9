"""From a mask of patches to sites, and examples/masked_pretraining.py."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import skimconv as sc
from benchmarks.case import Layout
from benchmarks.check import check_trial
from benchmarks.workloads.pretraining import (
    MaskedPretraining,
    encode_densely,
    times_mask,
    with_mask_argument,
)
from examples import masked_pretraining as example
from support.compare import assert_exact
from support.tensors import integers, random_mask


@pytest.mark.parametrize("leading", [(), (2,), (2, 1)])
def test_a_patch_gives_all_its_sites(leading):
    x, visible = integers(2, 3, 6, 8, 4).requires_grad_(), random_mask(*leading, 3, 2, 4)
    mask = torch.kron(visible.view(-1, 3, 2, 4).int(), torch.ones(2, 4, 1)).expand(2, 6, 8, 4)
    y = sc.SparseTensor.from_patches(x, visible)
    y.features.sum().backward()
    assert torch.equal(y.coords, mask.nonzero())
    assert_exact(y.to_dense(), x * mask[:, None])
    assert_exact(x.grad, mask[:, None].expand_as(x))


def test_the_encoder_and_its_gradients_are_those_of_dense_times_mask():
    encoder = example.Encoder((1, 2, 1), (4, 6, 8)).double()
    for parameter in encoder.parameters():  # a response norm starts as the identity
        nn.init.normal_(parameter, std=0.5)
    images, visible = torch.randn(3, 3, 48, 48).double(), example.visible_patches(3, 3)
    visible[1] = False
    found = encoder(images, visible).to_dense()
    expected = encode_densely(encoder, images, visible, times_mask)
    grad, parameters = torch.randn_like(expected), list(encoder.parameters())
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y, parameters, grad) for y in (found, expected)))


def test_no_hidden_pixel_reaches_the_encoder():
    images, visible = torch.randn(2, 3, 24, 24, requires_grad=True), example.visible_patches(2, 3)
    example.Encoder((1, 1), (4, 8))(images, visible).features.square().sum().backward()
    assert torch.equal(sc.max_pool(images.grad.abs().sum(1), 8, ndim=2) > 0, visible)


def test_the_example_learns_from_the_visible_patches():
    assert sum(example.train(steps=60)[-10:]) / 10 < 0.6


@pytest.mark.parametrize("peer", [times_mask, with_mask_argument])
def test_the_benchmarks_peers_take_the_same_step(peer):
    workload = MaskedPretraining(peer, (1, 1), (8, 16), batch=2, side=32)
    check_trial(workload.prepare(Layout.CHANNELS_LAST), workload.draw(0))
