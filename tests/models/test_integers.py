"""Quantized models run on bytes, and each layer is within a step of its float reference."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import skimconv as sc
from llvm.plans import runnable
from models.networks import Lambda, assert_same, pruned
from models.quantized import Layer, Snap, assert_within_a_step, calibrated
from skimconv.jit import target
from skimconv.jit.target import AVX2, AVX512, BASELINE, NEON, use_target
from support.algorithms import preferring
from support.tensors import channels_last

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error::RuntimeWarning")]

_HOST = target.host_cpu()
# The host's own instructions, at each width; and x86 without its dot product.
TARGETS = {each.machine.name: each.on_host() for each in (AVX2, AVX512, NEON)}
TARGETS |= {"SSE2": runnable(BASELINE)} if _HOST.is_x86 else {}
TARGETS |= {"plain AVX2": runnable(AVX2)} if _HOST.has("avx2") else {}
TARGETS |= {"plain AVX-512": runnable(AVX512)} if _HOST.has("avx512bw") else {}

LAYERS = {
    "1 x 1": lambda: nn.Conv2d(32, 70, 1),
    "3 x 3": lambda: nn.Conv2d(20, 24, 3, padding=1),
    "short word": lambda: nn.Conv2d(19, 5, 3, 2, 2, 2),
    "first": lambda: nn.Conv2d(3, 16, 7, 2, 3),
    "grey": lambda: nn.Conv2d(1, 8, 5, padding=2, bias=False),
    "groups": lambda: nn.Conv2d(18, 21, 3, padding=1, groups=3),
    "depthwise": lambda: nn.Conv2d(40, 40, 3, 2, 1, groups=40),
    "wide depthwise": lambda: nn.Conv2d(64, 64, 5, padding=2, groups=64),
    "reflecting": lambda: nn.Conv2d(16, 8, 3, padding=1, padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose2d(16, 12, 4, 2, 1),
    "with gaps": lambda: nn.ConvTranspose2d(16, 16, 2, 3),
    "1-D": lambda: nn.Conv1d(16, 16, 5, padding=4),
    "3-D": lambda: nn.Conv3d(4, 16, 3, padding=1),
}


def input_for(layer):
    return torch.randn(2, layer.in_channels, *(6, 9, 43)[-len(layer.kernel_size) :])


def algorithms(wrapper, *inputs, **named):
    return [each.algorithm for each in sc.profile(wrapper, *inputs, repeats=1, **named).layers]


def check(model, last, *inputs):
    fast = sc.optimize(calibrated(model, *inputs), strict=True)
    assert_within_a_step(fast(*inputs), model(*inputs), last)
    return algorithms(fast, *inputs)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("before", [nn.Identity, nn.ReLU], ids=["signed input", "after relu"])
def test_a_layer(name, before):
    layer = LAYERS[name]()
    model = nn.Sequential(before(), Snap(), Layer(layer), last := Snap())
    assert "dots" in check(model, last, input_for(layer))


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("kind", ["short word", "depthwise"])
def test_every_target(name, kind):
    model = nn.Sequential(Snap(), Layer(layer := LAYERS[kind]()), nn.ReLU6(), last := Snap())
    with use_target(TARGETS[name]):
        assert "dots" in check(model, last, input_for(layer))


@pytest.mark.parametrize("name", TARGETS)
def test_sums_never_saturate(name):
    """Float32 would round these sums, and x86's product of bytes would clip them."""
    layer = nn.Conv1d(4096, 2, 1, bias=False)
    layer.weight.data[:] = torch.tensor([1.0, -1.0]).repeat_interleave(2048).view(-1, 1)
    x = torch.ones(1, 4096, 3)
    x[0, -1, 1], x[0, 0, 2] = 254 / 255, 0
    fast = sc.optimize(calibrated(nn.Sequential(Snap(), Layer(layer)), x))
    with use_target(TARGETS[name]):
        assert_same(fast(x), torch.tensor([[[0, 1 / 255, -1]] * 2]), 1e-6)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, nn.LeakyReLU])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_a_norm_and_an_activation_join_the_layer(activation, dtype):
    norm = nn.BatchNorm2d(24)
    norm.weight.data.normal_(0, 5)
    layers = [Snap(dtype), Layer(layer := LAYERS["3 x 3"]()), norm, activation(), Snap(dtype)]
    assert check(nn.Sequential(*layers), layers[-1], input_for(layer)).count("dots") == 1


@pytest.mark.parametrize("between", [nn.Identity, Snap, lambda: nn.Sequential(nn.ReLU6(), Snap())])
@pytest.mark.parametrize("is_float", [False, True])
def test_a_residual_joins_the_layer(between, is_float):
    def forward(x, first, layer, between, last):
        y = first(x)
        return last(F.relu(between(layer(y)) + (x if is_float else y)))

    model = Lambda(forward, Snap(), Layer(nn.Conv2d(24, 24, 3, 1, 1)), between(), last := Snap())
    found = check(model, last, channels_last(torch.randn(2, 24, 7, 9)))
    assert found == ["elementwise", "dots", "elementwise"]


@pytest.mark.parametrize(
    "move",
    [
        lambda y: F.max_pool2d(y, 3, 2, 1),
        lambda y: F.interpolate(y, scale_factor=2),
        lambda y: torch.cat([y, y[:, 4:12]], 1)[:, :24],
        lambda y: F.pad(y, (1, 0, 2, 0)).transpose(2, 3),
        lambda y: F.channel_shuffle(y, 2),
    ],
)
@pytest.mark.parametrize("is_early", [False, True])
def test_bytes_are_moved_as_they_are(move, is_early):
    def forward(x, first, layer, last):
        return last(layer(move(first(x)) if is_early else first(move(x))))

    model = Lambda(forward, Snap(), Layer(nn.Conv2d(24, 8, 1)), last := Snap())
    assert "dots" in check(model, last, torch.randn(2, 24, 7, 9))


def test_bytes_come_in_and_go_out():
    def forward(x, first, layer, last):
        return last.integers(layer(first(x.float())))

    def from_bytes(x, first, layer, last):
        y = torch.ops.skimconv.dequantize(x, torch.tensor(0.1), torch.tensor(9).byte(), 0)
        return last.integers(layer(y))

    x = torch.randint(256, (2, 20, 7, 9), dtype=torch.uint8)
    for function, dtype in (forward, torch.int8), (from_bytes, torch.uint8):
        model = calibrated(Lambda(function, Snap(), Layer(LAYERS["3 x 3"]()), Snap(dtype)), x)
        for wrap in sc.optimize, sc.Masked, sc.Stream:
            found, expected = wrap(model, strict=True)(x), model(x)
            assert found.dtype == dtype
            assert (found.int() - expected.int()).abs().max() <= 1


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(3, 8, 1), nn.Conv2d(6, 12, 3, groups=6), nn.Conv2d(3, 3, 3, groups=3)]
)
def test_a_layer_that_fills_no_word_is_done_in_floats(layer):
    model = nn.Sequential(Snap(), Layer(layer), last := Snap())
    assert "dots" not in check(model, last, input_for(layer))


def test_a_linear_layer(backend):
    model = nn.Sequential(Snap(), nn.Flatten(), Layer(nn.Linear(60, 50)), last := Snap())
    assert ("dots" in check(model, last, torch.randn(3, 5, 3, 4))) == (backend != "torch")


def network():
    def forward(x, stem, inner, joined, head):
        y = stem(x)
        return head(F.interpolate(joined(F.relu(inner(y) + y)), scale_factor=2))

    def layer(*sizes, **named):
        return Layer(nn.Conv2d(*sizes, **named)), nn.ReLU(), Snap()

    stem = nn.Sequential(Snap(), *layer(3, 32, 3, padding=1), nn.MaxPool2d(2))
    inner = nn.Sequential(*layer(32, 32, 3, padding=1, groups=32), *layer(32, 32, 1)[::2])
    head = nn.Sequential(*layer(32, 16, 3, padding=1), Layer(nn.Conv2d(16, 4, 1)))
    return calibrated(Lambda(forward, stem, inner, Snap(), head), torch.rand(2, 3, 48, 64))


def test_masked_gives_the_same_bits_for_less_work():
    model, x, mask = network(), torch.rand(2, 3, 48, 64), torch.zeros(48, 64, dtype=torch.bool)
    mask[5:14, 50:] = True
    masked, whole = sc.Masked(model, strict=True), sc.optimize(model)(x)
    assert_same(whole, model(x), 0.02)
    assert torch.equal(masked(x, mask=mask), whole * mask)
    layers = sc.profile(masked, x, mask=mask, repeats=1).layers
    shares = [each.computed for each in layers if each.algorithm == "dots"]
    assert len(shares) == 5
    assert max(shares) < 0.3


def test_a_stream_is_exact_and_stops_where_the_integers_stay():
    model, x = network(), torch.rand(1, 3, 48, 64)
    video, fast = sc.Stream(model, 0, strict=True), sc.optimize(model)
    for step in range(4):
        x[..., 10 * step : 10 * step + 3, 20:24] = torch.rand(3, 3, 4)
        assert torch.equal(video(x), fast(x))
    x[..., 20:24, 30:34] += 1e-6
    assert torch.equal(video(x), fast(x))
    assert [bool(each.flags.any()) for each in video._recomputed()] == [True, *[False] * 4]


@pytest.mark.parametrize("settings", [{"tolerance": 0.3}, {"layer_thresholds": {"2": 0.3}}])
def test_a_stream_holds_bytes_by_what_they_stand_for(settings):
    """Around a zero of 128, the bytes themselves are far larger than their numbers."""
    same = nn.Conv2d(16, 16, 1, bias=False)
    nn.init.dirac_(same.weight)
    x = torch.randn(1, 16, 20, 20)
    x[0, :2, 0, 0] = torch.tensor([-12.0, 12.0])
    layers = nn.Sequential(Snap(), Layer(same), Snap())
    video = sc.Stream(
        calibrated(nn.Sequential(layers, nn.Identity(), Layer(same)), x), 0, **settings
    )
    first = video(x)
    x[..., 3, 3] += 0.15
    x[..., 9, 9] += 0.6
    assert (video(x) != first).any(1).nonzero().tolist() == [[0, 9, 9]]


def test_pytorch_pools_the_bytes_themselves():
    model = Lambda(lambda x, snap: F.max_pool2d(snap.integers(x), 2), Snap())
    x = torch.randn(1, 8, 20, 20)
    assert torch.equal(sc.optimize(calibrated(model, x))(x), model(x))


@pytest.mark.parametrize("algorithm", ["dots", "strips"])
def test_one_weight_at_an_odd_address_serves_bytes_and_floats(algorithm):
    layer = Layer(pruned(nn.Conv2d(1, 9, 4), 0.6))
    layer.integers = F.pad(layer.integers.flatten(), (1, 0))[1:].view(9, 1, 4, 4)
    model = Lambda(lambda x, layer, snap: layer(snap(x)) * layer(x), layer, Snap())
    x = torch.randn(1, 1, 20, 20)
    with preferring(algorithm):
        assert_same(sc.optimize(calibrated(model, x))(x), model(x))
