"""A batch whose maps outgrow the cache runs in pieces, unless the model mixes its samples."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import skimconv as sc
from models.networks import Lambda, UNet, assert_same, ready
from skimconv.compiler import apart, pieces
from skimconv.core.problem import Mode
from skimconv.models.pacing import Pace
from support.tensors import channels_last

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.fixture
def in_pairs():
    with mock.patch.object(pieces, "_piece_size", return_value=2):
        yield


def piece_count(wrapper, x):
    return wrapper._planned_once(wrapper._request([x], {}), Mode.WHOLE).context.pieces


@pytest.mark.parametrize("wrap", [sc.optimize, sc.Masked, lambda model: sc.Stream(model, 0)])
@pytest.mark.parametrize(("batch", "team"), [(8, 2), (12, 3), (6, 2), (8, 1)])
def test_pieces_get_a_thread_each_if_that_comes_out_even(wrap, batch, team, in_pairs):
    model, x = ready(UNet()), torch.randn(2 * batch, 3, 16, 24)[::2]
    spied, before = (
        mock.patch.object(apart, "run_apart", wraps=apart.run_apart),
        torch.get_num_threads(),
    )
    torch.set_num_threads(team)
    try:
        with (
            spied as run,
            sc.backend("llvm"),
            mock.patch.object(Pace, "runs_whole", return_value=True),
        ):
            fast = wrap(model)
            for each in x, channels_last(x), x[:1].expand_as(x):
                assert_same(fast(each), model(each), 1e-4)
    finally:
        torch.set_num_threads(before)
    assert run.called == (team > 1 and batch % (2 * team) == 0)


@pytest.mark.parametrize("wrap", [sc.optimize, sc.Masked])
def test_pieces_give_the_batchs_result(wrap, in_pairs):
    model, x = ready(UNet()), torch.randn(6, 3, 16, 24)
    fast, out = wrap(model), torch.empty(6, 2, 16, 48)[..., ::2]
    assert_same(fast(x), model(x))
    assert piece_count(fast, x) == 3
    assert fast(channels_last(x)).is_contiguous(memory_format=torch.channels_last)
    assert fast(x, out=out) is out
    assert_same(out, model(x))


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda y: (y.mean((2, 3)).softmax(1), y.flatten(1)), 2),
        (lambda y: (F.group_norm(y, 2), y, y), 2),
        (lambda y: (y * torch.arange(4.0).view(4, 1, 1),), 2),
        (lambda y: (y * torch.arange(4.0).view(4, 1, 1, 1),), 1),
        (lambda y: (y * y.mean((1, 2, 3)),), 1),
        (lambda y: (y - y.mean(0),), 1),
        (lambda y: (y.softmax(0),), 1),
        (lambda y: (y.transpose(0, 1) * 2,), 1),
        (lambda y: (y.flip(0),), 1),
        (lambda y: (torch.cat([y[2:], y[:2]]),), 1),
        (lambda y: (torch.cat([y, torch.ones_like(y)], 1),), 1),
        (lambda y: (y + torch.rand_like(y) * 0,), 1),
    ],
)
def test_only_a_model_that_keeps_samples_apart_is_cut(function, count, in_pairs):
    model = ready(Lambda(lambda x, conv: function(conv(x)), nn.Conv2d(3, 4, 1)))
    fast, x = sc.optimize(model), torch.randn(4, 3, 4, 4)
    for found, expected in zip(fast(x), model(x), strict=True):
        assert_same(found, expected)
    assert piece_count(fast, x) == count


def test_a_profile_counts_all_pieces(in_pairs):
    fast, x = sc.optimize(ready(nn.Conv2d(3, 4, 1))), torch.randn(6, 3, 5, 5)
    (layer,) = sc.profile(fast, x, repeats=2).layers
    assert (layer.multiply_adds, piece_count(fast, x)) == (6 * 25 * 12, 3)


@pytest.mark.parametrize(("shape", "is_cut"), [((4, 1, 1024, 1024), True), ((4, 1, 32, 32), False)])
def test_only_large_maps_are_cut(shape, is_cut):
    fast = sc.optimize(ready(nn.Conv2d(1, 8, 1)))
    assert (piece_count(fast, torch.ones(shape)) > 1) == is_cut
