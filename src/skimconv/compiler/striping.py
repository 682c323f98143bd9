"""Keeps the maps between pruned layers in strips, where that repays the copies at both ends."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

from skimconv.backends.llvm.strips import layouts
from skimconv.compiler.graph import Convolution, Graph, Node, Value
from skimconv.compiler.instruction import Context
from skimconv.core.operations import Restripe
from skimconv.core.strips import Strips

_Layouts: TypeAlias = Mapping[tuple[int, ...], Strips]  # by the batch and the spatial sizes
_WARM_SHARE = 0.7  # of the other pruned kernels' estimates, which were fitted to single calls


def with_strips(graph: Graph, context: Context) -> Graph:
    hopeful = [node for node, conv in graph.convolutions() if _may_gain(node, conv, context)]
    if not hopeful:
        return graph
    chosen = _best_layouts(hopeful, context)
    seconds = {node: context.choice(_striped(node, chosen)).seconds for node in hopeful}
    taken: set[Node] = set()
    for group in _connected(n for n in hopeful if seconds[n] < context.choice(n).seconds):
        gain = math.fsum(_rivals_seconds(node, context) - seconds[node] for node in group)
        if gain > math.fsum(context.choice(x).seconds for x in _copies(graph, group, chosen)):
            taken |= group
    return _rewritten(graph, taken, chosen)


def _rivals_seconds(node: Node, context: Context) -> float:
    choice = context.choice(node)
    return choice.seconds * (_WARM_SHARE if choice.whole.route == "pruned" else 1)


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


def _copies(graph: Graph, group: set[Node], chosen: _Layouts) -> Iterator[Node]:
    """At its ends."""
    made = {node.output for node in group}
    for x in {x for node in group for x in node.inputs} - made:
        yield Node(Restripe(), [x], _in_strips(x, chosen))
    read = (x for node in graph.nodes if node not in group for x in node.inputs)
    for y in made & {*read, *graph.outputs}:
        yield Node(Restripe(), [_in_strips(y, chosen)], y)


def _best_layouts(nodes: list[Node], context: Context) -> _Layouts:
    """Maps of one size share theirs, so that 1 x 1 layers and residuals read them as they lie."""
    machine, users = context.selector.machine(), defaultdict[tuple[int, ...], list[Node]](list)
    for node in nodes:
        for size in {_pixels(node.inputs[0]), _pixels(node.output)}:
            users[size].append(node)
    chosen = {size: layouts(size, machine)[0] for size in users}

    def total(layout: Strips) -> float:
        trial = chosen | {layout.shape: layout}
        options = ((node, _striped(node, trial)) for node in users[layout.shape])
        times = ([context.choice(each).seconds for each in pair] for pair in options)
        return sum(plain if striped == math.inf else striped for plain, striped in times)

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
                twins[x] = _in_strips(x, chosen)
                nodes.append(Node(Restripe(), [x], twins[x], f"{node.name} (in)"))
        y = twins[node.output] = _in_strips(node.output, chosen)
        nodes.append(replace(node, inputs=[twins[x] for x in node.inputs], output=y))
        nodes.append(Node(Restripe(), [y], node.output, f"{node.name} (out)"))  # which may die
    return graph.with_nodes(nodes)
