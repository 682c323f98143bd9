"""`convert` on depthwise layers, and what any copy must keep."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import skimconv as sc
from models.checks import assert_same_results, assert_state, hooked, snapshot
from support.watch import aten_calls

LAYERS = {
    "1d": lambda: nn.Conv1d(8, 8, 3, padding=2, dilation=2, groups=8),
    "2d": lambda: nn.Conv2d(8, 8, 3, 2, 1, groups=8, bias=False),
    "3d": lambda: nn.Conv3d(8, 8, 3, padding=1, groups=8),
    "multiplier": lambda: nn.Conv2d(8, 16, 3, padding=1, groups=8),
    "same": lambda: nn.Conv2d(8, 8, (2, 3), padding="same", groups=8, padding_mode="reflect"),
    "circular": lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8, padding_mode="circular"),
    "transposed 1d": lambda: nn.ConvTranspose1d(8, 8, 3, 2, 1, 1, groups=8),
    "transposed 2d": lambda: nn.ConvTranspose2d(8, 8, 3, 2, 1, (0, 1), groups=8),
    "transposed 3d": lambda: nn.ConvTranspose3d(8, 8, 3, 2, 1, 1, groups=8),
}


def depthwise():
    return nn.Conv2d(8, 8, 3, padding=1, groups=8)


@pytest.fixture
def x():
    return torch.randn(2, 8, 6, 7)


def assert_same_training(converted, model, x):
    assert_same_results(converted, model, x)
    gradients = [{name: p.grad for name, p in m.named_parameters()} for m in (converted, model)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def assert_runs_on_our_kernels(model, x):
    with sc.backend("llvm"), aten_calls("conv") as names:
        model(x.clone().requires_grad_()).sum().backward()
    assert not names


@pytest.mark.parametrize("name", LAYERS)
def test_layers_keep_their_class_state_and_results(name, backend):
    layer = LAYERS[name]()
    converted, x = sc.convert(layer), torch.randn(2, 8, *[6] * len(layer.stride))
    assert isinstance(converted, type(layer))
    assert list(converted.state_dict()) == list(layer.state_dict())
    assert_state(converted, layer.state_dict())
    assert_same_training(converted, layer, x)
    assert_runs_on_our_kernels(converted, x)
    torch.testing.assert_close(converted(input=x[0]), layer(x[0]))


def test_output_size(x):
    layer = LAYERS["transposed 2d"]()
    torch.testing.assert_close(sc.convert(layer)(x, [12, 13]), layer(x, [12, 13]))


def test_other_layers_stay():
    model = nn.Sequential(
        nn.Conv2d(8, 8, 3),
        nn.Conv2d(8, 8, 3, groups=4),
        nn.Conv2d(1, 8, 3),
        nn.Conv2d(8, 8, 3, groups=8, dtype=torch.complex64),
        nn.LazyConv2d(8, 3, groups=8),
        sc.nn.Conv2d(8, 8, 3, groups=8),
    )
    assert [*map(type, sc.convert(model))] == [*map(type, model)]


def test_training_the_copy_leaves_the_original_alone(x):
    model = nn.Sequential(depthwise(), nn.BatchNorm2d(8), hooked(nn.Conv2d(8, 8, 3)))
    before, text, random_state = snapshot(model), repr(model), torch.get_rng_state()
    converted = sc.convert(model)
    converted(x).square().sum().backward()
    torch.optim.SGD(converted.parameters(), lr=0.1).step()
    assert not torch.equal(converted[0].weight, model[0].weight)
    assert_state(model, before)
    assert repr(model) == text
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_subclass_and_a_patched_layer_keep_their_forward(x):
    class Causal(nn.Conv2d):
        def forward(self, x):
            return super().forward(nn.functional.pad(x, (2, 0, 2, 0))) * 2

    patched = depthwise()
    patched.forward = (lambda self, x: nn.Conv2d.forward(self, x) + 1).__get__(patched)
    model = nn.Sequential(Causal(8, 8, 3, groups=8), patched)
    converted = sc.convert(model)
    assert isinstance(converted[0], Causal)
    assert_same_training(converted, model, x)


def test_hooks_of_every_kind_fire_on_the_copy(x):
    layer, calls = depthwise(), []
    kinds = [
        "state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post",
        "forward_pre", "forward", "full_backward_pre", "full_backward",
    ]  # fmt: skip
    for kind in kinds:
        register = getattr(layer, f"register_{kind}_hook")
        register(lambda module, *_, kind=kind: calls.append((kind, module)))
    converted = sc.convert(layer)
    assert not calls
    converted.load_state_dict(converted.state_dict())
    converted(x.requires_grad_()).sum().backward()
    assert calls == [(kind, converted) for kind in kinds]


def test_hooks_that_change_values(x):
    layer, accumulated = depthwise(), []
    layer.register_forward_pre_hook(lambda _, a, k: ((a[0] + 1,), k), with_kwargs=True)
    layer.register_forward_hook(lambda module, _, y: y * module.bias[0])
    layer.weight.register_hook(lambda grad: grad * 3)
    layer.bias.register_post_accumulate_grad_hook(lambda p: accumulated.append(id(p)))
    layer.bias.no_weight_decay = True
    converted = sc.convert(layer)
    assert_same_training(converted, layer, x)
    assert accumulated == [id(converted.bias), id(layer.bias)]
    assert converted.bias.no_weight_decay


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        hooked,
    ],
)
def test_computed_weights(wrap, x):
    layer = wrap(depthwise())
    layer(x)
    converted = sc.convert(layer)
    assert_state(converted, layer.state_dict())
    assert_same_training(converted, layer, x)
    assert_runs_on_our_kernels(converted, x)


@pytest.mark.parametrize("groups", [1, 8])
def test_parametrizations_of_the_copy_are_its_own(groups, x):
    layer = parametrizations.weight_norm(nn.Conv2d(8, 8, 3, groups=groups))
    expected, converted = layer(x), sc.convert(layer)
    converted.parametrizations.weight.original0.data.zero_()
    with parametrize.cached():
        assert layer.weight.any()
        assert not converted.weight.any()
    parametrize.remove_parametrizations(converted, "weight")
    assert torch.equal(layer(x), expected)


def test_shared_modules_weights_and_memory_stay_shared(x):
    first, tied, aliased = depthwise(), depthwise(), depthwise()
    tied.weight, aliased.weight.data = first.weight, first.weight.data
    model = nn.Sequential(first, tied, aliased, first)
    model.in_a_plain_list = [first]
    converted = sc.convert(model)
    assert converted[0] is converted[3] is converted.in_a_plain_list[0]
    assert converted[0].weight is converted[1].weight
    assert converted[0].weight.data_ptr() == converted[2].weight.data_ptr()
    assert converted[0].weight.data_ptr() != first.weight.data_ptr()
    assert_same_training(converted, model, x)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flags_dtypes_devices_and_strides(device):
    model = nn.Sequential(depthwise().eval(), depthwise().double(), nn.Conv2d(8, 8, 3).half())
    model.to(device, memory_format=torch.channels_last)[0].weight.requires_grad_(False)

    def facts(model):
        tensors = [(p.requires_grad, p.dtype, p.device, p.stride()) for p in model.parameters()]
        return tensors, [module.training for module in model.modules()]

    assert facts(sc.convert(model)) == facts(model)


def test_a_copy_made_in_inference_mode_trains(x):
    model = nn.Sequential(depthwise(), hooked(nn.Conv2d(8, 8, 3)))
    with torch.inference_mode():
        converted = sc.convert(model)
    assert_same_results(converted, model, x)


def test_copying_pickling_compiling_and_converting_again(x):
    model = nn.Sequential(depthwise(), LAYERS["transposed 2d"]())
    converted = sc.convert(model)
    compiled = torch.compile(converted, fullgraph=True, backend="aot_eager")
    pickled = pickle.loads(pickle.dumps(converted))
    for each in copy.deepcopy(converted), pickled, sc.convert(converted), compiled:
        assert_same_results(each, model, x)
        assert_runs_on_our_kernels(each, x)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"model is a dict, but must be a torch\.nn\.Module"):
        sc.convert({})
    with pytest.raises(TypeError, match="state_dict is a str, but must map names to tensors"):
        sc.convert(depthwise(), state_dict="model.pt")
