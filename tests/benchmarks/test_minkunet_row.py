"""The MinkUNet row, on a made-up scan with a narrow network."""

import numpy as np
import pytest

from benchmarks.case import Layout
from benchmarks.check import check_trial
from benchmarks.rows.minkowski import DEPTHS, STREET, WIDTHS
from benchmarks.workloads.minkunet import MinkUNet, Segmentation


@pytest.mark.parametrize("optimized", [False, True])
def test_both_sides_agree(optimized, tmp_path, monkeypatch):
    monkeypatch.setenv("SKIMCONV_DATA", str(tmp_path))
    (tmp_path / "lidar").mkdir()
    points = np.random.default_rng(0).normal([35, 0, -1, 0], 0.2, (600, 4))
    points.astype("<f4").tofile(tmp_path / STREET.names[0])
    workload = Segmentation(STREET, (4, 6, 8, 8, 8, 6, 4, 4), (1, 2, *[1] * 6), optimized)
    voxels = workload.draw(1)
    check_trial(workload.prepare(Layout.CHANNELS_LAST), voxels, workload.depth)
    assert workload.work(voxels).flops > 2 * len(voxels.coords) * 4 * 32


def test_the_network_has_the_size_of_minkunet34c():
    count = sum(parameter.numel() for parameter in MinkUNet(WIDTHS, DEPTHS).parameters())
    assert round(count / 1e6, 1) == 37.9
