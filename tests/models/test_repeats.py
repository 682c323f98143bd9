"""When a stream spares a model that is captured in part its own code."""

import sys
import time
import types
from unittest import mock

import pytest
import torch

import skimconv as sc
from models.networks import Lambda, assert_same, encoder, patches, ready

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be captured")

LIMIT, SETTINGS, OPTIONS, SEEN = 0.1, {"limit": 0.1}, types.SimpleNamespace(limit=0.1), []


@pytest.fixture(autouse=True)
def _without_kernels():
    """The suite checks each launch in a closure, and such code never rests."""
    with sc.backend("torch"):
        yield


class Defaults:
    limit = 0.1


def detect(x, net):
    y = net(x)
    return [y[y > max(LIMIT, SETTINGS["limit"], OPTIONS.limit, Defaults.limit)]]


def runs_of(forward, frames):
    net = encoder(1)
    video = sc.Stream(ready(Lambda(forward, net)))
    with mock.patch.object(video, "_in_parts", side_effect=video._in_parts) as runs:
        for frame in frames:
            (result,) = video(frame)
            assert_same(result, detect(frame, net)[0])
            result.zero_()
    return runs.call_count


def test_the_code_rests_while_the_frame_does():
    x = torch.rand(1, 3, 24, 40)
    assert runs_of(detect, [x] * 6 + [x + patches(1, 24, 40)]) == 4


def counting(calls):
    return lambda: calls.append(None)


EFFECTS = {
    "none": lambda: None,
    "random": lambda: torch.rand(()),
    "clock": lambda: time.time() + 1,
    "print": lambda: print(end=""),
    "global": lambda: SEEN.append(None),
    "closure": counting([]),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_only_code_without_other_effects_or_sources_rests(name):
    def forward(x, net):
        EFFECTS["now"]()
        return detect(x, net)

    with mock.patch.dict(EFFECTS, now=EFFECTS[name]):
        assert runs_of(forward, [torch.rand(1, 3, 24, 40)] * 6) == (3 if name == "none" else 6)


@pytest.mark.parametrize(
    "change",
    [
        lambda: mock.patch.object(sys.modules[__name__], "LIMIT", 0.3),
        lambda: mock.patch.dict(SETTINGS, limit=0.3),
        lambda: mock.patch.object(OPTIONS, "limit", 0.3),
        lambda: mock.patch.object(Defaults, "limit", 0.3),
    ],
    ids=["global", "dictionary", "object", "class"],
)
def test_a_setting_outside_the_model_takes_effect_on_a_still_scene(change):
    model, x = ready(Lambda(detect, encoder(1))), torch.rand(1, 3, 24, 40)
    video = sc.Stream(model)
    before = [video(x)[0] for _ in range(5)][-1]
    assert video._repeats._is_trusted
    with change():
        assert_same(after := video(x)[0], model(x)[0])
    assert len(after) < len(before)
