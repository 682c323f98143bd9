"""A graph's description as a trace. All that holds at every size is checked here."""

import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from skimconv.compiler.capture.aliasing import leaves, varies
from skimconv.compiler.capture.operation import is_random
from skimconv.compiler.capture.tracing import Trace
from skimconv.compiler.saving import T, fields, typed
from skimconv.compiler.saving.bounds import MOST_AXES, elements_of
from skimconv.compiler.saving.calls import Call
from skimconv.compiler.saving.literals import decoded
from skimconv.compiler.saving.operators import check_arguments, known_operator, takes_pruned_weight
from skimconv.compiler.saving.quantized import expanded
from skimconv.compiler.saving.sizes import MOST_ELEMENTS
from skimconv.compiler.structure import split
from skimconv.core import private
from skimconv.operands.pattern import Pattern
from skimconv.operands.pruned import PrunedWeight
from skimconv.ops.quantization import DEQUANTIZE, QuantizedWeight, check_dequantize

MOST_NODES = 20_000  # of a graph
MOST_CHARACTERS_OF_A_PART = 1 << 16  # since long ones cost more than their share of time


class Constants:
    """What the graphs of one file share."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors, self._elements = tensors, 0
        self._pruned: dict[object, PrunedWeight] = {}
        self._quantized: dict[str, QuantizedWeight] = {}

    def tensor(self, number: Any) -> Tensor:
        x = _entry(self.tensors, number, "tensor")
        if elements_of(x.shape) > MOST_ELEMENTS:
            raise ValueError(f"tensor {number} stands for over {MOST_ELEMENTS:,} elements")
        return x

    def pruned(self, found: Any) -> PrunedWeight:
        values, positions, shape = self._parts(found)
        if (key := (*found[:2], *shape)) not in self._pruned:
            self._count(shape)
            if not values.is_floating_point() or positions.dtype != torch.int64:
                raise ValueError("a pruned weight must have floats as values, and int64 positions")
            self._pruned[key] = PrunedWeight(Pattern(shape, positions), values)
        return self._pruned[key]

    def quantized(self, found: Any) -> QuantizedWeight:
        if len(typed(found, list, "a quantized weight")) != 4:
            raise ValueError("a quantized weight must have integers, a scale, a zero and an axis")
        if (key := repr(found)) not in self._quantized:
            steps = self.tensor(found[1]), self.tensor(found[2]), typed(found[3], int, "an axis")
            if abs(steps[2]) > MOST_AXES:
                raise ValueError(f"the axis of a quantized weight is beyond {MOST_AXES}")
            if type(found[0]) is list:
                values, positions, shape = self._parts(found[0])
                self._count(shape)
                integers = expanded(values, positions, shape, *steps)
            else:
                self._count((integers := self.tensor(found[0])).shape)
                check_dequantize(integers, *steps)
            self._quantized[key] = QuantizedWeight(integers, *steps)
        return self._quantized[key]

    def _parts(self, found: Any) -> tuple[Tensor, Tensor, list[int]]:
        if len(typed(found, list, "a pruned weight")) != 3:
            raise ValueError("a pruned weight must have values, positions and a shape")
        values, positions = map(self.tensor, found[:2])
        shape = [typed(size, int, "a size") for size in typed(found[2], list, "a shape")]
        return values, positions, shape

    def _count(self, shape: Sequence[int]) -> None:
        self._elements += elements_of(shape)
        if self._elements > MOST_ELEMENTS:
            raise ValueError(
                f"its quantized and pruned weights stand for over {MOST_ELEMENTS:,} elements"
            )


def parts_of(graph: Any) -> tuple[Call, list[Any], Any]:
    """Its call, nodes and results."""
    results = type(typed(graph, dict, "a graph").get("results"))
    call, nodes, results = fields(graph, "a graph", call=dict, nodes=list, results=results)
    if len(nodes) > MOST_NODES:
        raise ValueError(f"a graph has {len(nodes):,} nodes, but the limit is {MOST_NODES:,}")
    return Call.read(_short(call, "a call")), nodes, _short(results, "the results")


def _short(part: T, what: str) -> T:
    if len(json.dumps(part)) > MOST_CHARACTERS_OF_A_PART:
        raise ValueError(f"it describes {what} in over {MOST_CHARACTERS_OF_A_PART:,} characters")
    return part


def trace_of(graph: Any, constants: Constants, device: torch.device) -> Trace:
    """It has no examples of its results yet."""
    (call, nodes, results), reader = parts_of(graph), _Reader(constants, device)
    for _ in call.shapes:
        reader.values.append(reader.placeholder("input", is_varying=True))
    for node in nodes:
        reader.values.append(reader.node(node))
    return reader.finished(results)


class _Reader:
    def __init__(self, constants: Constants, device: torch.device) -> None:
        self._graph, self.values = fx.Graph(), list[fx.Node]()
        self._constants: dict[str, Tensor | PrunedWeight] = {}
        self._nodes: dict[int, fx.Node] = {}  # of the constants
        self._references: dict[str, Callable[[Any], Any]] = {
            "value": lambda number: _entry(self.values, number, "value"),
            "tensor": lambda number: self._constant(constants.tensor(number)),
            "pruned": lambda found: self._constant(constants.pruned(found)),
            "quantized": lambda found: self._dequantized(constants.quantized(found)),
            "device": lambda _: device,
        }

    def placeholder(self, kind: str, is_varying: bool) -> fx.Node:
        node = self._graph.placeholder(kind)
        node.target, node.meta["varies"] = node.name, is_varying
        return node

    def _constant(self, constant: Tensor | PrunedWeight) -> fx.Node:
        if id(constant) not in self._nodes:
            node = self._nodes[id(constant)] = self.placeholder("constant", is_varying=False)
            self._constants[node.name] = node.meta["val"] = constant
        return self._nodes[id(constant)]

    def _dequantized(self, weight: QuantizedWeight) -> fx.Node:
        if id(weight) not in self._nodes:
            operands: Any = *map(self._constant, weight[:3]), weight.axis
            node = self._nodes[id(weight)] = self._graph.call_function(DEQUANTIZE, operands)
            node.meta["varies"] = False
        return self._nodes[id(weight)]

    def node(self, found: Any) -> fx.Node:
        kinds = {"operator": str, "layer": str, "positional": list, "named": dict}
        name, layer, positional, named = fields(_short(found, "a node"), "a node", **kinds)
        positional = decoded(positional, self._references)
        named = {key: decoded(each, self._references) for key, each in named.items()}
        target = operator.getitem if name == "getitem" else known_operator(name)
        if target is None:
            raise ValueError(f"it calls {name[:80]!r}, which is no operator of saved models")
        if target is operator.getitem:
            if named or [*map(type, positional)] != [fx.Node, int] or not _is_list(positional[0]):
                raise ValueError("getitem must be given an operator's results and a number")
        else:
            check_arguments(target, positional, named)
            has_weight = takes_pruned_weight(target) and len(positional) > 1
            is_pruned = has_weight and isinstance(positional[1].meta.get("val"), PrunedWeight)
            self._check_are_tensors(positional[:1], positional[1 + is_pruned :], named)
        node = self._graph.call_function(target, tuple(positional), named)
        if not (is_random(node) or any(map(varies, node.all_input_nodes))):
            raise ValueError(f"{name} is given nothing but constants")
        node.meta.update(layer=layer, varies=True)
        return node

    def _check_are_tensors(self, *nested: Any) -> None:
        for node in (each for each in leaves(*nested) if isinstance(each, fx.Node)):
            if _is_list(node) or isinstance(node.meta.get("val"), PrunedWeight):
                raise ValueError("a pruned weight or several results stand where a tensor must")

    def finished(self, results: Any) -> Trace:
        nodes: dict[Tensor, fx.Node] = {}

        def marked(kind: str, number: Any) -> Tensor:
            nodes[mark := torch.empty(0)] = self._references[kind](number)
            return mark

        marking = {"value": lambda n: marked("value", n), "tensor": lambda n: marked("tensor", n)}
        marks, structure = split(decoded(results, marking))
        if structure.foreign is not None:
            raise ValueError(f"a result is a {structure.foreign}")
        self._check_are_tensors(outputs := [nodes[each] for each in marks])
        self._graph.output(outputs)
        return Trace(self._graph, self._constants, structure)


def _is_list(node: fx.Node) -> bool:
    if not private.has_schema(node.target):
        return False
    return [str(each.type) for each in private.schema_of(node.target).returns] != ["Tensor"]


def _entry(entries: Sequence[T], number: int, what: str) -> T:
    if not 0 <= typed(number, int, f"the number of a {what}") < len(entries):
        raise ValueError(f"it names {what} {number}, but there are {len(entries)} at that point")
    return entries[number]
