"""Joins nodes that one kernel can do in turn while their results stay in cache."""

from skimconv.backends.adapters import OneByOne
from skimconv.compiler.footprints import is_pointwise
from skimconv.compiler.graph import Convolution, Graph, InTurn, Node, Value
from skimconv.compiler.instruction import Context
from skimconv.core.operations import Formula
from skimconv.core.problem import Mode

_MOST_PARTS = 3


def with_sequences(graph: Graph, context: Context) -> Graph:
    """A joined node takes the place of its last part."""
    uses, nodes = graph.uses(), {node.output: node for node in graph.nodes}
    followers: dict[Value, Node] = {
        node.inputs[0]: node
        for node, _ in graph.convolutions()
        if _may_join(node) and uses[node.inputs[0]] == 1 and node.inputs[0] not in node.inputs[1:]
    }
    for first in graph.nodes:
        is_joined = nodes.get(first.output) is not first
        if is_joined or not _may_join(first):
            continue
        parts, best, most_saved = [first], None, 0.0
        while len(parts) < _MOST_PARTS and parts[-1].output in followers:
            parts.append(followers[parts[-1].output])
            if context.mode is not Mode.WHOLE and not is_pointwise(parts[-1]):
                break  # since all parts get one region
            together = context.choice(joined := _joined(parts))
            saved = sum(context.choice(each).seconds for each in parts) - together.seconds
            if saved > most_saved and not isinstance(together.whole, OneByOne):
                best, most_saved = joined, saved
        if best is not None:
            for part in best.parts[:-1]:
                del nodes[part.output]
            nodes[best.output] = best
    return graph.with_nodes([*nodes.values()])


def _may_join(node: Node) -> bool:
    if isinstance(node.operation, Convolution):
        return node.operation.steps is None and node.output.strips is None
    return isinstance(node.operation, Formula)


def _joined(parts: list[Node]) -> Node:
    inputs = parts[0].inputs + [x for part in parts[1:] for x in part.inputs[1:]]
    name = next(part.name for part in parts if isinstance(part.operation, Convolution))
    origins = [each for part in parts for each in part.origins]
    return Node(InTurn((*parts,)), inputs, parts[-1].output, name, origins)
