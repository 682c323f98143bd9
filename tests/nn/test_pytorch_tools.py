"""What `torch.nn.utils` and `torch.func` do to our layers, and the states that result."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.ao.pruning import FakeSparsity
from torch.func import functional_call
from torch.nn.utils import parametrizations, parametrize, prune

import skimconv as sc
from models.checks import Mask, assert_state, hooked, parametrized, removed, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")

TOOLS = {
    "spectral_norm": parametrizations.spectral_norm,
    "spectral_norm hook": nn.utils.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
    "weight_norm hook": nn.utils.weight_norm,
    "orthogonal": parametrizations.orthogonal,
    "prune": lambda layer: prune.ln_structured(layer, "weight", 0.5, 2, 1),
    "init": lambda layer: (nn.init.kaiming_normal_(layer.weight, mode="fan_out"), layer)[1],
    "fusion": lambda layer: nn.utils.fuse_conv_bn_eval(
        layer.eval(), nn.BatchNorm1d(6, eps=1).eval(), layer.transposed
    ),
}


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
@pytest.mark.parametrize("name", ["Conv2d", *(f"ConvTranspose{rank}d" for rank in (1, 2, 3))])
def test_a_tool_treats_our_layer_as_pytorchs(name, tool):
    x, found = torch.randn(1, 4, *[4] * int(name[-2])), []
    for module in sc.nn, nn:
        torch.manual_seed(1)
        layer = tool(getattr(module, name)(4, 6, 3))
        found.append((layer(x), dict(layer.state_dict())))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("norm", [parametrizations.spectral_norm, nn.utils.spectral_norm])
@pytest.mark.parametrize(("name", "rank"), [("4d", 4), ("", 2), ("", 5)])
def test_spectral_norm_in_any_rank(name, rank, norm):
    layer = getattr(sc.nn, f"ConvTranspose{name}")(4, 3, 2, ndim=rank)
    norm(layer, n_power_iterations=300)(torch.ones(4, *[1] * rank))
    outputs_first = layer.weight.transpose(0, 1).flatten(1)
    assert torch.linalg.matrix_norm(outputs_first, 2).item() == pytest.approx(1, abs=1e-3)


def test_a_transposed_layer_claims_no_other_rank():
    assert not isinstance(sc.nn.ConvTranspose2d(1, 1, 1), nn.ConvTranspose1d)
    assert isinstance(sc.nn.PrunedConvTranspose(1, 1, (1,)), sc.nn.ConvTranspose)


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "PrunedConv", "PrunedConvTranspose"])
def test_skip_init_and_then_loading(kind):
    layer = nn.utils.skip_init(getattr(sc.nn, kind), 4, 4, (3,))
    source, x = (nn.ConvTranspose1d if layer.transposed else nn.Conv1d)(4, 4, 3), torch.randn(4, 5)
    layer.load_state_dict(removed(source).state_dict())
    torch.testing.assert_close(layer(x), source(x))


def network():
    return nn.Sequential(nn.Conv2d(4, 6, 3), nn.ConvTranspose2d(6, 4, 2), nn.Linear(5, 9)).eval()


def converted_network(amount=0.8):
    return sc.convert(nn.Sequential(*(removed(layer, amount) for layer in network())).eval())


def masked(layer, name, kind=Mask):
    mask = torch.rand(getattr(layer, name).shape) < 0.5
    return parametrize.register_parametrization(layer, name, kind(mask))


def pruned_twice(layer, name):
    prune.l1_unstructured(prune.l1_unstructured(layer, name, 0.3), name, 0.3)


COMPUTED = {
    "prune": pruned_twice,
    "mask": masked,
    "no state": lambda layer, name: parametrize.register_parametrization(layer, name, nn.Tanh()),
    "weight_norm": lambda layer, name: parametrizations.weight_norm(layer, name, None),
    "spectral_norm": lambda layer, name: parametrizations.spectral_norm(layer, name, dim=0),
}
each_computed = pytest.mark.parametrize("compute", COMPUTED.values(), ids=COMPUTED)


def with_computed(model, compute, name="weight_values"):
    for layer in model:
        compute(layer, name)
    return model


@pytest.fixture
def x():
    return torch.randn(2, 4, 6, 6)


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    assert b"skimconv." not in file.getvalue()
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "compute",
    [*COMPUTED.values(), lambda layer, name: nn.utils.weight_norm(layer, name, None)],
    ids=[*COMPUTED, "weight_norm hook"],
)
def test_computed_values_load_their_own_state_and_another_pattern(compute, assign, x):
    source, other = (with_computed(converted_network(each), compute) for each in (0.8, 0.9))
    state, expected = saved_and_loaded(source.state_dict()), source(x)
    for model in source, other:
        model.load_state_dict(state, assign=assign)
        assert_state(model, state)
        assert torch.equal(model(x), expected)


def test_a_layer_pruned_again_loads_into_a_fresh_model(x):
    source = with_computed(converted_network(), pruned_twice)
    fresh = sc.convert(network(), state_dict=snapshot(source))
    assert_state(fresh, source.state_dict())
    assert torch.equal(fresh[0].weight, source[0].weight)
    assert torch.equal(fresh(x), source(x))


def test_computed_values_that_cannot_load_leave_the_model_as_it_was():
    model, source = (with_computed(converted_network(), masked) for _ in range(2))
    before, state = snapshot(model), snapshot(source)
    with pytest.raises(ValueError, match=r'"0\.weight": weight_values is missing: a hook or a par'):
        sc.convert(network(), state_dict=state)
    mask = state.pop(key := "2.parametrizations.weight_values.0.mask")
    with pytest.raises(ValueError, match=r'"2\.weight": it has another pattern, and .*mask is mis'):
        model.load_state_dict(state, strict=False)
    with pytest.raises(ValueError, match=r'mask": it has shape \[8\], but this layer needs \[9\]'):
        model.load_state_dict(state | {key: mask[1:]})
    assert_state(model, before)


@each_computed
@pytest.mark.parametrize("name", ["weight_values", "bias", "weight"])
def test_the_dense_state_has_plain_keys_and_the_same_results(name, compute, x):
    if name == "weight":
        model = sc.convert(with_computed(network(), compute, name))
    else:
        model = with_computed(converted_network(), compute, name)
    plain = network()
    like = plain if name == "weight" else None
    plain.load_state_dict(sc.dense_state_dict(copy.deepcopy(model.state_dict()), like=like))
    torch.testing.assert_close(plain(x), model(x))


def test_the_dense_state_keeps_the_models_own_parametrizations_but_not_its_masks(x):
    def normed():
        model = network()
        nn.utils.parametrizations.weight_norm(model[0])
        return model

    model, plain = normed(), normed()
    saved = saved_and_loaded(sc.convert(model).state_dict())
    plain.load_state_dict(sc.dense_state_dict(saved))
    torch.testing.assert_close(plain(x), model(x))
    parametrized(model[1], 0.2)
    plain.load_state_dict(sc.dense_state_dict(sc.convert(model).state_dict()))
    torch.testing.assert_close(plain(x), model(x))


def test_the_dense_state_takes_its_values_from_the_state_and_the_rest_from_the_layer():
    layer = masked(converted_network()[0], "weight_values", FakeSparsity)
    state, expected = copy.deepcopy(layer.state_dict()), layer.weight
    layer.parametrizations.weight_values.original.data.zero_()
    assert torch.equal(sc.dense_state_dict(state)["weight"], expected)


def test_a_saved_state_does_not_tell_what_a_parametrization_does(x):
    model = network()
    parametrized(model[1], 0.2)
    state = saved_and_loaded(sc.convert(model).state_dict())
    with pytest.raises(ValueError, match=r'"1\.weight": it is parametrized'):
        sc.dense_state_dict(state)
    torch.testing.assert_close(sc.dense_state_dict(state, like=model), dict(model.state_dict()))
    model = with_computed(converted_network(), nn.utils.weight_norm)
    with pytest.raises(ValueError, match=r'"0\.weight": weight_values is missing: a hook'):
        sc.dense_state_dict(model.state_dict())
    with pytest.raises(TypeError, match="like is a dict"):
        sc.dense_state_dict(state, like={})


def test_an_unpickled_model_still_gives_its_dense_state():
    model = pickle.loads(pickle.dumps(sc.convert(network())))
    masked(model[0], "weight")
    assert torch.equal(sc.dense_state_dict(model.state_dict())["0.weight"], model[0].weight)


def test_to_dense_and_set_weight_with_values_pruned_again(x):
    layer = prune.l1_unstructured(converted_network()[0], "weight_values", 0.5)
    layer.weight_values_orig.data.mul_(2)
    torch.testing.assert_close(layer.to_dense()(x), layer(x))
    with pytest.raises(ValueError, match="weight_values is pruned or parametrized"):
        layer.set_weight(layer.pruned_weight)


def test_functional_call_takes_values_but_no_other_pattern(x):
    layer, other = (sc.convert(hooked(nn.Conv2d(4, 6, 3, bias=False))) for _ in range(2))
    state = layer.state_dict()
    found = functional_call(layer, state | {"weight_values": -state["weight_values"]}, x)
    torch.testing.assert_close(found, -layer(x))
    with pytest.raises(ValueError, match="another pattern"):
        functional_call(layer, other.state_dict(), x)
    assert_state(layer, state)


def test_fusion_is_refused_with_advice():
    with pytest.raises(ValueError, match=r"cannot be assigned: use set_weight\(\)"):
        TOOLS["fusion"](converted_network()[0])
