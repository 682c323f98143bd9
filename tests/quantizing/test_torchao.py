"""Models that their users have quantized with torchao."""

import copy
import functools

import pytest
import torch
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantizer
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import skimconv as sc
from models.networks import Lambda
from quantizing.checks import (
    WRAPPERS,
    assert_in_qdq_form,
    assert_near,
    computing,
    layers_of,
    resnet,
    traced,
)
from skimconv.compiler.capture.tracing import layer_name

X = torch.linspace(-2, 2, 2 * 3 * 16 * 16).sin().mul(99).sin().view(2, 3, 16, 16)
theirs = torch.ops.quantized_decomposed


class Signed(quantizer.Quantizer):
    """As XNNPACK's: int8 on both sides of each layer, and one scale for a whole weight."""

    def annotate(self, model):
        affine, symmetric = torch.per_tensor_affine, torch.per_tensor_symmetric
        values = quantizer.QuantizationSpec(torch.int8, pt2e.MinMaxObserver, -128, 127, affine)
        weights = quantizer.QuantizationSpec(torch.int8, pt2e.MinMaxObserver, -127, 127, symmetric)
        for node in model.graph.nodes:
            if node.target in (torch.ops.aten.conv2d.default, torch.ops.aten.linear.default):
                specs = {node.args[0]: values, node.args[1]: weights}
                annotation = quantizer.QuantizationAnnotation(specs, values, _annotated=True)
                node.meta["quantization_annotation"] = annotation

    def validate(self, model):
        pass


def for_x86(**options):
    config = x86.get_default_x86_inductor_quantization_config(**options)
    return x86.X86InductorQuantizer().set_global(config)


def is_strict(make):
    """On PyTorch 2.8 the quantizer for x86 needs a strict export, which garbles the names."""
    return make is for_x86 and torch.__version__ < "2.9"


def exported(model, x, make):
    return torch.export.export(model, (x,), strict=is_strict(make)).module()


@functools.cache
def converted(make, folds=True):
    torch.manual_seed(0)
    observed = prepare_pt2e(exported(resnet(), X, make), make())
    observed(X)
    return convert_pt2e(observed, fold_quantize=folds)


@pytest.mark.parametrize(("make", "folds"), [(for_x86, True), (for_x86, False), (Signed, True)])
def test_its_operators_become_ours(make, folds):
    model = converted(make, folds)
    found = traced(model, X)
    assert "quantized_decomposed" not in str(found.graph)
    assert torch.equal(found.run([X])[0], model(X))
    assert_in_qdq_form(found, layers=4)
    names = [*map(layer_name, layers_of(found))]
    assert names == ["0", "4.layers.0.0", "4.layers.1.0", "8"] or is_strict(make)
    assert all(map(layer_name, computing(found)[2:]))
    for wrapper in WRAPPERS:
        assert_near(wrapper(model, strict=True)(X), model(X))
    assert {*names} <= {each.name for each in sc.profile(model, X, repeats=1).layers}


def test_it_is_taken_though_it_reports_training():
    model = copy.deepcopy(converted(for_x86))
    outer = nn.Sequential(model)
    outer.training = False
    assert model.training
    for each in model, outer:
        assert_near(sc.optimize(each, strict=True)(X), model(X))


def test_scales_that_follow_the_data():
    model, x = nn.Linear(16, 8).eval(), X[0, 0]
    observed = prepare_pt2e(exported(model, x, for_x86), for_x86(is_dynamic=True))
    observed(x)
    fast = sc.optimize(model := convert_pt2e(observed), strict=True)
    for each in x, 3 * x + 1:
        assert_near(fast(each), model(each))


def test_all_sizes_share_the_scales():
    def rounded(x):
        settings = 0.1, 7, 0, 255, torch.uint8
        y = theirs.dequantize_per_tensor(theirs.quantize_per_tensor(x, *settings), *settings)
        return y.view(len(x), -1)

    fast = sc.optimize(Lambda(rounded).eval(), strict=True)
    graphs = [fast._request((X[:n],), {}).capture.graph for n in (1, 2)]
    first, second = ({id(each.result) for each in x.derivations} for x in graphs)
    assert first & second
    assert_near(fast(X), rounded(X))


def test_what_our_operators_cannot_say_stays_theirs():
    def halved(x):
        settings = 0.1, 0, -128, 127, torch.int8
        integers = theirs.quantize_per_tensor(x, *settings)
        return theirs.dequantize_per_tensor(integers, *settings, out_dtype=torch.bfloat16)

    assert torch.equal(sc.optimize(Lambda(halved).eval(), strict=True)(X), halved(X))
