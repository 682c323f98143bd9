"""Pruned weights, a depthwise training step, sparse input and a whole model."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import skimconv as sc
from skimconv.cli.demo.contest import Contest
from skimconv.cli.demo.masked import CHANNELS, Layer
from skimconv.cli.demo.scene import Scene

_WIDTHS = (3, 16, 16, 16, 16, 16)
ENCODER = f"{len(_WIDTHS) - 1} layers of 3 x 3 convolution, {_WIDTHS[-1]} channels, leaky ReLU"


def build_encoder() -> nn.Module:
    """Plain PyTorch. Its random weights are scaled so that the input still shows in the output."""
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


def pruned(_: Scene) -> Contest:
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    x, weight = normal(8, 128, 28, 28), normal(128, 128, 3, 3) / (128 * 9) ** 0.5
    weight *= weight.abs() > weight.abs().quantile(0.9)
    kept = sc.PrunedWeight.from_dense(weight)
    return Contest(
        "Pruned weights",
        f"3 x 3 convolution with {1 - kept.density:.0%} zeros, on {list(x.shape)}, contiguous",
        dense=lambda: [F.conv2d(x, weight, padding=1)],
        ours=lambda: [sc.conv(x, kept, padding=1)],
    )


def depthwise(_: Scene) -> Contest:
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    x, incoming = (normal(8, 28, 28, 192).permute(0, 3, 1, 2) for _ in range(2))
    weight = normal(192, 1, 7, 7) / 7
    leaves = x.requires_grad_(), weight.requires_grad_()

    def step(conv: Callable[..., Tensor]) -> list[Tensor]:
        y = conv(x, weight, padding=3, groups=len(weight))
        return [y, *torch.autograd.grad(y, leaves, incoming)]

    return Contest(
        "Depthwise training",
        f"7 x 7, forward and both gradients, on {list(x.shape)}, channels-last",
        dense=partial(step, F.conv2d),
        ours=partial(step, sc.conv),
    )


def sparse(scene: Scene) -> Contest:
    layer, mask = Layer.on(scene), scene.mask
    layer.x.mul_(mask)
    coords = mask[None].nonzero()

    def rows(whole: Tensor) -> Tensor:
        return whole[0].permute(1, 2, 0)[mask]

    features = rows(layer.x)

    def submanifold() -> list[Tensor]:
        x = sc.SparseTensor(features, coords, mask.shape, 1)  # New sites have no neighbour map.
        return [sc.conv(x, layer.weight, layer.bias, padding="same", sites=x).features]

    return Contest(
        "Sparse input",
        f"3 x 3 submanifold convolution, {CHANNELS} channels, on the {len(coords):,} active "
        "positions alone; finding their neighbours is timed too",
        dense=lambda: [layer.dense()],
        ours=submanifold,
        select=rows,
    )


def whole_model(scene: Scene) -> Contest:
    model, x = build_encoder(), batch_of(scene.picture)
    part, out = sc.Masked(model), torch.zeros_like(model(x))
    fast, whole_out = sc.optimize(model), torch.empty_like(out)
    return Contest(
        "Whole model",
        f"{ENCODER}, under sc.Masked with this mask, into out=",
        dense=lambda: [model(x)],
        ours=lambda: [part(x, mask=scene.mask, out=out)],
        select=lambda whole: whole * scene.mask,
        optimized=lambda: fast(x, out=whole_out),
    )


BY_NAME: dict[str, Callable[[Scene], Contest]] = {
    "pruned": pruned,
    "depthwise": depthwise,
    "sparse": sparse,
    "model": whole_model,
}
