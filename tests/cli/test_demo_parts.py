"""The demo's parts after the masked layer."""

import math
import re

import numpy as np
import pytest
import torch
from PIL import Image

import skimconv as sc
from skimconv.cli.demo import contest, video

TITLES = ["Pruned weights", "Depthwise training", "Sparse input", "Whole model"]


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
    monkeypatch.setattr(contest, "_ROUNDS", 1)


@pytest.fixture
def clip(write_video):
    """In each of 27 steps 8 x 12 pixels change much, and the top row slowly fades in."""
    frames = np.zeros((28, 48, 64, 3), np.uint8)
    frames[1::2, 20:28, 30:42] = 200
    frames[:, 0] = np.arange(28)[:, None, None]
    return write_video("clip.mkv", frames)


def rows(output):
    """For each workload: three times, two speed-ups, the difference and the largest value."""
    found = re.findall(r"(?m)^ (\w+ \w+)" + r" +([-+.\de]+|nan)x?" * 7 + " *$", output)
    return {title: [None if n == "-" else float(n) for n in numbers] for title, *numbers in found}


def stream_differences(output):
    found = re.search(r"(\S+) from PyTorch on the held frames, and (\S+) on the true", output)
    return float(found[1]), float(found[2])


def test_demo_of_a_video_shows_every_part_equal_to_pytorch(skimconv, clip):
    status, output, errors = skimconv("demo", clip)
    assert (status, errors) == (0, "")
    assert "skimconv, masked, into out=" in output
    assert list(rows(output)) == TITLES
    for *_, difference, value in rows(output).values():
        assert difference < 1e-4 * value

    assert [title for title, row in rows(output).items() if row[1] is not None] == ["Whole model"]
    assert re.search(r"sc.optimize, .* 1.0x *\n sc.Stream, into out= +\S+ ms +\S+x +\S+x", output)

    assert "28/28" in output
    assert "Stopped" not in output
    assert "median of 2 checked" in output
    assert f"{(27 * 8 * 12 + 4 * 64) / (27 * 48 * 64):.1%} of the pixels" in output
    held, true = stream_differences(output)
    assert held < 1e-4 < true


def test_parts_run_with_an_empty_mask(skimconv, tmp_path):
    Image.new("RGB", (1, 1)).save(tmp_path / "dot.png")
    status, output, _ = skimconv("demo", tmp_path / "dot.png", "--only=sparse", "--only=model")
    assert status == 0
    assert [row[-2:] for row in rows(output).values()] == [[0, 0], [0, 0]]
    assert "masked layer" not in output


def test_plot_brings_the_masked_layer_back(skimconv, square_image, tmp_path):
    status, _, _ = skimconv("demo", square_image, "--only=sparse", "--plot", tmp_path / "a.svg")
    assert status == 0
    assert (tmp_path / "a.svg").exists()


@pytest.mark.parametrize("error", [0.5, math.nan])
def test_row_shows_the_times_and_a_wrong_result(skimconv, square_image, monkeypatch, error):
    right = [torch.tensor([-7.0]), torch.zeros(3)]
    wrong = [right[0], torch.tensor([0, -error, 0])]
    faulty = contest.Contest("Faulty layer", "", lambda: right, lambda: wrong, optimized=list)
    monkeypatch.setattr("skimconv.cli.demo.workloads.BY_NAME", {"pruned": lambda _: faulty})
    monkeypatch.setattr(contest, "interleaved_medians", lambda *_: [0.012, 0.003, 0.006])
    _, output, _ = skimconv("demo", square_image, "--only", "pruned")
    assert rows(output)["Faulty layer"] == pytest.approx([12, 6, 3, 4, 2, error, 7], nan_ok=True)


def test_stream_stops_at_the_limit_and_shows_a_stale_result(skimconv, clip, monkeypatch):
    def stale_stream(model, threshold):
        return lambda frame, out=None: model(frame) if out is None else out

    monkeypatch.setattr(sc, "Stream", stale_stream)
    _, output, _ = skimconv("demo", clip, "--only", "stream", "--frames", 4)
    assert "4/4" in output
    assert "Stopped at 4 frames" in output
    assert stream_differences(output)[0] > 0.1


def test_damage_found_while_streaming_is_one_line(skimconv, clip, monkeypatch):
    def damaged(path):
        raise ValueError("it is damaged")

    monkeypatch.setattr(video, "frames", damaged)
    status, _, errors = skimconv("demo", clip, "--only", "stream")
    assert (status, errors) == (1, f"skimconv: error: cannot read {clip}: it is damaged\n")
