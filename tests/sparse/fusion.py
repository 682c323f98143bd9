"""Small sparse models, and the check of one against its wrapper."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import skimconv as sc
from sparse.checks import random_sparse


def calibrated(model):
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm1d)):
        for values in norm.running_mean, norm.running_var, norm.weight, norm.bias:
            values.data.uniform_(0.5, 1.5)
    return model.eval()


class Written(nn.Module):
    """`code(self, x)` is its `forward`."""

    def __init__(self, code, channels=20, groups=1):
        super().__init__()
        self.code, self.norm = code, nn.BatchNorm1d(channels)
        self.first = sc.nn.SubmanifoldConv2d(channels, channels, 3, groups=groups)
        self.second = sc.nn.SubmanifoldConv2d(channels, channels, 3, bias=False)
        calibrated(self)

    def forward(self, x):
        return self.code(self, x)


def features_of(result):
    if isinstance(result, (tuple, list)):
        return [features_of(each) for each in result]
    return getattr(result, "features", result)


def check(model, make_input, fast=None, **tolerances):
    """The operations of each sparse layer."""
    fast = fast or sc.optimize(model)
    for _ in range(3):
        x = make_input()
        with torch.no_grad():
            found, expected = (features_of(each(copy.deepcopy(x))) for each in (fast, model))
        torch.testing.assert_close(found, expected, **tolerances or {"rtol": 1e-4, "atol": 1e-4})
        assert all(type(y) is torch.Tensor for y in torch.utils._pytree.tree_leaves(found))
    layers = sc.profile(fast, x, repeats=1).layers
    return [" ".join(each.operations) for each in layers if each.route == "sparse"]


def plane(channels=20, dtype=torch.float32):
    return lambda: random_sparse((14, 15), channels, 0.7, dtype=dtype)


def residual_block(m, x):
    return F.relu(m.norm(m.second(F.relu(m.first(x)))) + x)
