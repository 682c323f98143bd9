"""The throughput of two single-threaded callers that share a wrapper, over that of one."""

from __future__ import annotations

import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

import skimconv as sc
from benchmarks.case import Layout
from benchmarks.timing import Budget
from benchmarks.workloads import networks
from benchmarks.workloads.layer import random
from benchmarks.workloads.masks import Blocks, Masks
from benchmarks.workloads.networks import Model
from benchmarks.workloads.runtimes import let_workers_sleep
from benchmarks.zoo.measure import capture_warnings, check_elements
from benchmarks.zoo.outcome import Line, Outcome
from benchmarks.zoo.start_up import PRUNED_RESNET
from benchmarks.zoo.targets import Target

T = TypeVar("T")

ONE, SHARING, APART = "one caller", "two sharing", "two with a wrapper each"
_MASKS, _CHECKED_CALLS = 32, 4  # of each caller


@dataclass(frozen=True)
class CallersCase:
    model: Model
    masks: Masks | None = None  # for `Masked`, which then writes into `out`


CALLERS_CASES = {
    "resnet": CallersCase(PRUNED_RESNET),
    "small": CallersCase(Model(networks.mobilenet_v2, (1, 3, 128, 128))),
    "masked": CallersCase(Model(networks.five_layers, (1, 3, 360, 640)), Blocks(0.1, 32)),
}


@dataclass(frozen=True)
class CallersOutcome(Outcome):
    rates: dict[str, list[float]]  # calls a second in each turn, by side

    def gain(self, side: str) -> float:
        return statistics.median(self.rates[side]) / statistics.median(self.rates[ONE])

    def lines(self) -> Iterator[Line]:
        for side, rates in self.rates.items():
            yield {"side": side, "calls/s": statistics.median(rates), "over one": self.gain(side)}

    def targets(self, case: str) -> Iterator[Target]:
        yield Target(f"{case}, {SHARING} over {ONE}", self.gain(SHARING), 1.7)


class _Caller:
    """With an input, masks and an `out` of its own, so that a mix-up shows."""

    def __init__(self, case: CallersCase, network: nn.Module, number: int) -> None:
        self._x = random(case.model.input_shape, Layout.CHANNELS_LAST, seed=number)
        self._expected: Tensor = network(self._x)
        self._out = torch.zeros_like(self._expected)
        seeds, size = range(number * _MASKS, (number + 1) * _MASKS), self._out.shape[2:]
        self._masks = itertools.cycle([case.masks and case.masks.draw(size, n) for n in seeds])

    def check(self, wrapper: nn.Module) -> None:
        """The comparisons come last, so that the callers' calls overlap."""
        masks = [*itertools.islice(self._masks, _CHECKED_CALLS)]
        outs = [-self._expected for _ in masks]
        results = [*map(partial(self._call, wrapper), masks, outs)]
        for mask, result in zip(masks, results, strict=True):
            written = torch.tensor(True) if mask is None else mask
            check_elements((result,), (torch.where(written, self._expected, -self._expected),))

    def rate(self, wrapper: nn.Module, seconds: float) -> float:
        """Calls a second, after one that warms up."""
        self._call(wrapper, next(self._masks), self._out)
        calls, spent, started = 0, 0.0, time.perf_counter()
        while spent <= seconds:
            self._call(wrapper, next(self._masks), self._out)
            calls, spent = calls + 1, time.perf_counter() - started
        return calls / spent

    def _call(self, wrapper: nn.Module, mask: Tensor | None, out: Tensor) -> Tensor:
        return wrapper(self._x) if mask is None else wrapper(self._x, mask=mask, out=out)


def measure_callers(case: CallersCase, budget: Budget, turn_seconds: float) -> CallersOutcome:
    network = case.model.build()
    shared, other = ((sc.Masked if case.masks else sc.optimize)(network) for _ in range(2))
    sides = {ONE: [shared], SHARING: [shared, shared], APART: [shared, other]}
    callers = [_Caller(case, network, number) for number in range(2)]
    rates: dict[str, list[float]] = {side: [] for side in sides}
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        threads = [stack.enter_context(ThreadPoolExecutor(1, "", _go_alone)) for _ in callers]

        def turn(side: str, act: Callable[[_Caller, nn.Module], T]) -> list[T]:
            let_workers_sleep()
            pairs = zip(callers, sides[side], strict=False)
            return _at_once(threads, [partial(act, *pair) for pair in pairs])

        with capture_warnings() as not_captured:
            for side in sides:
                turn(side, _Caller.check)
        rounds, started = 0, time.perf_counter()
        while budget.allows(rounds, time.perf_counter() - started):
            rounds += 1
            for side in sides:
                rates[side].append(sum(turn(side, partial(_Caller.rate, seconds=turn_seconds))))
        turn(SHARING, _Caller.check)
    return CallersOutcome(rates, not_captured=not_captured())


def _go_alone() -> None:
    torch.get_num_threads()  # PyTorch sets a new thread's count when it is first asked for
    torch.set_num_threads(1)


def _at_once(threads: Sequence[Executor], calls: Sequence[Callable[[], T]]) -> list[T]:
    barrier = threading.Barrier(len(calls))

    def in_thread(call: Callable[[], T]) -> T:
        barrier.wait()
        return call()

    running = [thread.submit(in_thread, call) for thread, call in zip(threads, calls, strict=False)]
    return [each.result() for each in running]
