"""Z4: `Stream` over `optimize` where every pixel changes, and where none does."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

import skimconv as sc
from benchmarks.case import Layout
from benchmarks.devices import current
from benchmarks.timing import Budget, time_call
from benchmarks.workloads.runtimes import let_workers_sleep
from benchmarks.zoo.measure import capture_warnings, check_of
from benchmarks.zoo.networks import Network, noise
from benchmarks.zoo.outcome import Line, Outcome
from benchmarks.zoo.outputs import tensors_of
from benchmarks.zoo.peers import laid_out
from benchmarks.zoo.streams import check_stream
from benchmarks.zoo.targets import Target

TOLERANCES = 0.0, 0.1
OPTIMIZE = "optimize"
_THRESHOLD = 0.02
_NOISE_FRAMES = 8
# With the one that warms up, a prime: work that a stream does every few frames cannot hide there.
_TIMED_IN_A_TURN = 6

Seconds = dict[str, list[float]]  # by side


@dataclass(frozen=True)
class ExtremesOutcome(Outcome):
    noise: Seconds
    unchanged: Seconds

    def lines(self) -> Iterator[Line]:
        for side, seconds in self.noise.items():
            yield {
                "side": side,
                "noise, median ms": 1e3 * statistics.median(seconds),
                "noise, mean ms": 1e3 * statistics.mean(seconds),
                "unchanged, median ms": 1e3 * statistics.median(self.unchanged[side]),
            }

    def targets(self, case: str) -> Iterator[Target]:
        for side in (side for side in self.noise if side != OPTIMIZE):
            for name, seconds, average, must, goal in (
                ("noise, median", self.noise, statistics.median, 0.93, 1),
                ("noise, mean", self.noise, statistics.mean, 0.93, 1),
                ("unchanged", self.unchanged, statistics.median, 15, 50),
            ):
                ratio = average(seconds[OPTIMIZE]) / average(seconds[side])
                yield Target(f"{case} over optimize, {side}, {name}", ratio, must, goal)


def measure_extremes(
    network: Network, tolerances: Sequence[float], budget: Budget
) -> ExtremesOutcome:
    current().start_torch()
    (picture,), check = network.inputs(), check_of(network)
    like_picture = picture.mean() + picture.std() * noise(network.shape, _NOISE_FRAMES)

    def both_kinds(shape: tuple[int, ...], count: int) -> Tensor:
        return torch.cat([network.samples(shape, count), like_picture[:count]])

    # Calibrated on pictures alone, some networks magnify noise until rounding fails the check.
    model = replace(network, samples=both_kinds).build()
    # Two copies of the unchanged frame, so that a stream has to compare them.
    noisy, unchanged = (
        [laid_out(frame, Layout.CHANNELS_LAST) for frame in frames]
        for frames in (like_picture.split(1), [picture, picture])
    )
    fast = sc.optimize(model)
    streams = {
        f"tolerance {each:g}": sc.Stream(model, _THRESHOLD, tolerance=each) for each in tolerances
    }
    with capture_warnings() as not_captured, torch.no_grad():
        check(tensors_of(fast(unchanged[0])), tensors_of(model(picture)))
        for stream in streams.values():
            check_stream(stream, model, [*noisy[:3], *unchanged], check)
            check_stream(stream, model, noisy[:3], check)

    def timed(frames: Sequence[Tensor]) -> Seconds:
        for stream in streams.values():
            stream.reset()
        return _take_turns({OPTIMIZE: fast, **streams}, frames, budget)

    return ExtremesOutcome(timed(noisy), timed(unchanged), not_captured=not_captured())


def _take_turns(
    sides: Mapping[str, nn.Module], frames: Sequence[Tensor], budget: Budget
) -> Seconds:
    feeds = {name: itertools.cycle(frames) for name in sides}

    def turn(name: str) -> list[float]:
        let_workers_sleep()
        chosen = itertools.islice(feeds[name], 1 + _TIMED_IN_A_TURN)
        return [time_call(sides[name], frame) for frame in chosen][1:]

    for name in sides:
        turn(name)  # to reach a steady state
    seconds: Seconds = {name: [] for name in sides}
    rounds, started = 0, time.perf_counter()
    while budget.allows(rounds, time.perf_counter() - started):
        rounds += 1
        for name in sides:
            seconds[name] += turn(name)
    return seconds
