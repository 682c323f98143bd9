"""Computes only what some positions of a graph's outputs depend on."""

from collections import defaultdict
from collections.abc import Sequence

from skimconv.compiler.graph import Graph, Value
from skimconv.compiler.instruction import Context
from skimconv.compiler.program import Program
from skimconv.compiler.regions import crossings, is_empty, union, widened
from skimconv.core.region import Region


class MaskedProgram(Program):
    def __init__(self, graph: Graph, context: Context) -> None:
        super().__init__(graph, context)
        self._backward = [
            (node, crossings(node, context.selector.region, backward=True))
            for node in self.graph.nodes[::-1]
        ]

    def needed(self, marked: Sequence[Region | None]) -> dict[Value, Region | None]:
        """The region of each value that those of the outputs depend on. A direct one's is exact."""
        asked: dict[Value, list[Region | None]] = defaultdict(list)
        for value, region in zip(self.graph.outputs, marked, strict=True):
            if not is_empty(region):
                asked[value].append(region if value.is_map else None)
        regions: dict[Value, Region | None] = dict.fromkeys(self.graph.inputs)
        for node, inputs in self._backward:
            if node.output not in asked:
                continue
            region = union(asked.pop(node.output))
            regions[node.output] = region if node.output in self.direct else widened(region)
            for crossing in inputs:
                if crossing.input not in regions:  # the graph's inputs are there in full
                    asked[crossing.input].append(crossing(region))
        return regions
