"""Finds patterns of nodes whose inner results nothing else reads.

A pattern is a tuple of an operator and the patterns of its operands; a list of alternatives; a
float, for a constant with that one value; or a name, which stands for the same value throughout.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from skimconv.compiler.onnx.draft import Draft
from skimconv.compiler.onnx.graph import Graph, Node

Pattern: TypeAlias = "tuple[Any, ...] | list[Any] | float | str"
# Attributes that count as operands, with their defaults.
_OPERANDS = {
    "Clip": {"min": -math.inf, "max": math.inf},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
}


class Match(NamedTuple):
    draft: Draft
    values: dict[str, Any]  # by the pattern's names
    nodes: tuple[Node, ...] = ()  # the last to run comes first
    rank: int = 0  # the largest of the constants that matched numbers

    def all_of(self, operator: str) -> list[Node]:
        return [node for node in self.nodes if node.operator == operator]

    def constant(self, name: str) -> Tensor | None:
        return self.draft.constants.get(self.values.get(name, ""))

    def setting(self, node: Node, name: str, position: int) -> Any:
        """An attribute that a later opset made an input. None if it is absent or not constant."""
        if len(node.inputs) <= position:
            return node.attributes.get(name)
        found = self.draft.constants.get(node.inputs[position])
        return None if found is None else found.tolist()


Rewrite = Callable[[Match], Sequence[Node] | None]


def rewritten(graph: Graph, draft: Draft, pattern: Pattern, rewrite: Rewrite) -> Graph:
    """`rewrite` gives the nodes that replace a match's last. Its others are left to be dropped."""
    operators = {*_roots(pattern)}
    matcher, nodes = _Matcher(graph, draft), list[Node]()
    for node in graph.nodes:
        matches = matcher.at(node, pattern) if node.operator in operators else ()
        nodes += next(filter(None, map(rewrite, matches)), [node])
    return graph._replace(nodes=nodes)


def _roots(pattern: Any) -> Iterator[str]:
    if isinstance(pattern, tuple):
        yield pattern[0]
    else:
        yield from (root for each in pattern for root in _roots(each))


class _Matcher:
    def __init__(self, graph: Graph, draft: Draft) -> None:
        self._draft, self._uses = draft, Counter(graph.reads())
        self._makers = {node.outputs[0]: node for node in graph.nodes if len(node.outputs) == 1}

    def at(self, node: Node, pattern: Pattern) -> Iterator[Match]:
        for match in self._value(node.outputs[0], pattern, Match(self._draft, {})):
            inner = {each.outputs[0]: each for each in match.nodes}
            uses = Counter(name for each in inner.values() for name in each.inputs)
            # A shape costs nothing to keep.
            shared = [name for name in inner if uses[name] != self._uses[name]]
            is_private = all(x == node.outputs[0] or self._is_shape(x) for x in shared)
            # A constant of one element would still add the axes that `x` lacks.
            if is_private and match.rank <= (self._draft.rank(match.values["x"]) or 1):
                yield match

    def _is_shape(self, name: str) -> bool:
        node = self._makers.get(name)
        if node is None or node.operator not in ("Shape", "Gather", "Slice", "Unsqueeze", "Concat"):
            return False
        return node.operator == "Shape" or self._is_shape(node.inputs[0])

    def _value(self, value: Any, pattern: Pattern, match: Match) -> Iterator[Match]:
        if isinstance(pattern, list):
            for each in pattern:
                yield from self._value(value, each, match)
        elif isinstance(pattern, str):
            if match.values.get(pattern, value) == value:
                yield match._replace(values=match.values | {pattern: value})
        elif isinstance(pattern, float):
            yield from self._number(value, pattern, match)
        elif (node := self._makers.get(value)) and node.operator == pattern[0]:
            defaults = _OPERANDS.get(node.operator, {}) if len(node.inputs) == 1 else {}
            operands = [*node.inputs, *(node.attributes.get(*each) for each in defaults.items())]
            match = match._replace(nodes=(*match.nodes, node))
            yield from self._values(operands, pattern[1:], match)
            if node.operator in ("Add", "Mul"):
                yield from self._values(operands[::-1], pattern[1:], match)

    def _values(
        self, values: Sequence[Any], patterns: Sequence[Pattern], match: Match
    ) -> Iterator[Match]:
        """Operands beyond the patterns are left for the rewrite to look at."""
        if not patterns:
            yield match
        elif values:
            for longer in self._value(values[0], patterns[0], match):
                yield from self._values(values[1:], patterns[1:], longer)

    def _number(self, value: Any, wanted: float, match: Match) -> Iterator[Match]:
        x = torch.tensor(value) if isinstance(value, float) else self._draft.constants.get(value)
        if x is not None and x.numel() == 1 and x.is_floating_point():
            rounded = torch.tensor(wanted, dtype=x.dtype).item()
            if math.isclose(x.item(), rounded, rel_tol=1e-6):  # some exporters print 7 digits
                yield match._replace(rank=max(match.rank, x.ndim))
