"""A run as tables for the terminal, as Markdown and as JSON."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.machine import Machine
from benchmarks.measure import MeanResult, Result, Run, means
from benchmarks.probe import IMPORT_LIMIT, Probe

Line = dict[str, str]  # cells by their headings

_ROOMY_WIDTH = 140
_WORST_LISTED = 10
_WORD_COLUMNS = {"Row", "Case", "Layout (peer / ours)", "Met", "Limits", "Work", "Than", "Machine"}
_STYLES = {"goal": "bold green", "must": "green", "held": "green", "no": "bold red", "over": "red"}


@dataclass(frozen=True)
class _Sheet:
    """A table that is not yet rendered."""

    title: str
    lines: list[Line]


def show(run: Run, console: Console) -> None:
    is_narrow = console.width < _ROOMY_WIDTH
    for sheet in _sheets(run):
        table = Table(title=sheet.title, title_justify="left", box=box.SIMPLE_HEAD)
        if is_narrow:
            table.padding = (0, 0, 0, 0)
        for heading in sheet.lines[0]:
            words = " ".join([heading, *(line[heading] for line in sheet.lines)]).split()
            table.add_column(
                heading,
                justify="left" if heading in _WORD_COLUMNS else "right",
                overflow="fold",
                # Rich would squeeze all columns alike; the case's name needs the room.
                width=max(map(len, words)) if is_narrow and heading != "Case" else None,
            )
        for line in sheet.lines:
            table.add_row(*(Text(c, _STYLES.get(c.split(":")[0], "")) for c in line.values()))
        console.print(table)
    for note in _notes(run):
        console.print(Text(note), soft_wrap=True)


def to_markdown(run: Run) -> str:
    blocks = [f"Measured with `{run.command}`.", *_notes(run)]
    for sheet in _sheets(run):
        blocks += [f"### {sheet.title}", markdown_table(list(sheet.lines[0]), sheet.lines)]
    return "\n\n".join(blocks) + "\n"


def markdown_table(headings: Sequence[str], lines: Iterable[Line]) -> str:
    rules = ["---" if heading in _WORD_COLUMNS else "--:" for heading in headings]
    cells = [headings, rules, *([line.get(heading, "") for heading in headings] for line in lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def to_json(run: Run) -> str:
    document = {
        "command": run.command,
        "finished": time.time(),
        "machine": asdict(run.machine),
        "import_seconds": run.import_seconds,
        "results": [_record(result, run.machine) for result in run.results],
        "means": [asdict(mean) | {"met": mean.met} for mean in means(run.results)],
        "skipped": run.skipped,
        "failed": run.failed,
    }
    return json.dumps(document, indent=1) + "\n"


def summary(result: Result) -> str:
    must = f" (must {result.case.must})" if result.case.must else ""
    return (
        f"{result.case.name}: peer {_ms(result.peer.median)} ms, "
        f"ours {_ms(result.ours.median)} ms, ratio {result.ratio:.2f}{must}"
    )


def _record(result: Result, machine: Machine) -> dict[str, Any]:
    case, probe = result.case, result.probe
    return {
        "row": case.row,
        "case": case.label,
        "ratio": result.ratio,
        "must": asdict(case.must) if case.must else None,
        "goal": asdict(case.goal) if case.goal else None,
        "met": result.met,
        "work": asdict(result.work),
        "limit_seconds": result.limit_seconds,
        "share_of_limit": result.share,
        "peer": {"median_seconds": result.peer.median, **asdict(result.peer)},
        "ours": {"median_seconds": result.ours.median, **asdict(result.ours)},
        "first_call": asdict(probe) if probe else None,
        "allowed_bytes": case.workload.memory_allowance,
        "exceeded_limits": _exceeded(result, machine),
    }


def _sheets(run: Run) -> list[_Sheet]:
    speed = [speed_line(result) for result in run.results if not result.case.group]
    grouped = [result for result in run.results if result.case.group]
    probes = [
        _probe_line(result, result.probe, run.machine) for result in run.results if result.probe
    ]
    sheets = [
        _Sheet("Speed", speed),
        _Sheet("Geometric means", [mean_line(mean) for mean in means(run.results)]),
        _Sheet("Groups", _group_lines(grouped)),
        _Sheet("Worst cases of the groups", _worst_lines(grouped)),
        _Sheet("First call and memory", probes),
    ]
    return [sheet for sheet in sheets if sheet.lines]


def speed_line(result: Result) -> Line:
    layouts = dict.fromkeys([result.peer.layout.value, result.ours.layout.value])
    return {
        "Row": result.case.row,
        "Case": result.case.label,
        "Layout (peer / ours)": " / ".join(layouts),
        "Peer ms": _ms(result.peer.median),
        "Our ms": _ms(result.ours.median),
        "Ratio": f"{result.ratio:.2f}",
        "Must": str(result.case.must or "-"),
        "Goal": str(result.case.goal or "-"),
        "Met": result.met,
        "Of limit": f"{result.share:.0%}",
    }


def mean_line(result: MeanResult) -> Line:
    return {
        "Row": result.row,
        "Case": result.mean.label,
        "Cases timed": str(result.cases),
        "Ratio": f"{result.ratio:.2f}",
        "Must": str(result.mean.must or "-"),
        "Goal": str(result.mean.goal or "-"),
        "Met": result.met,
        "Of limit": f"{result.share:.0%}",
    }


def spread(results: Iterable[Result]) -> str:
    """The lowest, median and highest ratio."""
    ratios = sorted(result.ratio for result in results)
    return f"{ratios[0]:.2f} / {statistics.median(ratios):.2f} / {ratios[-1]:.2f}"


def _group_lines(results: Iterable[Result]) -> list[Line]:
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.case.row, str(result.case.group)), []).append(result)
    return [
        {
            "Row": row,
            "Case": name,
            "Cases timed": str(len(group)),
            "Lowest / median / highest ratio": spread(group),
            "Must": str(group[0].case.must or "-"),
            "Missed by": str(sum(result.met == "no" for result in group)),
        }
        for (row, name), group in groups.items()
    ]


def _worst_lines(results: Sequence[Result]) -> list[Line]:
    """Every case that misses its must; if those are few, also the nearest to missing it."""
    ranked = sorted(results, key=lambda result: result.of_allowed, reverse=True)
    listed = max(_WORST_LISTED, sum(result.met == "no" for result in results))
    headings = "Row", "Case", "Peer ms", "Our ms", "Ratio", "Met"
    return [
        {heading: speed_line(result)[heading] for heading in headings}
        | {"Of allowed time": f"{result.of_allowed:.0%}"}
        for result in ranked[:listed]
    ]


def _probe_line(result: Result, probe: Probe, machine: Machine) -> Line:
    workload, extra = result.case.workload, probe.warm.extra_bytes
    exceeded = _exceeded(result, machine)
    limits = "-" if exceeded is None else f"over: {', '.join(exceeded)}" if exceeded else "held"
    return {
        "Row": result.case.row,
        "Case": result.case.label,
        "Cold ms": _ms(probe.cold.seconds),
        "Cold set-up ms": _ms(probe.cold.setup_seconds),
        "Warm ms": _ms(probe.warm.seconds),
        "Warm set-up ms": _ms(probe.warm.setup_seconds),
        "Extra MB": "-" if extra is None else f"{extra / 1e6:.1f}",
        "Allowed MB": f"{workload.memory_allowance / 1e6:.1f}",
        "Limits": limits,
    }


def _exceeded(result: Result, machine: Machine) -> list[str] | None:
    """None if there is nothing to judge: the limits on first calls are the CPU's."""
    if not (result.probe and machine.is_cpu):
        return None
    return result.probe.exceeded_limits(result.case.workload)


def _notes(run: Run) -> list[str]:
    notes = [f"{run.machine}."]
    if not run.machine.is_cpu:
        notes.append("The musts are those set for an H100.")
    if run.import_seconds is not None:
        notes.append(
            f"Importing skimconv adds {run.import_seconds:.2f} s to importing torch "
            f"(limit {IMPORT_LIMIT} s)."
        )
    if verdicts := [each.met for each in (*run.results, *means(run.results)) if each.met != "-"]:
        notes.append(
            f"{len(verdicts) - verdicts.count('no')} of {len(verdicts)} musts are reached, "
            "counting timed cases and geometric means."
        )
    notes += [f"Skipped {name}: {reason}" for name, reason in run.skipped.items()]
    notes += [f"FAILED {name}: {reason}" for name, reason in run.failed.items()]
    return notes


def _ms(seconds: float) -> str:
    ms = seconds * 1e3
    if ms < 0.1:  # as on a GPU
        return f"{ms:.3f}"
    return f"{ms:.0f}" if ms >= 100 else f"{ms:.1f}" if ms >= 10 else f"{ms:.2f}"
