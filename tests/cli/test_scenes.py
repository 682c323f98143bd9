"""Each kind of file gives the mask that the documentation describes."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from skimconv.cli.demo.files import read_scene

DATA = Path(os.environ.get("SKIMCONV_DATA", Path(__file__).parents[3] / "shared" / "data"))


def rectangle(rows, columns):
    mask = torch.zeros(48, 64, dtype=torch.bool)
    mask[slice(*rows), slice(*columns)] = True
    return mask


SQUARE_EDGES = rectangle((9, 21), (29, 41)) & ~rectangle((11, 19), (31, 39))


def frames_changing(*sides, step=40):
    """Frames in which a square of each given side changes in turn, in one channel."""
    frames = [np.zeros((48, 64, 3), np.uint8)]
    for side in sides:
        frames.append(frames[-1].copy())
        frames[-1][5 : 5 + side, 7 : 7 + side, 2] += step
    return frames


def test_video_mask_is_the_median_change_and_its_neighbours(write_video):
    scene = read_scene(write_video("clip.mkv", frames_changing(0, 0, 1, 30, 0, 20, 10)))
    assert "frames 5 and 6" in scene.source
    assert torch.equal(scene.mask, rectangle((4, 26), (6, 28)))


def test_nearly_still_video_gives_its_largest_change(write_video):
    scene = read_scene(write_video("clip.mkv", frames_changing(0, 2, 1)))
    assert torch.equal(scene.mask, rectangle((4, 8), (6, 10)))


@pytest.mark.parametrize("order", [1, -1], ids=["brighter", "darker"])
@pytest.mark.parametrize(("step", "active"), [(5, 0), (6, 12 * 12)])
def test_video_change_must_exceed_two_percent(write_video, order, step, active):
    scene = read_scene(write_video("clip.mkv", frames_changing(10, step=step)[::order]))
    assert scene.mask.sum() == active


def test_video_name_may_hold_a_colon(write_video, monkeypatch):
    path = write_video("take:2.mkv", frames_changing(10))
    monkeypatch.chdir(path.parent)
    assert read_scene(Path(path.name)).mask.sum() == 12 * 12


def test_large_video_is_shrunk(write_video):
    scene = read_scene(write_video("hd.mkv", [np.zeros((1080, 1920, 3), np.uint8)] * 2))
    assert scene.mask.shape == (720, 1280)
    assert "1920 x 1080 shrunk to 1280 x 720" in scene.source


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "1"])
def test_image_mask_is_its_edges(square_image, mode):
    with Image.open(square_image) as image:
        image.convert(mode).save(square_image)
    assert torch.equal(read_scene(square_image).mask, SQUARE_EDGES)


def test_sixteen_bit_image_keeps_its_contrast(tmp_path):
    pixels = np.where(rectangle((10, 20), (30, 40)), 60_000, 20_000).astype(np.uint16)
    Image.fromarray(pixels).save(tmp_path / "deep.png")
    assert torch.equal(read_scene(tmp_path / "deep.png").mask, SQUARE_EDGES)


def test_image_drawn_in_transparency_has_edges(tmp_path):
    pixels = np.zeros((48, 64, 4), np.uint8)
    pixels[10:20, 30:40, 3] = 255
    Image.fromarray(pixels).save(tmp_path / "logo.png")
    assert torch.equal(read_scene(tmp_path / "logo.png").mask, SQUARE_EDGES)


def test_large_photograph_is_turned_upright_and_shrunk(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # A quarter turn.
    Image.new("RGB", (1920, 1080)).save(tmp_path / "photo.JPG", exif=exif)
    assert read_scene(tmp_path / "photo.JPG").picture.shape == (3, 1280, 720)


@pytest.mark.parametrize("suffix", [".bin", ".npy"])
def test_scan_mask_is_its_occupied_cells(tmp_path, suffix):
    inside = [[0, -40, -3], [70.3, 39.9, 0.9], [10.1, 0.1, 0], [10.15, 0.15, -1]]
    outside = [[-0.1, 0, 0], [5, 40, 0], [5, 0, 1], [np.nan, 0, 0], [5, np.inf, 0]]
    points = np.pad(np.array(inside + outside, "<f4"), [(0, 0), (0, 1)])
    path = tmp_path / f"scan{suffix}"
    points.tofile(path) if suffix == ".bin" else np.save(path, points)

    scene = read_scene(path)
    assert "4 of 9 points" in scene.source
    assert scene.mask.shape == (352, 400)
    assert scene.mask.nonzero().tolist() == [[0, 0], [301, 199], [351, 399]]


@pytest.mark.parametrize(
    ("name", "low", "high"), [("lidar/street_0.bin", 0.044, 0.046), ("video/indoor.mp4", 0.01, 0.2)]
)
def test_real_data_is_sparse(name, low, high):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not in SKIMCONV_DATA ({DATA})")
    assert low < read_scene(DATA / name).density < high
