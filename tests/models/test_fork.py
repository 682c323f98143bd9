import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import skimconv as sc
from models.networks import Lambda, assert_same, encoder, patches, ready
from skimconv.compiler.streaming import StreamProgram
from skimconv.models import captures


def clip(count, size=(24, 40)):
    frames = [torch.rand(1, 3, *size)]
    for number in range(count - 1):
        is_busy = number % 8 > 3
        frames.append(frames[-1] + (1 if is_busy else patches(1, *size)) * torch.rand(1, 3, *size))
    return frames


def weights_of(stream):
    (program,) = (each for each in stream._programs.values() if isinstance(each, StreamProgram))
    return [conv.weights for _, conv in program.graph.convolutions()]


def test_a_fork_has_the_settings_and_weights_but_its_own_frames():
    model, (first, second) = encoder(), clip(2)
    video = sc.Stream(model, 10.0, layer_thresholds={"2": 0.5}, exact=True)
    video(first)
    with mock.patch.object(captures, "trace", side_effect=AssertionError):
        other = video.fork().fork()
        assert_same(other(second), model(second))
    assert (other.threshold, other.layer_thresholds, other._exact) == (10, {"2": 0.5}, True)
    assert weights_of(other) == weights_of(video)
    other.tolerance, other.threshold = 0.1, 0
    other(first[..., :30])
    assert_same(video(second), model(first))
    assert (video.tolerance, video.threshold) == (0, 10)


def test_forks_run_in_threads_from_their_very_first_frames():
    model, clips = encoder(), [clip(20, size) for size in [(24, 40), (24, 40), (30, 17)] * 2]
    video = sc.Stream(model, 0)
    with ThreadPoolExecutor(len(clips)) as pool:
        results = [
            *pool.map(lambda fork, own: [*map(fork, own)], [video.fork() for _ in clips], clips)
        ]
    for own, found in zip(clips, results, strict=True):
        assert_same(torch.cat(found), model(torch.cat(own)), 1e-5)


_meeting = []


@torch.library.custom_op("skimconv_tests::meet", mutates_args=())
def meet(x: torch.Tensor) -> torch.Tensor:
    for barrier in _meeting:
        barrier.wait(30)
    return x.clone()


meet.register_fake(torch.empty_like)


def test_forks_do_not_wait_for_each_other():
    model, (first, second) = ready(Lambda(lambda x, net: meet(net(x)), encoder())), clip(2)
    video = sc.Stream(model, 0)
    video(first)
    with mock.patch(f"{__name__}._meeting", [threading.Barrier(2)]), ThreadPoolExecutor(2) as pool:
        results = [*pool.map(lambda each: each(second), [video, video.fork()])]
    assert_same(torch.cat(results), model(second).expand(2, -1, -1, -1))


@pytest.mark.parametrize("changed", [0, 1], ids=["parent", "fork"])
def test_new_weights_or_dtypes_reach_only_the_stream_that_gets_them(changed):
    model, other, x = encoder(), encoder(), torch.rand(1, 3, 24, 40)
    video = sc.Stream(model)
    video(x)
    streams = [video, video.fork(), video.fork()]
    streams[changed].load_state_dict(other.state_dict())
    assert_same(streams[2].double()(x.double()).float(), model(x))
    assert_same(streams[changed](x), other(x))
    assert_same(streams[1 - changed](x[..., :30]), model(x[..., :30]))


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.frames = encoder(1), 0

    def forward(self, x):
        self.frames += 1
        return self.net(x) * self.frames


@pytest.mark.filterwarnings("ignore:.*cannot be captured")
def test_forks_of_a_model_with_state_each_have_their_own():
    model, x = Counting().eval(), torch.rand(1, 3, 24, 40)
    video = sc.Stream(model)
    early = video.fork()
    for number in range(1, 6):
        assert_same(video(x), model.net(x) * number)
    late = video.fork()
    for each, number in (early, 1), (late, 6), (video, 6):
        assert_same(each(x), model.net(x) * number)


def test_a_fork_has_hooks_of_its_own_and_costs_no_held_frames():
    model, (first, second) = encoder(), clip(2)
    video = sc.Stream(model, 10.0)
    hook = video.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    video(first)
    other = video.fork()
    hook.remove()
    assert_same(other(second), model(second * 2))
    assert_same(video.cpu()(second), model(first * 2))
