"""One network: check every way of running it against eager PyTorch, then race them."""

from __future__ import annotations

import functools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.text import Text
from torch import nn

import skimconv as sc
from benchmarks.case import Layout, Outputs
from benchmarks.check import check_outputs
from benchmarks.devices import current
from benchmarks.timing import HOPELESS, Budget, time_call
from benchmarks.workloads.runtimes import let_workers_sleep
from benchmarks.zoo.networks import Network
from benchmarks.zoo.outputs import check_detections, tensors_of
from benchmarks.zoo.peers import ORIGINAL, PEERS, Inputs, laid_out, ways_to_run

OURS = "skimconv"
# Of an element, or of a typical one. DETR's decoder magnifies the rounding of its backbone.
_TOLERANCE = 2e-3
# A call of more seconds gains nothing from one before it.
_NEEDS_NO_WARM_UP = 1.0

Calls = dict[tuple[str, str], Callable[[], object]]  # by side and by its way of running
Samples = dict[str, dict[str, list[float]]]  # seconds, likewise
Check = Callable[[Outputs, Outputs], None]

check_elements: Check = functools.partial(check_outputs, tolerance=_TOLERANCE)


@dataclass(frozen=True)
class Result:
    samples: Samples
    first_call_seconds: float
    not_captured: str  # what `optimize` warned of; empty if it captured the whole network
    left_out: dict[str, str]  # the peers' ways that failed or gave another result, and why

    def seconds(self, side: str) -> float | None:
        return fastest(self.samples, side) if side in self.samples else None

    @property
    def ratio(self) -> float:
        return fastest(self.samples, *PEERS) / fastest(self.samples, OURS)


def fastest(samples: Samples, *sides: str) -> float:
    """The median of the fastest way of any of these sides."""
    return min(statistics.median(way) for side in sides for way in samples.get(side, {}).values())


def measure(network: Network, budget: Budget) -> Result:
    current().start_torch()  # before Ultralytics' import, which would leave PyTorch one thread
    model, inputs, check = network.build(), network.inputs(), check_of(network)
    with capture_warnings() as not_captured:
        started = time.perf_counter()
        fast = sc.optimize(model)
        first_result = fast(*inputs)
        first_call_seconds = time.perf_counter() - started

    with torch.no_grad():
        expected = tensors_of(model(*inputs))
    check(tensors_of(first_result), expected)
    calls: Calls = {}
    for layout in Layout:
        ours = functools.partial(fast, *(laid_out(x, layout) for x in inputs))
        check(tensors_of(ours()), expected)
        calls[OURS, layout.value] = ours
    peers, left_out = checked_peers(model, inputs, expected, check, network.onnx_file)
    return Result(race(calls | peers, budget), first_call_seconds, not_captured(), left_out)


def check_of(network: Network) -> Check:
    return check_detections if network.gives_detections else check_elements


@contextmanager
def capture_warnings() -> Iterator[Callable[[], str]]:
    """Gives a function for the first warning about capture, which is empty if there was none."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", RuntimeWarning)
        yield lambda: next((text for each in warned if "captur" in (text := str(each.message))), "")


def checked_peers(
    model: nn.Module,
    inputs: Inputs,
    expected: Outputs,
    check: Check = check_elements,
    original: Path | None = None,
) -> tuple[Calls, dict[str, str]]:
    """The ways that give `expected`, and why each of the others was left out."""
    calls: Calls = {}
    left_out = {}
    for (peer, way), build in ways_to_run(model, inputs, original).items():
        try:
            call = build()
            check(tensors_of(call()), expected)
            calls[peer, way] = call
        except Exception as error:  # noqa: PERF203 - the peer's other ways may work
            if (peer, way) == ("ONNX Runtime", ORIGINAL):
                raise  # `expected` is our own reading of that file, and nothing else checks it
            left_out[f"{peer}, {way}"] = described(error)
    return calls, left_out


def described(error: Exception) -> str:
    message = Text.from_ansi(str(error).strip()).plain  # the exporter's are in colour
    return f"{type(error).__name__}: {message}".partition("\n")[0]


def race(calls: Calls, budget: Budget) -> Samples:
    """All take turns, and each turn starts alike: with others' workers asleep, and its own warm."""
    samples: Samples = {}
    rounds, started = 0, time.perf_counter()
    while budget.allows(rounds, time.perf_counter() - started):
        rounds += 1
        for (side, way), call in calls.items():
            ways = samples.setdefault(side, {})
            if rounds > 3 and min(ways[way]) > HOPELESS * min(map(min, ways.values())):
                continue
            let_workers_sleep()
            cold = time_call(call)
            ways.setdefault(way, []).append(cold if cold > _NEEDS_NO_WARM_UP else time_call(call))
    return samples
