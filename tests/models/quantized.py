"""Quantized layers as every front end leaves them: floats between our two operators."""

import torch
from torch import nn
from torch.nn import functional as F

from skimconv.ops.quantization import dequantize, quantize


class Snap(nn.Module):
    """To 8 bits and back. Its first call sets the range."""

    def __init__(self, dtype=torch.uint8):
        super().__init__()
        self.dtype, self.scale, self.zero = dtype, None, None

    def integers(self, x):
        bounds = torch.iinfo(self.dtype)
        if self.scale is None:
            low, high = x.min().clamp(max=0), x.max().clamp(min=1e-3)
            self.scale = (high - low) / 255
            self.zero = (bounds.min - low / self.scale).round().to(self.dtype)
        return quantize(x, self.scale, self.zero, 0, bounds.min, bounds.max, False)

    def forward(self, x):
        return dequantize(self.integers(x), self.scale, self.zero, 0)


class Layer(nn.Module):
    """A convolution or a linear layer, with int8 weights by output channel."""

    def __init__(self, layer):
        super().__init__()
        self.axis = int(getattr(layer, "transposed", False))
        weight = layer.weight.detach()
        self.scale = weight.movedim(self.axis, 0).flatten(1).abs().amax(1).clamp(min=1e-6) / 127
        self.zero = torch.zeros(len(self.scale), dtype=torch.int8)
        self.integers = quantize(weight, self.scale, self.zero, self.axis, -127, 127, True)
        self.layer = layer

    def forward(self, x):
        layer, weight = self.layer, dequantize(self.integers, self.scale, self.zero, self.axis)
        if isinstance(layer, nn.Linear):
            return F.linear(x, weight, layer.bias)
        if not self.axis:
            return layer._conv_forward(x, weight, layer.bias)
        settings = layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation
        return getattr(F, f"conv_transpose{x.ndim - 2}d")(x, weight, layer.bias, *settings)


def calibrated(model, *inputs):
    model.eval().requires_grad_(False)(*inputs)
    return model


def assert_within_a_step(found, expected, snap):
    """And that only where a sum lay close to a tie."""
    steps = ((found - expected) / snap.scale).abs()
    assert expected.unique().numel() > 4
    assert steps.max() < 1.01
    assert (steps > 0.01).sum() <= 1 + 0.002 * steps.numel()
