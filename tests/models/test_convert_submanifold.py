"""`convert` on a network for sparse input."""

import pytest
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import skimconv as sc
from sparse.checks import random_sparse


def build():
    return nn.Sequential(
        sc.nn.SubmanifoldConv3d(4, 8, 3, dilation=2),
        nn.ReLU(),
        sc.nn.SubmanifoldConv(8, 8, (2, 3, 1), groups=2, bias=False),
        sc.nn.SubmanifoldConv3d(8, 8, 3, groups=8),
    )


def pruned(amount=0.9):
    model = build()
    for index in 0, 2, 3:
        prune.l1_unstructured(model[index], "weight", amount)
    return model


@pytest.fixture
def x():
    return random_sparse((5, 6, 4), 4)


def test_pruned_layers_keep_their_sites_results_and_gradients(x):
    model = pruned()
    converted = sc.convert(model)
    assert type(converted[0]) is type(converted[2]) is sc.nn.PrunedSubmanifoldConv
    assert type(converted[3]) is sc.nn.SubmanifoldConv3d
    found, expected = converted(x), model(x)
    assert found.sites is x.sites
    assert_close(found.features, expected.features)
    for y in found, expected:
        y.features.square().sum().backward()
    kept = model[0].weight_orig.grad[model[0].weight_mask.bool()]
    assert_close(converted[0].weight_values.grad, kept)


def test_a_lightly_pruned_or_patched_layer_stays(monkeypatch):
    assert type(sc.convert(pruned(0.2))[0]) is sc.nn.SubmanifoldConv3d
    monkeypatch.setattr(sc.nn.SubmanifoldConv, "forward", lambda self, x: x)
    assert type(sc.convert(pruned())[0]) is sc.nn.SubmanifoldConv3d


def test_the_state_loads_converted_and_dense(x):
    converted, plain = sc.convert(pruned()), build()
    restored = sc.convert(build(), state_dict=converted.state_dict())
    plain.load_state_dict(sc.dense_state_dict(converted.state_dict()))
    assert type(restored[0]) is sc.nn.PrunedSubmanifoldConv
    for model in restored, plain:
        assert_close(model(x).features, converted(x).features)


def test_from_a_dense_layer_and_back(x):
    layer = pruned()[0]
    dense = sc.nn.PrunedSubmanifoldConv.from_dense(layer).to_dense()
    assert type(dense) is sc.nn.SubmanifoldConv
    assert_close(dense(x).features, layer(x).features)
    with pytest.raises(TypeError, match="must be a dense SubmanifoldConv"):
        sc.nn.PrunedSubmanifoldConv.from_dense(nn.Conv3d(1, 1, 1))
