"""`Masked` and `Stream` on the "torch" backend, which serves devices without kernels of ours."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import skimconv as sc
from models.networks import Lambda, assert_same, encoder, patches, ready
from support.kernels import kernels_launched
from support.watch import aten_calls

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def _in_torch():
    with sc.backend("torch"), kernels_launched() as launched:
        yield
    assert not launched


@pytest.fixture
def wide():
    """Large enough for gathering to repay."""
    layers = nn.Conv2d(64, 64, 3, padding=1), nn.Softmax(1), nn.Conv2d(64, 64, 3, padding=1)
    return ready(nn.Sequential(*layers)), torch.randn(1, 64, 48, 64)


def counted(function, *inputs, **named):
    with FlopCounterMode(display=False) as counter:
        result = function(*inputs, **named)
    return result, counter.get_total_flops()


def test_masked_multiplies_little_under_a_thin_mask(wide):
    (model, x), mask = wide, patches(1, 48, 64)
    part, (expected, dense) = sc.Masked(model), counted(model, x)
    assert_same(part(x), expected)
    y, flops = counted(part, x, mask=mask)
    assert_same(y, expected * mask)
    assert 0 < flops < dense / 20
    assert counted(part, x, mask=mask & False)[1] == 0
    for share, route in (0.002, "gather"), (0.6, "torch"):
        first, _, last = sc.profile(part, x, mask=torch.rand(48, 64) < share, repeats=1).layers
        assert first.route == last.route == route


def test_a_stream_multiplies_only_what_changed(wide):
    model, x = wide
    video, moved = sc.Stream(model), x + patches(1, 48, 64)
    video(x)
    (y, flops), (expected, dense) = counted(video, moved), counted(model, moved)
    assert_same(y, expected)
    assert 0 < flops < dense / 10
    assert counted(video, moved)[1] == 0


def test_a_dense_convolution_meets_no_stale_nan():
    """Some of PyTorch's algorithms would spread it beyond its windows."""
    part, x = sc.Masked(encoder()), torch.randn(1, 3, 20, 20)
    part(x * torch.nan)
    with mock.patch.object(torch, "convolution", wraps=torch.convolution) as dense:
        part(x, mask=patches(1, 20, 20))
    assert [bool(call.args[0].isfinite().all()) for call in dense.call_args_list] == [True] * 3


def test_optimize_copies_only_its_result():
    fast, x = sc.optimize(encoder()), torch.randn(1, 3, 8, 8)
    fast(x)
    with aten_calls("index") as indexing, mock.patch.object(torch.Tensor, "copy_") as copy:
        fast(x)
    assert (copy.call_count, indexing) == (1, set())


def test_results_that_are_not_floats():
    def forward(x, net):
        y = net(x)
        return y.argmax(1, keepdim=True), y > 0

    model, x = ready(Lambda(forward, encoder(1))), torch.randn(1, 3, 20, 20)
    mask, video = patches(1, 20, 20), sc.Stream(model)
    expected = [each * mask for each in model(x)]
    torch.testing.assert_close(sc.Masked(model)(x, mask=(mask, mask)), expected)
    for frame in x, x + mask:
        torch.testing.assert_close(video(frame), model(frame))


def test_the_meta_device_has_nothing_to_count():
    model = ready(Lambda(lambda x, gain, net: net(x).softmax(1) * gain, encoder(2))).to("meta")
    x, gain, mask = (torch.empty(shape, device="meta") for shape in [(1, 3, 8, 8), (1,), (8, 8)])
    video = sc.Stream(model, layer_thresholds={"layers.0.2": 0.1})
    for y in sc.Masked(model)(x, gain, mask=mask), video(x, gain), video(x, gain):
        assert (y.device, y.shape) == (x.device, (1, 16, 8, 8))


def test_a_graph_on_several_devices_keeps_its_buffers_apart():
    def forward(x, here, there):
        y = there(here(x).to("meta"))
        return y, here(-x).softmax(1)

    model, x = ready(Lambda(forward, encoder(2), nn.Conv2d(16, 4, 3))), torch.randn(1, 3, 20, 20)
    model.layers[1].to("meta")
    mask = patches(1, 20, 20)
    with sc.backend("auto"):
        there, here = sc.Masked(model)(x, mask=(None, mask))
    assert there.is_meta
    assert_same(here, model(x)[1] * mask)
