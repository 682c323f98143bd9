"""Publishing the JSON of runs, with made-up times for the real cases."""

import json
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import publish, report
from benchmarks.case import Layout, Work
from benchmarks.machine import Machine
from benchmarks.measure import Result, Run
from benchmarks.probe import FirstCall, Probe
from benchmarks.rows import CASES, select
from benchmarks.rows.gpu import on_gpu
from benchmarks.timing import Timing
from benchmarks.workloads.layer import Layer
from benchmarks.workloads.pruned import PrunedLayer

ROOT = Path(__file__).parents[2]
FULL, SHORT = "benchmarks/RESULTS.md", "docs/performance.md"
PAGE = """\
Before.

<!-- results: cpu M -->
| Row | Case | Ratio | Must |
|---|---|--:|--:|
| M2 | 10% blocks, fresh output, contiguous | 7.77 | 4 |
| M2 | a case that is gone | 1.00 | 4 |

Measured on an old CPU.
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
    for page, text in (FULL, PAGE), (SHORT, (ROOT / SHORT).read_text(encoding="utf-8")):
        (tmp_path / page).parent.mkdir()
        (tmp_path / page).write_text(text, encoding="utf-8")
    return tmp_path


def save(path, cases, ratios, *, finished=0, device="cpu", failed=(), probe=None, dots=()):
    def result(case, ratio):
        cheap = replace(case, workload=PrunedLayer(Layer(1, 1, (1,)), 0))
        timings = (Timing(Layout.CONTIGUOUS, [ms / 1e3]) for ms in (ratio, 1))
        return Result(cheap, *timings, Work(), limit_seconds=0.0005, probe=probe)

    results = [result(*each) for each in zip(cases, ratios, strict=False)]
    machine = Machine(device, f"some {device}", "2.13", 1e9, 1e9, dots)
    run = Run("bench", machine, None, results, failed=dict.fromkeys(failed, "wrong"))
    path.write_text(json.dumps(json.loads(report.to_json(run)) | {"finished": finished}))


def published(folder, page=FULL):
    publish.main([str(folder), "--root", str(folder)])
    return (folder / page).read_text(encoding="utf-8")


def test_the_latest_result_wins_and_other_lines_stay(folder):
    save(folder / "a.json", select(CASES, ["M1"]), [7], finished=2)
    save(folder / "b.json", select(CASES, ["M1"]), [20, 10], finished=1)
    page = published(folder)
    assert "10% blocks, into out | 7.00 | 1.00 | 7.00 | 14 (missed) | 30 | 50% |" in page
    assert "10% scattered, into out | 10.0 | 1.00 | 10.00 | 9 | 16 | 50% |" in page
    assert "contiguous |  |  | 7.77 | 4 |  |  |" in page
    assert "gone" not in page
    assert "| 50% | A |\n| M2" in page
    assert "| B |\n\nMeasured (A) on some cpu, PyTorch 2.13.\n\nMeasured (B) on an old CPU." in page
    assert page.startswith("Before.")
    assert page.endswith(PAGE[PAGE.index("<!-- end") :])
    assert published(folder) == page
    assert not (folder / "docs/speed.svg").exists()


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


@pytest.mark.parametrize(
    ("dots", "musts"),
    [
        ((), [*"---", *"111", *"--"]),
        (("int8",), ["0.85", "1.3", "2.3", *"---", *"--"]),
        (("int8", "bfloat16"), ["0.85", "1.3", "2.3", *"---", "0.9", "2.2"]),
    ],
)
def test_musts_follow_the_dot_products_of_the_machine_that_was_measured(folder, dots, musts):
    (folder / FULL).write_text("<!-- results: cpu Q -->\n<!-- end of results -->\n")
    save(folder / "a.json", select(CASES, ["Q"]), [5] * 8, dots=dots)
    lines = [line.split(" | ") for line in published(folder).splitlines() if line.startswith("| Q")]
    assert [cells[5] for cells in lines] == musts


def test_the_summary_has_one_line_for_a_sweep_or_a_mean(folder, capsys):
    save(folder / "a.json", select(CASES, ["M3"]), [9, 0.5, 2])
    save(folder / "b.json", select(CASES, ["P1"]), [0.5, 18] * 4)
    (g5,) = select(CASES, ["G5"])
    elsewhere = replace(g5, label="dense MobileNetV2, batch 1, against Torch (missing: OpenVINO)")
    save(folder / "c.json", [elsewhere], [1])
    publish.main([str(folder), "--root", str(folder), "--summary"])
    _, _, sweep, mean, model, _, machine = capsys.readouterr().out.splitlines()
    assert machine == "Measured on some cpu, PyTorch 2.13."
    assert sweep.endswith("(3 of 14 cases) |  |  | 0.50 / 2.00 / 9.00 | 1.5 (missed) | 3 |  |")
    assert mean == "| P1 | 90% zeros |  |  | 3.00 | 4 (missed); each 0.9 (missed) | 7.5 | 50% |"
    assert model.startswith("| G5 | dense MobileNetV2, batch 1 (missing: OpenVINO) |")
    assert (folder / FULL).read_text() == PAGE


def test_the_real_page_has_a_place_for_every_row_and_the_plot_is_small(folder):
    (folder / FULL).write_text((ROOT / FULL).read_text(encoding="utf-8"), encoding="utf-8")
    save(folder / "a.json", CASES, [777] * len(CASES))
    lines = published(folder).splitlines()
    assert {line.split()[1] for line in lines if "777.00" in line} == {case.row for case in CASES}
    texts = set(ElementTree.parse(folder / "docs/speed.svg").getroot().itertext())
    assert {"dense PyTorch", "blocks, into out", "batch 16"} <= texts
    assert (folder / "docs/speed.svg").stat().st_size < 40_000


def test_every_figure_of_the_users_page_is_rewritten(folder):
    probe = Probe(FirstCall(778, 1, None), FirstCall(778, 1, 777_000_000))
    save(folder / "a.json", CASES, [777] * len(CASES), probe=probe)
    before, after = (ROOT / SHORT).read_text(encoding="utf-8"), published(folder, SHORT)
    works = re.compile(r"^\| (?!Work|---)(.*?) \|(.*)", re.MULTILINE)
    assert [work for work, _ in works.findall(before)] == [work for work, _ in works.findall(after)]
    assert all(figures.startswith(" 777.0") for _, figures in works.findall(after))
    assert set(re.findall("Measured.*", after)) == {"Measured on some cpu, PyTorch 2.13."}
    assert not re.search(rf"\b({'|'.join({case.row for case in CASES})})\b", after)


def test_a_users_line_needs_all_its_cases_and_a_first_call_its_probes(folder):
    save(folder / "a.json", select(CASES, ["M2", "D1"]), [55, 44, 777])
    save(folder / "b.json", select(CASES, ["P1"]), [50, 200] * 4)
    before, after = (ROOT / SHORT).read_text(encoding="utf-8"), published(folder, SHORT)
    assert "fresh output | 44.0 to 55.0 | PyTorch |" in after
    assert "90% zeros | 100.0 | PyTorch |" in after
    assert "777" not in after
    assert after.partition("## Whole models")[2] == before.partition("## Whole models")[2]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("b.json", "[]", "b.json is not the JSON of a run"),
        ("b.json", '{"finished', "b.json is not the JSON of a run"),
        (FULL, PAGE.replace("<!-- end of results -->", "", 1), "end of results"),
        (FULL, PAGE.replace("cpu D", "cpu X"), "'X' is neither"),
        (FULL, PAGE.replace("cpu D", "tpu D"), "marked 'tpu'"),
        (FULL, PAGE.replace("Measured on an old CPU.", ""), "must name its machines"),
        (SHORT, PAGE, "marked 'cpu M'"),
    ],
    ids=["other JSON", "cut short", "open marker", "row", "device", "no machine", "headlines"],
)
def test_bad_input_is_named_and_nothing_is_written(folder, capsys, name, text, message):
    save(folder / "a.json", select(CASES, ["M1"]), [20])
    (folder / name).write_text(text)
    before = (folder / FULL).read_text()
    with pytest.raises(SystemExit, match="2"):
        published(folder)
    assert message in capsys.readouterr().err
    assert (folder / FULL).read_text() == before


def test_a_folder_without_results_is_refused(folder, capsys):
    with pytest.raises(SystemExit, match="2"):
        published(folder)
    assert "must hold the JSON of a run" in capsys.readouterr().err
