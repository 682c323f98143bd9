"""Times that can be compared with each other."""

import statistics
import time
from collections.abc import Callable, Sequence


def interleaved_medians(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The median seconds of each call, after one untimed round that compiles and warms up.

    The calls take turns, so that a change in the machine's load or clock reaches them all alike.
    """
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + rounds):
        for call, seconds in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in samples]
