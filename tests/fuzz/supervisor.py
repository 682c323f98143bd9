"""Runs cases in a child process, so that a crash or a hang is one more failed case."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BACKENDS = ("mix", "llvm", "auto", "torch", "triton")
SUBJECTS = ("calls", "models", "files")
CASES_PER_SEED = 10**9
WORKER = (sys.executable, "-m", "fuzz.worker")
_MOST_FAILURES = 20
_PROGRESS_EVERY = 2000


@dataclasses.dataclass
class Report:
    """`kinds` and `kernels` count the cases that passed."""

    kinds: Counter = dataclasses.field(default_factory=Counter)
    kernels: Counter = dataclasses.field(default_factory=Counter)
    failed: list = dataclasses.field(default_factory=list)
    _lock = threading.Lock()

    def add(self, kind, kernels):
        with self._lock:
            self.kinds[kind] += 1
            self.kernels.update(kernels)
            if self.kinds.total() % _PROGRESS_EVERY == 0:
                print(f"{self.kinds.total()} passed so far", flush=True)

    def __str__(self):
        kinds, kernels = (
            ", ".join(f"{name} {count}" for name, count in counts.most_common())
            for counts in (self.kinds, self.kernels)
        )
        totals = f"{self.kinds.total()} passed, {len(self.failed)} failed"
        return f"cases: {kinds}\nkernels: {kernels}\n{totals}"


def supervise(numbers, backend="mix", jobs=1, worker=WORKER, subject="calls"):
    """Print each failure with the command that repeats it. Gives up after 20."""
    report, share = Report(), max(-(-len(numbers) // jobs), 1)

    def run(rest):
        while rest and len(report.failed) < _MOST_FAILURES:
            rest = range(_follow_child(rest, backend, subject, worker, report) + 1, rest.stop)

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(run, [numbers[at : at + share] for at in range(0, len(numbers), share)]))
    return report


def _follow_child(numbers, backend, subject, worker, report):
    """The number of the last case that it started."""

    def fail(why):
        report.failed.append(number)
        options = f"--backend {backend} --case {number}"
        options += "" if subject == "calls" else f" --subject {subject}"
        repeat = f"PYTHONPATH=tests {sys.executable} -m fuzz {options}"
        print(f"\nCase {number} failed: {why}\nRepeat it with: {repeat}", flush=True)

    command = [*worker, str(numbers.start), str(numbers.stop), backend, subject]
    number = None
    with subprocess.Popen(command, env=_environment(backend), stdout=subprocess.PIPE) as child:
        for message in map(json.loads, child.stdout):
            if "started" in message:
                number = message["started"]
            elif "error" in message:
                fail(message["error"])
                if len(report.failed) >= _MOST_FAILURES:
                    child.kill()
                    return number
            else:
                report.add(**message)
    if number is None:
        raise RuntimeError(f"the worker ended with status {child.returncode} before its first case")
    if child.returncode == -signal.SIGINT:
        raise KeyboardInterrupt
    if child.returncode:
        fail(f"the process ended with status {child.returncode}")
    return number


def _environment(backend):
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    # Cases ask for more threads than there may be cores, and waiting ones must not spin.
    chosen = {"PYTHONPATH": os.pathsep.join(paths), "OMP_WAIT_POLICY": "PASSIVE"}
    return os.environ | chosen | ({"TRITON_INTERPRET": "1"} if backend == "triton" else {})
