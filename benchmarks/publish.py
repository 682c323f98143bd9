"""Rewrite the tables of docs/performance.md and the README's plot from the JSON of runs."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import plots, tables
from benchmarks.case import Case
from benchmarks.rows import CASES
from benchmarks.saved import Saved, load

_DOCS = Path(__file__).parents[1] / "docs"


def main(arguments: Sequence[str] | None = None, cases: Sequence[Case] = CASES) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    add = parser.add_argument
    add("results", type=Path, metavar="RESULTS_DIR", help="the latest result of each case counts")
    add("--docs", type=Path, default=_DOCS, metavar="DIR", help="where to write (default: docs)")
    add("--summary", action="store_true", help="print all results as one table; write nothing")
    options = parser.parse_args(arguments)
    try:
        found = load(options.results, cases)
        for device, saved in found.items():
            for name in sorted(saved.failed):
                print(f"No result for {name} on {device}: its latest run failed", file=sys.stderr)
        if options.summary:
            print(*map(_summary, found.values()), sep="\n\n")
        else:
            _publish(found, options.docs)
    except (ValueError, OSError) as error:
        parser.error(str(error))


def _summary(saved: Saved) -> str:
    machines = [f"{machine}." for machine in saved.machines.values()]
    return "\n".join([*machines, "", tables.table(saved, saved.cases)])


def _publish(found: dict[str, Saved], docs: Path) -> None:
    page, plot = docs / "performance.md", docs / "speed.svg"
    before = page.read_text(encoding="utf-8")
    text = tables.rewrite(before, found)
    cpu = found.get("cpu")
    svg = plots.headline(cpu.of(cpu.cases)) if cpu else None
    if text != before:
        page.write_text(text, encoding="utf-8")
        print(f"Wrote {page}")
    else:
        print(f"Left {page} alone: its marked tables have no new results")
    if svg:
        plot.write_text(svg, encoding="utf-8")
        print(f"Wrote {plot}")
    else:
        print(f"Left {plot} alone: it needs the sweeps of M3 and P2 on a CPU")


if __name__ == "__main__":
    main()
