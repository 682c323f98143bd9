"""The sweep of single layers on tiny shapes, and its report on made-up times."""

from dataclasses import replace

import pytest
import torch

from benchmarks import plots, report
from benchmarks.case import Layout, Trial, Work
from benchmarks.check import WrongResultError, check_trial
from benchmarks.machine import Machine
from benchmarks.measure import Result, Run
from benchmarks.rows import CASES, select
from benchmarks.timing import Timing
from benchmarks.workloads.layer import Layer
from benchmarks.workloads.masks import Blocks
from benchmarks.workloads.pruned import HugeKernel
from benchmarks.workloads.single_layers import SingleConv, SingleHugeKernel, SingleLinear

LAYER = Layer(4, 8, (8, 8))
WORKLOADS = {
    "detour": SingleConv(LAYER, peer_detours=True),
    "transposed": SingleConv(replace(LAYER, kernel=4, stride=2), transposed=True),
    "pruned": SingleConv(LAYER, percent_zeros=50),
    "masked": SingleConv(LAYER, masks=Blocks(0.5, 1)),
    "linear": SingleLinear(16, 8, 1, 70),
    "huge": SingleHugeKernel(HugeKernel((30, 31), (3, 2), 0.1)),
}


def result(case, peer_us, our_us):
    timings = (Timing(Layout.CONTIGUOUS, [us / 1e6]) for us in (peer_us, our_us))
    return Result(case, *timings, Work(), limit_seconds=0, probe=None)


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", WORKLOADS)
def test_both_sides_compute_the_same(name, dtype, optimized):
    workload = replace(WORKLOADS[name], dtype=dtype, optimized=optimized, relu=optimized)
    trial = workload.prepare(Layout.CONTIGUOUS)
    check_trial(trial, workload.draw(0))
    assert trial.ours(workload.draw(0))[0].dtype == dtype


def test_each_call_of_a_burst_has_its_own_mask():
    burst = select(CASES, ["V2"])[0].workload
    trial, masks = burst.prepare(Layout.CONTIGUOUS), burst.draw(0)
    check_trial(trial, masks)
    assert len(trial.ours(masks)) == len(torch.stack(masks).unique(dim=0)) == 100


def test_bfloat16_may_be_off_by_its_rounding_only():
    ones = torch.ones(9, dtype=torch.bfloat16)
    check_trial(Trial(lambda _: (ones * 1.01,), lambda _: (ones,)), None)
    with pytest.raises(WrongResultError):
        check_trial(Trial(lambda _: (ones * 1.05,), lambda _: (ones,)), None)


@pytest.mark.parametrize(
    ("row", "peer_us", "our_us", "met"),
    [
        ("V1", 10, 110, "must"),
        ("V1", 10, 112, "no"),
        ("V1", 10_000, 11_090, "must"),
        ("V1", 10_000, 11_110, "no"),
        ("V2", 10, 24, "must"),
        ("V2", 10, 26, "no"),
    ],
)
def test_the_musts(row, peer_us, our_us, met):
    assert result(select(CASES, [row])[0], peer_us, our_us).met == met


@pytest.mark.parametrize(("misses", "listed"), [(2, 10), (12, 12)])
def test_a_report_lists_the_worst_first_and_every_miss(misses, listed):
    cases = select(CASES, ["V1"], "eager float32")[:20]
    times = [1000 + n if n < 20 - misses else 2000 + n for n in range(20)]
    results = [result(case, 1000, us) for case, us in zip(cases, times, strict=True)]
    markdown = report.to_markdown(Run("bench", Machine("cpu", "a CPU", "2", 1, 1), None, results))
    group, *worst = (line for line in markdown.splitlines() if line.startswith("| V1"))
    assert group.endswith(f"| {misses} |")
    assert [line.split(" | ")[1] for line in worst] == [case.label for case in cases[::-1][:listed]]
    assert plots.draw(results) == {}
