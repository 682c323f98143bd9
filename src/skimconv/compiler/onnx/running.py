"""Runs a graph node by node."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from skimconv.compiler.onnx.graph import COPY, LAYER, NETWORK, Graph, Node
from skimconv.compiler.onnx.operators import OPERATORS
from skimconv.compiler.onnx.values import Place, number
from skimconv.core import private

CONTROL = {"If", "Loop"}
_NAMED = RuntimeError, ValueError, IndexError, TypeError  # errors that get their node's name


class Run(NamedTuple):
    opset: int
    place: Place
    layer_at: Callable[[str], Callable[..., Any]]

    def graph(self, graph: Graph, inputs: Sequence[Any], outer: dict[str, Any]) -> list[Any]:
        values = outer | dict(zip(graph.inputs, inputs, strict=True))
        for node, last_read in zip(graph.nodes, graph.last_read, strict=True):
            try:
                values.update(zip(node.outputs, self._node(node, values), strict=False))
            except _NAMED as error:
                # Its type stays, since a capture or an export may be waiting for it.
                if type(error) in _NAMED:
                    error.args = (f"{error} (in {node.title})",)
                raise
            for name in last_read:
                del values[name]
        return [values[name] for name in graph.outputs]

    def _node(self, node: Node, values: dict[str, Any]) -> Sequence[Any]:
        inputs = [values[name] if name else None for name in node.inputs]
        if node.operator == LAYER:
            return [self.layer_at(node.attributes["path"])(self.place.tensor(inputs[0]))]
        if node.operator == NETWORK:
            results = self.layer_at("network")(*inputs)
            return results if isinstance(results, tuple) else [results]
        if node.operator == COPY:
            return [private.tree_map_only(torch.Tensor, torch.clone, inputs[0])]
        if node.operator == "If":
            branch = "then_branch" if number(inputs[0]) else "else_branch"
            return self.graph(node.attributes[branch], (), values)
        if node.operator == "Loop":
            return self._loop(node.attributes["body"], inputs, values)
        result = OPERATORS[node.operator](node, inputs, self.opset, self.place)
        return result if isinstance(result, tuple) else [result]

    def _loop(self, body: Graph, inputs: list[Any], values: dict[str, Any]) -> list[Any]:
        most, condition, *carried = inputs + [None] * (2 - len(inputs))
        goes_on = np.array(True) if condition is None else condition
        collected: list[list[Any]] = [[] for _ in body.outputs[1 + len(carried) :]]
        for turn in itertools.count() if most is None else range(number(most)):
            if condition is not None and not number(goes_on):
                break
            given = np.array(turn, np.int64), goes_on, *carried
            goes_on, *results = self.graph(body, given, values)
            carried, scanned = results[: len(carried)], results[len(carried) :]
            for earlier, each in zip(collected, scanned, strict=True):
                earlier.append(self.place.tensor(each))
        nothing = np.empty(0, np.float32)
        return [*carried, *(torch.stack(each) if each else nothing for each in collected)]
