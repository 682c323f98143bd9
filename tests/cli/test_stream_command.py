"""`skimconv stream`, on models in the current folder."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import skimconv as sc
from skimconv.models.sweeping import replay

pytestmark = pytest.mark.usefixtures("_project", "_clip")

ONE = "--threshold", "2%", "--tolerance", "0"


@pytest.fixture
def given_frames(skimconv, monkeypatch):
    """Runs the command, and returns the frames that it swept."""
    found, sweep = [], sc.Stream.sweep

    def watched(stream, frames, *others, **named):
        found.extend(frames)
        return sweep(stream, frames, *others, **named)

    def run(*arguments):
        monkeypatch.setattr(sc.Stream, "sweep", watched)
        assert skimconv("stream", "nets:same", *arguments, *ONE)[0] == 0
        return found

    return run


def rows(output):
    """By threshold and tolerance: the work and the error."""
    found = re.findall(r"(?m)^ +(\S+%) +(\S+) +\S+ +\S+x +(\d+%)? +(\S+) +\S+", output)
    return {(threshold, tolerance): (work, float(e)) for threshold, tolerance, work, e in found}


def test_it_shows_progress_every_setting_and_a_plot(skimconv, llvm):
    status, output, errors = skimconv("stream", "nets:build", "clip.mkv", "--plot", "sweep.svg")
    assert status == 0
    assert re.fullmatch(r"building\nSwept .* 100% .*\n", errors)
    assert "frames 0 to 7, as [1, 3, 16, 24]" in output
    assert len(found := rows(output)) == 16
    assert found["0%", "0"] == (f"{(36 + 48) / 384:.0%}", pytest.approx(0, abs=1e-5))
    assert found["4%", "0"][0] == f"{36 / 384:.0%}"
    assert found["4%", "0"][1] > 1e-4
    assert "Recomputed in frame" in Path("sweep.svg").read_text()


@pytest.mark.parametrize(
    ("options", "threshold"),
    [("", 0.02), ("--white 255", 5.1), ("--mean 0.5 --std 0.2,0.25,0.1", 0.08)],
)
def test_a_threshold_is_a_share_of_the_pixel_range(skimconv, llvm, monkeypatch, options, threshold):
    monkeypatch.setattr("skimconv.models.sweeping.report._LEAST_SPEED_UP", 0)
    arguments = f"stream nets:build clip.mkv --max-error 1 {options}".split()
    _, output, _ = skimconv(*arguments, *ONE)
    assert list(rows(output)) == [("2%", "0")]
    names = {"sc": sc, "model": nn.Identity().eval()}
    exec(output.splitlines()[-1], names)
    assert names["stream"].threshold == threshold


@pytest.mark.parametrize(
    ("options", "colour"),
    [
        ("", [1, 0.4, 0.2]),
        ("--channels bgr --mean 0.2,0,0 --std 1,2,4 --channels-last", [0, 0.2, 0.25]),
        ("--white 255 --mean 127 --std 128", [1, -25 / 128, -76 / 128]),
        ("--channels gray", [0.299 + 0.587 * 0.4 + 0.114 * 0.2]),
    ],
)
def test_normalisation(given_frames, options, colour):
    frame = given_frames("clip.mkv", *options.split())[1]
    assert frame[0, :, 9, 9].tolist() == pytest.approx(colour, abs=1e-6)
    assert frame.is_contiguous() != ("--channels-last" in options)


@pytest.mark.parametrize(("count", "expected"), [(2, [5, 6]), (99, [5, 6, 7])])
def test_first_frame_and_number_of_frames(given_frames, count, expected):
    frames = given_frames("clip.mkv", "--start", 5, "--frames", count, "--white", 255)
    assert [frame[0, 0, 0, 0] for frame in frames] == expected


def test_size_is_that_of_the_upright_picture(given_frames, write_video):
    write_video("phone.mov", np.zeros((2, 16, 24, 3), np.uint8), "png", "rgb24", turn=(90, False))
    assert given_frames("phone.mov", "--size", "10x14")[0].shape == (1, 3, 14, 10)


def test_an_exported_program(skimconv, llvm):
    model = nn.Sequential(nn.Conv2d(3, 16, 1)).eval()
    torch.export.save(torch.export.export(model, (torch.rand(1, 3, 16, 24),)), "net.pt2")
    status, output, errors = skimconv("stream", "net.pt2", "clip.mkv", *ONE, "--frames", 4)
    assert status == 0
    assert rows(output)["2%", "0"][0] == f"{16 / 384:.0%}"
    assert "warning" not in errors


def test_a_detector_runs_with_a_metric_and_warns_once(skimconv):
    arguments = "nets:Detector", "clip.mkv", "--metric", "nets:missed", "--tolerance", 0
    status, output, errors = skimconv("stream", *arguments, "--thresholds", "0,1")
    assert status == 0
    assert [error > 0 for _, error in rows(output).values()] == [False, True]
    assert errors.count("skimconv: warning: Detector cannot be captured") == 1


def test_a_long_clip_is_not_held_in_memory(skimconv, write_video, monkeypatch):
    write_video("long.mkv", np.zeros((60, 10, 14, 3), np.uint8))
    monkeypatch.setattr(replay, "_MOST_KEPT_BYTES", 10_000)
    alive = []

    def counting(result, reference):
        if not alive:
            tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
            alive.append(sum(each.numel() == result.numel() for each in tensors))
        return 0

    monkeypatch.setattr("skimconv.cli.stream._metric", lambda _: counting)
    assert "frames 0 to 59" in skimconv("stream", "nets:same", "long.mkv", *ONE)[1]
    assert 2 <= alive[0] < 30


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("nets.py clip.mkv", "a .pt2 file or module:factory"),
        ("nets:same absent.mp4", "cannot read absent.mp4: No such file"),
        ("nets:same nets.py", "cannot read nets.py: it"),
        ("nets:same clip.mkv --start 7", "fewer than two frames from frame 7 on"),
        ("nets:gray clip.mkv", "the model fails on input of shape [1, 3, 16, 24]"),
        ("nets:same clip.mkv --mean 0,0", "--mean has 2 numbers"),
        ("nets:same clip.mkv --mean 127", "add --white 255"),
        ("nets:Detector clip.mkv", "--metric"),
        ("nets:same clip.mkv --metric missed", "must be module:function"),
        ("nets:same clip.mkv --metric nets:absent", "cannot find nets:absent"),
        ("nets:same clip.mkv --metric nets:number", "must be a function"),
        ("nets:same clip.mkv --metric nets:broken_metric", "KeyError: 'boxes'"),
        ("nets:same clip.mkv --plot absent/a.png", "cannot write the plot"),
    ],
)
def test_mistake_gets_one_line(skimconv, arguments, words):
    status, output, errors = skimconv("stream", *arguments.split())
    assert (status, output) == (1, "")
    (line,) = errors.splitlines()
    assert line.startswith("skimconv: error: ")
    assert words in line


@pytest.mark.parametrize(
    "option",
    ["--size=0x9", "--std=0", "--mean=nan", "--threshold=5", "--frames=1", "--max-error=-1"],
)
def test_wrong_argument_is_named(skimconv, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        skimconv("stream", "nets:same", "clip.mkv", option)
    assert f"{option.partition('=')[0]}: '" in capsys.readouterr().err
