"""`sc.quantize`."""

import copy
import pickle
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import skimconv as sc
from models.networks import Lambda, UNet, pruned, ready
from quantizing.checks import (
    WRAPPERS,
    assert_in_qdq_form,
    assert_near,
    layers_of,
    mobilenet,
    resnet,
    steps,
    traced,
)
from skimconv.compiler.capture.tracing import layer_name
from skimconv.models.quantizing import exporting

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LOSS = 0.06  # of 8 bits, against the float model
X = torch.linspace(-2, 2, 3 * 16 * 16).sin().mul(99).sin().view(1, 3, 16, 16)
OTHER = torch.linspace(-3, 3, 3 * 3 * 24 * 20).sin().mul(99).sin().view(3, 3, 24, 20)


def between(function, *layers):
    return ready(nn.Sequential(nn.Conv2d(3, 4, 1), Lambda(function, *layers), nn.Conv2d(4, 4, 1)))


def weights_of(model):
    return [x for x in model.buffers() if x.dtype == torch.int8 and x.ndim > 1]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (
            resnet,
            (
                "q conv2d relu q max_pool2d q conv2d relu q conv2d add relu q adaptive_avg_pool2d "
                "q flatten q linear"
            ),
        ),
        (
            mobilenet,
            (
                "q conv2d hardswish q conv2d hardtanh q conv2d silu q mean q conv2d silu q conv2d "
                "hardsigmoid q mul q conv2d add q adaptive_avg_pool2d q flatten q linear"
            ),
        ),
        (
            lambda: ready(UNet()),
            (
                "q conv2d relu q max_pool2d q conv2d relu q max_pool2d q conv2d relu q "
                "conv_transpose2d q cat q conv2d relu q upsample_bilinear2d q cat q conv2d relu "
                "q conv2d"
            ),
        ),
    ],
)
def test_all_between_the_layers_is_quantized_for_every_size(make, expected):
    model = make()
    before = copy.deepcopy(model.state_dict())
    small = sc.quantize(model, [X, OTHER])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    found = traced(small, X)
    assert (steps(found), found.is_general) == (expected, True)
    names = [name for name, x in model.named_modules() if getattr(x, "weight", X[0, 0, 0]).ndim > 1]
    assert_in_qdq_form(found, len(names))
    assert {*map(layer_name, layers_of(found))} == {*names}
    assert all(x.ndim < 2 for x in small.state_dict().values() if x.is_floating_point())
    for x in X, OTHER:
        assert_near(small(x), model(x), LOSS)
    for wrapper in WRAPPERS:
        assert_near(wrapper(small, strict=True)(X), small(X))


def test_all_eight_bits_are_used():
    small = sc.quantize(nn.Conv2d(3, 4, 3).eval(), X)
    (weight,) = weights_of(small)
    assert weight.flatten(1).abs().amax(1).tolist() == [127] * 4
    (rounding,) = (x for x in small.graph.nodes if ".quantize_per_tensor" in str(x.target))
    assert rounding.args[3:] == (0, 255, torch.uint8)


def test_the_result_is_an_ordinary_module():
    small = sc.quantize(resnet(), iter([(X,)]))
    assert not small.training
    for each in copy.deepcopy(small).eval(), pickle.loads(pickle.dumps(small)):
        assert torch.equal(each(OTHER), small(OTHER))
        assert_in_qdq_form(traced(each, X), 4)
    fast = copy.deepcopy(sc.optimize(nn.Sequential(small).eval(), strict=True))
    assert_near(fast(OTHER), small(OTHER))
    with torch.inference_mode():
        assert_near(sc.quantize(model := resnet(), X.clone())(X), model(X), LOSS)


@pytest.mark.parametrize("prepare", [lambda model: model, sc.convert])
def test_pruned_weights_stay_zero(prepare):
    layers = [pruned(nn.Conv2d(3, 16, 3, padding=1, padding_mode="reflect")), nn.BatchNorm2d(16)]
    layers += [nn.Conv2d(16, 16, 3, groups=16), pruned(nn.ConvTranspose2d(16, 8, 2, 2))]
    layers += [nn.AdaptiveAvgPool2d(2), nn.Flatten(), pruned(nn.Linear(32, 16))]
    original = ready(nn.Sequential(*layers))
    kinds = [*map(type, (model := prepare(original)).modules())]
    small = sc.quantize(model, [X, OTHER])
    assert [*map(type, model.modules())] == kinds
    masks = [getattr(x, "weight_mask", torch.ones(())) for x in layers if "Conv" in str(x)]
    for weight, mask in zip(weights_of(small), [*masks, layers[-1].weight_mask], strict=True):
        assert not (weight * (mask == 0)).any()
    found = traced(small, X)
    assert_in_qdq_form(found, 4)
    assert found.is_general
    assert_near(small(OTHER), original(OTHER), LOSS)


@pytest.mark.parametrize(
    "make",
    [
        lambda: parametrizations.weight_norm(nn.Conv2d(4, 4, 3)),
        lambda: Lambda(lambda x, c: F.conv2d(x, c.weight - c.weight.mean()), nn.Conv2d(4, 4, 3)),
        lambda: nn.ConvTranspose2d(4, 4, 3, 2, groups=2),
        lambda: sc.nn.Conv2d(4, 4, 3, 2, "same"),
        lambda: sc.nn.Conv(4, 4, (2, 3), padding=((0, 1), 1)),
        lambda: sc.nn.ConvTranspose2d(4, 4, 3, 2, 1, 1),
        lambda: nn.Sequential(sc.nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, padding="same")),
        lambda: Lambda(lambda x, c: c(x[:, :, None])[:, :, 0], nn.Conv3d(4, 4, (1, 3, 3))),
        lambda: Lambda(lambda x, c: c(x.flatten(2))[..., None], nn.Conv1d(4, 4, 3)),
        lambda: Lambda(lambda x, f: f(x.movedim(1, -1)).movedim(-1, 1), nn.Linear(4, 4)),
    ],
)
def test_other_layers(make):
    model = between(lambda x, layer: layer(x), make())
    small = sc.quantize(model, [X, OTHER])
    assert_in_qdq_form(traced(small, X), 3)
    assert_near(small(OTHER), model(OTHER), LOSS)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, conv, a, b: a(conv(x)) + b(conv(x.flip(2))),
        lambda x, conv, a, _: a(conv(x)) + conv(x.flip(2)),
        lambda x, conv, a, _: a(y := conv(x)) + y,
        lambda x, conv, a, b: b(a(conv(x))),
        lambda x, conv, a, _: a(F.conv2d(x, conv.weight - conv.weight.mean())),
        lambda x, conv, a, _: a(F.conv_transpose2d(x, conv.bias.view(4, 1, 1, 1), groups=4)),
        lambda x, conv, *_: F.batch_norm(conv(x), None, None, training=True),
    ],
)
def test_a_batch_norm_that_cannot_be_folded_stays(function):
    model = between(function, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4))
    small = sc.quantize(model, X)
    assert "batch_norm" in small.code
    assert_near(small(X), model(X), LOSS)


def _written_through_a_view(x):
    x[:, :2] *= -3
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + F.interpolate(F.max_pool2d(x, 2), x.shape[2:]),
        lambda x: x * x.view(x.size(0), 4, -1).mean(2)[..., None, None],
        lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
        _written_through_a_view,
    ],
)
def test_a_model_that_asks_for_sizes_takes_others_too(function):
    model = between(function)
    small = copy.deepcopy(sc.quantize(model, [X, OTHER]))
    fast = sc.optimize(small, strict=True)
    for x in X, OTHER:
        assert_near(small(x), model(x), LOSS)
        assert_near(fast(x), small(x))


@pytest.mark.parametrize("is_other", [lambda x: len(x) > 1, lambda x: x.shape[2] > 16])
def test_a_branch_that_the_sample_does_not_take_is_refused(is_other):
    model = between(lambda x: -x if is_other(x) else x)
    with pytest.warns(RuntimeWarning, match="refuses some sizes"):
        small = sc.quantize(model, X)
    assert_near(small(X), model(X), LOSS)
    for each in small, pickle.loads(pickle.dumps(small)):
        assert torch.equal(each(X), small(X))
        with pytest.raises(AssertionError, match="Guard failed"):
            each(OTHER)


def test_an_export_that_differs_from_the_model_is_reported():
    model = between(lambda x: -x if torch.compiler.is_exporting() else x)
    with pytest.warns(RuntimeWarning) as caught:
        sc.quantize(model, X)
    assert any("another result" in str(each.message) for each in caught)


def test_an_axis_that_the_model_fixes_is_not_left_to_the_export():
    model = between(lambda x: x.view(x.size(0), 4, 256, 1))
    with mock.patch.object(exporting, "_symbolic", wraps=exporting._symbolic) as export:
        small = sc.quantize(model, X)
    assert export.call_args.args[2] == {(0, 0)}
    assert_near(small(x := X.repeat(3, 1, 1, 1)), model(x), LOSS)


def test_what_follows_the_last_layer_stays_in_floats():
    def decoded(x, y, gain, conv):
        z = conv(x - y)
        return {"boxes": torch.cat([z[:, :2] * gain, z[:, 2:].sigmoid()], 1)}

    model = Lambda(decoded, nn.Conv2d(3, 4, 1)).eval()
    small = sc.quantize(model, [(X, X.flip(3), 640)])
    assert steps(traced(small, X, X, 640)).count("q") == 1
    found, expected = (each(X, X.flip(3), 640)["boxes"][:, 2:] for each in (small, model))
    assert_near(found, expected)
    with pytest.raises(AssertionError, match="Guard failed"):
        small(X, X, 320)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, *_: x * x.sigmoid(), "sigmoid mul"),
        (lambda x, a, b: a(x) + b(x), "q conv2d q conv2d add"),
        (lambda x, *_: torch.stack([x, x.relu()])[1], "q relu q stack q select"),
        (lambda x, *_: x.softmax(1) + 1, "softmax add"),
    ],
)
def test_where_values_are_rounded(function, expected):
    small = sc.quantize(between(function, nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)), X)
    assert steps(traced(small, X)) == f"q conv2d {expected} q conv2d"


@pytest.mark.parametrize(
    ("model", "samples", "reason"),
    [
        (len, X, "must be a torch.nn.Module"),
        (sc.optimize(nn.ReLU().eval()), X, "wrap the result"),
        (nn.Conv2d(3, 1, 1), X, "training mode"),
        (nn.Conv2d(3, 1, 1).eval().double(), X, "weight is torch.float64"),
        (nn.Conv2d(3, 1, 1).eval(), 3, "must be iterable"),
        (nn.Conv2d(3, 1, 1).eval(), [], "samples is empty"),
        (nn.Conv2d(3, 1, 1).eval(), [X, [X, 1]], "sample 1 is a list"),
        (nn.Conv2d(3, 1, 1).eval(), [X, X / 0], "sample 1 .* finite"),
        (nn.ReLU().eval(), X, "no convolution"),
        (between(lambda x: x if x.sum() > 0 else -x), X, "torch.export fails"),
    ],
)
def test_bad_input(model, samples, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        sc.quantize(model, samples)


def test_with_a_torchao_for_another_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.quantization.pt2e.quantize_pt2e", None)
    with pytest.raises(ImportError, match=r"torchao does not work with PyTorch .* torchao==0\.13"):
        sc.quantize(resnet(), X)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(ImportError, match=r"skimconv\[quantize\]"):
        sc.quantize(resnet(), X)
