"""A `.bin` scan is read as its name or the options say, and never scrambled in silence."""

import numpy as np
import pytest
import torch

from skimconv.cli.demo import read_scene
from skimconv.cli.demo.lidar import Layout
from skimconv.cli.errors import CommandError
from support.data import data_file

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

COUNT = 1680  # Its numbers fill whole points of every length from 3 to 8.
LAYOUTS = [(columns, dtype) for columns in (3, 4, 5, 6, 7) for dtype in ("float32", "float64")]


def drawn(extent):
    return np.random.default_rng(0).uniform(-1, 1, (COUNT, 3)) * extent


SCANS = {
    "street": lambda: drawn([50, 30, 1.5]),
    "room": lambda: drawn([3, 2, 1.2]),
    "real": lambda: np.fromfile(data_file("lidar/street_0.bin"), "<f4").reshape(-1, 4)[
        : 70 * COUNT, :3
    ],
}


def write(path, points, columns, dtype="float32"):
    attributes = np.random.default_rng(1).integers(0, 32, (len(points), columns - 3))
    np.hstack([points.astype("float32"), attributes]).astype(dtype).tofile(path)
    return path


def true_picture(points, folder):
    np.save(folder / "true.npy", points.astype("float32"))
    return read_scene(folder / "true.npy").picture


def complaint(path, layout=None):
    try:
        return read_scene(path, layout).doubt
    except CommandError as error:
        return str(error)


@pytest.mark.parametrize(("name", "columns"), [("a.bin", 4), ("a.pcd.bin", 5), ("A.PCD.BIN", 5)])
def test_the_name_gives_the_columns(tmp_path, name, columns):
    points = SCANS["street"]()
    scene = read_scene(write(tmp_path / name, points, columns))
    assert torch.equal(scene.picture, true_picture(points, tmp_path))


@pytest.mark.parametrize(("columns", "dtype"), LAYOUTS)
@pytest.mark.parametrize("scan", SCANS)
def test_a_scan_is_read_with_its_layout_and_doubted_without(tmp_path, scan, columns, dtype):
    points = SCANS[scan]()
    for name, usual in ("scan.bin", 4), ("scan.pcd.bin", 5):
        path = write(tmp_path / name, points, columns, dtype)
        scene = read_scene(path, Layout(columns, dtype))
        assert torch.equal(scene.picture, true_picture(points, tmp_path))
        assert not scene.doubt
        if (columns, dtype) != (usual, "float32"):
            assert "--columns sets the numbers in a point, and --dtype" in complaint(path)


def test_float64_whose_low_halves_are_zero_is_doubted(tmp_path):
    path = write(tmp_path / "scan.bin", SCANS["street"]().round(), 4, "float64")
    assert "implausible" in complaint(path)


@pytest.mark.parametrize("missing", [0, np.nan])
def test_missing_returns_are_plausible(tmp_path, missing):
    points = SCANS["street"]()
    points[100:] = missing
    scene = read_scene(write(tmp_path / "scan.bin", points, 4))
    assert torch.equal(scene.picture, true_picture(points, tmp_path))


@pytest.mark.parametrize(("stored", "said"), [(">f4", None), ("<i4", None), ("<f4", "float64")])
def test_numbers_of_another_type_are_doubted(tmp_path, stored, said):
    path = write(tmp_path / "scan.bin", np.abs(SCANS["street"]()), 4, stored)
    assert "too large or too small to be metres" in complaint(path, Layout(dtype=said))


def test_the_options_reach_the_reader(masked_demo, tmp_path):
    path = write(tmp_path / "scan.bin", SCANS["street"](), 3, "float64")
    status, output, errors = masked_demo(path, "--columns", 3, "--dtype", "float64")
    assert (status, errors) == (0, "")
    assert f"of {COUNT:,} points" in output


def test_a_true_scan_that_looks_scrambled_runs_with_a_warning(masked_demo, tmp_path):
    path = write(tmp_path / "cube.bin", drawn([2, 2, 2]), 4)
    status, _, errors = masked_demo(path)
    assert status == 0
    assert errors.startswith(f"skimconv: warning: {path}: it is implausible")


@pytest.mark.parametrize("file", [[], ["scan.npy"]])
@pytest.mark.parametrize("option", [("--columns", 5), ("--dtype", "float64")])
def test_the_options_need_a_bin(masked_demo, file, option):
    status, _, errors = masked_demo(*file, *option)
    assert status == 1
    assert "need a .bin scan" in errors
