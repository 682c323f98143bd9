"""What only a new process can show: import time, first-call time and peak memory."""

from __future__ import annotations

import compileall
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

import skimconv
from benchmarks.case import Layout, Workload
from benchmarks.devices import current, place
from benchmarks.timing import time_call

IMPORT_LIMIT = 0.3
COLD_LIMIT = 0.5
WARM_LIMIT = 0.03
# The first call also starts the JIT linker, and huge pages round every buffer up to 2 MiB.
MEMORY_SLACK = 8 << 20

_TIME_IMPORT = """
import time, torch
start = time.perf_counter()
import skimconv
print(time.perf_counter() - start)
"""


@dataclass(frozen=True)
class FirstCall:
    """A process's first call, and the calls after it."""

    seconds: float
    later_seconds: float
    extra_bytes: int | None

    @property
    def setup_seconds(self) -> float:
        return max(self.seconds - self.later_seconds, 0.0)


@dataclass(frozen=True)
class Probe:
    """First calls with an empty disk cache, and with the cache that this left."""

    cold: FirstCall
    warm: FirstCall

    def exceeded_limits(self, workload: Workload) -> list[str]:
        exceeded = {
            "cold": self.cold.setup_seconds > COLD_LIMIT * workload.layer_count,
            "warm": self.warm.setup_seconds > WARM_LIMIT * workload.layer_count,
            "memory": (self.warm.extra_bytes or 0) > workload.memory_allowance + MEMORY_SLACK,
        }
        return [name for name, is_exceeded in exceeded.items() if is_exceeded]


def import_seconds() -> float:
    """What importing skimconv adds to importing torch, from bytecode as after an installation."""
    compileall.compile_dir(Path(skimconv.__file__).parent, quiet=1)
    return statistics.median(float(_python("-c", _TIME_IMPORT)) for _ in range(3))


def probe(workload: Workload, layout: Layout) -> Probe:
    with tempfile.TemporaryDirectory() as folder:
        request, reply = Path(folder, "request"), Path(folder, "reply")
        request.write_bytes(pickle.dumps((workload, layout, current(), torch.get_num_threads())))
        caches = {"SKIMCONV_CACHE_DIR": f"{folder}/llvm", "TRITON_CACHE_DIR": f"{folder}/triton"}

        def in_new_process() -> FirstCall:
            serve = "import sys; from benchmarks.probe import serve; serve(*sys.argv[1:])"
            _python("-c", serve, str(request), str(reply), **caches)
            first_call: FirstCall = pickle.loads(reply.read_bytes())
            return first_call

        return Probe(cold=in_new_process(), warm=in_new_process())


def serve(request: str, reply: str) -> None:
    """The new process's half of `probe`."""
    workload, layout, device, threads = pickle.loads(Path(request).read_bytes())
    torch.set_num_threads(threads)
    with device.in_use():
        Path(reply).write_bytes(pickle.dumps(_first_call(workload, layout)))


def _first_call(workload: Workload, layout: Layout) -> FirstCall:
    trial, drawn = workload.prepare(layout), place(workload.draw(0))
    current().start_torch()
    peak = current().watch_memory()
    outputs: list[torch.Tensor] = []
    seconds = time_call(lambda: outputs.extend(trial.ours(drawn)))
    extra_bytes = peak.beyond(() if trial.writes_in_place else outputs) if peak else None
    seconds += time_call(outputs.clear)  # later calls include freeing their result
    later = [time_call(trial.ours, place(workload.draw(seed))) for seed in (1, 2, 3)]
    return FirstCall(seconds, statistics.median(later), extra_bytes)


def _python(*arguments: str, **environment: str) -> str:
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parent.parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode:
        raise RuntimeError(f"a probe exited with status {process.returncode}:\n{process.stderr}")
    return process.stdout
