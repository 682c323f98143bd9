"""A call like an earlier one skips most checks. It must still see all that can have changed."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import skimconv as sc
from support.algorithms import chosen, preferring
from support.compare import assert_exact
from support.tensors import DTYPES, channels_last, integers

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def warm():
    x, weight = integers(2, 3, 6, 6), integers(4, 3, 3, 3)
    for _ in range(2):
        assert_exact(sc.conv(x, weight, stride=(1, 1), padding=1), F.conv2d(x, weight, padding=1))
    return x, weight


@pytest.mark.parametrize("options", [{"stride": (1, 1.0)}, {"padding": True}, {"padding": 1.0}])
def test_options_that_only_compare_equal_are_refused(warm, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        sc.conv(*warm, **{"stride": (1, 1), "padding": 1} | options)


@pytest.mark.parametrize("size", [0, 16])
def test_a_shrunk_storage_is_refused(warm, size):
    warm[1].untyped_storage().resize_(size)
    with pytest.raises(ValueError, match="weight needs"):
        sc.conv(*warm, stride=(1, 1), padding=1)


def test_gradients_casts_and_negation_are_noticed(warm):
    (x, weight), options = warm, {"stride": (1, 1), "padding": 1}
    assert sc.conv(x.clone().requires_grad_(), weight, **options).requires_grad
    with torch.autocast("cpu"):
        assert sc.conv(x, weight, **options).dtype == torch.bfloat16
    assert_exact(sc.conv(torch._neg_view(x), weight, **options), -F.conv2d(x, weight, padding=1))


def test_the_backend_is_noticed(warm):
    with sc.backend("llvm"), chosen() as names:
        sc.conv(*warm, stride=(1, 1), padding=1)
    assert names == ["direct"]


def test_a_watcher_sees_the_operator(warm):
    with torch.profiler.profile() as profile:
        sc.conv(*warm, stride=(1, 1), padding=1)
    assert "skimconv::conv" in {event.name for event in profile.events()}


def test_values_must_match_their_own_positions():
    def pruned(count):
        return sc.PrunedWeight.from_dense((torch.arange(4096) < count).float().view(64, 64, 1))

    x, short = torch.ones(1, 64, 1), pruned(400)
    short.values.data = torch.ones(10)
    assert sc.conv(x, pruned(10)).sum() == 10
    with pytest.raises(ValueError, match="one value for each position"):
        sc.conv(x, short)


@pytest.mark.parametrize("name", ["everywhere", "torch"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("side", [5, 40])
def test_a_whole_result_is_cleared_of_nan_outside_its_mask(name, dtype, side):
    # PyTorch multiplies bfloat16 in pairs: an odd channel would meet the next pixel's NaN.
    x, weight = integers(2, 4, side, side, dtype=dtype), integers(6, 4, 1, 1, dtype=dtype)
    mask = torch.rand(2, side, side) < 0.7
    expected = F.conv2d(x.double(), weight.double()) * mask[:, None]
    x = channels_last(x.masked_fill(~mask[:, None], math.nan))
    with preferring(name), chosen() as names:
        assert_exact(sc.conv(x, weight, mask=mask), expected)
    assert names[0].startswith(name)


@pytest.mark.parametrize("bad", [math.nan, 1e8])
def test_a_nearly_full_mask_keeps_out_a_pixel_that_it_does_not_need(bad):
    model, x = nn.Conv2d(64, 64, 3, padding=1).eval(), channels_last(torch.randn(1, 64, 48, 48))
    mask = torch.ones(48, 48, dtype=torch.bool)
    mask[4:7, 4:7] = False
    expected = model(x).detach() * mask
    x[:, :, 5, 5] = bad
    with preferring("everywhere"):
        torch.testing.assert_close(sc.Masked(model)(x, mask=mask), expected, atol=1e-4, rtol=0)
