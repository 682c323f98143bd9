import itertools

import pytest
import torch
from torch import nn

import skimconv as sc
from models.networks import Lambda, assert_same, encoder, patches, ready

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def drifting(count, channels=3):
    frame = torch.rand(2, channels, 24, 40)
    for _ in range(count):
        frame = frame + 0.004 * torch.randn_like(frame) + 0.5 * patches(2, 24, 40)[:, None]
        yield frame


@pytest.mark.parametrize("channels", [3, 19])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_result_is_the_model_of_the_held_frame(backend, channels, layout):
    model = ready(nn.Sequential(nn.Conv2d(channels, 3, 1), encoder(2)))
    video, held, out = sc.Stream(model, threshold=0.02), None, torch.empty(2, 16, 24, 40)
    for frame in drifting(12, channels):
        held = frame if held is None else held
        held = torch.where(((frame - held).abs() > 0.02).any(1, keepdim=True), frame, held)
        assert video(frame.contiguous(memory_format=layout), out=out.zero_()) is out
        assert_same(out, model(held), 1e-5)
    assert not torch.equal(held, frame)
    video.reset()
    assert_same(video(frame), model(frame), 1e-5)


def test_only_what_a_change_reaches_is_computed():
    video, x = sc.Stream(encoder()), torch.rand(2, 3, 50, 50)
    video(x)
    x[1, 2, 20, 20] += 1  # in place, as a camera's buffer is
    for pixels in [9, 25, 49], [0, 0, 0]:
        report = sc.profile(video, x, repeats=2)
        assert [round(layer.computed * 5000) for layer in report.layers] == pixels


def test_state_belongs_to_the_call_site_and_the_input():
    def forward(a, b, gain, conv, relu):
        return relu(conv(relu(conv(a)))), relu(conv(b)) * gain

    model = ready(Lambda(forward, nn.Conv2d(3, 3, 3), nn.ReLU()))
    video, inputs = sc.Stream(model, 0), [*drifting(2), torch.ones(1)]
    for number in 0, 1, 2, 0:
        inputs[number] = inputs[number].clone()
        inputs[number].view(-1)[-1] += 1
        torch.testing.assert_close(video(*inputs), model(*inputs))


def test_cuts_sizes_and_non_finite_frames_leave_no_trace(backend):
    model, x = encoder(), torch.rand(1, 3, 24, 40)
    video = sc.Stream(model)
    for spoiled in torch.nan, torch.inf:
        for where in patches(1, 24, 40), torch.tensor(True):
            video(x)
            assert not video(x.masked_fill(where, spoiled)).isfinite().all()
            assert_same(video(x), model(x))
    for frame in x + 1, x[..., :30], x:
        assert_same(video(frame), model(frame))


def test_integer_frames_are_held_in_their_own_units():
    model = ready(Lambda(lambda x, net: net(x.float() / 255), encoder(1)))
    video, x = sc.Stream(model, threshold=2), torch.randint(10, 200, (1, 3, 20, 20)).byte()
    moved = x + 3 * patches(1, 20, 20).byte()
    video(x)
    assert_same(video(x - 2), model(x))
    assert_same(video(moved), model(moved))


_interruptions = []


@torch.library.custom_op("skimconv_tests::interruptible", mutates_args=())
def interruptible(x: torch.Tensor) -> torch.Tensor:
    if _interruptions:
        raise _interruptions.pop()
    return x.clone()


interruptible.register_fake(torch.empty_like)


def test_an_interrupted_or_refused_call_leaves_the_next_right():
    model = ready(Lambda(lambda x, net: interruptible(net(x)) + 1, encoder()))
    video, (first, second, third) = sc.Stream(model, 0), drifting(3)
    video(first)
    _interruptions.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        video(second)
    assert_same(video(second), model(second))
    with pytest.raises(ValueError, match="out has shape"):
        video(third, out=torch.empty(3))
    assert_same(video(third), model(third))


def test_tuned_thresholds_save_work_within_the_error():
    model, (*frames, last) = encoder(), drifting(6)
    video = sc.Stream(model, threshold=0)
    assert video.tune([*frames, last], max_error=0.01).keys() == {"2", "4"}
    errors = [float((video(frame) - model(frame)).abs().max()) for frame in frames]
    assert 1e-4 < max(errors) <= 0.01
    first, *_, final = sc.profile(video, last, repeats=1).layers
    assert first.computed == 1
    assert final.computed < 0.5


def test_a_layer_threshold_holds_that_layers_input(backend):
    model, held = encoder(2), None
    video = sc.Stream(model, 0, layer_thresholds={"2": 0.05})
    for frame in drifting(4):
        inner = model[:2](frame)
        held = inner if held is None else held
        held = torch.where(((inner - held).abs() > 0.05).any(1, keepdim=True), inner, held)
        assert_same(video(frame), model[2:](held))


@pytest.mark.parametrize(
    ("named", "error", "message"),
    [
        ({"threshold": -1}, ValueError, "threshold is -1"),
        ({"threshold": float("nan")}, ValueError, "threshold is nan"),
        ({"threshold": "0.1"}, TypeError, "must be a number"),
        ({"layer_thresholds": [0.1]}, TypeError, "must map layer names"),
        ({"layer_thresholds": {"0": -1}}, ValueError, r"layer_thresholds\['0'\] is -1"),
        ({"layer_thresholds": {"stem": 0.1}}, ValueError, r"convolutions are \['0'\]"),
    ],
)
def test_bad_thresholds_are_refused(named, error, message):
    with pytest.raises(error, match=message):
        sc.Stream(encoder(1), **named)(torch.rand(1, 3, 8, 8))


def test_results_follow_the_layout_of_each_call(backend):
    model = ready(Lambda(lambda x, net: (y := net(x), y.argmax(1), y.flip(3), x), encoder()))
    video, x = sc.Stream(model, 0), torch.rand(2, 3, 24, 40)
    room = torch.zeros(2, 16, 24, 80)
    for step, out in enumerate([None, None, room[..., ::2], None, None, room[..., 1::2], None]):
        x = x.clone(memory_format=torch.channels_last if step % 4 == 3 else torch.contiguous_format)
        x[..., step, step] += step % 2
        found = video(x, out=(out, None, None, None))
        assert out is None or found[0] is out
        for own, expected in zip(found, model(x), strict=True):
            assert_same(own.float(), expected.float())


def test_an_integer_that_moves_by_half_its_range_has_changed():
    video, x = sc.Stream(nn.ReLU().eval(), 0), torch.full((1, 1, 2, 2), -1)
    video(x)
    assert torch.equal(video(largest := torch.full_like(x, 2**63 - 1)), largest)


@pytest.mark.parametrize("inner", [[], [16]])
def test_a_residual_in_another_layout_beside_a_kernel_that_works_by_tiles(inner, llvm):
    layers = (nn.Conv2d(*pair, 3, padding=1) for pair in itertools.pairwise([3, *inner, 3]))
    model = ready(Lambda(lambda x, net: net(x) + x, nn.Sequential(*layers)))
    video, x = sc.Stream(model, 0), torch.randn(1, 3, 64, 64)
    for step in range(4):
        assert_same(video(x), model(x))
        x[..., 9 * step : 9 * step + 3, 30:33] += 1
