"""How "auto" chooses on a GPU: the candidates are timed once for each kind of problem.

Under a mask they are timed with an empty and a full one. The device alone knows a call's share, so
the previous call's stands in. Only the device's time counts, since a CUDA graph spares the host's.
Where timing would break a promise (deterministic algorithms) or is impossible (while a graph is
captured), the estimates choose.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from skimconv.backends import cuda_graphs
from skimconv.core import private
from skimconv.core.cache import Cache
from skimconv.core.machine import Machine
from skimconv.core.plan import Algorithm, Choice, Cost, Plan
from skimconv.core.problem import Problem
from skimconv.core.region import Region

I = TypeVar("I", bound=tuple[Any, ...])  # noqa: E741
R = TypeVar("R")

_TRIALS = 3
_FIRST_DELAY, _LONGEST_DELAY = 1 << 20, 1 << 26  # in the device's cycles
_timings: Cache[object, dict[Algorithm, Cost]] = Cache(4096)


def seconds(call: Callable[[], object], device: torch.device) -> float:
    """The device's best of a few calls, after one that compiles. It waits.

    The device is kept busy until the host has launched everything, so no gap counts.
    """
    call()
    times, delay = list[float](), _FIRST_DELAY
    with torch.cuda.device(device):
        while len(times) < _TRIALS:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            private.keep_gpu_busy(delay)
            start.record()
            call()
            end.record()
            had_gaps = start.query()
            end.synchronize()
            if had_gaps and delay < _LONGEST_DELAY:
                delay *= 4
            else:
                times.append(start.elapsed_time(end) / 1000)
    return min(times)


class LatestCount:
    """The last count that has arrived from the device. Neither method waits.

    A read may race with a copy, but a word arrives whole, and either value will do.
    """

    def __init__(self, first: int, like: Tensor) -> None:
        with torch.inference_mode(False):
            self._host = torch.empty(1, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
        self._word = self._host.numpy()
        self._word[0] = first

    def request(self, count: Tensor) -> None:
        self._host.copy_(count, non_blocking=True)

    def read(self) -> int:
        return int(self._word[0])


class TimedChoice(Choice[I, R]):
    def __init__(
        self, problem: Problem[I, R], machine: Machine, algorithms: Iterable[Algorithm]
    ) -> None:
        super().__init__(problem, machine, algorithms)
        # A last resort may wait for the device on every call, so it is not even timed.
        finite = {each: cost for each, cost in self.costs.items() if cost.fixed < math.inf}
        self.costs = finite or self.costs
        self._counts: Cache[Hashable, LatestCount] = Cache(256)

    def choose(
        self, inputs: I, out: Tensor | None, region: Region | None
    ) -> tuple[Plan[Any, I, R], Region | None]:
        costs = self._timed(inputs, out, region) if len(self.costs) > 1 else None
        if costs is None:
            return super().choose(inputs, out, region)
        if region is None:
            return self.plan_of(min(costs, key=lambda each: costs[each].whole)), None

        def best(share: float) -> Plan[Any, I, R]:
            return self.plan_of(min(costs, key=lambda each: costs[each].at(share)))

        if best(0) is best(1):
            return best(0), region
        layer = region.flags.device, self.problem.layer(inputs)
        if cuda_graphs.is_capturing(region.flags.device):
            own, count = cuda_graphs.being_recorded.get(), self._counts.get(layer)
            if own is None or count is None:  # only our kernels gain if a later mask is sparse
                return best(0), region
            own.follows_shares = True
            return best(count.read() / region.flags.numel()), region
        # A model's layer runs every plan once, so that no later call compiles or waits.
        if (packed := getattr(inputs, "packed", None)) is not None and self not in packed:
            for algorithm in costs:
                self.plan_of(algorithm).run(inputs, out, region)
            packed[self] = region.flags.new_empty(0)  # a later layer may get this one's address
        return best(self._previous_share(layer, region)), region

    def _previous_share(self, layer: Hashable, region: Region) -> float:
        """A new layer starts from the newest of the others."""
        if (count := self._counts.get(layer)) is None:
            first = [0, *(each.read() for each in list(self._counts.values())[-1:])][-1]
            count = self._counts.put(layer, LatestCount(first, region.counted()))
        share = count.read() / region.flags.numel()
        count.request(region.counted())
        return share

    def _timed(
        self, inputs: I, out: Tensor | None, region: Region | None
    ) -> dict[Algorithm, Cost] | None:
        if torch.are_deterministic_algorithms_enabled():
            return None
        device, is_tf32 = inputs[0].device, private.convolutions_may_use_tf32()
        key = self.problem.kind, tuple(self.costs), region is None, device, is_tf32
        if (costs := _timings.get(key)) is None and not cuda_graphs.is_capturing(device):
            scratch = None if out is None else out.new_empty_strided(out.shape, out.stride())
            with torch.no_grad():
                plans = {each: self.plan_of(each) for each in self.costs}
                costs = {each: _cost(plan, inputs, scratch, region) for each, plan in plans.items()}
            _timings.put(key, costs)
        return costs


def _cost(plan: Plan[Any, I, R], inputs: I, out: Tensor | None, region: Region | None) -> Cost:
    if region is None:
        return Cost.flat(seconds(lambda: plan.run(inputs, out, None), inputs[0].device))

    def masked(is_active: bool) -> float:
        flags = torch.full_like(region.flags, is_active)
        return seconds(lambda: plan.run(inputs, out, type(region)(flags)), flags.device)

    full = masked(True)
    fixed = min(masked(False), full) if plan.skips else full
    return Cost(full, fixed, full - fixed)
