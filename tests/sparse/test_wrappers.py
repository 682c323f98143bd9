"""What a wrapper of a sparse model keeps between calls, and what its profile shows."""

import json
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import skimconv as sc
from skimconv.backends.llvm.sparse import LlvmNeighbours
from skimconv.core import memory
from skimconv.jit.kernel import Variant
from sparse.checks import random_sparse
from sparse.fusion import Written, calibrated, check, plane, residual_block
from sparse.network import seeded_network

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_a_u_net_on_features_and_coordinates_is_not_captured_again_and_again():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = seeded_network(norm=nn.BatchNorm1d), nn.Conv2d(2, 4, 3)

        def forward(self, features, coords):
            y = self.body(sc.SparseTensor(features, coords, (8, 8, 8), 2))
            return self.head(y.to_dense().sum(2).repeat(1, 1, 16, 16)), y.features

    model = calibrated(Outer())
    fast, attempts = sc.optimize(model), []
    for share in 0.1, 0.2, 0.15, 0.0, 0.3:
        x = random_sparse((8, 8, 8), 2, share)
        found, expected = fast(x.features, x.coords), model(x.features, x.coords)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
        attempts.append(fast._captures.attempts)
    assert attempts[-1] <= 2
    with pytest.raises(RuntimeError, match="it has layers on sparse input"):
        sc.optimize(model, strict=True)(x.features, x.coords)


def test_weights_are_packed_once_and_again_after_loading():
    model = Written(residual_block)
    fast, original = sc.optimize(model), Variant.launch

    def packings():
        with mock.patch.object(Variant, "launch", autospec=True, side_effect=original) as launch:
            fast(plane()())
        return sum(call.kwargs.get("weight") is not None for call in launch.call_args_list)

    assert [packings(), packings(), packings()] == [2, 0, 0]
    model = Written(residual_block)
    fast.load_state_dict(model.state_dict())
    check(model, plane(), fast)
    check(model, plane(), pickle.loads(pickle.dumps(fast)))


def test_memory_is_reused_but_no_result_is_overwritten():
    model = Written(residual_block, channels=64)
    fast, inputs = sc.optimize(model), [random_sparse((40, 40), 64, 0.5 + n / 99) for n in range(4)]
    held = [fast(x) for x in inputs]
    for x, y in zip(inputs, held, strict=True):
        torch.testing.assert_close(y.features, model(x).features, rtol=1e-4, atol=1e-4)
    blocks = {each.address for _, each in fast._parts.sparse._workspace._blocks}
    del held, y
    assert fast(inputs[0]).features.data_ptr() in blocks


def test_no_more_memory_is_kept_than_is_allowed(monkeypatch):
    monkeypatch.setattr(memory.recycler, "allowance", 600_000)
    fast = sc.optimize(Written(residual_block, channels=64))
    fast(random_sparse((40, 40), 64, 0.5))
    assert 0 < sum(size for size, _ in fast._parts.sparse._workspace._blocks) <= 600_000


def test_profile_has_sites_pairs_and_the_time_of_maps():
    model, x = calibrated(seeded_network(norm=nn.BatchNorm1d)), random_sparse((8, 8, 8), 2)
    original = LlvmNeighbours.__init__
    with mock.patch.object(LlvmNeighbours, "__init__", autospec=True, side_effect=original) as made:
        report = sc.profile(model, x, repeats=2)
    assert sum(call.args[1] is call.args[2] is x.sites for call in made.call_args_list) >= 4
    marks = x.with_features(torch.ones(len(x.features), 1)).to_dense()
    pairs = int((F.conv3d(marks, torch.ones(1, 1, 3, 3, 3), padding=1) * marks).sum())
    stem, *others = report.layers
    assert (stem.name, stem.sites, stem.pairs) == ("stem.0", len(x.features), pairs)
    assert stem.multiply_adds == pairs * 2 * 8
    assert stem.multiply_adds + stem.skipped_multiply_adds == 2 * 8**3 * 27 * 2 * 8
    assert 0 < stem.map_seconds < stem.seconds
    assert {"down.0", "down.1", "max_pool", "sum_pool", "up"} < {each.name for each in others}
    assert all(words in report.text() for words in ("Sites", "Pairs", "Maps ms", "neighbour maps"))
    assert json.loads(report.to_json())["layers"][0]["pairs"] == pairs
    counts = []
    for each in model, sc.optimize(model):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            each(x)
        counts.append(counter.get_total_flops())
    linear = len(x.features) * 16 * 2
    assert counts == [2 * (sum(each.multiply_adds for each in report.layers) + linear)] * 2
