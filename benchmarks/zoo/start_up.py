"""Z5: what a first call and a new size cost in a new process, and what many sizes hold."""

from __future__ import annotations

import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import skimconv as sc
from benchmarks.devices import current
from benchmarks.workloads import networks
from benchmarks.workloads.networks import Model
from benchmarks.zoo.isolation import in_new_process

PRUNED_RESNET = Model(networks.resnet_50, (1, 3, 224, 224), "pruned/resnet50_90.npz")


@dataclass(frozen=True)
class StartUp:
    first_call_seconds: float
    new_size_seconds: float  # of one that the kernel cache has not seen
    cached_size_seconds: float  # of the same, in the next process
    held_bytes: int | None  # after batches 1 to 9; None where it cannot be known


def measure_start_up(model: Model, log: Path) -> StartUp:
    *leading, height, width = shape = model.input_shape
    shapes = [shape, (*leading, height + 32, width + 96)]
    with tempfile.TemporaryDirectory() as cache:
        run = partial(in_new_process, log=log, SKIMCONV_CACHE_DIR=cache)
        run(partial(_first_calls, model, [shape]))  # fills the cache
        first_call, new_size = run(partial(_first_calls, model, shapes))
        _, cached_size = run(partial(_first_calls, model, shapes))
        return StartUp(first_call, new_size, cached_size, run(partial(_held_bytes, model)))


def _first_calls(model: Model, shapes: list[tuple[int, ...]]) -> list[float]:
    """The first includes making the wrapper."""
    network, inputs = model.build(), [torch.rand(shape) for shape in shapes]
    seconds, started = [], time.perf_counter()
    fast = sc.optimize(network)
    for x in inputs:
        fast(x)
        seconds.append(time.perf_counter() - started)
        started += seconds[-1]
    return seconds


def _held_bytes(model: Model) -> int | None:
    network = model.build()
    if not (memory := current().watch_memory()):
        return None
    fast = sc.optimize(network)
    for batch in range(1, 10):
        fast(torch.rand(batch, *model.input_shape[1:]))
    return memory.held()
