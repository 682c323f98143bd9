"""Each kind of file gives the mask that the documentation describes."""

import struct
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from skimconv.cli.demo import read_scene, video
from support.data import data_file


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


def test_video_tags_need_not_be_utf_8(write_video):
    path = write_video("clip.avi", frames_changing(10))
    content = path.read_bytes()
    assert b"Lavf" in content  # the muxer's name for itself
    path.write_bytes(content.replace(b"Lavf", b"L\xe4vf"))
    assert read_scene(path).mask.sum() == 12 * 12


def test_large_video_is_shrunk(write_video):
    scene = read_scene(write_video("hd.mkv", [np.zeros((1080, 1920, 3), np.uint8)] * 2))
    assert scene.mask.shape == (720, 1280)
    assert "1920 x 1080 shrunk to 1280 x 720" in scene.source


@pytest.mark.skipif(
    not hasattr(av.VideoStream, "set_display_rotation"), reason="this PyAV cannot write a rotation"
)
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_video_is_turned_as_a_player_turns_it(write_video, degrees, is_mirrored):
    stored = frames_changing(10, 10)
    path = write_video("phone.mov", stored, "png", "rgb24", turn=(degrees, is_mirrored))
    upright = np.rot90(stored, degrees // 90, axes=(1, 2))[:, :, :: -1 if is_mirrored else 1]
    np.testing.assert_array_equal(list(video.frames(path)), upright, strict=True)
    scene, expected = read_scene(path), read_scene(write_video("upright.mkv", upright.copy()))
    assert torch.equal(scene.mask, expected.mask)
    assert scene.source.endswith(f"{upright.shape[2]} x {upright.shape[1]}")


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1"])
def test_image_mask_is_its_edges(square_image, mode):
    with Image.open(square_image) as image:
        image.convert(mode).save(square_image)
    assert torch.equal(read_scene(square_image).mask, SQUARE_EDGES)


@pytest.mark.parametrize("mode", ["CMYK", "LAB", "YCbCr", "PA"])
def test_tiff_in_another_colour_space(square_image, tmp_path, mode):
    with Image.open(square_image) as image:
        # Pillow 12 cannot read its own YCbCr without compression.
        image.convert(mode).save(tmp_path / "print.tif", compression="tiff_lzw")
    assert torch.equal(read_scene(tmp_path / "print.tif").mask, SQUARE_EDGES)


def grey_square(dtype, ground, square):
    return np.where(rectangle((10, 20), (30, 40)), square, ground).astype(dtype)


def scene_of(values, path):
    Image.fromarray(values).save(path)
    return read_scene(path)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("a.png", "u2", 65535),
        ("a.pgm", "u2", 65535),
        ("a.tif", ">u2", 65535),
        ("a.tif", "i4", 65535),
        ("a.tif", "f4", 1),
    ],
)
def test_deep_grey_image_that_fills_its_usual_range_keeps_it(tmp_path, name, dtype, white):
    scene = scene_of(grey_square(dtype, 0.2 * white, 0.8 * white), tmp_path / name)
    assert torch.equal(scene.picture[0], torch.tensor(grey_square("f4", 51, 204)) / 255)
    assert scene.source.endswith(f"0 as black and {white} as white")


@pytest.mark.parametrize(
    ("name", "dtype", "ground", "square"),
    [
        ("labels.png", "u2", 0, 3),
        ("twelve bits.png", "u2", 100, 4000),
        ("thermal.tif", "u2", 29_000, 30_000),
        ("tomogram.tif", "i4", -1000, 400),
        ("counts.tif", "i4", 70_000, 2_000_000_000),
        ("depth.tif", "f4", 2.5, 9),
        ("bytes.tif", "f4", 20, 250),
        ("faint.tif", "f4", 1e-6, 1e-4),
        ("signed.tif", "f4", -0.75, 0.5),
    ],
)
def test_other_deep_grey_image_is_stretched(tmp_path, name, dtype, ground, square):
    scene = scene_of(grey_square(dtype, ground, square), tmp_path / name)
    assert torch.equal(scene.picture[0], rectangle((10, 20), (30, 40)).float())
    assert scene.source.endswith(f"{ground:g} as black and {square:g} as white")


def test_unsigned_32_bits_do_not_wrap(tmp_path):
    path = tmp_path / "counts.tif"
    Image.fromarray(grey_square("u4", 5, 4e9).view("i4")).save(path)
    signed, unsigned = (struct.pack("<HHII", ExifTags.Base.SampleFormat, 3, 1, n) for n in (2, 1))
    path.write_bytes(path.read_bytes().replace(signed, unsigned))  # Pillow writes only the first.
    assert torch.equal(read_scene(path).picture[0], rectangle((10, 20), (30, 40)).float())


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("stray", "shown"), [(1e6, 1), (-9999, 0), (np.inf, 1), (np.nan, 0)])
def test_stray_value_does_not_hide_the_picture(tmp_path, stray, shown):
    values, expected = grey_square("f4", 2, 9), rectangle((10, 20), (30, 40)).float()
    values[0, 0], expected[0, 0] = stray, shown
    assert torch.equal(scene_of(values, tmp_path / "depth.tif").picture[0], expected)


def test_lone_dot_is_no_stray(tmp_path):
    values = np.zeros((48, 64), "u2")
    values[5, 5] = 7
    assert torch.equal(scene_of(values, tmp_path / "dot.png").mask, rectangle((4, 7), (4, 7)))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("value", [0, 7, np.nan])
def test_flat_float_image_has_no_edges(tmp_path, value):
    assert not scene_of(grey_square("f4", value, value), tmp_path / "flat.tif").mask.any()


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
    assert low < read_scene(data_file(name)).density < high
