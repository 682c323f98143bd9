"""The demo's whole model: plain PyTorch, with nothing of skimconv in it."""

from itertools import pairwise

import torch
from torch import nn

_WIDTHS = (3, 16, 16, 16, 16, 16)
DESCRIPTION = f"{len(_WIDTHS) - 1} layers of 3 x 3 convolution, {_WIDTHS[-1]} channels, leaky ReLU"


def build() -> nn.Module:
    """With random weights, scaled so that the input still shows in the output."""
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential()
    for before, after in pairwise(_WIDTHS):
        layer = nn.Conv2d(before, after, 3, padding=1)
        nn.init.kaiming_normal_(layer.weight, generator=generator)
        assert layer.bias is not None
        nn.init.normal_(layer.bias, std=0.1, generator=generator)
        model.append(layer).append(nn.LeakyReLU(inplace=True))
    return model.eval().requires_grad_(False)


def batch_of(picture: torch.Tensor) -> torch.Tensor:
    return picture[None].clone(memory_format=torch.channels_last)
