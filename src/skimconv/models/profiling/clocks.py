"""Times whole calls, our steps and PyTorch's operations, waiting for asynchronous devices."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from skimconv.models.capture.operation import ANY_STRIDES
from skimconv.models.capture.tracing import Trace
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

    def replay(self, trace: Trace, inputs: Sequence[Tensor]) -> None:
        """Run the traced operations one by one, each timed under its node's name."""
        remaining, known = iter(inputs), dict[fx.Node, Any]()
        last_users = {each: node for node in trace.graph.nodes for each in node.all_input_nodes}
        for node in trace.graph.nodes:
            if node.op == "placeholder":
                is_constant = node.name in trace.constants
                known[node] = trace.constants[node.name] if is_constant else next(remaining)
            elif node.op == "call_function":
                positional, named = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
                target = ANY_STRIDES.get(node.target, node.target)
                known[node] = self.timed(node.name, target, *positional, **named)
                for each in node.all_input_nodes:
                    if last_users[each] is node:
                        del known[each]
