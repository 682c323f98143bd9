"""`convert` on pruned models, and saving what it returns."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import skimconv as sc
from models.checks import WAYS, assert_same_results, assert_state, hooked, removed, snapshot

each_way = pytest.mark.parametrize("way", WAYS)
LAYERS = {
    "1d": (lambda: nn.Conv1d(8, 6, 5, 2, 4, 2), (2, 8, 40), sc.nn.PrunedConv),
    "2d": (lambda: nn.Conv2d(8, 6, 3, padding="same", groups=2), (2, 8, 6, 7), sc.nn.PrunedConv),
    "3d": (lambda: nn.Conv3d(8, 6, 1, bias=False), (2, 8, 3, 4, 5), sc.nn.PrunedConv),
    "4d": (lambda: sc.nn.Conv4d(2, 6, 2), (2, 2, 3, 3, 3, 4), sc.nn.PrunedConv),
    "up": (lambda: nn.ConvTranspose2d(8, 6, 3, 2, 1, 1), (2, 8, 4, 5), sc.nn.PrunedConvTranspose),
    "linear": (lambda: nn.Linear(20, 7), (2, 3, 20), sc.nn.PrunedLinear),
}


def is_pruned(layer):
    return hasattr(layer, "pruned_weight")


def network():
    convolutions = nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 1)
    return nn.Sequential(*convolutions, nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 5))


def pruned_network(way=hooked):
    """Two layers gain, and one keeps its pruning hook."""
    model = network().eval()
    way(model[0]), hooked(model[2], 0.2), way(model[5])
    return model


@pytest.fixture
def x():
    return torch.randn(3, 4, 6, 6)


@each_way
@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients(name, way, backend):
    build, shape, kind = LAYERS[name]
    layer = way(build())
    before, converted = snapshot(layer), sc.convert(layer)
    assert type(converted) is kind
    assert_same_results(converted, layer, torch.randn(shape))
    (source,) = [p for key, p in layer.named_parameters() if key != "bias"]
    expected = source.grad[layer.weight != 0]
    torch.testing.assert_close(converted.weight_values.grad, expected, rtol=1e-4, atol=1e-4)
    assert_state(layer, before)


@each_way
@pytest.mark.parametrize(
    ("build", "least"),
    [
        (lambda: nn.Conv2d(7, 9, 3), 0.5),
        (lambda: nn.ConvTranspose1d(7, 9, 3), 0.5),
        (lambda: nn.Conv2d(7, 9, 1), 0.7),
        (lambda: nn.Linear(7, 9), 0.7),
    ],
)
def test_lightly_pruned_layers_stay_dense(build, least, way):
    assert is_pruned(sc.convert(way(build(), least)))
    for amount in 0.0, 0.2, least - 0.02:
        layer = way(build(), amount)
        assert_state(sc.convert(layer), layer.state_dict())


def test_the_weight_is_that_of_the_next_call_and_not_of_the_last(x):
    layer = hooked(nn.Conv2d(4, 8, 3))
    layer.weight_orig.data.mul_(2)
    assert_same_results(sc.convert(layer), layer, x)


def test_a_kept_weight_that_is_zero_still_trains(x):
    layer = hooked(nn.Conv2d(4, 8, 3))
    layer.weight_orig.data.zero_()
    converted = sc.convert(layer)
    converted(x).sum().backward()
    assert converted.weight_values.grad.count_nonzero() == layer.weight_mask.sum()


def test_a_layer_initialised_to_zero_stays_dense_unless_a_mask_says_so(x, backend):
    assert type(sc.convert(removed(nn.Conv2d(4, 8, 3), 1.0))) is nn.Conv2d
    layer = hooked(nn.Conv2d(4, 8, 3), 1.0)
    converted = sc.convert(layer)
    assert converted.pruned_weight.nnz == 0
    assert torch.equal(converted(x), layer(x))


def test_output_channels_without_weights(x, backend):
    layer = prune.ln_structured(nn.Conv2d(4, 8, 3), "weight", 0.75, n=1, dim=0)
    converted = sc.convert(layer)
    assert is_pruned(converted)
    assert_same_results(converted, layer, x)


@each_way
def test_fine_tuning_keeps_the_pattern(way, x):
    model = pruned_network(way)
    converted = sc.convert(model)
    before, optimizer = converted[0].weight, torch.optim.AdamW(converted.parameters())
    converted(x).square().sum().backward()
    optimizer.step()
    assert torch.equal(converted[0].weight != before, before != 0)


@each_way
def test_hooks_flags_and_references_stay(way, x):
    layer, calls = way(nn.Conv2d(4, 4, 3, padding=1).double()).eval().requires_grad_(False), []
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    layer.register_forward_hook(lambda module, _, y: y * module.weight.norm())
    layer.register_full_backward_hook(lambda module, *_: calls.append(module))
    layer.bias.requires_grad_()
    layer.tag = "stem"
    model = nn.Sequential(layer, layer)
    converted = sc.convert(model)
    ours = converted[0]
    assert ours is converted[1]
    assert (ours.tag, ours.training, ours.weight_values.dtype) == ("stem", False, torch.float64)
    assert [p.requires_grad for p in ours.parameters()] == [False, True]
    assert_same_results(converted, model, x.double())
    assert calls == [ours, ours, layer, layer]


@each_way
def test_a_pruned_bias_stays_pruned(way, x):
    layer = prune.l1_unstructured(way(nn.Conv2d(4, 8, 3)), "bias", 0.5)
    converted = sc.convert(layer)
    assert is_pruned(converted)
    assert_same_results(converted, layer, x)
    assert converted.bias_orig.grad.count_nonzero() == 4
    assert_same_results(sc.convert(nn.Conv2d(4, 8, 3), state_dict=converted.state_dict()), layer, x)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_layers_whose_dense_weight_matters_stay_dense(x):
    class Doubled(nn.Conv2d):
        def forward(self, x):
            return 2 * super().forward(x)

    first, tied, normed, old, spectral, watched, patched = (
        removed(nn.Conv2d(4, 4, 3, padding=1)) for _ in range(7)
    )
    tied.weight = first.weight
    watched.weight.register_hook(torch.tril)
    patched.forward = (lambda self, x: nn.Conv2d.forward(self, x) + 1).__get__(patched)
    model = nn.Sequential(first, tied, watched, patched, removed(Doubled(4, 4, 1)))
    model.extend([parametrizations.weight_norm(normed), nn.utils.weight_norm(old)])
    model.append(parametrizations.spectral_norm(spectral))
    converted = sc.convert(model)
    assert_state(converted, model.state_dict())
    assert converted[0].weight is converted[1].weight
    assert_same_results(converted, model, x)


def test_attention_in_training_and_on_its_fused_path():
    model = nn.Transformer(16, 2, 1, 1, 32, dropout=0, batch_first=True)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            removed(module)
    converted, x = sc.convert(model), torch.randn(2, 5, 16)
    swapped = [name for name, module in converted.named_modules() if is_pruned(module)]
    assert swapped == ["decoder.layers.0.linear1", "decoder.layers.0.linear2"]
    torch.testing.assert_close(converted(x, x), model(x, x))
    with torch.no_grad():
        torch.testing.assert_close(converted.eval()(x, x), model.eval()(x, x))


def test_a_parent_that_reads_the_weight_still_trains_it():
    class Reader(nn.Sequential):
        def forward(self, x):
            return x.to(self[0].weight.dtype) @ self[0].weight.T

    model = Reader(removed(nn.Linear(20, 7)))
    converted = sc.convert(model)
    assert_same_results(converted, model, torch.randn(3, 20))
    expected = model[0].weight.grad[model[0].weight != 0]
    torch.testing.assert_close(converted[0].weight_values.grad, expected)


@each_way
def test_copying_pickling_and_converting_again(way, x):
    model = pruned_network(way)
    converted = sc.convert(model)
    for each in copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)):
        assert_state(each, converted.state_dict())
        assert_same_results(each, model, x)
    assert_state(sc.convert(converted), converted.state_dict())


@each_way
@pytest.mark.parametrize(
    ("save", "load"),
    [
        (torch.save, lambda path: torch.load(path, weights_only=True)),
        (safetensors.torch.save_file, safetensors.torch.load_file),
    ],
    ids=["torch", "safetensors"],
)
def test_saving_and_loading_into_a_fresh_model(save, load, way, x, tmp_path):
    model = pruned_network(way)
    converted = sc.convert(model)
    save(converted.state_dict(), tmp_path / "model")
    state = load(tmp_path / "model")

    fresh = sc.convert(network().eval(), state_dict=state)
    other_pattern = sc.convert(pruned_network())
    other_pattern.load_state_dict(state)
    for each in fresh, other_pattern:
        assert_state(each, converted.state_dict())
        assert_same_results(each, model, x)
    assert [*dict(fresh.named_parameters())] == [*dict(converted.named_parameters())]

    dense = network().eval()
    dense.load_state_dict(sc.dense_state_dict(state))
    assert_same_results(dense, model, x)


def test_damage_to_the_last_layer_leaves_the_whole_model_as_it_was():
    converted, state = sc.convert(pruned_network()), sc.convert(pruned_network()).state_dict()
    before = snapshot(converted)
    state["5.weight_gaps"][0] += 1
    for load in (
        converted.load_state_dict,
        sc.dense_state_dict,
        lambda state: sc.convert(network(), state_dict=state),
    ):
        with pytest.raises(ValueError, match=r'"5\.weight".*damaged'):
            load(state)
    assert_state(converted, before)
