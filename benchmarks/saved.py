"""Results read back from the JSON of one run or of several."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.case import Case, Layout, Work
from benchmarks.machine import Machine
from benchmarks.measure import Result
from benchmarks.probe import FirstCall, Probe
from benchmarks.rows.gpu import on_gpu
from benchmarks.timing import Timing

# Which peers a G row found, and how much of a sweep or a mean was timed.
_REMARKS = re.compile(r"(, against Torch.*| \(missing: .*| \(\d+ of \d+ cases\))$")


@dataclass
class Saved:
    """All that was measured on one kind of device. Cases have today's targets."""

    cases: Sequence[Case]
    results: dict[str, Result] = field(default_factory=dict)  # by `identity`
    failed: set[str] = field(default_factory=set)
    machines: dict[str, Machine] = field(default_factory=dict)  # by `identity` too

    def of(self, cases: Sequence[Case]) -> list[Result]:
        return [result for case in cases if (result := self.results.get(identity(case.name)))]

    def where(self, cases: Sequence[Case]) -> str:
        """The machine that the results of these cases are from; several, if they differ."""
        machines = (self.machines[identity(result.case.name)] for result in self.of(cases))
        return " and on ".join(dict.fromkeys(machine.name for machine in machines))


def identity(name: str) -> str:
    """The part of a name that is the same in every run."""
    return _REMARKS.sub("", name)


def load(folder: Path, cases: Sequence[Case]) -> dict[str, Saved]:
    """By the kind of device, from `folder` and those in it. The latest outcome of a case wins."""
    runs = sorted(map(_read, sorted(folder.rglob("*.json"))), key=lambda run: run["finished"])
    if not runs:
        raise ValueError(f"RESULTS_DIR is {str(folder)!r}, but must hold the JSON of a run")
    found: dict[str, Saved] = {}
    for run in runs:
        machine = Machine(**run["machine"])
        empty = Saved(cases if machine.is_cpu else [on_gpu(case) for case in cases])
        saved = found.setdefault(machine.device, empty)
        known = {
            identity(case.name): case.judged_with(machine.dot_products) for case in saved.cases
        }
        for record in run["results"]:
            name = identity(f"{record['row']} {record['case']}")
            if name in known:
                saved.results[name] = _result(replace(known[name], label=record["case"]), record)
                saved.machines[name] = machine
                saved.failed.discard(name)
        for name in map(identity, run["failed"]):
            saved.results.pop(name, None)
            saved.failed.add(name)
    return found


def _read(path: Path) -> dict[str, Any]:
    try:
        run = json.loads(path.read_text(encoding="utf-8"))
        return {key: run[key] for key in ("finished", "machine", "results", "failed")}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not the JSON of a run: {error!r}") from error


def _result(case: Case, record: dict[str, Any]) -> Result:
    sides = record["peer"], record["ours"]
    peer, ours = (Timing(Layout(side["layout"]), side["seconds"]) for side in sides)
    first = record["first_call"]
    probe = Probe(FirstCall(**first["cold"]), FirstCall(**first["warm"])) if first else None
    return Result(case, peer, ours, Work(**record["work"]), record["limit_seconds"], probe)
