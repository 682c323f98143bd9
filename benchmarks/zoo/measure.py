"""One network: check every way of running it against eager PyTorch, then race them."""

from __future__ import annotations

import functools
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from rich.text import Text

import skimconv as sc
from benchmarks.case import Layout
from benchmarks.check import check_outputs
from benchmarks.devices import current
from benchmarks.timing import HOPELESS, Budget, time_call
from benchmarks.workloads.runtimes import let_workers_sleep
from benchmarks.zoo.networks import Network
from benchmarks.zoo.outputs import check_detections, tensors_of
from benchmarks.zoo.peers import PEERS, laid_out, ways_to_run

OURS = "skimconv"
# Of an element, or of a typical one. DETR's decoder magnifies the rounding of its backbone.
_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Result:
    samples: dict[str, dict[str, list[float]]]  # seconds, by side and by its way of running
    first_call_seconds: float
    not_captured: str  # what `optimize` warned of; empty if it captured the whole network
    left_out: dict[str, str]  # the peers' ways that failed or gave another result, and why

    def seconds(self, side: str) -> float | None:
        """The median of its fastest way."""
        return min(map(statistics.median, self.samples.get(side, {}).values()), default=None)

    @property
    def ratio(self) -> float:
        return min(filter(None, map(self.seconds, PEERS))) / self.seconds(OURS)


def measure(network: Network, budget: Budget) -> Result:
    current().start_torch()  # before Ultralytics' import, which would leave PyTorch one thread
    model, inputs = network.build(), network.inputs()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", RuntimeWarning)
        started = time.perf_counter()
        fast = sc.optimize(model)
        first_result = fast(*inputs)
        first_call_seconds = time.perf_counter() - started
    not_captured = next((text for each in warned if "captur" in (text := str(each.message))), "")

    with torch.no_grad():
        expected = tensors_of(model(*inputs))
    check_elements = functools.partial(check_outputs, tolerance=_TOLERANCE)
    compare = check_detections if network.gives_detections else check_elements
    compare(tensors_of(first_result), expected)
    calls, left_out = {}, {}
    for layout in Layout:
        ours = functools.partial(fast, *(laid_out(x, layout) for x in inputs))
        compare(tensors_of(ours()), expected)
        calls[OURS, layout.value] = ours
    for (peer, way), build in ways_to_run(model, inputs).items():
        try:
            call = build()
            compare(tensors_of(call()), expected)
            calls[peer, way] = call
        except Exception as error:  # noqa: BLE001, PERF203 - the peer's other ways may work
            left_out[f"{peer}, {way}"] = described(error)
    return Result(race(calls, budget), first_call_seconds, not_captured, left_out)


def described(error: Exception) -> str:
    message = Text.from_ansi(str(error).strip()).plain  # the exporter's are in colour
    return f"{type(error).__name__}: {message}".partition("\n")[0]


def race(
    calls: dict[tuple[str, str], Callable[[], object]], budget: Budget
) -> dict[str, dict[str, list[float]]]:
    """All take turns, and each turn starts alike: with others' workers asleep, and its own warm."""
    samples: dict[str, dict[str, list[float]]] = {}
    rounds, started = 0, time.perf_counter()
    while budget.allows(rounds, time.perf_counter() - started):
        rounds += 1
        for (side, way), call in calls.items():
            ways = samples.setdefault(side, {})
            if rounds > 3 and min(ways[way]) > HOPELESS * min(map(min, ways.values())):
                continue
            let_workers_sleep()
            call()
            ways.setdefault(way, []).append(time_call(call))
    return samples
