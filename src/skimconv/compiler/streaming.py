"""Keeps every value of a graph from frame to frame, and recomputes what a change reaches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.torch.region import TorchRegion
from skimconv.compiler.graph import Call, Conv, Graph, Hold, Node, Value
from skimconv.compiler.instruction import Context
from skimconv.compiler.program import Program, Watcher
from skimconv.compiler.regions import Crossing, exact_region, is_empty, union, widened
from skimconv.core import memory
from skimconv.core.region import Region


def with_holds(graph: Graph, thresholds: Mapping[str, float]) -> Graph:
    """A hold before each call of the named convolutions."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Conv) and node.name in thresholds:
            x, held = node.inputs[0], replace(node.inputs[0])
            nodes.append(
                Hold(inputs=[x], output=held, name=node.name, threshold=thresholds[node.name])
            )
            nodes.append(replace(node, inputs=[held, *node.inputs[1:]]))
        else:
            nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs)


class StreamProgram(Program):
    def __init__(self, graph: Graph, context: Context, thresholds: Mapping[str, float]) -> None:
        super().__init__(with_holds(graph, thresholds), context)
        self._kind = context.selector.region
        self._crossings = {
            node: Crossing(node, self._kind, backward=False) for node in self.graph.nodes
        }
        self._held: dict[Node, Held] = {}
        self.tensors: dict[Value, Any] = {}

    def restart(self, frames: Sequence[Tensor], watcher: Watcher | None) -> None:
        """Compute everything. Later changes to `frames` are made in place."""
        self.tensors = tensors = self.start(frames)
        for instruction in self.instructions:
            node = instruction.node
            if isinstance(node, Hold):
                self._held[node] = Held(tensors[node.inputs[0]])
                tensors[node.output] = self._held[node].tensor
            else:
                self.execute(instruction, tensors, None, watcher)

    def advance(self, changed: dict[Value, Region | None], watcher: Watcher | None) -> None:
        """`changed` has the inputs that did, and gains the values that follow."""
        for instruction in self.instructions:
            node = instruction.node
            regions = [
                self._across(node, changed[value])
                if number == 0 or node.is_global
                else changed[value]
                for number, value in enumerate(node.inputs)
                if value in changed
            ]
            if isinstance(node, Call) and node.is_random:  # drawn anew for every frame
                regions = [None]
            if not regions or is_empty(region := union(regions)):
                continue
            if isinstance(node, Hold):
                x = self.tensors[node.inputs[0]]
                has_moved, region = self._held[node].follow(x, region, node.threshold, self._kind)
                if not has_moved:
                    continue
            else:
                self.execute(instruction, self.tensors, region, watcher)
            changed[node.output] = region

    def _across(self, node: Node, region: Region | None) -> Region | None:
        return None if region is None else self._crossings[node](region)


class Held:
    """A tensor without spatial axes has no pixels, and is followed exactly."""

    def __init__(self, first: Tensor) -> None:
        self._value = Value.like(first)
        with torch.inference_mode(False):
            self.tensor = memory.empty(first, first.shape, self._value.is_map)
        self.tensor.copy_(first)

    def follow(
        self, x: Tensor, within: Region | None, threshold: float, kind: type[Region]
    ) -> tuple[bool, Region | None]:
        """Whether anything changed, and where. Outside `within`, `x` is as it last was."""
        if not self._value.is_map:
            has_changed = not kind.counts_on_host or x.is_meta or not torch.equal(x, self.tensor)
            self.tensor.copy_(x)
            return has_changed, None
        follow = (kind if self._value.suits_kernels else TorchRegion).follow
        changed = exact_region(follow(x, within, self.tensor, threshold), kind)
        return not is_empty(changed), widened(changed)
