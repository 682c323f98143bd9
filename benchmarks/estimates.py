"""Holds the CPU's estimates against the clock: `python -m benchmarks.estimates`.

Every candidate is timed on random layers. The report says how far each algorithm's estimate is off,
and where the selector's choice loses most to the best candidate. Rates are tuned by it.
"""

import argparse
import math
import pickle
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from skimconv import PrunedWeight, select
from skimconv.core.layout import dense_spec, spec_of
from skimconv.core.plan import Choice
from skimconv.core.problem import Conv, ConvGradients, ConvInputs, GradientInputs, Mode
from skimconv.geometry import Axis, Geometry

_CHANNELS = 1, 2, 3, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024
_PRODUCTS, _MOST_ELEMENTS = (3e5, 1e9), 6e6
_HOPELESS = 10  # times the best estimate
_TRIALS = 5


class Sample(NamedTuple):
    problem: Conv | ConvGradients
    estimated: dict[str, float]
    measured: dict[str, float]

    @property
    def chosen(self) -> str:
        return min(self.measured, key=self.estimated.__getitem__)

    @property
    def loss(self) -> float:
        return self.measured[self.chosen] / min(self.measured.values())


def _layer(draw: random.Random) -> Conv:
    kind = draw.choice(["dense"] * 4 + ["depthwise"] * 3 + ["pruned"] * 3 + ["grouped", "linear"])
    inputs, outputs, rank = *draw.choices(_CHANNELS, k=2), draw.choice([1, 2, 2, 2, 2, 3])
    kernel, stride = draw.choice([1, 1, 3, 3, 3, 3, 5, 7]), draw.choice([1, 1, 1, 2])
    size, groups = draw.choice([7, 14, 19, 28, 56, 112, 160, 256]) ** (2 if rank == 1 else 1), 1
    if kind == "depthwise":
        groups, outputs, kernel = inputs, inputs * draw.choice([1] * 7 + [2]), max(kernel, 3)
    elif kind == "grouped":
        groups = math.gcd(inputs, outputs, draw.choice([2, 8, 32]))
    elif kind == "linear":
        inputs, outputs = draw.choices([256, 512, 768, 1024, 2048, 4096], k=2)
        rank, kernel, stride, size = 1, 1, 1, draw.choice([1, 1, 2, 4, 8, 16, 64])
    batch, dtype = (
        draw.choice([1, 1, 1, 4, 16]),
        draw.choice([torch.float32] * 2 + [torch.bfloat16]),
    )
    axes = (Axis(size, (size - 1) // stride + 1, kernel, stride, 1, kernel // 2),) * rank
    geometry, last = Geometry(axes, groups), kind == "linear" or draw.random() < 0.6
    weight = dense_spec((outputs, inputs // groups, *[kernel] * rank), False, dtype)
    density = draw.choice([0.5, 0.3, 0.2, 0.1, 0.1, 0.03])
    conv = Conv(
        dense_spec((batch, inputs, *geometry.input_shape), last, dtype),
        weight,
        dense_spec((batch, outputs, *geometry.output_shape), last, dtype),
        geometry,
        round(density * weight.elements) + 1 if kind in ("pruned", "linear") else None,
        mode=draw.choice([Mode.CALL, Mode.CALL, Mode.WHOLE]),
    )
    is_transposed = stride > 1 and kind != "pruned" and draw.random() < 0.25
    return ConvGradients(conv, (True, False, False)).adjoint(conv.out) if is_transposed else conv


def _seconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """In turn, so that all meet the same machine."""
    times = defaultdict(list)
    for _ in range(_TRIALS):
        for name, call in calls.items():
            call()
            started = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each) for name, each in times.items()}


def _sample(conv: Conv, is_backward: bool) -> Sample:
    x, dense, y = (
        torch.empty_strided(each.shape, each.strides, dtype=each.dtype).normal_()
        for each in (conv.x, conv.weight, conv.out)
    )
    weight, pattern = dense, None
    if conv.nonzeros is not None:
        dense *= torch.rand(dense.shape) < conv.nonzeros / dense.numel()
        pruned = PrunedWeight.from_dense(dense)
        weight, pattern = pruned.values, pruned.pattern
    assert spec_of(x).strides == conv.x.strides
    packed: Any = None if conv.mode is Mode.CALL else {"dense": dense}
    problem: Any = ConvGradients(conv, (True, True, False)) if is_backward else conv
    inputs = (
        GradientInputs(y, x, weight, pattern)
        if is_backward
        else ConvInputs(x, weight, None, pattern, None, packed)
    )
    choice: Choice[Any, Any] = select.CPU.choice(problem)
    plans = {
        each.name: choice.plan_of(each)
        for each, cost in choice.costs.items()
        if cost.whole < _HOPELESS * choice.seconds
    }
    calls = {name: lambda plan=plan: plan.run(inputs, None, None) for name, plan in plans.items()}
    return Sample(
        problem, {each.name: cost.whole for each, cost in choice.costs.items()}, _seconds(calls)
    )


def report(samples: list[Sample]) -> None:
    errors = defaultdict(list)
    for each in samples:
        for name, seconds in each.measured.items():
            errors[type(each.problem).__name__, name].append(seconds / each.estimated[name])
    print("Measured over estimated time: cases, and the first, fifth and ninth tenth")
    for (kind, name), ratios in sorted(errors.items()):
        tenths = [sorted(ratios)[len(ratios) * tenth // 10] for tenth in (1, 5, 9)]
        print(f"{kind:14}{name:42}{len(ratios):5}", *(f"{each:6.2f}" for each in tenths))
    print(f"Chosen over best: {statistics.geometric_mean(each.loss for each in samples):.3f}")
    for each in sorted(samples, key=lambda each: -each.loss)[:10]:
        conv = each.problem if isinstance(each.problem, Conv) else each.problem.conv
        times = {name: round(1e6 * seconds) for name, seconds in each.measured.items()}
        print(f"{each.loss:.2f} {each.chosen}: {conv.x} by {conv.weight.shape}, {times}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, help="pickle the samples there, to fit rates to them")
    given, samples = parser.parse_args(), list[Sample]()
    draw = random.Random(given.seed)
    while len(samples) < given.layers:
        conv = _layer(draw)
        is_small = max(conv.x.elements, conv.out.elements) <= _MOST_ELEMENTS
        if is_small and _PRODUCTS[0] <= conv.products <= _PRODUCTS[1]:
            samples.append(_sample(conv, conv.mode is Mode.CALL and draw.random() < 0.3))
    report(samples)
    if given.save:
        given.save.write_bytes(pickle.dumps([tuple(each) for each in samples]))


if __name__ == "__main__":
    main()
