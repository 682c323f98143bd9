"""Time skimconv against its peers, and write the tables, JSON and plots."""

from __future__ import annotations

import argparse
import shlex
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from benchmarks import devices, plots, report
from benchmarks.case import Case, UnavailableError
from benchmarks.machine import measure_machine
from benchmarks.measure import Run, measure
from benchmarks.probe import import_seconds
from benchmarks.rows import CASES, select
from benchmarks.rows.gpu import on_gpu
from benchmarks.timing import Budget

FULL = Budget(seconds=2.0, min_rounds=5, max_rounds=200)
SWEEP = Budget(seconds=0.5, min_rounds=3, max_rounds=50)
QUICK = Budget(seconds=0.2, min_rounds=2, max_rounds=10)
_PIPE_WIDTH = 240


def main(arguments: Sequence[str] | None = None, cases: Sequence[Case] = CASES) -> int:
    """Returns 1 if a case failed or gave a wrong result. A missed target is only reported."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        device = devices.find(options.device, tf32=not options.no_tf32)
        cases = cases if device.is_cpu else [on_gpu(case) for case in cases]
        chosen = select(cases, options.rows, *options.keywords)
        if options.list:
            print(*(case.name for case in chosen), sep="\n")
            return 0
        options.output.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    command = shlex.join(["python", "-m", "benchmarks", *arguments])
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH, highlight=False)
    stem = ("-".join(options.rows) or "all") + ("" if device.is_cpu else f"-{device.kind}")
    with device.in_use():  # the report too: S4 measures its memory allowance
        run = _run(command, chosen, options)
        report.show(run, console)
        for path in _save(run, options.output, stem):
            print(f"Wrote {path}")
    return 1 if run.failed else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", type=str.upper, metavar="ROW", help="M1, or M for the whole family")
    add(
        "-k",
        dest="keywords",
        action="append",
        default=[],
        metavar="TEXT",
        help="only cases with TEXT in the name; repeat it to narrow the choice",
    )
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--no-tf32", action="store_true", help="on a GPU, turn TF32 off for both sides")
    add("--list", action="store_true", help="print the cases' names and stop")
    add(
        "--output",
        type=Path,
        default=Path(__file__).parent / "results",
        metavar="DIR",
        help="where to write (default: benchmarks/results)",
    )
    effort = parser.add_mutually_exclusive_group().add_argument
    effort("--quick", action="store_true", help="few repeats; no first-call or memory probes")
    effort("--no-probes", action="store_true", help="full repeats, but no probes")
    effort("--probe-sweeps", action="store_true", help="probe every point of a sweep too")
    return parser


def _run(command: str, cases: Sequence[Case], options: argparse.Namespace) -> Run:
    quick, probes = options.quick, not (options.quick or options.no_probes)
    log = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    # No refresh thread: it would take a core from the kernels.
    with Progress(
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        "{task.description}",
        console=log,
        auto_refresh=False,
        transient=True,
        disable=not log.is_terminal,
    ) as progress:
        task = progress.add_task("measuring the machine", total=len(cases))
        run = Run(command, measure_machine(), import_seconds() if probes else None)
        for done, case in enumerate(cases):
            progress.update(task, description=case.name, completed=done, refresh=True)
            budget = QUICK if quick else SWEEP if case.is_in_sweep else FULL
            probed = probes and (options.probe_sweeps or not case.is_in_sweep)
            log.print(f"[{done + 1}/{len(cases)}] {_add_case(run, case, budget, probed=probed)}")
    return run


def _add_case(run: Run, case: Case, budget: Budget, *, probed: bool) -> str:
    """Record the case's outcome in `run`, and describe it."""
    try:
        run.results.append(measure(case, run.machine, budget, probed=probed))
    except UnavailableError as error:
        run.skipped[case.name] = str(error)
        return f"{case.name}: skipped"
    except Exception as error:  # noqa: BLE001 - one broken case must not cost the rest of a run
        run.failed[case.name] = f"{type(error).__name__}: {error}"
        return f"{case.name}: FAILED\n{traceback.format_exc()}"
    return report.summary(run.results[-1])


def _save(run: Run, folder: Path, stem: str) -> list[Path]:
    texts = {
        folder / f"{stem}.json": report.to_json(run),
        folder / f"{stem}.md": report.to_markdown(run),
    }
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    figures = {folder / f"{stem}.{name}.png": f for name, f in plots.draw(run.results).items()}
    for path, figure in figures.items():
        figure.savefig(path, dpi=120)
    return [*texts, *figures]
