"""Pruned layers on maps that stay in strips."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import skimconv as sc
from models.networks import Lambda, assert_same, pruned, ready
from models.quantized import Layer, Snap, assert_within_a_step, calibrated
from models.test_integers import TARGETS, algorithms
from skimconv.backends.llvm import strips
from skimconv.jit.target import use_target
from support.algorithms import preferring
from support.tensors import channels_last

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error::RuntimeWarning")]

LAYERS = {
    "1 x 1": lambda: nn.Conv2d(64, 70, 1),
    "3 x 3": lambda: nn.Conv2d(19, 64, 3, padding=1),
    "strided": lambda: nn.Conv2d(24, 9, 3, 2, 1, bias=False),
    "thinning": lambda: nn.Conv2d(24, 16, 1, (2, 3)),
    "padded 1 x 1": lambda: nn.Conv2d(24, 16, 1, padding=1),
    "dilated": lambda: nn.Conv2d(16, 8, (2, 3), 1, (4, 0), (5, 2)),
    "groups": lambda: nn.Conv2d(24, 15, 3, padding=1, groups=3),
    "many blocks": lambda: nn.Conv2d(400, 12, 3, padding=1),
    "1-D": lambda: nn.Conv1d(16, 16, 5, padding=4),
    "3-D": lambda: nn.Conv3d(16, 16, 3, (1, 2, 1), 1),
}


@pytest.fixture(autouse=True)
def in_strips():
    with preferring("strips"):
        yield


def input_for(layer):
    return torch.randn(2, layer.in_channels, *(5, 13, 15)[-len(layer.kernel_size) :])


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_of_floats(name, dtype):
    if dtype == torch.bfloat16 and not TARGETS["AVX-512"].cpu.has("avx512bf16"):
        pytest.skip("this CPU has no dot product of bfloat16")
    layer = pruned(LAYERS[name](), 0.8)
    model, x = ready(nn.Sequential(layer, nn.Hardswish())).to(dtype), input_for(layer).to(dtype)
    fast, expected = sc.optimize(model), model.float()(x.float())
    for each in x, channels_last(x):
        assert_same(fast(each).float(), expected, 1e-5 if dtype == torch.float32 else 5e-3)
    assert "strips" in algorithms(fast, x)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_of_bytes(name):
    layer = pruned(LAYERS[name](), 0.8)
    x = input_for(layer)
    model = calibrated(nn.Sequential(Snap(), Layer(layer), last := Snap()), x)
    assert_within_a_step((fast := sc.optimize(model))(x), model(x), last)
    assert "strips" in algorithms(fast, x)


def unit(wrap=lambda layer: layer, snap=nn.Identity):
    def forward(x, first, down, middle, up, across, last):
        y = first(x)
        return last(F.relu(up(middle(down(y))) + across(y)))

    def layer(*sizes, after=nn.ReLU):
        return nn.Sequential(wrap(pruned(nn.Conv2d(*sizes), 0.7)), after(), snap())

    inner = layer(32, 16, 1), layer(16, 16, 3, 2, 1), layer(16, 64, 1, after=nn.Identity)
    return ready(Lambda(forward, snap(), *inner, layer(32, 64, 1, 2, after=nn.Identity), snap()))


@pytest.mark.parametrize("tile", strips._TILES)
def test_a_residual_unit_is_copied_only_at_its_ends(tile):
    model, x = unit(), torch.randn(3, 32, 17, 23)
    with mock.patch.object(strips, "_TILES", [tile]):
        assert_same((fast := sc.optimize(model))(x), model(x))
        assert algorithms(fast, x) == ["restripe", *["strips"] * 4, "restripe"]


@pytest.mark.parametrize("name", TARGETS)
def test_every_target(name):
    x = torch.randn(1, 32, 17, 23)
    plain, quantized = unit(), calibrated(unit(Layer, Snap), x)
    with use_target(TARGETS[name]):
        assert_same(sc.optimize(plain)(x), plain(x))
        assert_same((fast := sc.optimize(quantized))(x), quantized(x), 0.02)
        assert algorithms(fast, x).count("strips") == 4


def test_bytes_are_those_of_the_dense_kernel():
    x = torch.randn(2, 32, 17, 23)
    model = calibrated(unit(Layer, Snap), x)
    assert torch.equal(sc.optimize(model)(x), sc.Stream(model, 0)(x))


def test_a_constant_residual_is_copied_into_strips():
    layer, added = pruned(LAYERS["3 x 3"](), 0.8), torch.randn(2, 64, 13, 15)
    inner, x = nn.Sequential(Snap(), Layer(layer), Snap()), input_for(layer)
    model = calibrated(Lambda(lambda x, inner: inner(x) + added, inner), x)
    fast, before = sc.optimize(model), added.clone()
    for _ in range(2):
        assert_within_a_step(fast(x), model(x), inner[2])
    assert torch.equal(added, before)


def test_windows_that_all_lie_in_the_padding():
    model, x = ready(pruned(nn.Conv2d(32, 32, (1, 3), (2, 1), 1))), torch.randn(1, 32, 1, 9)
    assert_same(sc.optimize(model)(x), model(x))


def test_a_float_result_of_bytes():
    layer = pruned(LAYERS["3 x 3"](), 0.8)
    model = calibrated(nn.Sequential(Snap(), Layer(layer), nn.SiLU()), x := input_for(layer))
    assert_same((fast := sc.optimize(model))(x), model(x))
    assert "strips" in algorithms(fast, x)


@pytest.mark.parametrize("threads", [1, 5, 64])
def test_any_number_of_threads_gives_the_same_result(threads):
    model, x = unit(), torch.randn(1, 32, 9, 9)
    expected, before = sc.optimize(model)(x), torch.get_num_threads()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, before)
        torch.set_num_threads(threads)
        assert_same(sc.optimize(model)(x), expected, 1e-6)


def test_a_nan_stays_in_its_windows():
    model, x = (
        ready(nn.Sequential(*(pruned(nn.Conv2d(16, 16, 3, 1, 1), 0.5) for _ in "ab"))),
        torch.randn(2, 16, 15, 15),
    )
    x[1, :, 14, 0] = torch.nan
    found, expected = sc.optimize(model)(x), model(x)
    assert torch.equal(found.isnan().any(1), expected.isnan().any(1))


def test_a_map_that_others_read_too():
    model = ready(
        Lambda(
            lambda x, a, b: (y := a(x), b(y) * y.mean(), y[:, 1:]),
            *(pruned(nn.Conv2d(16, 16, 1)) for _ in "ab"),
        )
    )
    x = torch.randn(2, 16, 6, 7)
    for found, expected in zip(sc.optimize(model)(x), model(x), strict=True):
        assert_same(found, expected)
