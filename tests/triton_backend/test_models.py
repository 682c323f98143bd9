"""`optimize`, `Masked` and `Stream` equal their model, and activations are fused."""

import math
import typing

import pytest
import torch
from torch import nn

import skimconv as sc
from models.networks import Lambda, assert_same, ready
from models.test_optimize import ACTIVATIONS
from skimconv.core.activation import Kind
from triton_backend.networks import check_wrapper, every_step, thinned
from triton_backend.watching import launches, names

pytestmark = [
    pytest.mark.usefixtures("triton", "fresh_memory_is_nan"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]

LAYERS = {
    "direct": lambda: nn.Conv1d(2, 2, 1),
    "pruned": lambda: thinned(nn.Conv1d(2, 2, 1)),
    "depthwise": lambda: nn.Conv1d(2, 2, 1, groups=2),
    "affine": lambda: nn.BatchNorm1d(2),
}


@pytest.mark.parametrize("kernel", LAYERS)
def test_every_activation_is_fused_with_a_residual(kernel):
    def forward(x, skip, layer):
        return [act(layer(x) if kernel == "depthwise" else skip + layer(x)) for act in ACTIVATIONS]

    model = ready(Lambda(forward, LAYERS[kernel]()))
    x, skip = (4 * torch.randn(1, 16, 2).movedim(-1, 1) for _ in range(2))
    (x if kernel == "depthwise" else skip)[0, 0, :4] = torch.tensor([math.nan, 200, -200, 0])
    with launches() as seen:
        found = sc.optimize(model)(x, skip)
    torch.testing.assert_close(found, model(x, skip), rtol=1e-5, atol=2e-5, equal_nan=True)
    assert names(seen) == {kernel}
    kinds = {launch.arguments["epilogue"].KIND.value for launch in seen}
    assert kinds == set(typing.get_args(Kind))


def test_tanh_keeps_its_precision_near_zero():
    model = ready(nn.Sequential(nn.Conv1d(2, 2, 1, bias=False), nn.Tanh()))
    model[0].weight.copy_(torch.eye(2)[..., None] + 1)
    x = torch.logspace(-8, 1, 64).expand(1, 2, 64)
    torch.testing.assert_close(sc.optimize(model)(x), model(x), rtol=1e-5, atol=0)


@pytest.mark.parametrize("wrapper", [sc.optimize, sc.Masked, sc.Stream])
def test_a_model_with_every_kind_of_step(wrapper):
    with launches() as seen:
        check_wrapper(every_step(), wrapper)
    assert names(seen) >= {"direct", "depthwise", "pruned", "affine", "max_pool"}


def test_masked_keeps_out_under_empty_thin_and_full_masks():
    model = ready(nn.Sequential(nn.Conv1d(2, 3, 3), nn.ReLU(), nn.ConvTranspose1d(3, 2, 2, 2)))
    part, x = sc.Masked(model), torch.randn(2, 2, 12)
    part(x * math.nan)
    for share in 0, 0.2, 1:
        mask, out = torch.rand(2, 1, 20) < share, torch.randn(2, 3, 40)[:, 1:, ::2]
        expected = torch.where(mask, model(x), out)
        assert_same(part(x, mask=mask, out=out), expected)


def test_a_mask_grows_exactly_through_a_window_too_large_for_one_launch():
    model = ready(nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(), nn.Conv2d(2, 2, (9, 8), padding=4)))
    x, mask = torch.randn(1, 2, 10, 10), torch.zeros(10, 11)
    mask[0, 10] = 1
    with launches() as seen:
        assert_same(sc.Masked(model)(x, mask=mask), model(x) * mask)
    assert [each.name for each in seen].count("grow") == 2
    assert [int(each.arguments["counted"]) for each in seen if each.name == "direct"] == [5 * 4, 1]


def test_a_stream_holds_small_changes_and_forgets_nan():
    model = ready(nn.Sequential(nn.Conv1d(35, 2, 3), nn.Tanh(), nn.Conv1d(2, 2, 2)))
    video, x = sc.Stream(model, threshold=0.1), torch.randn(1, 35, 9)
    video(x)
    assert not video(x.index_fill(2, torch.tensor(4), math.nan)).isfinite().all()
    assert_same(video(x), model(x))
    moved = x + 0.05
    moved[0, 34, 8] += 1  # in the second tile of channels
    assert_same(video(moved), model(torch.cat([x[..., :8], moved[..., 8:]], 2)))


def test_a_rounding_that_the_model_spells_out_is_kept():
    model, x = ready(Lambda(lambda x: x.bfloat16().float().relu())), torch.randn(1, 2, 16)
    assert torch.equal(sc.optimize(model)(x), model(x))
