"""Decides where a stream holds values until they have moved."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from skimconv.compiler.footprints import is_pointwise
from skimconv.compiler.graph import Convolution, Graph, Node, Slice, Value, View
from skimconv.core.operations import Concatenation, Formula, GroupScaling, Hold, Operator


def with_holds(graph: Graph, thresholds: Mapping[str, float], tolerance: float) -> Graph:
    """`thresholds` are for the inputs of the named convolutions."""
    graph = _with_tolerance(graph, tolerance) if tolerance else _with_held_bytes(graph)
    nodes: list[Node] = []
    for node in graph.nodes:
        if (
            isinstance(node.operation, Convolution)
            and node.name in thresholds
            and node.inputs[0].suits_kernels
        ):
            x, held = node.inputs[0], replace(node.inputs[0])
            hold = Hold(thresholds[node.name] / (x.steps.scale if x.steps else 1))
            nodes.append(Node(hold, [x], held, node.name))
            nodes.append(replace(node, inputs=[held, *node.inputs[1:]]))
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes)


def _with_held_bytes(graph: Graph) -> Graph:
    """A pixel whose integers are the same as before goes no further, which changes no result."""
    if not any(node.output.steps for node in graph.nodes):
        return graph
    held = {x for x in _worth_holding(graph) if x.steps}
    parts = (_held(node, Hold(0.0)) if node.output in held else [node] for node in graph.nodes)
    return replace(graph, nodes=[node for each in parts for node in each])


def _with_tolerance(graph: Graph, tolerance: float) -> Graph:
    """The held value takes the place of the computed one, for all that read it."""
    held, nodes = _worth_holding(graph), list[Node]()
    for node in graph.nodes:
        if isinstance(node.operation, GroupScaling):
            nodes += _with_held_moments(node, Hold(tolerance, "rms"))
        elif node.output in held:
            steps = node.output.steps
            nodes += _held(node, Hold(tolerance, "relative", steps.zero if steps else 0))
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes)


def _held(node: Node, hold: Hold) -> list[Node]:
    new = replace(node.output)
    return [replace(node, output=new), Node(hold, [new], node.output, node.name)]


def _worth_holding(graph: Graph) -> set[Value]:
    """The feature maps that convolutions read, and the gates that scale whole maps."""
    producers, features, found = {n.output: n for n in graph.nodes}, set[Value](), set[Value]()
    mixed = set[Value]()
    for node in graph.nodes:
        is_global = isinstance(node.operation, Operator) and not node.operation.is_per_pixel
        if not (features if is_global else mixed).isdisjoint(node.inputs):
            mixed.add(node.output)
        if node.is_convolution or not features.isdisjoint(node.inputs):
            features.add(node.output)
        # After attention, small moves of a token are where a box lies: holding them loses objects.
        is_linear = node.is_convolution and node.inputs[0] in mixed and is_pointwise(node)
        read = node.inputs[:1] if node.is_convolution and not is_linear else []
        if isinstance(node.operation, Formula) and node.output.is_map:
            read = [x for x in node.inputs if x.is_map and x.shape[2:] != node.output.shape[2:]]
        for x in features.intersection(read):
            sources = _sources(x, producers)
            # What PyTorch returns, such as attention's heads, may have its channels on any axis.
            is_plain = all(
                n.output.is_map and not isinstance(n.operation, Operator) for n in sources
            )
            found.update([n.output for n in sources] if is_plain else [x])
    return {x for x in found & features if x.suits_kernels}


def _sources(value: Value, producers: Mapping[Value, Node]) -> set[Node]:
    """The nodes that compute its elements."""
    found, seen, pending = set[Node](), {value}, [value]
    while pending:
        if (node := producers.get(pending.pop())) is None:
            continue
        if isinstance(node.operation, View | Concatenation):
            pending += {*node.inputs} - seen
            seen.update(node.inputs)
        else:
            found.add(node)
    return found


def _with_held_moments(node: Node, hold: Hold) -> list[Node]:
    """As mean / deviation and log(deviation), whose moves are those of the normalised map."""
    assert isinstance(node.operation, GroupScaling)
    (batch, both, *ones), nodes = node.output.shape, list[Node]()
    weight, bias = (
        Value.holding(x.constant.view(1, -1, *ones))
        for x in node.inputs[1:]
        if x.constant is not None
    )

    def added(operation: Any, *inputs: Value, channels: int = both // 2) -> Value:
        y = replace(node.output, shape=(batch, channels, *ones))
        nodes.append(Node(operation, [*inputs], y, node.name))
        return y

    def halves(value: Value) -> tuple[Value, Value]:
        return added(Slice(1, 0), value), added(Slice(1, both // 2), value)

    offset, deviation = halves(
        added(replace(node.operation, as_moments=True), *node.inputs, channels=both)
    )
    nodes[0].origins = node.origins
    new = added(Concatenation(1), offset, added(Formula.of("log", 0), deviation), channels=both)
    offset, logarithm = halves(added(hold, new, channels=both))
    scale = added(Formula.of("div", 0, Formula.of("exp", 1)), weight, logarithm)
    shift = added(Formula.of("sub", 0, Formula.of("mul", 1, 2)), bias, offset, weight)
    return [*nodes, Node(Concatenation(1), [scale, shift], node.output, node.name)]
