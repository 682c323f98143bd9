from types import SimpleNamespace
from unittest import mock

import torch

from skimconv.backends import autotune


def test_the_best_trial_counts_but_not_the_call_that_compiles(monkeypatch):
    readings, call = iter([0, 1, 10, 15, 20, 23, 30, 34]), mock.Mock()
    monkeypatch.setattr(autotune, "time", SimpleNamespace(perf_counter=lambda: next(readings)))
    assert (autotune.seconds(call, torch.device("cpu")), call.call_count) == (3, 4)


def test_a_count_made_in_inference_mode_serves_outside_it():
    with torch.inference_mode():
        count = autotune.LatestCount(7, torch.zeros(1, dtype=torch.int32))
    assert count.read() == 7
    count.request(torch.tensor([9], dtype=torch.int32))
    assert count.read() == 9
