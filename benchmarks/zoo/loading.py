"""Z5: from a file to a first answer in a new process, beside ONNX Runtime."""

from __future__ import annotations

import importlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

import skimconv as sc
from benchmarks.case import Layout, Outputs
from benchmarks.check import check_outputs
from benchmarks.memory import PeakMemory
from benchmarks.workloads import runtimes
from benchmarks.workloads.layer import random
from benchmarks.workloads.networks import Model
from benchmarks.zoo.isolation import in_new_process
from benchmarks.zoo.outcome import Line, Outcome
from benchmarks.zoo.targets import Target

WARM, COLD, PEER = "sc.load", "sc.load, empty kernel cache", "ONNX Runtime"

_Opener = Callable[[Path, Tensor], Callable[[], Outputs]]


@dataclass(frozen=True)
class Start:
    """Of one process."""

    load_seconds: float
    seconds: float  # until the first answer, loading included
    peak_bytes: int | None  # None where it cannot be known


@dataclass(frozen=True)
class LoadingOutcome(Outcome):
    starts: dict[str, list[Start]]  # by side
    file_bytes: dict[str, int]  # likewise
    dense_bytes: int

    def lines(self) -> Iterator[Line]:
        for side, starts in self.starts.items():
            yield {
                "side": side,
                "load s": statistics.median(each.load_seconds for each in starts),
                "load and first answer s": self._seconds(side),
                "peak MB": self._peak_megabytes(side),
                "file MB": self.file_bytes[side] / 1e6,
            }

    def targets(self, case: str) -> Iterator[Target]:
        ceiling = partial(Target, is_ceiling=True)
        yield ceiling(f"{case} and a first answer, s", self._seconds(WARM), 1, 0.3)
        share = self.file_bytes[WARM] / self.dense_bytes
        yield ceiling(f"{case} file over the dense size", share, 0.15, decimals=3)
        if (peak := self._peak_megabytes(WARM)) is not None:
            yield ceiling(f"{case} peak beyond the imports, MB", peak, 300, decimals=0)

    def _seconds(self, side: str) -> float:
        return statistics.median(each.seconds for each in self.starts[side])

    def _peak_megabytes(self, side: str) -> float | None:
        peaks = (each.peak_bytes for each in self.starts[side])
        return max((each / 1e6 for each in peaks if each is not None), default=None)


def measure_loading(model: Model, rounds: int) -> LoadingOutcome:
    network, x = model.build(), random(model.input_shape, Layout.CONTIGUOUS, seed=0)
    fast, expected = sc.optimize(network), network(x)
    fast(x)
    with tempfile.TemporaryDirectory() as folder:
        saved, exported = Path(folder, "model.safetensors"), Path(folder, "model.onnx")
        sc.save(fast, saved)
        sides = {COLD: (_loaded, saved, "skimconv"), WARM: (_loaded, saved, "skimconv")}
        if PEER in runtimes.installed_runtimes():
            exported.write_bytes(runtimes.traced_onnx(network, (x,)))
            sides[PEER] = _in_session, exported, "onnxruntime"
        starts: dict[str, list[Start]] = {side: [] for side in sides}
        # The first process finds the cache empty, and fills it for the others.
        for side in [COLD, *[side for side in sides if side != COLD] * rounds]:
            call = partial(_first_answer, *sides[side], x.numpy())
            start, answer = in_new_process(call, None, SKIMCONV_CACHE_DIR=f"{folder}/kernels")
            check_outputs((torch.from_numpy(answer),), (expected,))
            starts[side].append(start)
        file_bytes = {side: path.stat().st_size for side, (_, path, _) in sides.items()}
    return LoadingOutcome(starts, file_bytes, sum(each.nbytes for each in network.parameters()))


def _loaded(path: Path, x: Tensor) -> Callable[[], Outputs]:
    wrapper = sc.load(path)
    return lambda: (wrapper(x),)


def _in_session(path: Path, x: Tensor) -> Callable[[], Outputs]:
    return runtimes.in_onnx_runtime(path, (x,))


def _first_answer(
    opener: _Opener, path: Path, package: str, x: NDArray[Any]
) -> tuple[Start, NDArray[Any]]:
    """Arrays, since tensors pass between processes in memory that ends with its owner."""
    importlib.import_module(package)
    memory = PeakMemory() if PeakMemory.is_supported() else None
    started = time.perf_counter()
    call = opener(path, torch.from_numpy(x))
    loaded = time.perf_counter()
    (answer,) = call()
    seconds = time.perf_counter() - started
    return Start(loaded - started, seconds, memory.peak() if memory else None), answer.numpy()
