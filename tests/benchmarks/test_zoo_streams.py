"""Z3, Z4 and drift, on a tiny stand-in for DETR and a made-up clip."""

import json
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import skimconv as sc
from benchmarks.check import WrongResultError
from benchmarks.timing import Budget
from benchmarks.workloads import runtimes
from benchmarks.workloads.clips import Video
from benchmarks.zoo import cli, footage
from benchmarks.zoo.detections import Agreement, CellAgreement, Detections
from benchmarks.zoo.detectors import DETR, FASTESTDET
from benchmarks.zoo.drift import DriftCase, measure_drift
from benchmarks.zoo.extremes import ExtremesOutcome, measure_extremes
from benchmarks.zoo.networks import Network, noise
from benchmarks.zoo.streams import check_stream, work_left
from benchmarks.zoo.video import Setting, VideoCase, VideoOutcome, measure_video

SIZE = 16, 24


class Detector(nn.Module):
    """Always sure of one object."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)

    def forward(self, x):
        features = self.conv(x)
        pooled = features.mean((2, 3))[:, None] / 100
        return {
            "logits": pooled[..., :2] + torch.tensor([5.0, 0.0]),
            "pred_boxes": pooled[..., 4:] + 0.5,
            "encoder_last_hidden_state": features,
        }


TINY = Network("", Detector, (3, *SIZE), noise)


@pytest.fixture
def _moving_dot(monkeypatch):
    def one_by_one(clip, size):
        for number in range(clip.length):
            frame = torch.full((1, 3, *size), 0.5)
            frame[..., 8, 2 + number % 20] = 1
            yield frame

    monkeypatch.setattr(Video, "one_by_one", one_by_one)
    monkeypatch.setattr(runtimes, "installed_runtimes", list)


def one(score=0.95, label=1, left=0.0):
    box = [left, 0, left + 1, 1]
    return Detections(torch.tensor([box]), torch.tensor([score]), torch.tensor([label]))


def timed_outcome(*kept_and_seconds):
    settings = [
        Setting(number / 10, 0.5, Agreement(100, 100, 100, kept), seconds)
        for number, (kept, seconds) in enumerate(kept_and_seconds)
    ]
    dense = {"optimize": {"": [3.0]}, "PyTorch": {"": [9.0]}, "OpenVINO": {"": [6.0]}}
    return VideoOutcome(settings, dense, has_target=True)


@pytest.mark.parametrize(
    ("actual", "counts", "share"),
    [
        (one(left=0.17), (1, 1, 1, 1), 1),
        (one(left=0.18), (1, 0, 1, 0), 0),
        (one(label=2), (1, 0, 1, 0), 0),
        (one(score=0.71), (1, 1, 0, 0), 1),
        (one(score=0.69), (1, 0, 0, 0), 0),
        (Detections(*map(torch.cat, zip(one(), one(left=5), strict=True))), (1, 1, 2, 1), 0.5),
    ],
)
def test_detections_are_matched_both_ways(actual, counts, share):
    agreement = Agreement.between(actual, one())
    assert (agreement, agreement.share) == (Agreement(*counts), share)


def test_no_detections_are_no_evidence():
    assert Agreement.between(one(score=0.8), one(score=0.8)).share is None


def test_detr_has_centres_and_a_class_for_no_object():
    logits, boxes = torch.tensor([[[0.1, 0.2, 0.7]]]).log(), torch.tensor([[[5.0, 4, 2, 6]]])
    torch.testing.assert_close(
        tuple(Detections.of_detr(logits, boxes)),
        (torch.tensor([[4.0, 1, 6, 7]]), torch.tensor([0.2]), torch.tensor([1])),
    )


def test_sure_cells_must_stay_likely_and_only_that_way_is_judged():
    def grid(*scores):
        result = torch.ones(1, 7, 1, len(scores))
        result[:, 5], result[:, 6] = 0.1, 0.8
        result[:, 0] = (torch.tensor(scores) / 0.8**0.4) ** (1 / 0.6)
        return result

    ours, true = grid(0.61, 0.59, 0.1, 0.9, 0.9, 0.9), grid(0.66, 0.66, 0.64, 0.1, 0.1, 0.1)
    agreement = CellAgreement.of_fastestdet(ours, true)
    assert agreement == CellAgreement(2, 1, 3, 0)
    assert (agreement + agreement).cells()["kept %"] == 50


@pytest.mark.usefixtures("_moving_dot")
def test_fastestdet_has_its_own_target():
    def always_sure():
        conv = nn.Conv2d(3, 8, 3, padding=1)
        nn.init.constant_(conv.bias, 9)
        return nn.Sequential(conv, nn.Sigmoid())

    detector = replace(FASTESTDET, network=replace(TINY, architecture=always_sure), size=SIZE)
    outcome = measure_video(VideoCase(Video("", 0, 3), has_target=True, detector=detector), [0], 3)
    assert outcome.settings[0].agreement == CellAgreement(*[2 * 16 * 24] * 4)
    (target,) = outcome.targets("Z3")
    assert (target.name[-11:], target.must, target.goal) == ("keeping 93%", 1.8, 4)


def test_the_threshold_holds_five_levels_of_each_channel_but_not_six():
    black, five, six = (footage.normalised(torch.full((1, 3, 1, 1), n / 255)) for n in (0, 5, 6))
    assert (five - black).max() < footage.THRESHOLD < (six - black).min()


def test_noise_a_fade_and_a_cut_are_added():
    first, second = footage.with_noise([torch.full((1, 3, 64, 64), 0.5)] * 2)
    assert float(255 * (first - second).std()) == pytest.approx(3 * 2**0.5, rel=0.05)
    frames = torch.stack([*footage.with_fade_and_cut([torch.tensor([1.0, 0])] * 4, 4)])
    torch.testing.assert_close(frames, torch.tensor([[1, 0], [0.9, 0], [0, 0.8], [0, 0.7]]))


def test_work_left_weighs_layers_and_leaves_out_sequences():
    class Recorded:
        def _recomputed(self):
            flags = torch.tensor([[[[True, False]]]])
            layers = (10, flags), (30, flags & False), (99, flags[0])
            return [SimpleNamespace(multiply_adds=n, flags=each) for n, each in layers]

    assert work_left(Recorded()) == 5 / 40


def test_a_stream_that_misses_a_change_is_not_timed(monkeypatch):
    model, frames = TINY.build(), noise(TINY.shape, 2).split(1)
    monkeypatch.setattr(sc.Stream, "forward", lambda self, frame: model(frames[0]))
    with pytest.raises(WrongResultError):
        check_stream(sc.Stream(model), model, frames)


@pytest.mark.usefixtures("_moving_dot")
def test_every_frame_but_the_first_is_timed_and_compared():
    case = VideoCase(
        Video("", 0, 80), has_target=True, detector=replace(DETR, size=SIZE, network=TINY)
    )
    outcome = measure_video(case, [0, 0.1], 13)
    for setting in outcome.settings:
        assert (len(setting.seconds), setting.agreement) == (12, Agreement(12, 12, 12, 12))
        assert 0 < setting.work_left < 1
    turns = {side: [*map(len, ways.values())] for side, ways in outcome.dense.items()}
    assert turns == {"PyTorch": [2], "optimize": [2]}
    assert [target.met for target in outcome.targets("")] == ["-"]  # of a part of the clip


def test_z3_takes_the_best_mean_that_keeps_the_detections():
    (target,) = timed_outcome((100, [6.0]), (97, [1.0, 1.0, 4.0]), (96, [0.1])).targets("Z3")
    assert target.cells() == [
        "Z3 over the best peer, tolerance 0.1 keeping 97%",
        *("3.00", "2.8", "6", "must"),
    ]
    assert [target.met for target in timed_outcome((96, [0.1])).targets("Z3")] == ["no"]


def test_z4_times_every_side_on_both_kinds_of_frame():
    outcome = measure_extremes(TINY, [0, 0.1], Budget(0, 2, 2))
    for seconds in outcome.noise, outcome.unchanged:
        counts = {side: len(each) for side, each in seconds.items()}
        assert counts == {"optimize": 12, "tolerance 0": 12, "tolerance 0.1": 12}


def test_z4_shows_a_rare_slow_frame_in_its_mean():
    outcome = ExtremesOutcome({"optimize": [1], "a": [1, 1, 4]}, {"optimize": [1], "a": [0.05]})
    judged = [(target.measured, target.met) for target in outcome.targets("")]
    assert judged == [(1, "goal"), (0.5, "no"), (20, "must")]


@pytest.mark.usefixtures("_moving_dot")
def test_drift_has_a_line_for_each_stretch():
    lines = [*measure_drift(DriftCase(Video("", 0, 45), 20, SIZE, TINY), [0.1]).lines()]
    assert [(line["frames"], line["dense's kept"]) for line in lines] == [
        ("0 to 19", "2 of 2"),
        ("20 to 39 (cut)", "2 of 2"),
        ("40 to 44", "0 of 0"),
    ]
    assert 0 < lines[1]["mean error %"] <= lines[1]["largest error %"] < 50


def test_a_row_runs_its_cases_and_writes_its_plot(monkeypatch, tmp_path, capsys):
    def in_new_process(call, log):
        case, tolerances, length = call.args
        assert (tolerances, length) == ([0, 0.3], case.clip.length)
        if case.is_still or case.detector is FASTESTDET:
            return VideoOutcome([Setting(0.3, 0.25, Agreement())])
        return timed_outcome((100, [6.0]), (98, [2.0]))

    monkeypatch.setattr(cli, "in_new_process", in_new_process)
    assert cli.main(["Z3", "--tolerances", "0,0.3", "--output", str(tmp_path)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "z3:indoor 0.1 50.0 100 of 100 98 of 100 98.0 2000.0 6000.0 3000.0 3.00 1.50" in text
    assert "z3:still 0.3 25.0 0 of 0 0 of 0 - -" in text
    (target,) = json.loads((tmp_path / "zoo.json").read_text())["targets"]
    assert (target["measured"], target["must"], target["goal"]) == (3, 2.8, 6)
    (plot,) = tmp_path.glob("*.svg")
    assert "0.1" in ElementTree.parse(plot).getroot().itertext()
    assert plot.stat().st_size < 20_000


@pytest.mark.parametrize("tolerances", ["-1", "nan", "0,,1"])
def test_bad_tolerances_are_refused(tolerances, capsys):
    with pytest.raises(SystemExit):
        cli.main(["z3", f"--tolerances={tolerances}"])
    assert "argument --tolerances" in capsys.readouterr().err
