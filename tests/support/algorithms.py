"""Steering the selectors, and seeing what they chose."""

import contextlib
import dataclasses
import math
import re
from unittest import mock

from skimconv import select
from skimconv.backends.autotune import TimedChoice
from skimconv.core.plan import Choice, Cost
from skimconv.core.problem import Restriping, StripConv


def parts_of(name):
    """The words of "padded(densified(direct))"."""
    return set(re.findall(r"\w+", name))


_ON_THE_CPU = "CPU", "LLVM", "TORCH", "ANY_DEVICE"
NAMES = sorted(
    {
        part
        for name in _ON_THE_CPU
        for algorithm in getattr(select, name).algorithms
        for part in parts_of(algorithm.name)
    }
)


@contextlib.contextmanager
def preferring(*names):
    """On the CPU, only algorithms with one of these in their name compete, wherever any applies.

    A wrapper keeps its plans, so it must be called in here every time.
    """
    if unknown := sorted({*names} - {*NAMES}):
        raise ValueError(f"no algorithm is called {unknown}; there are {NAMES}")

    class Narrowed(Choice):
        def __init__(self, problem, machine, algorithms):
            super().__init__(problem, machine, algorithms)
            named = {
                each: cost for each, cost in self.costs.items() if parts_of(each.name) & {*names}
            }
            if named and all(cost.fixed == math.inf > cost.whole for cost in named.values()):
                others = {
                    each: cost._replace(whole=math.inf) for each, cost in self.costs.items()
                }  # for the calls with a region
                named = others | named
            elif named and all(cost.whole == math.inf > cost.fixed for cost in named.values()):
                others = {
                    each: cost._replace(fixed=math.inf) for each, cost in self.costs.items()
                }  # for the calls without a region
                named = others | named
            self.costs = named or self.costs
            if names and isinstance(problem, StripConv | Restriping):  # rivals of other problems
                cost = Cost.flat(1e-9 * self.seconds)
                self.costs = dict.fromkeys(self.costs, cost) if "strips" in names else {}

    narrowed = {
        name: dataclasses.replace(getattr(select, name), policy=Narrowed) for name in _ON_THE_CPU
    }
    with mock.patch.multiple(select, **narrowed):
        yield


@contextlib.contextmanager
def chosen():
    """Yields a list that gains the name of each plan chosen for a call. Chains choose none."""
    names, depth = [], []

    def watched(choose):
        def call(*arguments):
            depth.append(None)
            try:
                plan, region = choose(*arguments)
            finally:
                depth.pop()
            if not depth:
                names.append(plan.name)
            return plan, region

        return call

    with (
        mock.patch.object(Choice, "choose", watched(Choice.choose)),
        mock.patch.object(TimedChoice, "choose", watched(TimedChoice.choose)),
    ):
        yield names
