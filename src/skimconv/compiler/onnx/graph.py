"""A file's graph as plain data. Pickles name these two classes, so their fields may only grow.

Nodes keep ONNX's own operators, whose meaning is fixed by the standard, and have a few more.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

LAYER = "skimconv.Layer"  # calls the submodule at the attribute `path`
NETWORK = "skimconv.Network"  # calls the submodule `network`, which is a model of its own
COPY = "skimconv.Copy"
PAD_SAME = "skimconv.PadSame"  # what `auto_pad` adds before a convolution with a stride
CROP = "skimconv.Crop"  # what padding cuts from the result of a transposed convolution


class Node(NamedTuple):
    operator: str
    inputs: tuple[str, ...]  # "" is an optional one that is left out
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    name: str = ""

    @property
    def title(self) -> str:
        name = self.name or next(filter(None, self.outputs), "")
        return f'the {self.operator.removeprefix("skimconv.")} node "{name}"'

    def subgraphs(self) -> dict[str, "Graph"]:
        return {name: each for name, each in self.attributes.items() if isinstance(each, Graph)}

    def reads(self) -> Iterator[str]:
        """With all that its subgraphs read. No two values of a model have the same name."""
        yield from filter(None, self.inputs)
        for graph in self.subgraphs().values():
            yield from graph.reads()


class Graph(NamedTuple):
    inputs: tuple[str, ...]
    nodes: Sequence[Node]
    outputs: tuple[str, ...]
    last_read: Sequence[tuple[str, ...]] = ()  # by node: the values to let go of after it

    def reads(self) -> Iterator[str]:
        for node in self.nodes:
            yield from node.reads()
        yield from self.outputs

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            for graph in node.subgraphs().values():
                yield from graph.all_nodes()
            yield node


def without_unread(graph: Graph) -> Graph:
    """Without the nodes, and the optional last outputs, that no result needs."""
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            outputs = [*node.outputs]
            while node.operator not in ("Split", "If", "Loop") and outputs[-1] not in needed:
                outputs.pop()
            inner = {name: without_unread(each) for name, each in node.subgraphs().items()}
            kept.append(node._replace(outputs=(*outputs,), attributes=node.attributes | inner))
            needed.update(kept[-1].reads())
    return graph._replace(nodes=kept[::-1])


def with_lifetimes(graph: Graph) -> Graph:
    own = {name for node in graph.nodes for name in node.outputs} - {*graph.outputs}
    nodes, last_read = [], []
    for node in reversed(graph.nodes):
        inner = {name: with_lifetimes(each) for name, each in node.subgraphs().items()}
        nodes.append(node._replace(attributes=node.attributes | inner))
        last_read.append(tuple(sorted(own.intersection([*node.reads(), *node.outputs]) - {""})))
        own.difference_update(last_read[-1])
    return Graph(graph.inputs, tuple(nodes[::-1]), graph.outputs, tuple(last_read[::-1]))
