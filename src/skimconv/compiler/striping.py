"""Keeps the maps between pruned layers in strips, where that repays the copies at both ends."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeAlias

from skimconv.backends.llvm.strips import layouts
from skimconv.compiler.graph import Convolution, Graph, Node, Value
from skimconv.compiler.instruction import Context
from skimconv.core.operations import Restripe
from skimconv.core.strips import Strips

_Layouts: TypeAlias = Mapping[tuple[int, ...], Strips]  # by the batch and the spatial sizes


def with_strips(graph: Graph, context: Context) -> Graph:
    hopeful = [node for node, conv in graph.convolutions() if _may_gain(node, conv, context)]
    if not hopeful:
        return graph
    chosen = _best_layouts(hopeful, context)
    gains = {
        node: context.choice(node).seconds - _seconds(_striped(node, chosen), context)
        for node in hopeful
    }
    taken: set[Node] = set()
    for group in _connected([node for node in hopeful if gains[node] > 0]):
        made = {node.output for node in group}
        others = (x for node in graph.nodes if node not in group for x in node.inputs)
        copies = [_copy(x, chosen, True) for x in {x for n in group for x in n.inputs} - made]
        copies += [_copy(y, chosen, False) for y in made & {*others, *graph.outputs}]
        if math.fsum(map(gains.__getitem__, group)) > math.fsum(
            _seconds(n, context) for n in copies
        ):
            taken |= group
    return _rewritten(graph, taken, chosen)


def _may_gain(node: Node, conv: Convolution, context: Context) -> bool:
    is_alike = all(x.dtype == node.output.dtype for x in node.inputs[1:])
    return is_alike and node.output.is_on_cpu and context.nonzero_words(conv) is not None


def _pixels(value: Value) -> tuple[int, ...]:
    return value.shape[0], *value.shape[2:]


def _in_strips(value: Value, chosen: _Layouts) -> Value:
    return replace(value, constant=None, strips=chosen[_pixels(value)])


def _striped(node: Node, chosen: _Layouts) -> Node:
    inputs = [_in_strips(x, chosen) for x in node.inputs]
    return replace(node, inputs=inputs, output=_in_strips(node.output, chosen))


def _copy(value: Value, chosen: _Layouts, is_into: bool) -> Node:
    x, y = (value, _in_strips(value, chosen))[:: 1 if is_into else -1]
    return Node(Restripe(), [x], y)


def _seconds(node: Node, context: Context) -> float:
    return context.choice(node).seconds


def _best_layouts(nodes: list[Node], context: Context) -> _Layouts:
    """Maps of one size share theirs, so that 1 x 1 layers and residuals read them as they lie."""
    machine, users = context.selector.machine(), defaultdict[tuple[int, ...], list[Node]](list)
    for node in nodes:
        for size in {_pixels(node.inputs[0]), _pixels(node.output)}:
            users[size].append(node)
    chosen = {size: layouts(size, machine)[0] for size in users}

    def total(layout: Strips) -> float:
        trial = chosen | {layout.shape: layout}
        times = (_seconds(_striped(node, trial), context) for node in users[layout.shape])
        return sum(each for each in times if each < math.inf)

    for size in sorted(users, key=math.prod):
        chosen[size] = min(layouts(size, machine), key=total)
    return chosen


def _connected(nodes: Iterable[Node]) -> list[set[Node]]:
    """Those that share values."""
    groups: list[tuple[set[Node], set[Value]]] = []
    for node in nodes:
        members, values = {node}, {*node.inputs, node.output}
        for other in [each for each in groups if not values.isdisjoint(each[1])]:
            groups.remove(other)
            members, values = members | other[0], values | other[1]
        groups.append((members, values))
    return [members for members, _ in groups]


def _rewritten(graph: Graph, taken: set[Node], chosen: _Layouts) -> Graph:
    twins, nodes = dict[Value, Value](), list[Node]()
    for node in graph.nodes:
        if node not in taken:
            nodes.append(node)
            continue
        for x in node.inputs:
            if x not in twins:
                nodes.append(replace(_copy(x, chosen, is_into=True), name=f"{node.name} (in)"))
                twins[x] = nodes[-1].output
        back = replace(_copy(node.output, chosen, is_into=False), name=f"{node.name} (out)")
        twins[node.output] = back.inputs[0]
        nodes += [
            replace(node, inputs=[twins[x] for x in node.inputs], output=back.inputs[0]),
            back,
        ]
    return graph.with_nodes(nodes)
