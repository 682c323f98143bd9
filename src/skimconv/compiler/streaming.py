"""Keeps every value of a graph from frame to frame, and recomputes what a change reaches."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from skimconv.compiler.footprints import (
    Shape,
    grains_of,
)
from skimconv.compiler.graph import Graph, Node, Value
from skimconv.compiler.graphed import Graphed, Results
from skimconv.compiler.held import Held, changes_of
from skimconv.compiler.instruction import Context
from skimconv.compiler.program import Program, Watcher
from skimconv.compiler.regions import crossings, is_empty, of_pixels, union, widened
from skimconv.core.cache import lazy
from skimconv.core.operations import Hold, Operator
from skimconv.core.region import Region

Changes: TypeAlias = Mapping[int, Region | None]  # by the numbers of the inputs that have any


def is_drawn(node: Node) -> bool:
    """It is drawn for every frame."""
    return isinstance(node.operation, Operator) and node.operation.is_random


class StreamProgram(Program):
    """Python takes the regions from node to node."""

    load = 0.0  # the estimated time of the latest `advance` over a whole program's, if it is known

    def __init__(self, graph: Graph, context: Context) -> None:
        super().__init__(graph, context)
        self._kind = context.selector.region
        self._held: dict[Node, Held] = {}
        self._computed: dict[Node, Region | None] = {}
        self.tensors: dict[Value, Any] = {}

    @lazy
    def grains(self) -> dict[Value, Shape]:
        return grains_of(self.graph)

    def _kept(self) -> Collection[Value]:
        return self.graph.uses()

    @lazy
    def _forward(self) -> list[Any]:
        instructions = {each.node: each for each in self.instructions}
        return [
            (node, crossings(node, self.grains, self._kind, back=False), instructions.get(node))
            for node in self.graph.nodes
        ]

    def restart(
        self, frames: Sequence[Tensor], watcher: Watcher | None, outs: Sequence[Tensor] = ()
    ) -> None:
        """Compute everything, and copy the results to `outs`. `frames` later change in place."""
        self.graphed = None
        self.tensors = tensors = self.start(frames)
        self._computed = dict.fromkeys(self.graph.nodes)
        for instruction in self.instructions:
            node = instruction.node
            if isinstance(node.operation, Hold):
                self._held[node] = Held(tensors[node.inputs[0]], is_frame=False)
                tensors[node.output] = self._held[node].tensor
            else:
                self.execute(instruction, tensors, None, watcher)
        self._deliver(outs)

    def advance(
        self, changes: Changes, watcher: Watcher | None, outs: Sequence[Tensor] = ()
    ) -> None:
        changed = {self.graph.inputs[n]: widened(region) for n, region in changes.items()}
        self._computed = {}
        for node, inputs, instruction in self._forward:
            regions = [cross(changed[x]) for x, cross in inputs if x in changed]
            regions = [None] if is_drawn(node) else regions
            if not regions or is_empty(region := union(regions)):
                continue
            self._computed[node] = region
            if isinstance(hold := node.operation, Hold):
                x, held = self.tensors[node.inputs[0]], self._held[node]
                has_moved, region = held.follow(x, region, hold, self._kind)
                if not has_moved:
                    continue
            elif instruction is not None:
                self.execute(instruction, self.tensors, of_pixels(region, node.output), watcher)
            changed[node.output] = region
        self._deliver(outs)

    def advance_by_graph(
        self,
        graphed: Graphed,
        frames: Sequence[Held],
        inputs: Sequence[Tensor],
        threshold: float,
        outs: Sequence[Tensor],
    ) -> None:
        """Takes the inputs into the `frames` too. Every node runs, since no count is known."""

        def work(copies: list[Tensor]) -> Results:
            changes = changes_of(frames, copies, threshold, self._kind)
            self.advance(changes, None)
            results = [self.tensors[y] for y in self.graph.outputs]
            return Results(results, [*changes.values()], self._computed)

        results, _, self._computed = graphed.run(work, inputs, threshold)
        for result, out in zip(results, outs, strict=True):
            out.copy_(result)

    def _deliver(self, outs: Sequence[Tensor]) -> None:
        for y, out in zip(self.graph.outputs, outs, strict=False):
            out.copy_(self.tensors[y])

    def recomputed(self, conv: Node) -> Tensor | bool:
        """The flags of what the latest call had to compute, or whether that is all."""
        region = self._computed.get(conv)
        return conv in self._computed if region is None else region.flags
