"""All three wrappers against eager PyTorch, on seeded random graphs and a U-Net."""

import pytest
import torch

import skimconv as sc
from models.networks import UNet, assert_same, patches, random_graph, ready
from support.algorithms import preferring

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(params=[*range(9), "unet"])
def model(request):
    return ready(UNet()) if request.param == "unet" else random_graph(request.param)


@pytest.fixture(
    autouse=True, params=[(), ("unfolded", "direct", "torch_on_chunks")], ids=["any", "rows"]
)
def _algorithms(request):
    """These layers are so small that few would skip anything unasked."""
    with preferring(*request.param):
        yield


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
