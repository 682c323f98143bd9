"""A run of the zoo as tables, as JSON and as a plot."""

from __future__ import annotations

import json
import statistics
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

from matplotlib.figure import Figure
from rich import box
from rich.console import RenderableType
from rich.table import Column, Table

from benchmarks.zoo.measure import OURS, Result, fastest
from benchmarks.zoo.networks import NETWORKS
from benchmarks.zoo.outcome import Line, Outcome
from benchmarks.zoo.peers import PEERS
from benchmarks.zoo.start_up import StartUp
from benchmarks.zoo.targets import Target


@dataclass
class Run:
    machine: str
    versions: dict[str, str]
    results: dict[str, Result] = field(default_factory=dict)
    start_up: StartUp | None = None
    failed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    outcomes: dict[str, Outcome] = field(default_factory=dict)


def to_json(run: Run) -> str:
    ratios = {key: result.ratio for key, result in run.results.items()}
    targets = [
        {key: getattr(target, key) for key in ("name", "measured", "must", "goal", "met")}
        for target in _targets(run)
    ]
    summary = {"ratios": ratios, "targets": targets, "tables": _lines_by_row(run)}
    return json.dumps(summary | vars(run), default=vars, indent=1)


def sections(run: Run) -> Iterator[RenderableType]:
    yield ", ".join([run.machine, *(f"{name} {each}" for name, each in run.versions.items())])
    if run.results:
        yield _times(run)
    yield from map(_table_of_lines, _lines_by_row(run).values())
    if targets := [target.cells() for target in _targets(run)]:
        yield _table(["Target", "Measured", "Must", "Goal", "Met"], targets)
    for key, result in (run.results | run.outcomes).items():
        if result.not_captured:
            yield textwrap.shorten(f"{key}: {result.not_captured}", 200)
        yield from (f"{key}: left out {way}: {why}" for way, why in result.left_out.items())
    yield from (f"{key}: skipped: {why}" for key, why in run.skipped.items())
    yield from (f"{key}: FAILED: {why}" for key, why in run.failed.items())


def _table(headings: list[str], rows: list[list[str]]) -> Table:
    numbers = (Column(heading, justify="right") for heading in headings[1:])
    table = Table(Column(headings[0], no_wrap=True), *numbers, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    return table


def _lines_by_row(run: Run) -> dict[str, list[Line]]:
    rows: dict[str, list[Line]] = {}
    for key, outcome in run.outcomes.items():
        lines = rows.setdefault(key.partition(":")[0], [])
        lines.extend({"case": key, **line} for line in outcome.lines())
    return rows


def _table_of_lines(lines: list[Line]) -> Table:
    headings = list(dict.fromkeys(heading for line in lines for heading in line))
    return _table(headings, [[_cell(line.get(each)) for each in headings] for line in lines])


def _cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or "-"
    return f"{value:.{3 if value < 1 else 2 if value < 10 else 1}f}"


def _times(run: Run) -> Table:
    sides = OURS, *PEERS
    rows = [
        [
            key,
            *(f"{1e3 * each:.1f}" if each else "-" for each in map(result.seconds, sides)),
            f"{result.ratio:.2f}",
            f"{result.first_call_seconds:.1f}",
            "no" if result.not_captured else "yes",
        ]
        for key, result in run.results.items()
    ]
    times = [f"{side} ms" for side in sides]
    return _table(["Network", *times, "Ratio", "First call s", "Captured whole"], rows)


def _targets(run: Run) -> Iterator[Target]:
    yield from _speed_targets(run)
    for key, outcome in run.outcomes.items():
        yield from outcome.targets(key.capitalize())
    yield from _start_up_targets(run.start_up)


def _speed_targets(run: Run) -> Iterator[Target]:
    ratios = [result.ratio for key, result in run.results.items() if key in NETWORKS]
    if not ratios:
        return
    is_whole = len(ratios) == len(NETWORKS)
    over = "" if is_whole else f", of {len(ratios)} of {len(NETWORKS)} networks"
    for name, ratio, must, goal in (
        ("lowest ratio", min(ratios), 0.9, 1.3),
        ("geometric mean", statistics.geometric_mean(ratios), 1.2, 2),
    ):
        yield Target(f"Z1 {name}{over}", ratio, must, goal, is_judged=is_whole)


def _start_up_targets(start_up: StartUp | None) -> Iterator[Target]:
    if start_up is None:
        return
    for name, seconds, must, goal in (
        ("first call", start_up.first_call_seconds, 3, 1),
        ("new size", start_up.new_size_seconds, 0.4, 0.05),
        ("new size with cached kernels", start_up.cached_size_seconds, 0.4, 0.05),
    ):
        yield Target(f"Z5 {name}, s", seconds, must, goal, is_ceiling=True)
    if start_up.held_bytes is not None:
        yield Target("Z5 held after batches 1 to 9, MB", start_up.held_bytes / 1e6, decimals=0)


def plot(run: Run) -> Figure:
    """Each side's speed, where the best peer's is 1."""
    figure = Figure(figsize=(9, 1.5 + 0.6 * len(run.results)), layout="constrained")
    axes, results = figure.subplots(), run.results.values()
    for number, side in enumerate([OURS, *PEERS]):
        speeds = [
            fastest(each.samples, *PEERS) / (each.seconds(side) or float("nan")) for each in results
        ]
        places = [line + 0.2 * (number - 1.5) for line in range(len(speeds))]
        axes.barh(places, speeds, 0.2, label=side, alpha=1 if side == OURS else 0.45)
    names = [f"{key}  ({result.ratio:.2f})" for key, result in run.results.items()]
    axes.set_yticks(range(len(names)), names)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="the best peer's time over each side's", ylim=(len(names) - 0.4, -0.6))
    axes.set_title(run.machine, fontsize="medium")
    figure.legend(loc="outside lower center", ncols=1 + len(PEERS))
    return figure
