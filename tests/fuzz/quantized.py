"""One quantized layer with a random epilogue, under all three wrappers."""

import torch
from torch import nn

import skimconv as sc
from fuzz import operands
from models.networks import Lambda
from models.quantized import Layer, Snap, calibrated

_WIDTHS = (1, 3, 4, 7, 16, 19, 32, 68)
_ACTIVATIONS = nn.Identity, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Hardswish, nn.SiLU


def _convolution(draw, rank):
    def per_axis(*options):
        return [draw.choice(options) for _ in range(rank)]

    inputs, outputs, groups = draw.choice(_WIDTHS), draw.choice(_WIDTHS), draw.choice([1, 1, 2, 3])
    if draw.chance(0.2):
        inputs, outputs, groups = 1, 1, inputs
    settings = {"stride": per_axis(1, 1, 2, 3), "dilation": per_axis(1, 1, 2), "groups": groups}
    kind = f"ConvTranspose{rank}d" if draw.chance(0.2) else f"Conv{rank}d"
    if "Transpose" not in kind:
        settings["padding"] = per_axis(0, 1, 2)
        settings["padding_mode"] = draw.choice(["zeros"] * 6 + ["reflect", "replicate", "circular"])
    layer = getattr(nn, kind)(inputs * groups, outputs * groups, per_axis(1, 1, 2, 3), **settings)
    layer.weight.mul_(torch.rand_like(layer.weight) < draw.choice([1, 1, 0.4, 0.1]))
    return layer


@torch.no_grad()
def layer(draw):
    conv = _convolution(draw, rank := draw.weighted({1: 1, 2: 6, 3: 1}))
    spatial = [draw.randint(5, (70, 24, 9)[rank - 1]) for _ in range(rank)]
    x = torch.randn(draw.choice([1, 2, 3]), conv.in_channels, *spatial) + draw.choice([0, 1, 5])
    other, dtype = torch.randn_like(conv(x)), draw.choice([torch.uint8, torch.int8])
    residual = draw.choice(["none", "none", "floats", "bytes", "constant"])
    rounds_sums, activation = draw.chance(0.4), draw.choice(_ACTIVATIONS)()
    draw.note(layer=conv, x=x.shape, residual=residual, rounds_sums=rounds_sums, then=activation)

    def forward(x, added, first, layer, sums, beside, activation, last):
        y = sums(layer(first(x))) if rounds_sums else layer(first(x))
        if residual != "none":
            y = y + {"floats": added, "bytes": beside(added), "constant": other}[residual]
        return last(activation(y))

    sums, last = Snap(dtype), Snap(dtype)
    parts = Snap(dtype), Layer(conv), sums, Snap(dtype), activation, last
    model = calibrated(Lambda(forward, *parts), x, other)
    limit = 1.01 * last.scale + (1.6 * sums.scale if rounds_sums else 0)

    def check(found, mask=True):
        errors = (found - model(x, other) * mask).abs()
        assert errors.max() <= limit
        assert (errors > 0.01 * last.scale).float().mean() <= 0.02 + 2 / errors.numel()

    def inputs():
        return operands.laid_out(draw, "x", x), operands.laid_out(draw, "other", other)

    check(sc.optimize(model, strict=True)(*inputs()))
    mask = operands.flags(draw, (len(x), 1, *other.shape[2:]))
    check(sc.Masked(model, strict=True)(*inputs(), mask=mask), mask)
    video = sc.Stream(model, 0, strict=True)
    for _ in range(3):
        check(video(*inputs()))
        x = torch.where(operands.flags(draw, (len(x), 1, *spatial)), x.flip(-1), x)
