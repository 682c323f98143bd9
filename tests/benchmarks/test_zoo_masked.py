"""Z2 and its share of needed work, on networks that need none of the zoo's packages."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import skimconv as sc
from benchmarks.check import WrongResultError
from benchmarks.timing import Budget
from benchmarks.workloads import runtimes
from benchmarks.zoo import masked, report
from benchmarks.zoo.masked import MASKED_CASES, PLACES, MaskedOutcome, measure_masked
from benchmarks.zoo.needed_work import needed_shares
from benchmarks.zoo.networks import SMALL_UNET, noise
from models.networks import Lambda

ONCE = Budget(seconds=0, min_rounds=1, max_rounds=1)
TINY = replace(MASKED_CASES["small"], network=replace(SMALL_UNET, samples=noise), size=(24, 32))


def pixel(side, row, column):
    mask = torch.zeros(side, side, dtype=torch.bool)
    mask[row, column] = True
    return mask


def test_needed_work_follows_windows_whatever_the_weights():
    model = nn.Sequential(
        nn.Conv2d(1, 2, 1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(2, 4, 3, padding=2, dilation=2, groups=2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Conv2d(4, 3, 1),
        nn.Softmax(1),
    )
    for weight in model.parameters():
        nn.init.zeros_(weight)
    total = 2 * 256 + 36 * 64 + 12 * 256
    masks = pixel(16, 8, 8), pixel(16, 0, 0), torch.ones(16, 16), torch.zeros(16, 16)
    inside, corner = 2 * 12 * 12 + 36 * 4 + 12, 2 * 4 * 4 + 36 + 12
    assert needed_shares(model, (1, 1, 16, 16), masks) == [inside / total, corner / total, 1, 0]


def test_needed_work_neither_cancels_nor_overflows():
    layers = [nn.Conv2d(64, 64, 1) for _ in range(40)]
    model = nn.Sequential(*layers, Lambda(lambda x: (x - x).view(1, 64, 16)))
    assert needed_shares(model, (1, 64, 4, 4), [pixel(4, 1, 2).flatten()]) == [1 / 16]


@pytest.mark.parametrize(
    "layer", [nn.GroupNorm(1, 1), nn.Upsample(4, mode="bicubic"), nn.MaxPool2d(2, dilation=2)]
)
def test_needed_work_refuses_what_it_does_not_know(layer):
    with pytest.raises(NotImplementedError, match="is not known"):
        needed_shares(nn.Sequential(nn.Conv2d(1, 1, 1), layer), (1, 1, 4, 4), [])


@pytest.mark.parametrize("share", [0.1, 0.9])
@pytest.mark.parametrize("key", MASKED_CASES)
def test_boxes_cover_their_share_and_move(key, share):
    boxes = torch.stack([MASKED_CASES[key].box(share, place) for place in PLACES]).flatten(1)
    assert boxes.float().mean(1).tolist() == pytest.approx([share] * len(PLACES), abs=0.02)
    assert len(boxes.unique(dim=0)) == len(PLACES)


def test_anchors_are_masked_by_their_centres():
    case = replace(MASKED_CASES["yolo"], size=(64, 64))
    fine, middle, coarse = case.box(0.25, (0, 1)).split([64, 16, 4])
    assert (int(fine.sum()), int(middle.sum())) == (16, 4)
    assert coarse.tolist() == [False, True, False, False]


def test_a_case_times_every_mask_and_its_peers(monkeypatch):
    monkeypatch.setattr(runtimes, "installed_runtimes", list)
    outcome = measure_masked(TINY, ONCE)
    assert set(outcome.samples) == {"optimize", "box of 10%", "box of 90%", "all true", "PyTorch"}
    assert 0.1 < outcome.needed_share < 0.3


def test_a_result_outside_the_mask_is_not_timed(monkeypatch):
    monkeypatch.setattr(sc, "Masked", lambda model: lambda x, mask, out: out.copy_(model(x)))
    with pytest.raises(WrongResultError):
        measure_masked(TINY, ONCE)


def test_the_must_follows_the_needed_share():
    seconds = {masked.OPTIMIZE: 2.0, masked.SMALL: 0.48, masked.LARGE: 2.1, masked.WHOLE: 2.2}
    outcome = MaskedOutcome({side: {"": [each]} for side, each in seconds.items()}, 0.14)
    saved = json.loads(report.to_json(report.Run("", {}, outcomes={"z2:a": outcome})))
    assert [each["met"] for each in saved["targets"]] == ["must", "must", "no"]
    figures = [saved["targets"][0][key] for key in ("measured", "must", "goal")]
    assert figures == pytest.approx([0.24, 0.25, 0.1756], abs=1e-4)
    assert saved["tables"]["z2"][0]["box of 10% ms"] == 480
