"""The masked workloads: their masks, their work and their comparison with the peer."""

import numpy as np
import pytest
import torch

import skimconv as sc
from benchmarks.case import Layout, UnavailableError, Work
from benchmarks.check import WrongResultError, check_trial
from benchmarks.rows.masked import STREET
from benchmarks.workloads.layer import Layer
from benchmarks.workloads.masked import MaskedForward
from benchmarks.workloads.masks import Blocks

LAYER = Layer(3, 8, (16, 20))


@pytest.mark.parametrize("side", [1, 16])
def test_masks_differ_but_keep_their_density_and_blocks(side):
    first, second = (Blocks(0.1, side).draw((160, 320), seed) for seed in (0, 1))
    assert first.sum() == second.sum() == 160 * 32
    assert not first.equal(second)
    per_block = first.view(160 // side, side, 320 // side, side).sum((1, 3))
    assert per_block.unique().tolist() == [0, side * side]


def test_birds_eye_cells(tmp_path, monkeypatch):
    monkeypatch.setenv("SKIMCONV_DATA", str(tmp_path))
    with pytest.raises(UnavailableError, match=r"street_0\.bin"):
        STREET.draw((400, 352), 0)
    (tmp_path / "lidar").mkdir()
    points = [[1.1, -39.5, 0, 9], [5, 5, 1.5, 9], [-1, 0, 0, 9]]  # inside, above, behind
    np.array(points, "<f4").tofile(tmp_path / STREET.scan)
    assert STREET.draw((400, 352), 0).nonzero().tolist() == [[2, 5]]
    assert STREET.draw((400, 352), 3).nonzero().tolist() == [[2, 8]]


def test_work_counts_active_windows_without_padding():
    mask = torch.zeros(LAYER.size, dtype=torch.bool)
    mask[0, 0] = mask[5, 5] = mask[5, 6] = True
    pairs, inputs = 4 + 9 + 9, 4 + 12
    traffic = 4 * (inputs * 3 + 3 * 8 + 8 * 3 * 9) + mask.numel()
    assert MaskedForward(LAYER, Blocks(0, 1)).work(mask) == Work(2 * pairs * 3 * 8, traffic)


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize(("into_out", "peer_masks"), [(False, True), (True, False), (True, True)])
def test_the_mask_has_to_be_honoured(layout, into_out, peer_masks, monkeypatch):
    workload = MaskedForward(LAYER, Blocks(0.3, 4), into_out, peer_masks)
    trial = workload.prepare(layout)
    check_trial(trial, workload.draw(0))

    conv = sc.conv
    monkeypatch.setattr(sc, "conv", lambda *args, **named: conv(*args, **named | {"mask": None}))
    with pytest.raises(WrongResultError):
        check_trial(trial, workload.draw(1))
