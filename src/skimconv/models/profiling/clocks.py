"""Times whole calls, our steps and PyTorch's operations, waiting for asynchronous devices."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.models.runtime.regions import Region
from skimconv.models.runtime.steps import Step


class Clock:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._devices = {x.device for x in inputs if not (x.is_cpu or x.is_meta)}
        self.samples: dict[Hashable, list[float]] = defaultdict(list)
        self.computed: dict[Step, float] = {}  # the share of each watched step's output

    def _now(self) -> float:
        for device in self._devices:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def timed(
        self, key: Hashable, function: Callable[..., Any], /, *args: Any, **named: Any
    ) -> Any:
        started = self._now()
        result = function(*args, **named)
        self.samples[key].append(self._now() - started)
        return result

    def median(self, key: Hashable) -> float:
        return statistics.median(self.samples.get(key, [0.0]))

    def watch(self, step: Step, region: Region, *operands: Any) -> Any:
        result = self.timed(step, step, region, *operands)
        self.computed[step] = step.computed_share(region)
        return result
