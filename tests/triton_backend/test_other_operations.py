"""What has no Triton kernel runs in PyTorch: rightly, without waiting, and named in the profile."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import skimconv as sc
from models.networks import Lambda, assert_same, ready
from triton_backend.graphs import cpu_with_graphs
from triton_backend.watching import never_waiting

pytestmark = [
    pytest.mark.usefixtures("triton"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]

OPERATIONS = {
    "interpolation": lambda y: F.interpolate(y, scale_factor=2, mode="bilinear")[..., ::2, ::2],
    "concatenation": lambda y: torch.cat([y[:, 2:], y[:, :2]], 1),
    "gate": lambda y: y * y.mean((2, 3), keepdim=True).exp(),
    "group norm": lambda y: F.group_norm(y, 2),
    "layer norm": lambda y: F.layer_norm(y.movedim(1, -1), [4]).movedim(-1, 1),
    "pixel shuffle": lambda y: F.pixel_unshuffle(F.pixel_shuffle(y, 2).mT, 2),
    "padding": lambda y: F.pad(y, [1, 0, 0, 0], "replicate")[..., :3],
    "attention": lambda y: F.scaled_dot_product_attention(y, y, y).flip(1).chunk(1)[0] @ y,
}


def around(name):
    layers = nn.Conv2d(1, 4, 1), nn.Conv2d(4, 1, 1)
    return ready(Lambda(lambda x, a, b: b(OPERATIONS[name](a(x))), *layers))


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["Masked", "Stream"])
def test_it_is_recorded_under_regions(kind, name):
    model, x = around(name), torch.randn(1, 1, 3, 3)
    wrapped = sc.Masked(model) if kind == "Masked" else sc.Stream(model, 0, tolerance=1e-7)
    with cpu_with_graphs() as device:
        for row in 0, 1, 2, 0:
            mask = (torch.arange(3) == row)[:, None].expand(3, 3)
            x = x + mask
            y = wrapped(x, mask=mask) if kind == "Masked" else wrapped(x)
            assert_same(y, model(x) * (mask if kind == "Masked" else 1))
    assert device.replays == 2


def test_a_tolerance_never_waits():
    video, x = sc.Stream(around("group norm"), tolerance=0.1), torch.randn(1, 1, 3, 3)
    video(x), video(x + 1)
    with never_waiting():
        video(x)


@pytest.mark.parametrize("name", [each for each in OPERATIONS if each != "concatenation"])
def test_the_profile_says_what_pytorch_computed(name):
    layers = sc.profile(around(name), torch.randn(1, 1, 3, 3), repeats=1).layers
    assert {each.reason for each in layers if each.route == "torch"} <= {
        "no kernel of our own",
        "global or unknown operation",
    }
    assert "torch" in {each.algorithm for each in layers}
    assert all((each.route == "torch") == (each.algorithm == "torch") for each in layers)
