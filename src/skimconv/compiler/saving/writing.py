"""Traces as descriptions, with all that is constant computed and each tensor listed once."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from skimconv.compiler.capture.aliasing import has_plain_memory, varies
from skimconv.compiler.capture.building import GraphBuilder
from skimconv.compiler.capture.operation import ANY_STRIDES
from skimconv.compiler.capture.tracing import Trace, layer_name
from skimconv.compiler.instruction import MOST_PRUNED_DENSITY
from skimconv.compiler.saving.calls import Call
from skimconv.compiler.saving.literals import DTYPES, encoded
from skimconv.compiler.saving.operators import known_operator, takes_pruned_weight
from skimconv.compiler.saving.quantized import compacted
from skimconv.compiler.store import Store
from skimconv.core import private
from skimconv.operands.pruned import PrunedWeight
from skimconv.ops.quantization import DEQUANTIZE, QuantizedWeight


def described(
    traces: Sequence[tuple[Call, Trace]], store: Store
) -> tuple[list[dict[str, Any]], list[Tensor]]:
    """The `store` has the constants already, and the same ones for all sizes."""
    called = {node.target for _, each in traces for node in each.graph.nodes if _computes(node)}
    unknown = (str(each) for each in called - {operator.getitem})
    if missing := sorted(name for name in unknown if known_operator(name) is None):
        raise ValueError(f"it calls {', '.join(missing)}, which a saved model cannot hold")
    writer = _Writer(store)
    return [writer.graph(*each) for each in traces], writer.tensors


def _computes(node: fx.Node) -> bool:
    return node.op == "call_function" and varies(node)


def _takes_as_weight(user: fx.Node, node: fx.Node) -> bool:
    is_layer = _computes(user) and private.has_schema(user.target)
    return is_layer and takes_pruned_weight(user.target) and user.args[1] is node


class _Writer:
    def __init__(self, store: Store) -> None:
        self._derived, self.tensors = GraphBuilder(store).derived, list[Tensor]()
        self._numbers: dict[int, int] = {}

    def graph(self, call: Call, trace: Trace) -> dict[str, Any]:
        *traced, output = trace.graph.nodes
        known: dict[fx.Node, Any] = {}  # a constant, or the node itself
        numbers = {node: n for n, node in enumerate(filter(varies, traced))}
        nodes: list[dict[str, Any]] = []

        def reference(each: object) -> Any:
            if isinstance(each, fx.Node):
                return {"value": numbers[each]}
            if isinstance(each, PrunedWeight):
                parts = map(self._number, (each.values, each.pattern.positions))
                return {"pruned": [*parts, [*each.shape]]}
            if isinstance(each, QuantizedWeight):
                return {"quantized": self._quantized(each)}
            if isinstance(each, torch.device):
                return {"device": None}
            return {"tensor": self._number(each)} if isinstance(each, Tensor) else None

        for node in traced:
            positional, named = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node if varies(node) else self._constant(trace, node, positional, named)
            if _computes(node):
                is_part = node.target is operator.getitem
                positional = [*positional] if is_part else self._compact(node.target, positional)
                nodes.append(
                    {
                        "operator": "getitem" if is_part else str(node.target),
                        "layer": layer_name(node) or node.name,
                        "positional": encoded(positional, reference),
                        "named": {key: encoded(each, reference) for key, each in named.items()},
                    }
                )
        results = trace.results.filled([known[each] for each in output.args[0]])
        return call.described() | {"nodes": nodes, "results": encoded(results, reference)}

    def _constant(self, trace: Trace, node: fx.Node, positional: Any, named: Any) -> Any:
        if node.op == "placeholder":
            return self._derived(Tensor.detach, trace.constants[node.name])
        if node.target is operator.getitem:
            return operator.getitem(*positional)
        if node.target is DEQUANTIZE and all(_takes_as_weight(each, node) for each in node.users):
            return QuantizedWeight(*positional)
        with private.without_autocast():
            return self._derived(ANY_STRIDES.get(node.target, node.target), *positional, **named)

    def _compact(self, target: Any, positional: Sequence[Any]) -> list[Any]:
        if takes_pruned_weight(target) and isinstance(positional[1], Tensor):
            return [positional[0], self._derived(_pruned, positional[1]), *positional[2:]]
        return [*positional]

    def _quantized(self, weight: QuantizedWeight) -> list[Any]:
        integers, scale, zero, axis = weight
        steps = self._number(scale), self._number(zero), axis
        if (parts := self._derived(compacted, integers, zero, axis)) is None:
            return [self._number(integers), *steps]
        return [[*map(self._number, parts), [*integers.shape]], *steps]

    def _number(self, x: Tensor) -> int:
        if not has_plain_memory(x) or x.is_meta or x.dtype not in DTYPES.values():
            raise ValueError(
                f"it has a {x.layout} tensor of {x.dtype} on {x.device}, which a saved model "
                "cannot hold"
            )
        if id(x) not in self._numbers:
            self._numbers[id(x)] = len(self.tensors)
            self.tensors.append(x)
        return self._numbers[id(x)]


def _pruned(weight: Tensor) -> Tensor | PrunedWeight:
    is_plain = has_plain_memory(weight) and weight.is_floating_point() and not weight.is_meta
    is_sparse = is_plain and 0 < weight.count_nonzero() <= MOST_PRUNED_DENSITY * weight.numel()
    return PrunedWeight.from_dense(weight) if is_sparse else weight
