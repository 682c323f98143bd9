"""What the commands print and save when all goes well."""

import io
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import skimconv as sc
from skimconv.backends.llvm import describe
from skimconv.cli import main
from skimconv.cli.demo import contest, masked, read_scene
from support.system import NO_FILE


def difference(output):
    return float(re.search(r"Largest difference from PyTorch: (\S+),", output)[1])


def test_demo_without_a_file_draws_a_scene_and_says_so(masked_demo, monkeypatch):
    monkeypatch.setattr(masked, "_ROUNDS", 1)
    status, output, errors = masked_demo()
    assert (status, errors) == (0, "")
    assert "a drawn scene" in output
    assert 'sc.backend("llvm")' in output
    assert 5 < float(re.search(r"Active +([\d.]+)%", output)[1]) < 15
    assert difference(output) < 1e-4


def test_demo_reports_the_share_the_times_and_the_speed_ups(masked_demo, square_image, monkeypatch):
    monkeypatch.setattr(masked, "interleaved_medians", lambda *_: [0.012, 0.006, 0.001, 0.003])
    _, output, _ = masked_demo(square_image)
    assert "2.6% (80 of 3,072 positions)" in output
    assert re.search(r"PyTorch, dense +12.00 ms +1.0x +0.5x", output)
    assert re.search(r"sc.optimize, .* 6.00 ms +2.0x +1.0x", output)
    assert re.search(r"into out= +1.00 ms +12.0x +6.0x", output)
    assert re.search(r"new output +3.00 ms +4.0x +2.0x", output)


@pytest.mark.parametrize("error", [0.5, float("nan")])
@pytest.mark.parametrize("into_out", [True, False])
def test_demo_shows_a_wrong_result(masked_demo, square_image, monkeypatch, into_out, error):
    conv = sc.conv

    def faulty_conv(*operands, out, **options):
        result = conv(*operands, out=out, **options)
        if (out is not None) == into_out:
            result[0, 0, 0, 0] = error
        return result

    monkeypatch.setattr(sc, "conv", faulty_conv)
    _, output, _ = masked_demo(square_image)
    assert difference(output) == pytest.approx(error, nan_ok=True)


@pytest.mark.parametrize("size", [(1, 1), (40, 30)])
def test_demo_runs_with_an_empty_mask(masked_demo, tmp_path, size):
    path = tmp_path / "[bold] $_$.png"  # Markup to Rich, and a broken formula to Matplotlib.
    Image.new("RGB", size).save(path)
    status, output, _ = masked_demo(path, "--plot", tmp_path / "plot.png")
    assert status == 0
    assert path.name in output
    assert "0.0% (0 of" in output
    assert difference(output) == 0


@pytest.mark.parametrize(
    ("name", "start"), [("plot.png", b"\x89PNG"), ("plot.PDF", b"%PDF"), ("plot.svg", b"<?xml")]
)
def test_plot_replaces_an_old_one_and_leaves_nothing_else(masked_demo, square_image, name, start):
    path = square_image.with_name(name)
    path.write_text("old")
    status, output, _ = masked_demo(square_image, "--plot", path)
    assert status == 0
    assert str(path) in output
    assert path.read_bytes().startswith(start)
    assert set(path.parent.iterdir()) == {path, square_image}


def test_plot_shows_the_input_the_mask_and_the_times(square_image):
    scene = read_scene(square_image)
    comparison = masked.Comparison(0.25, 0.2, 0.125, 0.5, 0.0, 1.0)
    sweep = masked.Sweep(0.25, {"blocks": [(0.0, 0.0), (1.0, 0.5)]})
    picture, mask, times = masked.draw(scene, comparison, sweep).axes

    assert np.array_equal(picture.images[0].get_array(), scene.picture.permute(1, 2, 0))
    assert np.array_equal(mask.images[0].get_array(), scene.mask)
    dense, curve, star = (line.get_xydata().tolist() for line in times.lines)
    assert {milliseconds for _, milliseconds in dense} == {250}
    assert curve == [[0, 0], [100, 500]]
    assert star == [[pytest.approx(100 * 80 / 3072), 125]]


def test_times_are_medians_of_turns_after_a_warm_up(monkeypatch):
    now = 0
    # Taken in any other order, or with the first round counted, these give other medians.
    durations = iter([900, 900, 1, 10, 8, 20, 2, 90])

    def call():
        nonlocal now
        now += next(durations)

    monkeypatch.setattr(contest, "time", SimpleNamespace(perf_counter=lambda: now))
    assert contest.interleaved_medians([call, call], rounds=3) == [2, 20]


def test_info_shows_the_machine_and_the_versions(skimconv):
    status, output, _ = skimconv("info")
    facts = dict(re.split(r"  +", line.strip(), maxsplit=1) for line in output.splitlines())
    assert status == 0
    assert facts.keys() > describe().keys()
    assert facts["Threads"] == str(torch.get_num_threads())
    assert facts["skimconv"] == sc.__version__
    assert facts["PyTorch"] == torch.__version__


def test_output_in_a_narrow_encoding_escapes_what_it_lacks(monkeypatch):
    monkeypatch.setenv("SKIMCONV_CACHE_DIR", "\u65e5")
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["info"]) == 0
    assert rb"\u65e5" in pipe.buffer.getvalue()


def test_module_exits_with_the_status_of_the_command(tmp_path):
    command = [sys.executable, "-m", "skimconv", "demo", "absent.mp4"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr == f"skimconv: error: cannot read absent.mp4: {NO_FILE}\n"
