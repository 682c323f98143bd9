"""Keeps every value of a graph from frame to frame, and recomputes what a change reaches."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.torch.region import TorchRegion, follow_relative
from skimconv.compiler.graph import Graph, Hold, Node, Value
from skimconv.compiler.holds import with_holds
from skimconv.compiler.instruction import Context
from skimconv.compiler.program import Program, Watcher
from skimconv.compiler.regions import crossings, exact_region, is_empty, union, widened
from skimconv.core import memory
from skimconv.core.operations import Operator
from skimconv.core.region import Region


class StreamProgram(Program):
    def __init__(
        self, graph: Graph, context: Context, thresholds: Mapping[str, float], tolerance: float = 0
    ) -> None:
        super().__init__(with_holds(graph, thresholds, tolerance), context)
        self.computed: dict[Node, Region | None] = {}
        self._kind = context.selector.region
        instructions = {each.node: each for each in self.instructions}
        self._forward = [
            (node, crossings(node, self._kind, backward=False), instructions.get(node))
            for node in self.graph.nodes
        ]
        self._held: dict[Node, Held] = {}
        self.tensors: dict[Value, Any] = {}

    def restart(self, frames: Sequence[Tensor], watcher: Watcher | None) -> None:
        """Compute everything. Later changes to `frames` are made in place."""
        self.tensors = tensors = self.start(frames)
        self.computed = dict.fromkeys(self.graph.nodes)
        for instruction in self.instructions:
            node = instruction.node
            if isinstance(node.operation, Hold):
                self._held[node] = Held(tensors[node.inputs[0]])
                tensors[node.output] = self._held[node].tensor
            else:
                self.execute(instruction, tensors, None, watcher)

    def advance(self, changed: dict[Value, Region | None], watcher: Watcher | None) -> None:
        """`changed` has the inputs that did, and gains the values that follow."""
        self.computed = {}
        for node, inputs, instruction in self._forward:
            regions = [each(changed[each.input]) for each in inputs if each.input in changed]
            operation = node.operation
            if isinstance(operation, Operator) and operation.is_random:  # drawn for every frame
                regions = [None]
            if not regions or is_empty(region := union(regions)):
                continue
            self.computed[node] = region
            if isinstance(operation, Hold):
                x, held = self.tensors[node.inputs[0]], self._held[node]
                has_moved, region = held.follow(
                    x, region, operation.threshold, self._kind, operation.is_relative
                )
                if not has_moved:
                    continue
            elif instruction is not None:
                self.execute(instruction, self.tensors, region, watcher)
            changed[node.output] = region


class Held:
    """A tensor without spatial axes has no pixels, and is followed exactly."""

    def __init__(self, first: Tensor) -> None:
        self._value = Value.like(first)
        with torch.inference_mode(False):
            self.tensor = memory.empty(first, first.shape, self._value.is_map)
        self.tensor.copy_(first)

    def follow(
        self,
        x: Tensor,
        within: Region | None,
        threshold: float,
        kind: type[Region],
        is_relative: bool = False,
    ) -> tuple[bool, Region | None]:
        """Whether anything changed, and where. Outside `within`, `x` is as it last was."""
        if not self._value.is_map:
            has_changed = not kind.counts_on_host or x.is_meta or not torch.equal(x, self.tensor)
            self.tensor.copy_(x)
            return has_changed, None
        follow = (kind if self._value.suits_kernels else TorchRegion).follow
        follow = follow_relative if is_relative else follow
        changed = exact_region(follow(x, within, self.tensor, threshold), kind)
        return not is_empty(changed), widened(changed)
