"""PYTHONPATH=tests python -m fuzz --help"""

import argparse
import sys

from fuzz.supervisor import BACKENDS, CASES_PER_SEED, SUBJECTS, supervise


def main():
    parser = argparse.ArgumentParser("python -m fuzz", description="Fuzz skimconv.")
    parser.add_argument(
        "--subject", choices=SUBJECTS, default="calls", help="single calls, models, or saved files"
    )
    parser.add_argument("--cases", type=int, default=100_000, help="how many to run")
    parser.add_argument("--seed", type=int, default=0, help="each seed has cases of its own")
    parser.add_argument("--jobs", type=int, default=2, help="processes that run at once")
    parser.add_argument("--case", type=int, help="run only the case of this number")
    parser.add_argument(
        "--backend", choices=BACKENDS, default="mix", help="mix: llvm, and some auto and torch"
    )
    options = parser.parse_args()
    if options.case is None:
        first, count = options.seed * CASES_PER_SEED, options.cases
    else:
        first, count = options.case, 1
    report = supervise(
        range(first, first + count), options.backend, options.jobs, subject=options.subject
    )
    print(report)
    return 1 if report.failed else 0


sys.exit(main())
