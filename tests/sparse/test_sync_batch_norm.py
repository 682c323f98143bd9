"""`convert_sync_batchnorm`, PyTorch's and ours, against plain batch norm on the whole batch."""

import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import skimconv as sc
from sparse import sync_worker
from sparse.sync_worker import Network, batch, steps
from support.process import needs_gloo, run_two_ranks


@needs_gloo
def test_two_processes_act_as_one_also_where_one_has_no_sites(tmp_path):
    for rank, found in enumerate(run_two_ranks(sync_worker.__file__, tmp_path)):
        for name, with_dense_head in ("PyTorch's", False), ("ours", True):
            whole = steps(Network(with_dense_head), [0, 1])
            assert_close(found[name], [(y.chunk(2)[rank], *rest) for y, *rest in whole])
        assert_close(found["alone"], steps(Network(False), [rank]))


@pytest.mark.parametrize("kind", [nn.SyncBatchNorm, sc.nn.SyncBatchNorm])
def test_one_process_trains_and_evaluates_as_before(kind):
    plain, converted = Network(True), kind.convert_sync_batchnorm(Network(True))
    converted = pickle.loads(pickle.dumps(converted))
    assert type(converted.body[1]) is type(converted.head) is kind
    assert_close(steps(converted, [0]), steps(plain, [0]))
    assert_close(converted.eval()(batch(0, 1)), plain.eval()(batch(0, 1)))
    assert_close(converted.state_dict(), plain.state_dict())


@pytest.mark.parametrize("training", [True, False])
def test_without_running_statistics(training):
    x, ours = torch.randn(3, 2, 2, 3, 2, 2), sc.nn.SyncBatchNorm(2, track_running_stats=False)
    expected = nn.BatchNorm1d(2)(x.flatten(2)).view_as(x)
    assert_close(ours.train(training)(x), expected)
