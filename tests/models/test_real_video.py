"""Trained models on real frames."""

import gc
import itertools

import pytest
import torch

import skimconv as sc
from benchmarks.workloads.detectors import DETECTORS, trained
from support.data import data_file

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def frames(start, stop):
    """The middle of the picture, where people pass."""
    av = pytest.importorskip("av")
    with av.open(str(data_file("video/indoor.mp4"))) as container:
        for frame in itertools.islice(container.decode(video=0), start, stop):
            pixels = torch.from_numpy(frame.to_ndarray(format="rgb24"))
            yield pixels[None, 120:310, 260:510].movedim(-1, 1) / 255


@pytest.fixture(params=DETECTORS)
def model(request):
    data_file(request.param.file)
    return trained(request.param)


def live_elements():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    return sum(each.numel() for each in tensors)


def test_threshold_0_is_the_dense_model_on_300_frames_with_flat_memory(model):
    video, held = sc.Stream(model, threshold=0), []
    for number, frame in enumerate(frames(0, 300)):
        torch.testing.assert_close(video(frame), model(frame), rtol=1e-4, atol=1e-4)
        if number in (150, 299):
            held.append(live_elements())
    assert held[1] <= 1.02 * held[0]  # an algorithm is prepared when it is first chosen


def test_tuning_keeps_its_bound_on_its_frames(model):
    samples, video, exact = list(frames(100, 106)), sc.Stream(model), sc.Stream(model)
    assert video.tune(samples, max_error=0.05)
    for frame in samples:
        torch.testing.assert_close(video(frame), exact(frame), rtol=0, atol=0.05)
