"""The benchmark harness, on tiny rows. Nothing here depends on how long a call takes."""

import json
from dataclasses import dataclass, replace

import pytest
import torch

from benchmarks import cli, plots, report
from benchmarks.case import (
    Case,
    Layout,
    Mean,
    Point,
    Target,
    Trial,
    UnavailableError,
    Work,
    Workload,
)
from benchmarks.check import WrongResultError, check_trial
from benchmarks.fma import multiply_add
from benchmarks.machine import Machine, measure_machine
from benchmarks.measure import Result, Run
from benchmarks.memory import PeakMemory
from benchmarks.probe import FirstCall, Probe, probe
from benchmarks.rows import CASES, select
from benchmarks.timing import Budget, Timing, race
from benchmarks.workloads.layer import Layer
from benchmarks.workloads.masked import MaskedForward
from benchmarks.workloads.masks import Blocks
from skimconv.jit.target import host_target
from skimconv.jit.types import F32

MACHINE = Machine("cpu", "a CPU", "2.13", flops_per_second=100.0, bytes_per_second=10.0)
MIB = 1 << 20


@dataclass(frozen=True)
class Doubling(Workload):
    error: float = 0.0
    is_available: bool = True

    def prepare(self, layout):
        if not self.is_available:
            raise UnavailableError("needs a scan")
        x = torch.arange(8.0)
        return Trial(ours=lambda _: (x + x + self.error,), peer=lambda _: (x * 2,))

    def work(self, drawn):
        return Work(flops=8, traffic=64)

    @property
    def memory_allowance(self):
        return 0


def result(peer, ours, must, goal=None, point=None):
    case = Case("X1", f"case {point}", Doubling(), must, goal, point)
    timings = Timing(Layout.CHANNELS_LAST, peer), Timing(Layout.CONTIGUOUS, ours)
    return Result(case, *timings, Work(), limit_seconds=1.0, probe=None)


@pytest.mark.parametrize("wrong", [1.01, float("nan"), float("inf")])
def test_one_wrong_element_is_found(wrong):
    right = torch.ones(100, 100)
    spoiled = right.clone()
    spoiled[99, 3] = wrong
    trial = Trial(ours=lambda _: (right, spoiled), peer=lambda _: (right, right))
    with pytest.raises(WrongResultError, match=r"output 1 differs in 1 of 10000 .* at \[99, 3\]"):
        check_trial(trial, None)


@pytest.mark.parametrize("outputs", [(), (torch.ones(1, 4),), (torch.ones(4).double(),)])
def test_wrong_count_shape_or_dtype_is_refused(outputs):
    with pytest.raises(WrongResultError, match="expected"):
        check_trial(Trial(ours=lambda _: outputs, peer=lambda _: (torch.ones(4),)), None)


def test_calls_alternate_and_every_round_draws_anew():
    calls = []

    class Recording(Doubling):
        def draw(self, seed):
            return seed

        def prepare(self, layout):
            def side(name):
                return lambda drawn: calls.append((name, drawn)) or ()

            return Trial(ours=side("ours"), peer=side("peer"))

    peer, ours = race(Recording(layouts=(Layout.CONTIGUOUS,)), Budget(0, 3, 9))
    assert [name for name, _ in calls] == ["peer", "ours"] * 4
    assert len(set(calls)) == 8
    assert len(peer.seconds) == len(ours.seconds) == 3  # the check is not among them


def test_each_side_gets_its_faster_layout_within_the_budget(monkeypatch):
    costs = {Layout.CONTIGUOUS: (9.0, 1.0), Layout.CHANNELS_LAST: (4.0, 1.25)}

    class Priced(Doubling):
        def prepare(self, layout):
            peer, ours = torch.tensor(costs[layout])
            return Trial(lambda _: (ours,), lambda _: (peer,), expected=lambda _: (ours,))

    monkeypatch.setattr("benchmarks.timing.time_call", lambda call, drawn: float(call(drawn)[0]))
    # Two rounds cost 15.25 each; without the peer's hopeless layout, the rest cost 6.25.
    peer, ours = race(Priced(), Budget(seconds=45, min_rounds=1, max_rounds=99))
    assert peer == Timing(Layout.CHANNELS_LAST, [4.0] * 5)
    assert ours == Timing(Layout.CONTIGUOUS, [1.0] * 5)


@pytest.mark.parametrize(
    ("must", "goal", "met"),
    [
        (Target(4), None, "must"),
        (Target(4.1), Target(9), "no"),
        (Target(2), Target(4), "goal"),
        (Target(2, share=0.65), Target(4), "no"),
        (Target(2), Target(share=0.5), "goal"),
        (Target(2), Target(share=0.8), "must"),
    ],
)
def test_medians_are_held_against_ratio_and_share(must, goal, met):
    assert result([8, 1, 99], [2, 2, 50], must, goal).met == met


def test_the_limit_is_the_slower_of_arithmetic_and_memory():
    assert MACHINE.limit_seconds(Work(flops=300, traffic=20)) == 3
    assert MACHINE.limit_seconds(Work(flops=300, traffic=50)) == 5


def test_the_peak_kernel_does_the_arithmetic_it_is_credited_with():
    lanes = host_target().lanes(F32)
    sums = torch.ones(5, 3, lanes)
    multiply_add(3).launch(tasks=5, sums=sums, factor=torch.full((lanes,), 2.0), steps=7)
    assert (sums == 1 + 7 * 4).all()


def test_the_cpu_is_named(monkeypatch):
    monkeypatch.setattr("benchmarks.machine._COPY_ELEMENTS", 1000)
    assert host_target().machine.name in measure_machine().description


def test_first_call_limits_apply_to_the_time_beyond_later_calls():
    assert Probe(FirstCall(1.4, 1, 0), FirstCall(1.02, 1, 0)).exceeded_limits(Doubling()) == []
    over = Probe(FirstCall(1.6, 1, 0), FirstCall(1.04, 1, 9 * MIB))
    assert over.exceeded_limits(Doubling()) == ["cold", "warm", "memory"]


@pytest.mark.skipif(not PeakMemory.is_supported(), reason="needs Linux's /proc")
@pytest.mark.parametrize("written", [64 * MIB, 0])
def test_peak_memory_counts_temporaries_but_not_outputs(written):
    peak = PeakMemory()
    output = torch.empty(64 * MIB, dtype=torch.uint8)
    output[:written] = 0
    torch.ones(48 * MIB, dtype=torch.uint8)
    assert peak.beyond([output]) == pytest.approx(48 * MIB, abs=8 * MIB)


def test_a_probe_leaves_the_users_cache_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("SKIMCONV_CACHE_DIR", str(tmp_path))
    workload = MaskedForward(Layer(16, 16, (256, 256)), Blocks(0.05, 8), into_out=True)
    assert "memory" not in probe(workload, Layout.CHANNELS_LAST).exceeded_limits(workload)
    assert not list(tmp_path.iterdir())


def test_rows_are_chosen_by_name_family_and_keyword():
    assert len({case.name for case in CASES}) == len(CASES)
    assert {case.row for case in select(CASES, ["M"])} >= {"M1", "M2", "M3", "M4"}
    chosen = select(CASES, ["M1", "M2"], "BLOCKS")
    assert [case.row for case in chosen] == ["M1", "M2", "M2"]
    assert select(CASES, ["M1", "M2"], "fresh", "contiguous") == chosen[2:]


@pytest.mark.parametrize("arguments", [["M99"], ["M1", "-k", "M99"]])
def test_an_empty_choice_is_named(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert "'M99'" in capsys.readouterr().err


def test_a_run_reports_right_wrong_and_skipped_cases(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "measure_machine", lambda: MACHINE)
    label = "a label so long that no ordinary terminal would have room for it on one line"
    right = Case("X1", label, Doubling(), must=Target(1e9))
    wrong = replace(right, label="wrong", workload=Doubling(error=0.1))
    absent = replace(right, label="absent", workload=Doubling(is_available=False))
    arguments = ["x1", "--quick", "--output", str(tmp_path)]

    assert cli.main(arguments, [right, absent]) == 0
    assert cli.main(arguments, [wrong, right, absent]) == 1
    assert label in capsys.readouterr().out
    document = json.loads((tmp_path / "X1.json").read_text())
    assert [(record["case"], record["met"]) for record in document["results"]] == [(label, "no")]
    assert "WrongResultError" in document["failed"]["X1 wrong"]
    assert document["skipped"] == {"X1 absent": "needs a scan"}
    assert "FAILED X1 wrong" in (tmp_path / "X1.md").read_text()
    assert (tmp_path / "X1.ratios.png").read_bytes().startswith(b"\x89PNG")


def test_markdown_has_both_tables():
    probed = Probe(FirstCall(0.25, 0.002, None), FirstCall(0.05, 0.002, 1_500_000))
    timed = replace(result([0.008], [0.002], Target(3), Target(share=0.8)), limit_seconds=0.001)
    lines = report.to_markdown(Run("bench", MACHINE, 0.1, [replace(timed, probe=probed)]))
    assert "| channels-last / contiguous | 8.00 | 2.00 | 4.00 | 3 | 80% of limit | must |" in lines
    assert "| 250 | 248 | 50.0 | 48.0 | 1.5 | 0.0 | over: warm |" in lines


def test_a_case_without_a_must_is_reported_but_not_judged():
    results = [result([8], [2], None), result([8], [2], Target(3))]
    run = Run("bench", MACHINE, None, results)
    assert "| 4.00 | - | - | - |" in report.to_markdown(run)
    assert "1 of 1 musts are reached" in report.to_markdown(run)
    assert [record["met"] for record in json.loads(report.to_json(run))["results"]] == ["-", "must"]
    assert report.summary(results[0]).endswith("ratio 4.00")
    assert len(plots.draw(results)["ratios"].axes[0].patches) == 2


@pytest.mark.parametrize(
    ("must", "count"), [(Target(5), "2 of 3"), (Target(3), "3 of 3"), (None, "2 of 2")]
)
def test_the_closing_line_counts_geometric_means(must, count):
    alone = [result([ratio], [1], Target(1)) for ratio in (2, 8)]
    results = [replace(each, case=replace(each.case, mean=Mean("both", must))) for each in alone]
    assert f"{count} musts are reached" in report.to_markdown(Run("bench", MACHINE, None, results))


def test_a_sweep_is_plotted_against_its_axis():
    results = [result([9], [n], Target(1), point=Point("density (%)", "a", 10 * n)) for n in (1, 5)]
    ours, peer = plots.draw(results)["X1-density"].axes[0].lines
    assert ours.get_xydata().tolist() == [[10, 1000], [50, 5000]]
    assert peer.get_xydata().tolist() == [[10, 9000], [50, 9000]]
