"""Pruned layers, and the comparison of a converted model with its original."""

import torch
from torch.nn.utils import parametrize, prune


class Mask(torch.nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, weight):
        return weight * self.mask


def hooked(layer, amount=0.8):
    return prune.l1_unstructured(layer, "weight", amount)


def removed(layer, amount=0.8):
    return prune.remove(hooked(layer, amount), "weight")


def parametrized(layer, amount=0.8):
    mask = prune.L1Unstructured(amount).compute_mask(layer.weight, torch.ones_like(layer.weight))
    return parametrize.register_parametrization(layer, "weight", Mask(mask))


WAYS = [hooked, removed, parametrized]


def assert_same_results(converted, model, x):
    """The output and the gradient of `x`. Both models keep their parameters' gradients."""
    found = []
    for each in converted, model:
        leaf = x.clone().requires_grad_()
        y = each(leaf)
        y.square().sum().backward()
        found.append((y, leaf.grad))
    assert found[1][1].any()
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def snapshot(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def assert_state(model, expected):
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), rtol=0, atol=0)
