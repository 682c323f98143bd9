"""Time optimize, Masked and Stream on deployed networks, and PyTorch, ONNX Runtime and OpenVINO."""

from __future__ import annotations

import argparse
import math
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from benchmarks.case import UnavailableError
from benchmarks.devices import current
from benchmarks.timing import Budget
from benchmarks.workloads.runtimes import RUNTIMES, installed_runtimes
from benchmarks.zoo import report
from benchmarks.zoo.cases import ROWS, START_UP, cases
from benchmarks.zoo.isolation import in_new_process
from benchmarks.zoo.measure import described, measure
from benchmarks.zoo.networks import NETWORKS, OTHERS
from benchmarks.zoo.outcome import Outcome
from benchmarks.zoo.start_up import PRUNED_RESNET, measure_start_up
from benchmarks.zoo.video import VIDEO_CASES, VideoOutcome
from benchmarks.zoo.video_plot import speed_against_detections

FULL = Budget(seconds=15, min_rounds=9, max_rounds=100)
QUICK = Budget(seconds=1, min_rounds=3, max_rounds=10)
_PIPE_WIDTH = 240

_Cases = Mapping[str, Callable[[], Outcome]]


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a network failed or gave a wrong result. A missed target is only reported."""
    parser = _parser()
    options = parser.parse_args(arguments)
    rows, known = {"z1": list(NETWORKS), **ROWS}, cases(options.quick, options.tolerances)
    names = [*(options.names or ["z1", "z5"]), *(OTHERS if options.others else ())]
    keys = [key for name in names for key in rows.get(name, [name])]
    if unknown := set(keys) - {*NETWORKS, *OTHERS, START_UP, *known}:
        parser.error(f"no network is named {', '.join(sorted(unknown))}; --help lists the names")
    log, numbers, picture = (options.output / f"zoo.{kind}" for kind in ("log", "json", "png"))
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        log.write_text("")
    except OSError as error:
        parser.error(str(error))

    run = _run(list(dict.fromkeys(keys)), known, QUICK if options.quick else FULL, log)
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH, markup=False)
    for section in report.sections(run):
        console.print(section, highlight=False)
    numbers.write_text(report.to_json(run), encoding="utf-8")
    print(f"Wrote {numbers}\nWrote {log}")
    if run.results:
        report.plot(run).savefig(picture, dpi=120)
        print(f"Wrote {picture}")
    for key, outcome in run.outcomes.items():
        if isinstance(outcome, VideoOutcome) and outcome.dense:
            clip = key.partition(":")[2]
            path, scene = options.output / f"video-{clip}.svg", VIDEO_CASES[clip].clip.name
            title = f"{outcome.title}, {Path(scene).stem}: {run.machine}"
            path.write_text(speed_against_detections(outcome, title), encoding="utf-8")
            print(f"Wrote {path}")
    return 1 if run.failed else 0


def _tolerances(text: str) -> list[float]:
    numbers = [float(each) for each in text.split(",")]
    if not all(0 <= each < math.inf for each in numbers):
        raise argparse.ArgumentTypeError(f"is {text}, but each must be finite and not negative")
    return list(dict.fromkeys(numbers))


def _parser() -> argparse.ArgumentParser:
    zoo, others = (
        ", ".join(f"{key} ({network.title})" for key, network in group.items())
        for group in (NETWORKS, OTHERS)
    )
    single = ", ".join(key for row, keys in ROWS.items() if row != "z4" for key in keys)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        type=str.lower,
        metavar="NAME",
        help=f"Z1 to Z5, by default Z1 and Z5; drift; callers; a network of Z1: {zoo}; "
        f"or one case: {single}, z3:dashcam, z4:NETWORK",
    )
    add("--others", action="store_true", help=f"also these, which NAME takes too: {others}")
    add("--quick", action="store_true", help="few repeats, and few frames")
    add(
        "--tolerances",
        type=_tolerances,
        default=(),
        metavar="T,T",
        help="of the streams in Z3, Z4 and drift, in place of each one's own",
    )
    add(
        "--output",
        type=Path,
        default=Path(__file__).parents[1] / "results",
        metavar="DIR",
        help="where to write (default: benchmarks/results)",
    )
    return parser


def _run(keys: Sequence[str], known: _Cases, budget: Budget, log: Path) -> report.Run:
    packages = ["torch", *(RUNTIMES[name][0] for name in installed_runtimes())]
    run = report.Run(current().describe(), {name: version(name) for name in packages})
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    # No refresh thread: it would take a core from the kernels.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", total=len(keys))
        for done, key in enumerate(keys):
            progress.update(task, description=key, completed=done, refresh=True)
            console.print(f"[{done + 1}/{len(keys)}] {key}: {_add(run, key, known, budget, log)}")
    return run


def _add(run: report.Run, key: str, known: _Cases, budget: Budget, log: Path) -> str:
    """Record the outcome in `run`, and describe it."""
    try:
        if key == START_UP:
            run.start_up = measure_start_up(PRUNED_RESNET, log)
            return "done"
        if key in known:
            run.outcomes[key] = in_new_process(known[key], log)
            return "done"
        run.results[key] = in_new_process(partial(measure, (NETWORKS | OTHERS)[key], budget), log)
    except UnavailableError as error:
        run.skipped[key] = str(error)
        return "skipped"
    except Exception as error:  # noqa: BLE001 - one broken network must not cost the rest of a run
        run.failed[key] = described(error)
        with log.open("a") as file:
            traceback.print_exc(file=file)
        return "FAILED"
    return f"{run.results[key].ratio:.2f} times as fast as the best peer"
