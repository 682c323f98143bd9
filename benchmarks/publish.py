"""Rewrite benchmarks/RESULTS.md, docs/performance.md and docs/speed.svg from the JSON of runs."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import headlines, plots, tables
from benchmarks.case import Case
from benchmarks.rows import CASES
from benchmarks.saved import Saved, load

_ROOT = Path(__file__).parents[1]


def main(arguments: Sequence[str] | None = None, cases: Sequence[Case] = CASES) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    add = parser.add_argument
    add("results", type=Path, metavar="RESULTS_DIR", help="the latest result of each case counts")
    add("--root", type=Path, default=_ROOT, metavar="DIR", help="write to this copy of the project")
    add("--summary", action="store_true", help="print all results as one table; write nothing")
    options = parser.parse_args(arguments)
    try:
        found = load(options.results, cases)
        for device, saved in found.items():
            for name in sorted(saved.failed):
                print(f"No result for {name} on {device}: its latest run failed", file=sys.stderr)
        if options.summary:
            print(*(tables.table(saved, saved.cases) for saved in found.values()), sep="\n\n")
        else:
            _publish(found, options.root)
    except (ValueError, OSError) as error:
        parser.error(str(error))


def _publish(found: dict[str, Saved], root: Path) -> None:
    cpu, plot = found.get("cpu"), root / "docs" / "speed.svg"
    full, short = root / "benchmarks" / "RESULTS.md", root / "docs" / "performance.md"
    before = {page: page.read_text(encoding="utf-8") for page in (full, short)}
    after = {
        full: tables.rewrite(before[full], found),
        short: headlines.rewrite(before[short], cpu),
    }
    svg = plots.headline(cpu.of(cpu.cases)) if cpu else None
    for page, text in after.items():
        if text != before[page]:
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
