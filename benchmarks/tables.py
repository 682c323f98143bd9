"""The tables of RESULTS.md: one line for each case, sweep and geometric mean."""

from __future__ import annotations

import re
from collections.abc import Sequence

from benchmarks import pages, report
from benchmarks.case import Case
from benchmarks.measure import Result, means
from benchmarks.report import Line
from benchmarks.rows import select
from benchmarks.saved import Saved, identity

HEADINGS = ("Row", "Case", "Peer ms", "Our ms", "Ratio", "Must", "Goal", "Of limit")

_PEERS = re.compile(r", against Torch.*?(?= \(missing|$)")  # the page names them once


def rewrite(page: str, found: dict[str, Saved]) -> str:
    """Each marked table with its new lines. A line without a new result stays as it is."""

    def write(words: list[str], before: list[Line]) -> str | None:
        device, *rows = words
        if device not in {"cpu", "cuda"}:
            raise ValueError(f"a table is marked {device!r}, but must be of cpu or cuda")
        saved = found.get(device)
        if not saved or not saved.of(cases := select(saved.cases, rows)):
            return None
        return table(saved, cases, before)

    return pages.rewrite(page, write)


def table(saved: Saved, cases: Sequence[Case], before: Sequence[Line] = ()) -> str:
    groups: dict[tuple[str, str], list[Case]] = {}
    for case in cases:
        groups.setdefault((case.row, _label(case)), []).append(case)
    old = {(line["Row"], identity(line["Case"])): line for line in before}
    lines = []
    # The sort is stable, and brings a row's lines together.
    rows = [case.row for case in cases]
    for key in sorted(groups, key=lambda key: rows.index(key[0])):
        if results := saved.of(groups[key]):
            lines.append(_line(results, len(groups[key])) | {"Machine": saved.where(groups[key])})
        elif key in old:
            lines.append(old[key])
    return pages.captioned(HEADINGS, lines)


def _label(case: Case) -> str:
    """Of the line that holds the case."""
    if case.point:
        return f"over {case.point.axis}: lowest / median / highest"
    if case.group:
        return f"{case.group}: lowest / median / highest"
    return case.mean.label if case.mean else identity(case.label)


def _line(results: Sequence[Result], of: int) -> Line:
    case = results[0].case
    label = _label(case) + (f" ({len(results)} of {of} cases)" if len(results) < of else "")
    musts = " or ".join(dict.fromkeys(str(result.case.must or "-") for result in results))
    misses = sum(result.met == "no" for result in results)
    must = _judged(musts, is_missed=misses > 0)
    if case.is_in_sweep:
        line = {"Ratio": report.spread(results), "Goal": str(case.goal or "-")}
        if case.group and misses:
            must = f"{musts} (missed by {misses} of {len(results)})"
    elif case.mean:
        (mean,) = means(results)
        line = report.mean_line(mean)
        of_each = f"; each {must}" if misses else ""
        must = _judged(line["Must"], is_missed=mean.met == "no") + of_each
    else:
        line, label = report.speed_line(results[0]), _PEERS.sub("", case.label)
    return line | {"Row": case.row, "Case": label, "Must": must}


def _judged(must: str, *, is_missed: bool) -> str:
    return f"{must} (missed)" if is_missed else must
