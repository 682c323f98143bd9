"""A model is recorded once if it cannot tell one size from another, and otherwise at each."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import skimconv as sc
from models.networks import Lambda, UNet, assert_same, pruned, ready
from skimconv.models import captures
from support.tensors import channels_last

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SHAPES = (1, 3, 8, 8), (2, 3, 12, 20), (1, 3, 4, 4)


def recordings(model, shapes=SHAPES, lay_out=torch.Tensor.contiguous):
    fast = sc.optimize(ready(model))
    with mock.patch.object(captures, "trace", wraps=captures.trace) as trace:
        for shape in shapes:
            x = lay_out(torch.randn(shape))
            assert_same(fast(x), model(x))
    return trace.call_count


def classifier():
    def forward(x, stem, conv, norm, linear):
        x = F.max_pool2d(stem(x), 3, 2, 1)
        y = norm(conv(x))
        y += x
        return linear(torch.flatten(F.adaptive_avg_pool2d(F.relu(y, inplace=True), (1, 1)), 1))

    convs = nn.Conv2d(3, 8, 3, padding=1), pruned(nn.Conv2d(8, 8, 1), 0.5)
    return Lambda(forward, *convs, nn.BatchNorm2d(8), nn.Linear(8, 5))


def with_channels_moved():
    def forward(x, conv, norm, linear, groups):
        y = linear(norm(conv(F.pad(x, (0, 1, 0, 1))).permute(0, 2, 3, 1))).transpose(1, 3)
        y = (1 - groups(y) / 2).clamp(0, 6) ** 2
        return y.sum((2, 3), keepdim=True).reshape(-1, 2, 4).log_softmax(1)

    return Lambda(forward, nn.Conv2d(3, 8, 2), nn.LayerNorm(8), nn.Linear(8, 8), nn.GroupNorm(2, 8))


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.mean(1, keepdim=True).transpose(0, 1),
        lambda y: y.reshape(1, 4, -1, 8),
        lambda y: torch.cat(
            [y.flatten(1).softmax(1).flatten(), y.reshape(1, -1).softmax(1).view(-1)]
        ),
    ],
)
def test_a_view_that_changes_nothing_at_the_first_size_is_kept_for_the_next(function):
    model = Lambda(lambda x, conv: function(conv(x)) * 2, nn.Conv2d(3, 4, 1))
    assert recordings(model) == 2


@pytest.mark.parametrize("make", [classifier, UNet, with_channels_moved])
def test_a_model_that_asks_for_no_size_is_recorded_once(make):
    assert recordings(make()) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y * y.shape[-1],
        lambda y: y * y.size(2),
        lambda y: y * len(y),
        lambda y: y * y.numel(),
        lambda y: y[..., :8],
        lambda y: y + torch.ones_like(y),
        lambda y: F.adaptive_avg_pool2d(y, (None, 2)),
        lambda y: F.interpolate(y, scale_factor=1.5, recompute_scale_factor=True),
        lambda y: F.interpolate(y, scale_factor=0.5, mode="area"),
        lambda y: y * torch.ops.aten.sym_size(y, 3),
        lambda y: (y.unsqueeze(1).relu_(), y)[1],
    ],
)
def test_one_that_may_is_recorded_at_each(function):
    model = Lambda(lambda x, conv: function(conv(x)), nn.Conv2d(3, 4, 1))
    assert recordings(model) == len(SHAPES)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("result", ["y / y.shape[2]", "y.shape[2]", "torch.ones(1) / y.shape[2]"])
def test_torchscript_may_read_sizes_unseen(result):
    script = torch.jit.CompilationUnit(f"def gain(y):\n    return {result}\n").gain
    model = Lambda(lambda x, conv: (y := conv(x)) * script(y), nn.Conv2d(3, 4, 1))
    assert recordings(model) == len(SHAPES)


def test_a_flattened_map_shares_its_memory_at_some_sizes_only():
    def forward(x, conv):
        y = conv(x)
        flat = y.flatten(1)
        y.relu_()
        return flat

    shapes = (2, 3, 4, 4), (2, 3, 2, 2)
    assert recordings(Lambda(forward, nn.Conv2d(3, 4, 2)), shapes, channels_last) == 2


def test_a_size_that_the_model_refuses_gets_its_own_error():
    fast = sc.optimize(ready(nn.Sequential(nn.Conv2d(3, 4, 5), nn.BatchNorm2d(4))))
    fast(torch.randn(1, 3, 8, 8))
    with pytest.raises(RuntimeError, match="Kernel size"):
        fast(torch.randn(1, 3, 4, 4))
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        fast(torch.randn(1, 2, 8, 8))


def test_channels_that_a_norm_refuses_get_its_own_error():
    fast = sc.optimize(ready(nn.BatchNorm2d(4)))
    fast(torch.randn(1, 4, 8, 8))
    with pytest.raises(RuntimeError, match="running_mean"):
        fast(torch.randn(1, 1, 8, 8))
