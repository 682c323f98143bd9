"""Nothing that one call saw, and no stale memory, reaches a later result."""

import math
from unittest import mock

import pytest
import torch
from torch import nn

import skimconv as sc
from models.networks import assert_same, encoder, patches, ready
from skimconv.core.problem import Mode
from support.algorithms import preferring
from support.kernels import kernels_launched

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SPOILERS = [math.nan, math.inf, -1e4, 1e6, 1e30]


@pytest.fixture
def in_pytorch():
    """As "auto" chooses for some layers, and on some CPUs for whole dtypes."""
    with preferring("torch", "torch_around_outliers"):
        yield


@pytest.fixture
def squares_of_4(llvm):
    with preferring("winograd_4x4"):
        yield


def spreading(share, conv=torch.convolution):
    """PyTorch's convolution, where each output also gets a share of the largest input."""
    return lambda x, *others: conv(x, *others) + share * x.abs().max()


@pytest.mark.parametrize("value", SPOILERS)
@pytest.mark.parametrize("is_first", [True, False], ids=["first frame", "amid a change"])
def test_a_stream_forgets_a_bad_pixel(value, is_first, squares_of_4):
    model, clean = encoder(4), torch.rand(2, 3, 38, 41)
    video, bad = sc.Stream(model, 0), clean.clone()
    for place in (0, 0, 0, 0), (0, 1, 17, 22), (1, 2, 37, 40), (1, 0, 8, 11):
        bad[place] = value
    if not is_first:
        video(torch.cat([clean[..., :30] + 1, clean[..., 30:]], -1))
    with kernels_launched() as launched:
        video(bad)
    assert {"mark_full_squares", "winograd"} <= launched
    assert_same(video(clean), model(clean), 1e-5)


def test_a_replayed_frame_is_as_careful_as_the_first(squares_of_4):
    model, clean = encoder(4), torch.rand(1, 3, 40, 40)
    video, bad = sc.Stream(model, 0), clean.clone()
    bad[..., 20, 20] = math.nan
    for frame in clean + 1, clean + 2, bad:
        video(frame)
    assert_same(video(clean), model(clean), 1e-5)


@pytest.mark.parametrize("large", ["channel", "weight"])
def test_uneven_scales_do_not_hide_a_bad_pixel(large, squares_of_4):
    model, clean = ready(nn.Conv2d(16, 16, 3, padding=1)), torch.randn(1, 16, 40, 40)
    if large == "channel":
        clean[:, 0] *= 1e5
        model.weight[:, 0] /= 1e5
    else:
        model.weight[0, 0] *= 1e4
    video, clean = sc.Stream(model, 0), clean.contiguous(memory_format=torch.channels_last)
    bad = clean.clone()
    bad[0, 1, 20, 20] = 1e5
    video(bad)
    assert_same(video(clean)[:, 1:], model(clean)[:, 1:], 1e-5)


@pytest.mark.parametrize("value", SPOILERS)
def test_a_stream_forgets_what_pytorch_would_spread(value, in_pytorch):
    layers = [nn.Conv2d(8, 8, size, padding="same", groups=2) for size in (3, 1, 3)]
    model, clean = ready(nn.Sequential(*layers)), torch.rand(1, 8, 20, 20)
    video, bad = sc.Stream(model, 0), clean.clone()
    bad[0, 0, 9, 9] = value
    with (
        mock.patch.object(torch, "convolution", side_effect=spreading(1e-7)) as conv,
        mock.patch.object(torch.backends.mkldnn, "is_available", return_value=False),
    ):
        video(bad)
        assert_same(video(clean), model(clean))
    assert conv.call_count == 6


def test_a_stream_keeps_nan_where_the_model_has_it(in_pytorch):
    model, x = ready(nn.Conv2d(8, 8, 3, groups=2)), torch.rand(1, 8, 20, 20)
    x[0, 0, 9, 9] = math.nan
    with mock.patch.object(torch, "convolution", spreading(0)):
        y = sc.Stream(model)(x)
    assert y.isnan().sum() == 4 * 9
    assert_same(y.nan_to_num(), model(x.nan_to_num()).masked_fill(y.isnan(), 0))


@pytest.mark.parametrize("size", [1, 3])
def test_masked_shows_pytorch_no_stale_value(size, in_pytorch):
    model = ready(nn.Sequential(nn.Conv2d(3, 7, 1), nn.Conv2d(7, 12, size, padding="same")))
    part, x = sc.Masked(model.bfloat16()), torch.randn(1, 3, 20, 20).bfloat16()
    mask = patches(1, 20, 20)
    with mock.patch.object(torch, "convolution", side_effect=spreading(0)) as conv:
        part(x * math.nan)
        assert_same(part(x, mask=mask), model(x) * mask, 2e-2)
    assert conv.call_count == 4


@pytest.mark.parametrize(
    ("algorithm", "last"),
    [
        ("torch", lambda: nn.Conv2d(16, 16, 3, stride=2, padding=2, dilation=2)),
        ("torch", lambda: nn.Conv2d(16, 16, 1, stride=3)),
        ("winograd_4x4", lambda: nn.ConvTranspose2d(16, 16, 3, padding=8)),
    ],
    ids=["dilated", "one tap", "cropped"],
)
def test_masked_with_inputs_that_no_output_reads(algorithm, last):
    """They are not computed, even where the layer runs whole."""
    model = ready(nn.Sequential(nn.Conv2d(16, 16, 5, padding=2), last(), nn.Conv2d(16, 16, 3)))
    part, x = sc.Masked(model), torch.randn(1, 16, 35, 36)
    mask = torch.ones(model(x).shape[2:], dtype=torch.bool)
    mask[5, 5] = False
    with preferring(algorithm), mock.patch.object(torch, "convolution", spreading(0)):
        program = part._planned_once(part._request((x,), {}), Mode.MASKED)
        for buffer in program.buffers.values():
            buffer.fill_(math.nan)
        assert_same(part(x, mask=mask), model(x) * mask)
        assert part._latest_mode is Mode.MASKED
