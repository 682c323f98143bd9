"""A run as tables for the terminal, as Markdown and as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.measure import MeanResult, Result, Run, means
from benchmarks.probe import IMPORT_LIMIT, Probe

_ROOMY_WIDTH = 140
_WORD_COLUMNS = {"Row", "Case", "Layout (peer / ours)", "Met", "Limits"}
_STYLES = {"goal": "bold green", "must": "green", "held": "green", "no": "bold red", "over": "red"}


@dataclass(frozen=True)
class _Sheet:
    """A table that is not yet rendered: each line maps headings to cells."""

    title: str
    lines: list[dict[str, str]]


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
        headings = list(sheet.lines[0])
        rules = ["---" if heading in _WORD_COLUMNS else "--:" for heading in headings]
        lines = [headings, rules, *(list(line.values()) for line in sheet.lines)]
        blocks += [f"### {sheet.title}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(blocks) + "\n"


def to_json(run: Run) -> str:
    document = {
        "command": run.command,
        "machine": asdict(run.machine),
        "import_seconds": run.import_seconds,
        "results": [_record(result) for result in run.results],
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


def _record(result: Result) -> dict[str, Any]:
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
        "exceeded_limits": probe.exceeded_limits(case.workload) if probe else None,
    }


def _sheets(run: Run) -> list[_Sheet]:
    speed = [_speed_line(result) for result in run.results]
    probes = [_probe_line(result, result.probe) for result in run.results if result.probe]
    sheets = [
        _Sheet("Speed", speed),
        _Sheet("Geometric means", [_mean_line(mean) for mean in means(run.results)]),
        _Sheet("First call and memory", probes),
    ]
    return [sheet for sheet in sheets if sheet.lines]


def _speed_line(result: Result) -> dict[str, str]:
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


def _mean_line(result: MeanResult) -> dict[str, str]:
    return {
        "Row": result.row,
        "Case": result.mean.label,
        "Cases timed": str(result.cases),
        "Ratio": f"{result.ratio:.2f}",
        "Must": str(result.mean.must),
        "Goal": str(result.mean.goal),
        "Met": result.met,
        "Of limit": f"{result.share:.0%}",
    }


def _probe_line(result: Result, probe: Probe) -> dict[str, str]:
    workload, extra = result.case.workload, probe.warm.extra_bytes
    exceeded = probe.exceeded_limits(workload)
    return {
        "Row": result.case.row,
        "Case": result.case.label,
        "Cold ms": _ms(probe.cold.seconds),
        "Cold set-up ms": _ms(probe.cold.setup_seconds),
        "Warm ms": _ms(probe.warm.seconds),
        "Warm set-up ms": _ms(probe.warm.setup_seconds),
        "Extra MB": "-" if extra is None else f"{extra / 1e6:.1f}",
        "Allowed MB": f"{workload.memory_allowance / 1e6:.1f}",
        "Limits": f"over: {', '.join(exceeded)}" if exceeded else "held",
    }


def _notes(run: Run) -> list[str]:
    notes = [f"{run.machine}."]
    if run.import_seconds is not None:
        notes.append(
            f"Importing skimconv adds {run.import_seconds:.2f} s to importing torch "
            f"(limit {IMPORT_LIMIT} s)."
        )
    if judged := [result for result in run.results if result.case.must]:
        reached = sum(result.met != "no" for result in judged)
        notes.append(f"{reached} of {len(judged)} timed cases with a must reach it.")
    notes += [f"Skipped {name}: {reason}" for name, reason in run.skipped.items()]
    notes += [f"FAILED {name}: {reason}" for name, reason in run.failed.items()]
    return notes


def _ms(seconds: float) -> str:
    ms = seconds * 1e3
    return f"{ms:.0f}" if ms >= 100 else f"{ms:.1f}" if ms >= 10 else f"{ms:.2f}"
