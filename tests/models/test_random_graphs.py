"""All three wrappers against eager PyTorch, on seeded random graphs and a U-Net."""

import itertools

import pytest
import torch

import skimconv as sc
from models.networks import UNet, assert_same, patches, random_graph, ready
from skimconv.ops import conv_routes

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(params=[*range(9), "unet"])
def model(request):
    return ready(UNet()) if request.param == "unet" else random_graph(request.param)


@pytest.fixture(autouse=True)
def _gathering(monkeypatch):
    """These layers are too small for "torch" to gather, so two in three are told to."""
    answers = itertools.cycle([True, True, False])
    monkeypatch.setattr(conv_routes, "repays", lambda *_: next(answers))


def test_optimize(model):
    fast, x = sc.optimize(model), torch.randn(2, 3, 36, 72)
    for backend in "auto", "llvm", "torch":
        with sc.backend(backend):
            assert_same(fast(x), model(x))


def test_masked_reads_nothing_that_it_did_not_compute(model):
    part, x = sc.Masked(model), torch.randn(2, 3, 36, 72)
    expected = model(x)
    for backend in "auto", "llvm", "torch":
        with sc.backend(backend):
            part(torch.full_like(x, torch.nan))  # leaves NaN in the buffers
            mask = patches(2, *expected.shape[2:])
            assert_same(part(x, mask=mask), expected * mask[:, None])


def test_stream_follows_every_change(model):
    video, x = sc.Stream(model, threshold=0), torch.randn(2, 3, 36, 72)
    for backend in "auto", "llvm", "torch":
        with sc.backend(backend):
            for _ in range(3):
                x = x + 3 * torch.randn_like(x) * patches(2, 36, 72)[:, None]
                assert_same(video(x), model(x))
