"""A stream's `tolerance`, against its rule written out in PyTorch."""

import pickle

import pytest
import torch
from torch import nn

import skimconv as sc
from models.networks import Lambda, assert_same, encoder, ready

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def rms(x, dims):
    return x.square().mean(dims, keepdim=True).sqrt()


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def work(stream):
    layers = stream._recomputed()
    done = sum(each.multiply_adds * float(each.flags.float().mean()) for each in layers)
    return done / sum(each.multiply_adds for each in layers)


def with_box(frame, left, value=1.0):
    frame = frame.clone()
    frame[..., 8:14, left : left + 6] = value
    return frame


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("channels", [2, 19, 32])
def test_a_pixel_is_held_until_it_has_moved_by_its_share_of_its_own_map(backend, channels, dtype):
    layers = [nn.Conv2d(channels, channels, 1, bias=False) for _ in range(2)]
    for each in layers:
        nn.init.dirac_(each.weight)
    video = sc.Stream(nn.Sequential(*layers).to(dtype).eval(), 0, tolerance=0.1)
    first = torch.ones(2, channels, 20, 40) * torch.tensor([1.0, 16.0]).view(2, 1, 1, 1)
    second = first.clone()
    second[:, :, 3, 5] += 0.0625  # under both limits
    second[:, :, 4, 6] += 0.125  # over that of the first sample
    second[:, 0, 5, 7] += 0.125  # which one channel alone does not reach
    second[:, :, 6, 8] += 2
    moved = rms(second - first, 1) > 0.1 * rms(first, (1, 2, 3))
    assert moved.flatten(1).sum(1).tolist() == [2, 1]
    video(first.to(dtype))
    assert torch.equal(video(second.to(dtype)), torch.where(moved, second, first).to(dtype))


def test_slow_change_is_caught_up_with(backend):
    model, frame = encoder(), torch.rand(1, 3, 24, 40)
    video, errors = sc.Stream(model, 0, tolerance=0.05), []
    for _ in range(60):
        frame[..., 5:12, 5:12] += 0.01
        errors.append(relative_error(video(frame), model(frame)))
    assert 1e-4 < max(errors) < 0.03


def test_what_was_held_in_a_bright_map_is_let_go_when_it_darkens(backend):
    model = ready(nn.Sequential(*(nn.Conv2d(8, 8, 1, bias=False) for _ in range(2))))
    video, dark = sc.Stream(model, 0, tolerance=0.1), torch.rand(1, 8, 24, 40)
    moved = with_box(dark, 30, 3.0)
    for frame in with_box(dark, 2, 1e4), with_box(moved, 2, 1e4):
        result = video(frame)
    assert_same(result[..., 20:], model(dark)[..., 20:], 1e-5)
    assert_same(video(moved), model(moved), 1e-5)


@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf, 1e30, 1e12])
def test_a_bad_pixel_leaves_no_trace_and_freezes_nothing(backend, spoiler):
    model, clean = encoder(), torch.rand(1, 3, 24, 40)
    video, moved = sc.Stream(model, 0, tolerance=0.02), with_box(clean, 30, 3.0)
    for frame in clean, with_box(clean, 2, spoiler), with_box(moved, 2, spoiler):
        video(frame)
    assert relative_error(video(moved), model(moved)) < 0.02


def test_sensor_noise_stops_at_the_first_layer():
    model, still = encoder(5), torch.rand(1, 3, 60, 80)
    works = []
    for tolerance in 0, 0.1:
        video = sc.Stream(model, 0.02, tolerance=tolerance)
        for _ in range(4):
            result = video(still + torch.randn_like(still) * 3 / 255)
        works.append(work(video))
        assert relative_error(result, model(still)) < 0.03
    assert works[0] > 0.95
    assert works[1] < 0.1


def gated(x, stem, squeeze, excite, head):
    y = stem(x).relu()
    return head(y * excite(squeeze(y.mean((2, 3), keepdim=True)).tanh()).sigmoid())


def conv(inputs, outputs, size=3):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2)


GLOBALS = {
    "gate": lambda: Lambda(gated, conv(3, 16), conv(16, 8, 1), conv(8, 16, 1), conv(16, 16)),
    "group norm": lambda: nn.Sequential(conv(3, 16), nn.GroupNorm(4, 16), nn.SiLU(), conv(16, 16)),
    "instance norm": lambda: nn.Sequential(conv(3, 16), nn.InstanceNorm2d(16), conv(16, 16)),
}


@pytest.mark.parametrize("name", GLOBALS)
def test_gates_and_statistics_are_held_until_they_move(backend, name):
    model, frame = ready(GLOBALS[name]()), torch.rand(2, 3, 70, 90)
    video = sc.Stream(model, 0, tolerance=0.05)
    assert_same(video(frame), model(frame), 1e-5)
    for left in range(0, 40, 8):
        moved = with_box(frame, left)
        assert relative_error(video(moved), model(moved)) < 0.03
        assert 0 < work(video) < 0.05
    frame[..., :20] += 3
    assert relative_error(video(frame), model(frame)) < 0.03
    assert work(video) > 0.8 or name == "gate"  # whose move may be small beside the new map


@pytest.mark.parametrize("name", GLOBALS)
def test_sums_kept_by_tiles_stay_those_of_the_whole_map(name):
    model, frame = (
        ready(nn.Sequential(encoder(4), conv(16, 3), GLOBALS[name]())),
        torch.rand(2, 3, 50, 61),
    )
    video = sc.Stream(model, 0)
    for left in range(0, 55, 5):
        frame[left % 2, :, left // 2 : left // 2 + 3, left : left + 3] += 2
        assert_same(video(frame), model(frame), 1e-4)


def test_the_tolerance_can_be_changed_and_is_kept_by_copies():
    model, x = encoder(), torch.rand(1, 3, 24, 40)
    video, faint = sc.Stream(model, 0), with_box(x, 4, 0) * 0.001 + x * 0.999
    video(x)
    video.tolerance = 0.1
    for each in video, pickle.loads(pickle.dumps(video)), video.fork():
        assert each.tolerance == 0.1
        assert torch.equal(each(x), each(faint))
    video.tolerance = 0
    assert not torch.equal(video(x), video(faint))


def test_layer_thresholds_apply_beside_it():
    video = sc.Stream(encoder(), 0, tolerance=0.01, layer_thresholds={"2": 100.0})
    x = torch.rand(1, 3, 24, 40)
    assert torch.equal(video(x), video(with_box(x, 4)))


@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), (torch.inf, ValueError), ("0", TypeError)]
)
def test_a_bad_tolerance_is_refused(value, error):
    with pytest.raises(error, match="tolerance is"):
        sc.Stream(encoder(1), tolerance=value)
    video = sc.Stream(encoder(1), tolerance=0.1)
    with pytest.raises(error, match="tolerance is"):
        video.tolerance = value
    assert video.tolerance == 0.1


def test_a_deviation_is_followed_however_large_the_mean(backend):
    model, x = (
        ready(nn.Sequential(conv(3, 16, 1), nn.InstanceNorm2d(16), conv(16, 16))),
        torch.randn(1, 3, 40, 40),
    )
    video = sc.Stream(model, 0, tolerance=0.02)
    for contrast in 0.02, 0.01:
        assert relative_error(video(dull := 0.8 + contrast * x), model(dull)) < 0.02


def test_the_linear_layers_after_attention_hold_nothing():
    def forward(x, stem, query, mlp, head):
        tokens = stem(x).flatten(2).mT
        mixed = nn.functional.scaled_dot_product_attention(query(tokens), tokens, tokens)
        return head(mlp(mixed).mT.unflatten(2, x.shape[2:]))

    mlp = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    model = ready(Lambda(forward, conv(3, 16), nn.Linear(16, 16), mlp, conv(16, 16)))
    report = sc.profile(sc.Stream(model, tolerance=0.1), torch.rand(1, 3, 12, 12), repeats=1)
    assert (
        sum(layer.route == "hold" for layer in report.layers) == 2
    )  # the stem's, and the head's input
