"""A wrapper inside another model."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn

import skimconv as sc
from models.networks import assert_same, encoder, pruned, ready

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

each_wrapper = pytest.mark.parametrize("wrap", [sc.optimize, sc.Masked, sc.Stream])
X = torch.randn(1, 3, 10, 10, generator=torch.Generator().manual_seed(0))


def network():
    backbone = nn.Sequential(encoder(1), pruned(nn.Conv2d(16, 8, 3), 0.5), nn.BatchNorm2d(8))
    backbone.out_channels = [8]
    return ready(nn.Sequential(OrderedDict(backbone=backbone, head=nn.Conv2d(8, 2, 1))))


def with_wrapped_backbone(wrap):
    """A model that has been called, and the same without a wrapper."""
    plain, model = network(), network()
    model.load_state_dict(plain.state_dict())
    model.backbone = wrap(model.backbone)
    assert_same(model(X), plain(X))
    return model, plain


@each_wrapper
def test_it_stays_frozen_while_the_rest_trains(wrap):
    model, plain = with_wrapped_backbone(wrap)
    model.train().requires_grad_()(X).sum().backward()
    assert [name for name, each in model.named_parameters() if each.grad is not None] == [
        *("head.weight", "head.bias")
    ]
    assert not model.backbone.training
    assert_same(model(X), plain(X))


@each_wrapper
def test_it_follows_a_conversion(wrap):
    model, plain = with_wrapped_backbone(wrap)
    assert_same(model.double()(X.double()), plain.double()(X.double()), 1e-12)
    assert_same(model.half().float()(X), plain.half().float()(X), 1e-5)


def test_a_conversion_that_changes_nothing_keeps_the_held_frame():
    video = sc.Stream(model := encoder(1), 1)
    video(X)
    assert_same(video.to("cpu").float()(X + 0.5), model(X))


@each_wrapper
def test_its_state_dict_is_the_models(wrap):
    (model, plain), other = with_wrapped_backbone(wrap), network()
    state = model.state_dict()
    torch.testing.assert_close(state, plain.state_dict())
    state["backbone.2.weight"].zero_()
    assert_same(model(X[..., :7]), plain(X[..., :7]))
    model.load_state_dict(other.state_dict())
    assert_same(model(X), other(X))
    del state["backbone.2.weight"]
    with pytest.raises(RuntimeError, match=r"Missing key.*backbone\.2\.weight"):
        model.load_state_dict(state)


def test_a_checkpoint_without_any_of_its_keys_leaves_it_alone():
    model, plain = with_wrapped_backbone(sc.optimize)
    model.load_state_dict(plain.head.state_dict(prefix="head."))
    assert_same(model(X), plain(X))


def _doubled(module, inputs, result):
    return 2 * result


@each_wrapper
def test_copies_keep_its_hooks_and_share_nothing(wrap):
    model, plain = with_wrapped_backbone(wrap)
    for each in model, plain:
        each.backbone.register_forward_hook(_doubled)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.load_state_dict(network().state_dict())
    for each in copies:
        assert_same(each(X), plain(X))


def test_it_shows_the_models_data_but_not_its_layers():
    model, _ = with_wrapped_backbone(sc.optimize)
    model.backbone.out_channels.append(0)
    assert model.backbone.out_channels == [8]
    assert not hasattr(sc.optimize(network()), "head")


@each_wrapper
def test_a_model_with_an_optimized_part_is_captured_whole(wrap):
    model, plain = with_wrapped_backbone(sc.optimize)
    assert_same(wrap(model, strict=True)(X), plain(X))


def test_a_stream_inside_a_wrapped_model_still_holds_its_frame():
    model, plain = with_wrapped_backbone(lambda backbone: sc.Stream(backbone, 1))
    fast = sc.optimize(model)
    with pytest.warns(RuntimeWarning, match="it calls another wrapper, in backbone"):
        fast(X)
    assert_same(fast(X + 0.5), plain(X))


@each_wrapper
def test_a_checkpoint_may_be_assigned_to_a_model_without_memory(wrap):
    plain, source = network(), network()
    wrapped = wrap(network().to("meta"))
    plain.load_state_dict(source.state_dict())
    wrapped.load_state_dict(source.state_dict(), assign=True)
    source.head.weight.data.zero_()
    assert_same(wrapped(X), plain(X))


@each_wrapper
def test_a_setting_that_its_model_would_never_see_is_refused(wrap):
    wrapped = wrap(network().backbone)
    with pytest.raises(AttributeError, match="out_channels is an attribute of the Sequential"):
        wrapped.out_channels = [4]
    wrapped.strides = [2]
    assert (wrapped.out_channels, wrapped.strides) == ([8], [2])
