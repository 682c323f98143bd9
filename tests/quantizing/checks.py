"""Small quantized models, and what their traces must look like."""

import torch
from torch import nn
from torch.nn import functional as F

import skimconv as sc
from models.networks import Lambda, ready
from skimconv.compiler.capture.aliasing import varies
from skimconv.compiler.capture.operators import name_of
from skimconv.compiler.capture.tracing import Manner, trace
from skimconv.compiler.structure import split_arguments
from skimconv.ops.quantization import DEQUANTIZE, QUANTIZE

WRAPPERS = sc.optimize, sc.Masked, sc.Stream


def assert_near(actual, expected, share=0.02):
    """A sum that rounds to the next integer moves all that follows, so this is of the norms."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).norm() < share * expected.norm()


def traced(model, *inputs):
    with torch.no_grad():
        return trace(model, *split_arguments(inputs, {}), Manner())


def computing(found):
    return [node for node in found.graph.nodes if node.op == "call_function" and varies(node)]


def layers_of(found):
    return [x for x in computing(found) if str(x.target).startswith(("aten.conv", "aten.linear"))]


def assert_in_qdq_form(found, layers):
    """So many layers read integers, and nothing else computes on any."""
    assert len(layers_of(found)) == layers
    for node in layers_of(found):
        x, weight, *bias = node.all_input_nodes
        x = x.args[0] if name_of(x.target) == "pad" else x
        assert (x.target, x.args[0].target, weight.target) == (DEQUANTIZE, QUANTIZE, DEQUANTIZE)
        assert not any(map(varies, [weight, *bias]))
    for node in computing(found):
        if node.target is QUANTIZE:
            assert {each.target for each in node.users} == {DEQUANTIZE}
            assert not any(varies(x) or found.example(x).ndim for x in node.args[1:3])


def steps(found):
    """Its operators, with "q" for each rounding."""
    names = (getattr(x.target, "__name__", "").partition(".")[0] for x in computing(found))
    return " ".join(name.replace("quantize", "q") for name in names if name != "dequantize")


def _residual(x, first, second):
    y = second(first(x))
    y += x
    return y.relu_()


def _normed(*arguments, **named):
    conv = nn.Conv2d(*arguments, bias=False, **named)
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels))


def _classifier(channels):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(channels, 10)


def resnet():
    first = nn.Sequential(*_normed(8, 8, 3, padding=1), nn.ReLU(inplace=True))
    block = Lambda(_residual, first, _normed(8, 8, 3, padding=1))
    stem = *_normed(3, 8, 3, 2, 1), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    return ready(nn.Sequential(*stem, block, *_classifier(8)))


def _gated(x, reduce, expand):
    return x * F.hardsigmoid(expand(F.silu(reduce(x.mean((2, 3), keepdim=True)))))


def mobilenet():
    wide = *_normed(8, 16, 1), nn.ReLU6(inplace=True), *_normed(16, 16, 3, padding=1, groups=16)
    gate = Lambda(_gated, nn.Conv2d(16, 4, 1), nn.Conv2d(4, 16, 1))
    block = Lambda(lambda x, f: x + f(x), nn.Sequential(*wide, nn.SiLU(), gate, _normed(16, 8, 1)))
    return ready(nn.Sequential(_normed(3, 8, 3, 2), nn.Hardswish(True), block, *_classifier(8)))
