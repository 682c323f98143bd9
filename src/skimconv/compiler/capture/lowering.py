"""Turns a trace into a graph, and computes on the way all that does not depend on the inputs."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from skimconv.compiler.capture import CaptureError, formulas, norms, quantized, views, windowed
from skimconv.compiler.capture.building import GraphBuilder
from skimconv.compiler.capture.operation import ANY_STRIDES, Operation, Seen, is_random
from skimconv.compiler.capture.tracing import Trace, layer_name
from skimconv.compiler.capture.unknown import as_operator
from skimconv.compiler.graph import Graph, Value
from skimconv.compiler.store import Store
from skimconv.core import private
from skimconv.operands.pruned import PrunedWeight

_NEED_STRIDES = {"as_strided", "as_strided_scatter", "view_as_complex"}
# Operations whose first result has a rule of its own.
_WITH_FURTHER_RESULTS = {"_native_batch_norm_legit_no_training"}
_WITH_FURTHER_RESULTS |= {f"adaptive_max_pool{rank}d" for rank in (1, 2, 3)}
_OF_ONE_FLOAT = norms.RULES | windowed.RULES


def lower(trace: Trace, store: Store) -> Graph:
    lowering = _Lowering(trace, store)
    for traced in trace.graph.nodes:
        lowering.add(traced)
    return lowering.g.graph.with_nodes(lowering.g.graph.nodes)


class _Lowering:
    def __init__(self, trace: Trace, store: Store) -> None:
        self.g, self._trace, self._constants = GraphBuilder(store), trace, trace.constants
        self._known: dict[fx.Node, Any] = {}  # what is `Seen`, a list of that, or a constant

    def add(self, traced: fx.Node) -> None:
        if traced.op == "placeholder":
            self._known[traced] = self._input(traced)
        elif traced.op == "output":
            results: Any = traced.args[0]
            self.g.graph.outputs += [self._result(each) for each in results]
        elif traced.target is not private.assert_tensor_metadata:
            nodes, operation = self.g.graph.nodes, self._operation(traced)
            before, self.g.name = len(nodes), layer_name(traced) or traced.name
            self._known[traced] = self._lowered(operation)
            for node in nodes[before:]:
                node.origins = [(traced.name, operation.name)]

    def _operation(self, traced: fx.Node) -> Operation:
        positional, named = fx.node.map_arg((traced.args, traced.kwargs), self._known.__getitem__)
        example = self._trace.example(traced)
        return Operation(traced.target, positional, dict(named), example, traced)

    def _input(self, traced: fx.Node) -> Any:
        if isinstance(constant := self._constants.get(traced.name), PrunedWeight):
            return constant  # which only a saved model has, and only as a weight
        if constant is not None:
            return self.g.derived(Tensor.detach, constant)
        self.g.graph.inputs.append(Value.like(self._trace.example(traced)))
        return Seen(self.g.graph.inputs[-1])

    def _result(self, traced: fx.Node) -> Value:
        found, self.g.name = self._known[traced], layer_name(traced) or traced.name
        if not isinstance(found, Seen):
            copy = Operation(torch.ops.aten.clone.default, (found,), {}, traced.meta["val"], traced)
            found = as_operator(self.g, copy)
        return self.g.value(found)

    def _lowered(self, operation: Operation) -> Any:
        if operation.target is operator.getitem and not isinstance(operation.positional[0], Seen):
            return operator.getitem(*operation.positional)
        if not operation.computed and not is_random(operation.traced):
            is_weight = operation.name == "skimconv::dequantize"
            if is_weight and (weight := quantized.as_weight(self.g, operation)):
                return weight
            target = ANY_STRIDES.get(operation.target, operation.target)
            return self.g.derived(target, *operation.positional, **operation.named)
        if operation.name in _NEED_STRIDES:
            raise CaptureError(
                f"it calls {operation.name}, which depends on how memory is laid out"
            )
        if operation.name in _WITH_FURTHER_RESULTS and _has_only_first_read(operation.traced):
            first, *others = operation.example
            if found := self._by_rule(operation._replace(example=first)):
                return [found, *others]
        return self._by_rule(operation) or as_operator(self.g, operation)

    def _by_rule(self, operation: Operation) -> Any:
        g, name, computed = self.g, operation.name, operation.computed
        if not computed or not private.has_schema(operation.target):
            return None
        if 0 in operation.result.shape or any(0 in x.shape for x in computed if name != "cat"):
            return None
        x = computed[0]
        if name in views.OF_ANY_ARGUMENT:
            return views.OF_ANY_ARGUMENT[name](g, operation, x)
        rule = quantized.RULES.get(name)
        if name in views.RULES and x is operation.positional[0]:
            rule = views.RULES[name]
        elif operation.only_float():
            rule = _OF_ONE_FLOAT.get(name)
        return (rule and rule(g, operation, x)) or formulas.recognise(g, operation)


def _has_only_first_read(traced: fx.Node) -> bool:
    return all(user.args[1] == 0 or not user.users for user in traced.users)
