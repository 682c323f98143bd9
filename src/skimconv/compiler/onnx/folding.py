"""Computes at load time all that depends on no input, and drops the nodes that do nothing."""

from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.onnx.draft import Draft
from skimconv.compiler.onnx.graph import Graph, Node
from skimconv.compiler.onnx.operators import OPERATORS
from skimconv.compiler.onnx.quantized_weights import as_weight, permuted
from skimconv.compiler.onnx.values import CODES, DTYPES, HOST


def folded(graph: Graph, draft: Draft) -> Graph:
    return _Folding(draft).graph(graph)


class _Folding:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._same_as = draft, dict[str, str]()
        self._rounded_from: dict[str, str] = {}  # a layer is named after the float weight

    def graph(self, graph: Graph) -> Graph:
        nodes = [kept for node in graph.nodes for kept in self._node(node)]
        return Graph(graph.inputs, nodes, self._renamed(graph.outputs))

    def _renamed(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(self._same_as.get(name, name) for name in names)

    def _node(self, node: Node) -> list[Node]:
        node, constants = node._replace(inputs=self._renamed(node.inputs)), self._draft.constants
        if node.operator == "If" and node.inputs[0] in constants:
            is_true = constants[node.inputs[0]].any()
            taken = self.graph(node.attributes["then_branch" if is_true else "else_branch"])
            self._same_as.update(zip(node.outputs, taken.outputs, strict=True))
            return [*taken.nodes]
        if inner := {name: self.graph(each) for name, each in node.subgraphs().items()}:
            return [node._replace(attributes=node.attributes | inner)]
        if node.operator == "CastLike" and (dtype := self._draft.dtypes.get(node.inputs[1])):
            node = Node("Cast", node.inputs[:1], node.outputs, {"to": CODES[dtype]}, node.name)
        if self._is_idle(node):
            self._same_as[node.outputs[0]] = node.inputs[0]
            return []
        is_constant = all(name in constants for name in node.inputs if name)
        return [] if is_constant and self._computed(node) else [node]

    def _is_idle(self, node: Node) -> bool:
        draft = self._draft
        if node.operator == "Cast":
            return draft.dtypes.get(node.inputs[0]) == DTYPES[node.attributes["to"]]
        if node.operator == "Dropout" and len(node.outputs) == 1:
            modes = [draft.constants.get(name) for name in node.inputs[2:]]
            if all(each is not None and not each.any() for each in modes):
                return True
            ratio = draft.constants.get(node.inputs[1]) if node.inputs[1] else torch.ones(())
            if modes[0] is not None and ratio is not None and ratio.any():
                raise ValueError(f"{node.title} is in training mode")
        return node.operator == "Identity"

    def _computed(self, node: Node) -> bool:
        """Whether its results are constants now. A sequence is left to be made in each call."""
        draft = self._draft
        inputs = [draft.constants.get(name) for name in node.inputs]
        try:
            result = OPERATORS[node.operator].apply(node, inputs, draft.opset, HOST)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{node.title} fails on its constants: {error}") from error
        results = [*map(HOST.tensor, result if isinstance(result, tuple) else [result])]
        if are_tensors := all(isinstance(each, Tensor) for each in results):
            self._remember_integers(node, inputs)
            draft.constants.update(
                (name, x) for name, x in zip(node.outputs, results, strict=False) if name
            )
        return are_tensors

    def _remember_integers(self, node: Node, inputs: list[Any]) -> None:
        """A layer that gets the node's result as its weight keeps those instead."""
        quantized, given = self._draft.quantized, node.attributes
        if node.operator == "QuantizeLinear":
            self._rounded_from[node.outputs[0]] = node.inputs[0]
        if node.operator == "Transpose" and node.inputs[0] in quantized:
            name, weight = quantized[node.inputs[0]]
            quantized[node.outputs[0]] = name, permuted(weight, given.get("perm"))
        is_plain = not (given.get("block_size") or given.get("output_dtype"))
        if node.operator == "DequantizeLinear" and inputs[0].itemsize == 1 and is_plain:
            weight = as_weight(*inputs, axis=given.get("axis", 1))
            name = self._rounded_from.get(node.inputs[0], node.inputs[0])
            quantized[node.outputs[0]] = name, weight
