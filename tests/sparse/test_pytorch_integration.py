"""Sparse input in whole models, with the rest of PyTorch."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import skimconv as sc
from sparse import network
from sparse.checks import random_sparse, rows_at, with_grad
from support.process import needs_gloo, run_two_ranks
from support.tensors import integers


def result_and_gradients(run, model, x):
    y = run(x).features
    return y, torch.autograd.grad(y.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("name", ["SubmanifoldConv", "SubmanifoldConv3d"])
def test_a_submanifold_layer_has_pytorchs_parameters(name, backend):
    torch.manual_seed(1)
    layer = getattr(sc.nn, name)(4, 6, (3, 1, 5), dilation=2, groups=2)
    torch.manual_seed(1)
    twin, x = nn.Conv3d(4, 6, (3, 1, 5), 1, "same", 2, 2), random_sparse((6, 5, 9), 4)
    torch.testing.assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(layer(x).features, rows_at(twin(x.to_dense()), x))


def test_pruned_layers(backend):
    x, linear = random_sparse((7, 8), 4), nn.Linear(4, 2)
    down, up = sc.nn.Conv2d(4, 4, 3, 2), sc.nn.ConvTranspose2d(4, 4, 3, 2)
    for layer in down, up, linear:
        layer.weight.data *= torch.rand_like(layer.weight) < 0.6
    coarse = sc.nn.PrunedConv.from_dense(down)(x, sites=down(x))
    y = sc.nn.PrunedConvTranspose.from_dense(up)(coarse, sites=x)
    y = sc.nn.PrunedLinear.from_dense(linear)(y)
    torch.testing.assert_close(y.features, linear(up(down(x), sites=x)).features)


ALONG_DIM = {
    "softmax": torch.softmax,
    "log_softmax": lambda x, dim: torch.log_softmax(x, axis=dim),
    "F.softmax": F.softmax,
    "F.log_softmax": F.log_softmax,
    "Softmin": lambda x, dim: nn.Softmin(dim)(x),
    "normalize": lambda x, dim: F.normalize(x, 1, dim),
    "normalize over a tuple": lambda x, dim: F.normalize(x, dim=(dim,)),
    "glu": F.glu,
}


@pytest.mark.parametrize("function", ALONG_DIM.values(), ids=ALONG_DIM)
def test_dim_must_be_the_channels(function):
    x = random_sparse((4, 5), 4)
    for dim in 1, -1:
        torch.testing.assert_close(function(x, dim).features, rows_at(function(x.to_dense(), 1), x))
    for dim in 0, -2, 2:
        with pytest.raises(ValueError, match=rf"dim is \(?{dim}.*along the channels"):
            function(x, dim)


def test_output_size_of_a_transposed_layer():
    layer, x = sc.nn.ConvTranspose2d(2, 3, 3, 2, bias=False), random_sparse((4, 5), 2)
    y = layer(x, output_size=(10, 11))
    torch.testing.assert_close(y.to_dense(), layer(x.to_dense(), output_size=(10, 11)))


def test_backends_and_checkpointing_agree():
    model, x = network.seeded_network(norm=nn.BatchNorm1d), random_sparse((8, 8, 8), 2)
    model, x = model.double(), x.to(torch.float64)
    with sc.backend("torch"):
        expected = result_and_gradients(model, model, x)
    for run in model, lambda x: checkpoint(model, x, use_reentrant=False):
        torch.testing.assert_close(result_and_gradients(run, model, x), expected)


def test_compiling_breaks_the_graph_quietly(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "propagate", True)
    model, points = network.seeded_network(), torch.randn(200, 3)

    def run(points):
        return model(sc.voxelize(points * 2, 1, features=points[:, :2], bounds=(-4, 4))[0])

    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager")
    for some in points, points[:100]:
        found, expected = (result_and_gradients(each, model, some) for each in (compiled, run))
        torch.testing.assert_close(found, expected)
    assert not [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def test_sites_first_used_in_inference_mode_can_train(backend):
    model, weight = network.seeded_network(), sc.PrunedWeight.from_dense(integers(2, 2, 1, 1, 2))
    with torch.inference_mode():
        x = random_sparse((8, 8, 8), 2)
        expected = sc.conv(model(x), weight).to_dense()
    x = with_grad(x.with_features(x.features.clone()))
    y = sc.conv(model(x), weight).to_dense()
    y.sum().backward()
    torch.testing.assert_close(y, expected)
    assert x.features.grad.any()


def test_function_transforms():
    model, x = network.seeded_network().double(), random_sparse((6, 6, 6), 2, dtype=torch.float64)

    def loss(features):
        return sc.global_pool(model(x.with_features(features))).square().sum()

    gradient, direction = torch.func.grad(loss)(x.features), torch.randn_like(x.features)
    _, slope = torch.func.jvp(loss, (x.features,), (direction,))
    features = x.features.clone().requires_grad_()
    loss(features).backward()
    torch.testing.assert_close(
        (gradient, slope), (features.grad, (features.grad * direction).sum())
    )


@needs_gloo
def test_two_processes_one_without_sites_match_one_process(tmp_path):
    expected = network.train(network.seeded_network(), slice(None))
    assert all(gradient.any() for step in expected for gradient in step)
    for found in run_two_ranks(network.__file__, tmp_path):
        torch.testing.assert_close(found, [expected] * 3)
