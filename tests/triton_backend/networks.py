"""A model that is small enough for the interpreter, and its comparison with a wrapper."""

import torch
from torch import nn

import skimconv as sc
from models.networks import Lambda, assert_same, ready

SHAPE = 1, 3, 14


def thinned(layer):
    """Only the first input channel has weights, and only for the first tap."""
    layer.weight.data.flatten(1)[:, 1:] = 0
    return layer


def every_step():
    """From `SHAPE` to [1, 4, 7]."""
    return ready(
        nn.Sequential(
            *(nn.Conv1d(3, 4, 3, padding=1), nn.BatchNorm1d(4), nn.SiLU()),
            nn.Conv1d(4, 4, 3, padding=1, groups=4),
            Lambda(lambda x, conv: (conv(x) + x).tanh(), thinned(nn.Conv1d(4, 4, 3, padding=1))),
            *(nn.MaxPool1d(2), nn.PReLU(4), nn.Softmax(1)),
        )
    )


def check_wrapper(model, wrapper):
    """Two calls that differ in their input and their mask."""
    wrapped, x = wrapper(model), torch.randn(SHAPE)
    for at in 0, 4:
        x = x + (torch.arange(14) == 2 * at)
        mask = torch.arange(7) == at
        if wrapper is sc.Masked:
            assert_same(wrapped(x, mask=mask), model(x) * mask)
        else:
            assert_same(wrapped(x), model(x))
