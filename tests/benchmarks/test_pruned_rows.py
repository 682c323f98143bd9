"""The pruned workloads on tiny shapes, and the geometric means of their rows."""

import json

import pytest

from benchmarks import report
from benchmarks.case import Case, Layout, Mean, Target, Work
from benchmarks.check import check_trial
from benchmarks.machine import Machine
from benchmarks.measure import Result, Run
from benchmarks.timing import Timing
from benchmarks.workloads.layer import Layer
from benchmarks.workloads.pruned import HugeKernel, PrunedLayer

LAYER = Layer(8, 8, (7, 7), bias=False)


@pytest.mark.parametrize(
    "workload",
    [
        PrunedLayer(LAYER, 80),
        PrunedLayer(LAYER, 80, backward=True),
        HugeKernel((30, 31), (3, 2), 0.1),
    ],
    ids=["forward", "training", "huge"],
)
def test_both_sides_compute_the_same(workload):
    check_trial(workload.prepare(Layout.CONTIGUOUS), workload.draw(0))


def test_work_falls_with_the_zeros():
    dense, whole, thin = LAYER.work(backward=False), PrunedLayer(LAYER, 0), PrunedLayer(LAYER, 80)
    assert whole.work(None) == dense
    assert thin.work(None).flops == pytest.approx(0.2 * dense.flops, rel=0.2)


def test_a_mean_is_geometric_and_has_its_own_target():
    def result(ratio, mean):
        case = Case("P1", f"ratio {ratio}", PrunedLayer(LAYER, 80), Target(0.9), mean=mean)
        timings = (Timing(Layout.CONTIGUOUS, [seconds]) for seconds in (ratio, 1.0))
        return Result(case, *timings, Work(), limit_seconds=0.5, probe=None)

    mean, machine = (
        Mean("thin", Target(4.5), Target(9)),
        Machine("cpu", "a CPU", "2.13", 100.0, 10.0),
    )
    run = Run("command", machine, None, [result(2, mean), result(8, mean), result(99, None)])
    (found,) = json.loads(report.to_json(run))["means"]
    assert (found["cases"], found["ratio"], found["met"]) == (2, pytest.approx(4), "no")
    assert "| P1 | thin | 2 | 4.00 | 4.5 | 9 | no | 50% |" in report.to_markdown(run)
