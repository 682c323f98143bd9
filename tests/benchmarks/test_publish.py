"""Publishing the JSON of runs, with made-up times for the real cases."""

import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import publish, report
from benchmarks.case import Layout, Work
from benchmarks.machine import Machine
from benchmarks.measure import Result, Run
from benchmarks.rows import CASES, select
from benchmarks.rows.gpu import on_gpu
from benchmarks.timing import Timing
from benchmarks.workloads.layer import Layer
from benchmarks.workloads.pruned import PrunedLayer

PAGE = """\
Before.

<!-- results: cpu M -->
| Row | Case | Ratio | Target |
|---|---|--:|--:|
| M2 | 10% blocks, fresh output, contiguous | 7.77 | 4 |
| M2 | a case that is gone | 1.00 | 4 |
<!-- end of results -->

<!-- results: cpu D -->
| Row | Case |
|---|---|
<!-- end of results -->

<!-- results: cuda D2 -->
<!-- end of results -->
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "performance.md").write_text(PAGE)
    return tmp_path


def save(path, cases, ratios, *, finished=0, device="cpu", failed=()):
    def result(case, ratio):
        cheap = replace(case, workload=PrunedLayer(Layer(1, 1, (1,)), 0))
        timings = (Timing(Layout.CONTIGUOUS, [ms / 1e3]) for ms in (ratio, 1))
        return Result(cheap, *timings, Work(), limit_seconds=0.0005, probe=None)

    results = [result(*each) for each in zip(cases, ratios, strict=False)]
    machine = Machine(device, f"some {device}", "2.13", 1e9, 1e9)
    run = Run("bench", machine, None, results, failed=dict.fromkeys(failed, "wrong"))
    path.write_text(json.dumps(json.loads(report.to_json(run)) | {"finished": finished}))


def published(folder):
    publish.main([str(folder), "--docs", str(folder)])
    return (folder / "performance.md").read_text()


def test_the_latest_result_wins_and_other_lines_stay(folder):
    save(folder / "a.json", select(CASES, ["M1"]), [7], finished=2)
    save(folder / "b.json", select(CASES, ["M1"]), [20, 10], finished=1)
    page = published(folder)
    assert "10% blocks, into out | 7.00 | 1.00 | 7.00 | 14 (missed) | 30 | 50% |" in page
    assert "10% scattered, into out | 10.0 | 1.00 | 10.00 | 9 | 16 | 50% |" in page
    assert "contiguous |  |  | 7.77 | 4 |  |  |" in page
    assert "gone" not in page
    assert page.startswith("Before.")
    assert page.endswith(PAGE[PAGE.index("<!-- end") :])
    assert published(folder) == page
    assert not (folder / "speed.svg").exists()


def test_a_later_failure_withdraws_a_result(folder, capsys):
    case = select(CASES, ["M1"])[0]
    save(folder / "a.json", [case], [20])
    save(folder / "b.json", [], [], finished=1, failed=[case.name])
    assert published(folder) == PAGE
    assert case.name in capsys.readouterr().err


def test_gpu_results_reach_only_gpu_tables(folder):
    save(folder / "a.json", map(on_gpu, select(CASES, ["D2"])), [2, 7], device="cuda")
    page = published(folder)
    assert page.startswith(PAGE.removesuffix("<!-- end of results -->\n"))
    assert "kernel 7 | 2.00 | 1.00 | 2.00 | - | - |" in page
    assert "kernel 31 | 7.00 | 1.00 | 7.00 | 8 (missed) | - |" in page


def test_the_summary_has_one_line_for_a_sweep_or_a_mean(folder, capsys):
    save(folder / "a.json", select(CASES, ["M3"]), [9, 0.5, 2])
    save(folder / "b.json", select(CASES, ["P1"]), [0.5, 18] * 4)
    (g5,) = select(CASES, ["G5"])
    elsewhere = replace(g5, label="dense MobileNetV2, batch 1, against Torch (missing: OpenVINO)")
    save(folder / "c.json", [elsewhere], [1])
    publish.main([str(folder), "--docs", str(folder), "--summary"])
    machine, _, _, _, sweep, mean, model = capsys.readouterr().out.splitlines()
    assert machine.startswith("some cpu")
    assert sweep.endswith("(3 of 14 cases) |  |  | 0.50 / 2.00 / 9.00 | 1.5 (missed) | 3 |  |")
    assert mean == "| P1 | 90% zeros |  |  | 3.00 | 4 (missed); each 0.9 (missed) | 7.5 | 50% |"
    assert model.startswith("| G5 | dense MobileNetV2, batch 1 (missing: OpenVINO) |")
    assert (folder / "performance.md").read_text() == PAGE


def test_the_real_page_has_a_place_for_every_row_and_the_plot_is_small(folder):
    real = Path(__file__).parents[2] / "docs" / "performance.md"
    (folder / "performance.md").write_text(real.read_text(encoding="utf-8"), encoding="utf-8")
    save(folder / "a.json", CASES, [777] * len(CASES))
    lines = published(folder).splitlines()
    assert {line.split()[1] for line in lines if "777.00" in line} == {case.row for case in CASES}
    texts = set(ElementTree.parse(folder / "speed.svg").getroot().itertext())
    assert {"dense PyTorch", "blocks, into out", "batch 16"} <= texts
    assert (folder / "speed.svg").stat().st_size < 40_000


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("b.json", "[]", "b.json is not the JSON of a run"),
        ("b.json", '{"finished', "b.json is not the JSON of a run"),
        ("performance.md", PAGE.replace("<!-- end of results -->", "", 1), "end of results"),
        ("performance.md", PAGE.replace("cpu D", "cpu Q"), "'Q' is neither"),
    ],
    ids=["other JSON", "cut short", "open marker", "unknown row"],
)
def test_bad_input_is_named_and_nothing_is_written(folder, capsys, name, text, message):
    save(folder / "a.json", select(CASES, ["M1"]), [20])
    (folder / name).write_text(text)
    before = (folder / "performance.md").read_text()
    with pytest.raises(SystemExit, match="2"):
        published(folder)
    assert message in capsys.readouterr().err
    assert (folder / "performance.md").read_text() == before


def test_a_folder_without_results_is_refused(folder, capsys):
    with pytest.raises(SystemExit, match="2"):
        published(folder)
    assert "must hold the JSON of a run" in capsys.readouterr().err
