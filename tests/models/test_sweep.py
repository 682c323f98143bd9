"""`Stream.sweep` and its report."""

import itertools
import math
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import skimconv as sc
from skimconv.models.sweeping import measure, replay
from skimconv.models.sweeping.metric import relative_error
from skimconv.models.sweeping.report import Setting, Sweep

pytestmark = pytest.mark.usefixtures("llvm")

ONE = {"thresholds": [0.02], "tolerances": [0]}


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 1)).eval()


@pytest.fixture
def frames():
    """The top row fades in by 0.003 a frame, and in frame 3 a box of 4 x 4 appears."""
    clip = torch.full((5, 1, 3, 16, 16), 0.5)
    clip[..., 0, :] += 0.003 * torch.arange(5).view(5, 1, 1, 1)
    clip[3:, ..., 8:12, 2:6] = 1
    return list(clip)


class Around(nn.Module):
    def __init__(self, model, finish):
        super().__init__()
        self.model, self.finish = model, finish
        self.eval()

    def forward(self, x, *others):
        return self.finish(self.model(x), *others)


def test_work_and_error_are_those_of_the_held_frames(model, frames):
    report = sc.Stream(model).sweep(frames, thresholds=[0.02, 0], tolerances=[0])
    exact, held = report.settings
    assert (exact.threshold, held.threshold, report.frames) == (0, 0.02, 5)
    assert exact.error < 1e-5
    assert held.work == pytest.approx(6 * 6 / 256 / 4)
    assert exact.work == pytest.approx(held.work + 2 / 16)

    errors = []
    for frame in frames[1:]:
        stale = frame.clone()
        stale[..., 0, :] = 0.5
        errors.append(((model(stale) - model(frame)).norm() / model(frame).norm()).item())
    assert held.error == pytest.approx(sum(errors) / 4, rel=1e-2)
    assert held.worst_error == pytest.approx(errors[-1], rel=1e-2)


def test_a_tolerance_trades_error_for_work(model, frames):
    exact, loose = sc.Stream(model).sweep(frames, thresholds=[0], tolerances=[0, 0.1]).settings
    assert loose.work < exact.work
    assert loose.error > 10 * exact.error


def test_default_settings_follow_the_streams_own(model, frames):
    report = sc.Stream(model, 5, tolerance=0.3).sweep(frames[:2])
    expected = itertools.product([0, 2.5, 5, 10], [0, 0.02, 0.05, 0.1, 0.3])
    assert [(each.threshold, each.tolerance) for each in report.settings] == list(expected)


def test_the_stream_keeps_its_settings_and_held_frames(model, frames):
    stream = sc.Stream(model, 0.1, tolerance=0.01)
    before = stream(frames[0])
    stream.sweep(frames, thresholds=[0], tolerances=[0.2])
    assert (stream.threshold, stream.tolerance) == (0.1, 0.01)
    assert torch.equal(stream(frames[0] + 0.05), before)


def test_times_are_means_of_a_warm_pass_without_its_first_frame(model, frames, monkeypatch):
    optimize, stream = [900, 8, 8, 8, 8], [900, 1, 1, 1, 9]
    ticks = iter([tick for each in (*optimize, *stream, *optimize) for tick in (0, each)])
    calls, calls_by_tick, forward = [], [], sc.Stream.forward

    def perf_counter():
        calls_by_tick.append(len(calls))
        return next(ticks)

    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=perf_counter))
    monkeypatch.setattr(sc.Stream, "forward", lambda *given: calls.append(1) or forward(*given))
    report = sc.Stream(model).sweep(frames, **ONE)
    (setting,) = report.settings
    assert (report.optimize_seconds, setting.seconds, setting.speed_up) == (8, 3, 8 / 3)
    assert calls_by_tick[2 * len(optimize)] == len(frames)


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_a_reused_buffer_and_a_metric_that_writes(model, frames, monkeypatch, kept_bytes):
    monkeypatch.setattr(replay, "_MOST_KEPT_BYTES", kept_bytes)
    buffer, settings = torch.empty_like(frames[0]), {"thresholds": [0.02, 0.03], "tolerances": [0]}
    camera = (buffer.copy_(frame) for frame in frames)
    found = sc.Stream(model).sweep(camera, lambda y, true: true.sub_(y).abs_().max(), **settings)
    expected = sc.Stream(model).sweep(frames, lambda y, true: (true - y).abs().max(), **settings)
    assert [each.error for each in found.settings] == [each.error for each in expected.settings]
    assert found.settings[0].error > 0


def test_several_inputs_and_a_hugging_face_result(model, frames):
    output = pytest.importorskip("transformers.modeling_outputs").BaseModelOutput
    nested = Around(model, lambda y, gain: output(y * gain, hidden_states=(y,)))
    stream, pairs, seen = sc.Stream(nested), [(x, torch.tensor(2.0)) for x in frames], set()
    plain = sc.Stream(model).sweep(frames, **ONE).settings[0]
    assert stream.sweep(pairs, **ONE).settings[0].error == pytest.approx(plain.error, rel=1e-2)
    stream.sweep(pairs, lambda *both: seen.update(map(type, both)) or 0, **ONE)
    assert seen == {output}


@pytest.mark.filterwarnings("ignore:.*cannot be captured")
def test_a_detector_needs_a_metric(model, frames):
    level = model(frames[0]).max().item() + 0.01
    stream = sc.Stream(Around(model, lambda y: [{"boxes": (y > level).nonzero().tolist()}, y]))
    with pytest.raises(ValueError, match=r"result varies.*needs a metric"):
        stream.sweep(frames, **ONE)

    def missed(result, reference):
        return len(reference[0]["boxes"]) - len(result[0]["boxes"])

    report = stream.sweep(frames, missed, thresholds=[0, 1], tolerances=[0])
    assert [each.error > 0 for each in report.settings] == [False, True]
    assert report.settings[1].work == 0


@pytest.mark.parametrize(
    ("result", "reference", "expected"),
    [
        ([3.0, 5.0], [3.0, 4.0], 0.2),
        ([3.0, 5.0, -math.inf, math.nan], [3.0, 4.0, -math.inf, math.nan], 0.2),
        ([math.nan], [1.0], math.inf),
        ([1, 2, 3, 90], [1, 2, 3, 4], 0.25),
        ([0.0], [0.0], 0),
        ([0.1], [0.0], 1),
        ([], [], 0),
    ],
)
def test_the_default_error_is_that_of_the_worst_tensor(result, reference, expected):
    common = {"large": torch.full((9,), 1e3), "name": "a", "absent": None}
    both = ({**common, "small": torch.tensor(each)} for each in (result, reference))
    assert relative_error(*both) == pytest.approx(expected)


@pytest.mark.parametrize("result", [SimpleNamespace(y=torch.ones(1)), None])
def test_a_result_that_is_not_understood_needs_a_metric(result):
    with pytest.raises((TypeError, ValueError), match="needs a metric"):
        relative_error(result, result)


def report_of(*speed_ups_and_errors):
    settings = [
        Setting(n / 100, 0.05, 1 / speed_up, speed_up, 0.5, error, error)
        for n, (speed_up, error) in enumerate(speed_ups_and_errors)
    ]
    return Sweep(tuple(settings), 1.0, 0.05, 9)


def test_the_fastest_within_the_limit_is_recommended():
    report = report_of((2, 0), (3, 0.05), (4, 0.06), (5, math.nan))
    assert report.recommended is report.settings[1]
    assert str(report).endswith("\nstream = sc.Stream(model, threshold=0.01, tolerance=0.05)")
    assert len(report.plot().axes) == 1


@pytest.mark.parametrize("only", [(0.5, 0), (1.02, 0), (9, 0.1), (9, math.inf)])
def test_optimize_may_be_the_better_choice(only):
    report = report_of(only)
    assert report.recommended is None
    assert "optimize is the better choice" in str(report)
    assert str(report).endswith("\nfast = sc.optimize(model)")


def test_the_line_to_paste_repeats_the_streams_other_arguments(model, frames, monkeypatch):
    monkeypatch.setattr("skimconv.models.sweeping.report._LEAST_SPEED_UP", 0)
    report = sc.Stream(model, layer_thresholds={"2": 0.001}, exact=True).sweep(frames, **ONE)
    line, names = str(report).splitlines()[-1], {"sc": sc, "model": model}
    exec(line, names)
    assert names["stream"].layer_thresholds == {"2": 0.001}
    assert "exact=True" in line


def test_the_plot_shows_the_trade_and_what_was_recomputed(model, frames, tmp_path):
    report = sc.Stream(model).sweep(frames, **ONE)
    trade, picture, _ = report.plot(tmp_path / "sweep.png").axes
    (setting,) = report.settings
    assert trade.lines[0].get_xydata().tolist() == [[setting.error, setting.speed_up]]
    frame, work = (torch.tensor(image.get_array().data) for image in picture.images)
    expected = torch.zeros(16, 16)
    expected[7:13, 1:7] = 100
    torch.testing.assert_close(work, expected)
    torch.testing.assert_close(frame, frames[3][0, 0])
    assert "frame 3" in picture.get_title()
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("layer", "shape", "work", "panels"),
    [
        (nn.Conv1d(2, 4, 1), (2, 2, 9), 1, 3),
        (nn.Conv3d(2, 4, 1), (1, 2, 3, 4, 5), 1, 3),
        (nn.Softmax(1), (1, 4), None, 1),
    ],
)
def test_other_ranks(layer, shape, work, panels):
    report = sc.Stream(layer.eval()).sweep([torch.zeros(shape), torch.ones(shape)], **ONE)
    assert report.settings[0].work == work
    assert len(report.plot().axes) == panels


def test_only_the_plot_needs_matplotlib(model, frames, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    report = sc.Stream(model).sweep(frames, **ONE)
    assert "Speed-up" in str(report)
    assert str(report).isascii()
    with pytest.raises(ImportError, match="'plot' extra"):
        report.plot()


@pytest.mark.parametrize("progress", [False, True])
def test_progress_is_shown_if_asked_for(model, frames, capsys, progress):
    sc.Stream(model).sweep(frames, progress=progress, **ONE)
    output, errors = capsys.readouterr()
    assert output == ""
    assert "100%" in errors if progress else errors == ""


@pytest.mark.parametrize(
    ("given", "kind", "words"),
    [
        ({"frames": 3}, TypeError, "frames is a int"),
        ({"frames": [torch.ones(1, 3, 4, 4)]}, ValueError, "frames has 1 entries"),
        ({"frames": [torch.ones(1, 3, 4, n) for n in (4, 5)]}, ValueError, "frames differ"),
        ({"metric": "iou"}, TypeError, "metric is 'iou'"),
        ({"metric": torch.sub}, TypeError, "metric returned a Tensor"),
        ({"thresholds": 0.1}, TypeError, "thresholds is 0.1"),
        ({"thresholds": []}, ValueError, "thresholds is empty"),
        ({"tolerances": [0, -1]}, ValueError, r"tolerances\[1\] is -1"),
        ({"max_error": math.nan}, ValueError, "max_error is nan"),
        ({"progress": print}, TypeError, "progress is"),
    ],
)
def test_bad_input(model, frames, given, kind, words):
    with pytest.raises(kind, match=words):
        sc.Stream(model).sweep(**{"frames": frames} | ONE | given)
