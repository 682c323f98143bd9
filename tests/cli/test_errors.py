"""A mistake gets one line and a failing status, before any work and with nothing lost."""

import errno
import json
import os
import shlex
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from skimconv.cli.demo import masked
from support.system import NO_FILE, NO_FOLDER, NOT_A_FOLDER

# A warning would be a second line on standard error.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

NOISE = np.random.default_rng(0).integers(0, 256, (50, 48, 64, 3), dtype=np.uint8)


@pytest.fixture
def refusal(skimconv):
    """Runs a demo that must fail before it prints anything, and returns the one line."""

    def run(*arguments):
        status, output, errors = skimconv("demo", *arguments)
        assert (status, output) == (1, "")
        (line,) = errors.splitlines()
        assert line.startswith("skimconv: error: ")
        return line

    return run


def cut(path, share):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * share)])


@pytest.mark.parametrize("suffix", [".mp4", ".png", ".bin", ".npy"])
@pytest.mark.parametrize(
    ("create", "words"),
    [
        (lambda path: None, NO_FILE),
        (Path.touch, "empty"),
        (Path.mkdir, "not a regular file"),
        (lambda path: path.write_text("Only some words.\n"), "not a"),
    ],
    ids=["absent", "empty", "folder", "text"],
)
def test_unusable_file(refusal, tmp_path, suffix, create, words):
    path = tmp_path / f"input{suffix}"
    create(path)
    named, _, why = refusal(path).partition(f"{path}: ")
    assert named.endswith("cannot read ")
    assert words in why


def test_unknown_suffix_lists_the_known_ones(refusal, tmp_path):
    (tmp_path / "notes.txt").write_text("words")
    assert "one of .mp4, " in refusal(tmp_path / "notes.txt")


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})],
)
def test_cut_video(refusal, masked_demo, write_video, name, options):
    path = write_video(name, NOISE, "mpeg4", "yuv420p", **options)
    assert masked_demo(path)[0] == 0
    cut(path, 0.5)
    why = refusal(path).partition(f"{path}: ")[2]
    assert "truncated" in why or "damaged" in why


def test_video_of_one_frame(refusal, write_video):
    assert "at least two frames" in refusal(write_video("still.mkv", NOISE[:1]))


def test_sound_without_pictures(refusal, tmp_path):
    with wave.open(str(tmp_path / "sound.avi"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    assert "no video stream" in refusal(tmp_path / "sound.avi")


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp", ".gif", ".ppm", ".tif", ".webp"])
@pytest.mark.parametrize("share", [0.01, 0.5])
def test_cut_image(refusal, tmp_path, suffix, share):
    path = tmp_path / f"noise{suffix}"
    Image.fromarray(NOISE[0]).save(path)
    cut(path, share)
    assert f"cannot read {path}" in refusal(path)


def test_image_too_large_to_decode(refusal, square_image, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert "exceeds limit" in refusal(square_image)


@pytest.mark.parametrize("share", [0.003, 0.051, 0.502])
@pytest.mark.parametrize("suffix", [".bin", ".npy"])
def test_cut_scan(refusal, tmp_path, suffix, share):
    path = tmp_path / f"scan{suffix}"
    points = np.zeros((101, 4), "<f4")
    points.tofile(path) if suffix == ".bin" else np.save(path, points)
    cut(path, share)
    assert "it is truncated" in refusal(path)


@pytest.mark.parametrize(
    ("points", "words"),
    [
        (np.zeros((5, 2)), "float64 of shape [5, 2]"),
        (np.zeros(12), "float64 of shape [12]"),
        (np.zeros((5, 3), complex), "complex128 of shape [5, 3]"),
        (np.zeros((5, 3), object), "not a NumPy array of numbers"),
        (np.zeros((4, 500)), "float64 of shape [4, 500], so transpose it"),
        (np.zeros((0, 3)), "none of its 0 points"),
        (np.full((5, 3), 1000.0), "none of its 5 points lies in x 0 to 70.4"),
    ],
)
def test_array_that_is_no_scan(refusal, tmp_path, points, words):
    np.save(tmp_path / "scan.npy", points)
    assert words in refusal(tmp_path / "scan.npy")


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("av", "video", ["a.mp4"]),
        ("PIL.Image", "image", ["a.png"]),
        ("matplotlib", "plot", ["--plot", "plot.png"]),
    ],
)
def test_missing_extra_is_named(refusal, monkeypatch, tmp_path, module, extra, arguments):
    monkeypatch.chdir(tmp_path)
    for name in ("a.mp4", "a.png"):
        Path(name).write_text("content")
    monkeypatch.setitem(sys.modules, module, None)
    line = refusal(*arguments)
    assert f"the '{extra}' extra" in line
    assert f"[{extra}]" in line


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"dir_info": {"editable": True}}, ["--editable", "{project}[plot]"]),
        ({"dir_info": {}}, ["{project}[plot]"]),
        ({"dir_info": {}, "url": "file:///since/deleted"}, ["skimconv[plot]"]),
        ({"archive_info": {}}, ["skimconv[plot]"]),
        (None, ["skimconv[plot]"]),
    ],
)
def test_install_command_fits_the_installation(refusal, monkeypatch, tmp_path, origin, expected):
    project = tmp_path / "my project"
    project.mkdir()
    record = origin and json.dumps({"url": project.as_uri(), **origin})
    monkeypatch.setattr("skimconv.cli.errors._origin_record", lambda: record)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    line = refusal("--plot", tmp_path / "plot.png").partition("extra: ")[2]
    command = [word.strip('"') for word in shlex.split(line, posix=os.name == "posix")]
    arguments = [word.format(project=project) for word in expected]
    assert command == [sys.executable, "-m", "pip", "install", *arguments]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("absent/plot.png", NO_FOLDER),
        ("square.png/plot.png", NOT_A_FOLDER),
        ("folder.png", "not a regular file"),
        ("plot.doc", "one of .png, .pdf, .svg"),
        ("square.png", "it is the input file"),
    ],
)
def test_unusable_plot_path(refusal, square_image, tmp_path, name, words):
    (tmp_path / "folder.png").mkdir()
    content = square_image.read_bytes()
    line = refusal(square_image, "--plot", tmp_path / name)
    assert f"cannot write the plot to {tmp_path / name}" in line
    assert words in line
    assert square_image.read_bytes() == content
    assert {path.name for path in tmp_path.iterdir()} == {"folder.png", "square.png"}


def test_read_only_plot(refusal, tmp_path, monkeypatch):
    path = tmp_path / "plot.png"
    path.touch()
    monkeypatch.setattr(os, "access", lambda *_: False)  # No mode bits would stop root.
    assert "read-only" in refusal("--plot", path)


def test_full_disk_keeps_the_old_plot(skimconv, square_image, monkeypatch):
    def write_half(figure, path, **options):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Figure, "savefig", write_half)
    path = square_image.with_name("plot.png")
    path.write_text("old")
    status, _, errors = skimconv("demo", square_image, "--plot", path)
    assert status == 1
    assert errors == f"skimconv: error: cannot write the plot to {path}: No space left on device\n"
    assert path.read_text() == "old"
    assert set(path.parent.iterdir()) == {path, square_image}


def test_interruption_has_no_traceback(skimconv, square_image, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(masked, "compare", interrupt)
    status, _, errors = skimconv("demo", square_image)
    assert (status, errors) == (130, "")


def test_stream_needs_a_video(refusal, square_image):
    assert "needs a video" in refusal(square_image, "--only", "stream")


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "dance",
        "demo a.png b.png",
        "demo --only dance",
        "demo --frames 1",
        "profile a:b",
        "profile a:b 1x0x8",
        "profile a:b 1x3x",
        "profile a:b 1x3 --mask 10",
        "profile a:b 1x3 --mask nan",
        "profile a:b 1x3 --mask 0.1 --stream 0.1",
        "profile a:b 1x3 --repeats 0",
    ],
)
def test_wrong_arguments_show_the_usage(skimconv, capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        skimconv(*arguments.split())
    assert capsys.readouterr().err.startswith("usage: skimconv")
