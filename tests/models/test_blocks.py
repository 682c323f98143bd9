"""Small versions of the blocks of deployed networks run in our own kernels, as one launch."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import skimconv as sc
from models.networks import Lambda
from skimconv.compiler.program import Program
from skimconv.jit.chain import Chain
from support.tensors import channels_last

# Forced, since on some machines PyTorch's kernel may be estimated better for a layer.
pytestmark = pytest.mark.usefixtures("llvm")


def unit(inputs, outputs, kernel=1, activation=nn.SiLU, dilation=1, **options):
    padding = kernel // 2 * dilation
    conv = nn.Conv2d(inputs, outputs, kernel, padding=padding, dilation=dilation, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def residual(*layers):
    return Lambda(lambda x, body: x + body(x), nn.Sequential(*layers))


def squeeze_and_excitation(channels, gate):
    layers = nn.Conv2d(channels, 8, 1), nn.ReLU(), nn.Conv2d(8, channels, 1), gate()
    return Lambda(lambda x, body: x * body(x), nn.Sequential(nn.AdaptiveAvgPool2d(1), *layers))


def c2f():
    def forward(x, first, last, *bottlenecks):
        parts = [*first(x).chunk(2, 1)]
        parts.extend(each(parts[-1]) for each in bottlenecks)
        return last(torch.cat(parts, 1))

    bottlenecks = (residual(unit(16, 16, 3), unit(16, 16, 3)) for _ in range(2))
    return Lambda(forward, unit(32, 32), unit(64, 32), *bottlenecks)


def sppf():
    def forward(x, first, pool, last):
        parts = [first(x)]
        parts.extend(pool(parts[-1]) for _ in range(3))
        return last(torch.cat(parts, 1))

    return Lambda(forward, unit(32, 16), nn.MaxPool2d(5, 1, 2), unit(64, 32))


def distribution_head():
    def forward(x, fine, down, coarse, expectation):
        both = torch.cat([fine(x).flatten(2), coarse(down(x)).flatten(2)], 2)
        box, classes = both.split((64, 5), 1)
        bins = box.view(len(x), 4, 16, -1).transpose(2, 1).softmax(1)
        before, after = expectation(bins).view(len(x), 4, -1).chunk(2, 1)
        return torch.cat([(after - before) / 2, after + before, classes.sigmoid()], 1)

    heads = nn.Conv2d(32, 69, 1), unit(32, 32, 3, stride=2), nn.Conv2d(32, 69, 1)
    return Lambda(forward, *heads, nn.Conv2d(16, 1, 1, bias=False))


def inverted_residual(has_gate=True):
    gate = squeeze_and_excitation(96, nn.Hardsigmoid) if has_gate else nn.Identity()
    wide = unit(32, 96, 1, nn.Hardswish), unit(96, 96, 5, nn.Hardswish, groups=96)
    return residual(*wide, gate, unit(96, 32, 1, nn.Identity))


class ResponseNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gamma, self.beta = (nn.Parameter(torch.randn(1, 1, 1, channels)) for _ in range(2))

    def forward(self, x):
        sizes = torch.norm(x, p=2, dim=(1, 2), keepdim=True)
        return self.gamma * (x * (sizes / (sizes.mean(-1, keepdim=True) + 1e-6))) + self.beta + x


def convnext(norm=nn.Identity):
    def forward(x, depthwise, rest):
        return x + (scale * rest(depthwise(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)

    scale = torch.rand(32)
    rest = nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), norm(128), nn.Linear(128, 32)
    return Lambda(forward, nn.Conv2d(32, 32, 7, padding=3, groups=32), nn.Sequential(*rest))


def atrous_pyramid():
    def forward(x, pooled, last, *branches):
        whole = F.interpolate(pooled(F.adaptive_avg_pool2d(x, 1)), x.shape[2:], mode="bilinear")
        y = last(torch.cat([*(each(x) for each in branches), whole], 1))
        return F.interpolate(y, scale_factor=4, mode="bilinear")

    branches = (unit(32, 16, 3, nn.ReLU, dilation) for dilation in (1, 6, 12))
    return Lambda(forward, unit(32, 16, 1, nn.ReLU), nn.Conv2d(64, 5, 1), *branches)


def unet_level():
    def forward(x, down, up, last):
        y = up(down(F.max_pool2d(x, 2)))
        return last(torch.cat([x, F.pad(y, (0, x.shape[3] - y.shape[3]))], 1))

    return Lambda(
        forward,
        unit(32, 32, 3, nn.ReLU),
        nn.ConvTranspose2d(32, 16, 2, 2),
        unit(48, 16, 3, nn.ReLU),
    )


def volume_unit():
    def normed(conv):
        return nn.Sequential(conv, nn.InstanceNorm3d(conv.out_channels), nn.PReLU())

    down = nn.Sequential(normed(nn.Conv3d(1, 16, 3, 2, 1)), normed(nn.Conv3d(16, 16, 3, 1, 1)))
    up = normed(nn.ConvTranspose3d(16, 2, 3, 2, 1, 1)), residual(nn.Conv3d(2, 2, 3, 1, 1))
    layers = down, nn.Conv3d(1, 16, 3, 2, 1), nn.Sequential(*up)
    return Lambda(lambda x, down, skip, up: up(down(x) + skip(x)), *layers)


def autoencoder_block():
    halves = ((nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1)) for _ in range(2))
    body = residual(*(layer for half in halves for layer in half))
    return nn.Sequential(body, nn.Upsample(scale_factor=2), nn.Conv2d(32, 3, 3, padding=1))


def feed_forward():
    return residual(nn.LayerNorm(48), nn.Linear(48, 192), nn.GELU(), nn.Linear(192, 48))


def shuffle_units():
    def forward(x, *branches):
        for branch in branches:
            kept, changed = x.chunk(2, 1)
            both = torch.cat([kept, branch(changed)], 1)
            x = both.view(len(x), 2, 16, *x.shape[2:]).transpose(1, 2).contiguous().view(x.shape)
        return x

    def branch():
        ends = [unit(16, 16, 1, nn.ReLU) for _ in range(2)]
        return nn.Sequential(ends[0], unit(16, 16, 3, nn.Identity, groups=16), ends[1])

    return Lambda(forward, branch(), branch())


def dense_block():
    def forward(x, transition, *layers):
        features = [x]
        features.extend(each(torch.cat(features, 1)) for each in layers)
        return F.avg_pool2d(transition(torch.cat(features, 1)), 2)

    def activated(inputs, outputs):
        return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), unit(inputs, outputs, 1, nn.ReLU))

    layers = (nn.Sequential(activated(n, 32), nn.Conv2d(32, 12, 3, padding=1)) for n in (32, 44))
    return Lambda(forward, activated(56, 28), *layers)


def grouped_bottleneck(width):
    middle = unit(48, 48, 3, nn.ReLU, groups=48 // width), squeeze_and_excitation(48, nn.Sigmoid)
    body = residual(unit(32, 48, 1, nn.ReLU), *middle, unit(48, 32, 1, nn.Identity))
    return nn.Sequential(body, nn.ReLU())


def upscaler():
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.PReLU(16), nn.Conv2d(16, 27, 3, padding=1)
    body = nn.Sequential(*layers, nn.PixelShuffle(3))
    return Lambda(lambda x, body: body(x) + F.interpolate(x, scale_factor=3), body)


_MAP = 2, 32, 14, 17
BLOCKS = {
    "C2f": (c2f, _MAP),
    "SPPF": (sppf, _MAP),
    "distribution head": (distribution_head, _MAP),
    "inverted residual": (lambda: inverted_residual(has_gate=False), _MAP),
    "inverted residual with a gate": (inverted_residual, _MAP),
    "ConvNeXt": (convnext, _MAP),
    "ConvNeXt V2": (lambda: convnext(ResponseNorm), _MAP),
    "atrous pyramid": (atrous_pyramid, _MAP),
    "U-Net level": (unet_level, _MAP),
    "volume unit": (volume_unit, (2, 1, 8, 10, 18)),
    "autoencoder block": (autoencoder_block, _MAP),
    "feed-forward": (feed_forward, (2, 19, 48)),
    "shuffle units": (shuffle_units, _MAP),
    "dense block": (dense_block, _MAP),
    "groups of 4": (lambda: grouped_bottleneck(4), _MAP),
    "groups of 24": (lambda: grouped_bottleneck(24), _MAP),
    "upscaler": (upscaler, (2, 3, 14, 17)),
}


@torch.no_grad()
def built(name):
    """With statistics and scales that would show if they were lost."""
    make, shape = BLOCKS[name]
    model = make().eval()
    for key, each in model.state_dict().items():
        if each.ndim == 1:
            each.uniform_(*((-0.5, 0.5) if key.endswith(("bias", "mean")) else (0.5, 1.5)))
    return model, torch.randn(shape)


@torch.no_grad()
def checked_call(name, lay_out):
    """The number of chains in a warm call, and the instructions that compute outside them."""
    model, x = built(name)
    fast = sc.optimize(model, strict=True)
    fast(lay_out(x))
    x = lay_out(torch.randn_like(x))
    with (
        mock.patch.object(Chain, "__call__", autospec=True, side_effect=Chain.__call__) as chains,
        mock.patch.object(Program, "execute", autospec=True, side_effect=Program.execute) as rest,
    ):
        y = fast(x)
    torch.testing.assert_close(y, model(x), rtol=1e-4, atol=1e-4)
    apart = (call.args[1] for call in rest.call_args_list)
    return chains.call_count, [each for each in apart if each.route != "view"]


@pytest.mark.parametrize("lay_out", [channels_last, torch.Tensor.contiguous])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_one_chain_of_our_kernels(name, lay_out):
    assert checked_call(name, lay_out) == (1, [])
