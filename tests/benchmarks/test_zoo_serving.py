"""Z5's load and several callers, on tiny networks."""

import threading

import pytest
import torch

import skimconv as sc
from benchmarks.check import WrongResultError
from benchmarks.timing import Budget
from benchmarks.workloads import networks, runtimes
from benchmarks.workloads.masks import Blocks
from benchmarks.workloads.networks import Model
from benchmarks.zoo import loading
from benchmarks.zoo.callers import APART, ONE, SHARING, CallersCase, CallersOutcome, measure_callers
from benchmarks.zoo.loading import COLD, PEER, WARM, LoadingOutcome, Start, measure_loading
from skimconv.models.optimized import Optimized

TINY = Model(networks.residual_units, (1, 8, 8, 8))
TWICE = Budget(0, 2, 2)


@pytest.fixture
def processes(monkeypatch):
    """Runs each in this one, and lists the package that it imports and its kernel cache."""
    started = []

    def in_this_process(call, log, SKIMCONV_CACHE_DIR):
        started.append((call.args[2], SKIMCONV_CACHE_DIR))
        return call()

    monkeypatch.setattr(loading, "in_new_process", in_this_process)
    return started


def test_loading_starts_cold_and_then_takes_turns_with_the_peer(processes):
    pytest.importorskip("onnxruntime")
    outcome = measure_loading(TINY, 2)
    packages, caches = zip(*processes, strict=True)
    assert packages == ("skimconv", *("skimconv", "onnxruntime") * 2)
    assert len(set(caches)) == 1
    assert {side: len(each) for side, each in outcome.starts.items()} == {COLD: 1, WARM: 2, PEER: 2}
    assert outcome.dense_bytes == 4 * sum(each.numel() for each in TINY.build().parameters())


def test_loading_runs_in_new_processes_without_a_peer(monkeypatch):
    monkeypatch.setattr(runtimes, "installed_runtimes", list)
    assert [line["side"] for line in measure_loading(TINY, 1).lines()] == [COLD, WARM]


@pytest.mark.usefixtures("processes")
def test_a_wrong_first_answer_fails(monkeypatch):
    monkeypatch.setattr(sc, "load", lambda path: torch.relu)
    with pytest.raises(WrongResultError):
        measure_loading(TINY, 1)


def test_loading_is_judged_on_the_warm_median_and_the_largest_peak():
    warm = [Start(0.1, seconds, 10**8 * n) for seconds, n in ((0.2, 1), (0.9, 4), (5, 1))]
    outcome = LoadingOutcome({COLD: [Start(0.1, 9, 10**9)], WARM: warm}, {WARM: 14}, 100)
    judged = [(target.measured, target.met) for target in outcome.targets("")]
    assert judged == [(0.9, "must"), (0.14, "must"), (400, "no")]


@pytest.mark.parametrize("masks", [None, Blocks(0.25, 2)])
def test_callers_are_two_single_threaded_threads(monkeypatch, masks):
    kind, threads = sc.Masked if masks else Optimized, torch.get_num_threads()
    forward, callers, seen = kind.forward, set(), set()

    def watched(wrapper, x, **named):
        callers.add((threading.get_ident(), torch.get_num_threads()))
        seen.add(id(named.get("mask")))
        return forward(wrapper, x, **named)

    monkeypatch.setattr(kind, "forward", watched)
    outcome = measure_callers(CallersCase(TINY, masks), TWICE, 0)
    assert [count for _, count in callers] == [1, 1]
    assert (len(seen) > 20) == bool(masks)
    assert {side: len(each) for side, each in outcome.rates.items()} == {
        ONE: 2,
        SHARING: 2,
        APART: 2,
    }
    assert torch.get_num_threads() == threads


def test_a_caller_that_gets_the_others_answer_is_not_timed(monkeypatch):
    def remembering(model):
        answers = []
        return lambda x: answers.append(model(x)) or answers[0]

    monkeypatch.setattr(sc, "optimize", remembering)
    with pytest.raises(WrongResultError):
        measure_callers(CallersCase(TINY), TWICE, 0)


def test_only_the_shared_wrapper_is_judged():
    outcome = CallersOutcome({ONE: [10, 10, 1], SHARING: [16, 16, 99], APART: [20]})
    assert [(each.measured, each.met) for each in outcome.targets("")] == [(1.6, "no")]
