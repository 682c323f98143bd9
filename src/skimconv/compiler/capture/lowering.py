"""Turns a trace into a graph, and computes on the way all that does not depend on the inputs."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from skimconv.compiler.capture import CaptureError, pixelwise, windowed
from skimconv.compiler.capture.operation import Operation, View, is_random
from skimconv.compiler.capture.tracing import Trace, layer_name
from skimconv.compiler.graph import Call, Graph, Node, Value
from skimconv.compiler.store import Store
from skimconv.core import private

_COPIES = {"clone", "contiguous", "detach", "alias", "to", "_to_copy", "type_as"}
_RESHAPES = {"slice", "view", "reshape", "expand"}
_SPLITS = {"chunk", "split", "split_with_sizes"}
_MOST_LINE_DENSITY = 0.3  # above it no algorithm of ours beats PyTorch's product of matrices
_FEWEST_FOR_ONE_ROW = 1 << 18  # weights; fewer take less time than the reshaping steps
_NEED_STRIDES = {"as_strided", "as_strided_scatter", "view_as_complex"}


def lower(trace: Trace, store: Store) -> Graph:
    lowering = _Lowering(trace.constants)
    for traced in trace.graph.nodes:
        lowering.add(traced)
    return lowering.graph.without_unused()


class _Lowering:
    def __init__(self, constants: dict[str, Any]) -> None:
        self.graph = Graph([], [], [])
        self._constants = constants
        self._known: dict[fx.Node, Any] = {}  # a `View` or a constant

    def add(self, traced: fx.Node) -> None:
        if traced.op == "placeholder":
            self._known[traced] = self._input(traced)
        elif traced.op == "output":
            results: Any = traced.args[0]
            self.graph.outputs += [self._result(each) for each in results]
        elif traced.op == "get_attr":
            raise CaptureError("it has a block of its own for control flow, autocast or gradients")
        elif traced.target is not private.assert_tensor_metadata:
            self._known[traced] = self._lowered(self._operation(traced))

    def _operation(self, traced: fx.Node) -> Operation:
        positional, named = fx.node.map_arg((traced.args, traced.kwargs), self._known.__getitem__)
        example = traced.meta.get("val")
        for leaf in private.tree_leaves(example):
            numbers = leaf.shape if isinstance(leaf, Tensor) else [leaf]
            if any(isinstance(each, (torch.SymInt, torch.SymFloat)) for each in numbers):
                raise CaptureError(f"a size or a number at {traced.name} depends on the data")
        return Operation(traced.target, positional, dict(named), example, traced)

    def _input(self, traced: fx.Node) -> Any:
        if traced.name in self._constants:
            return self._constants[traced.name].detach()
        self.graph.inputs.append(Value.like(traced.meta["val"]))
        return View(self.graph.inputs[-1])

    def _result(self, traced: fx.Node) -> Value:
        found = self._known[traced]
        if isinstance(found, View) and not found.moved:
            return found.value
        copy = Operation(torch.ops.aten.clone.default, (found,), {}, traced.meta["val"], traced)
        return self._opaque(copy).value

    def _lowered(self, operation: Operation) -> Any:
        name, views = operation.name, operation.views
        if not views:
            if is_random(operation.traced):
                return self._opaque(operation)
            return operation.function()()
        if name in _NEED_STRIDES:
            raise CaptureError(f"it calls {name}, which depends on how memory is laid out")
        if operation.target is operator.getitem:
            operation = self._part(operation)
        if (same := _same_value(operation)) is not None:
            return same
        if (node := windowed.recognise(operation)) is not None:
            return self._append(node, operation)
        moved = operation.views[0].moved
        if (node := pixelwise.recognise(operation)) is not None:
            return self._append(node, operation, moved)
        if name == "linear" and (result := self._linear_as_line(operation)) is not None:
            return result
        rank = len(Value.like(operation.example).shape)
        return self._opaque(operation, moved and rank == len(views[0].value.shape))

    def _part(self, item: Operation) -> Operation:
        """One of several results as an operation of its own, where that says more about it."""
        source, number = item.traced.all_input_nodes[0], item.positional[1]
        whole = self._operation(source)
        positional: tuple[Any, ...]
        if whole.name in _SPLITS:
            dim = whole.arguments["dim"]
            start = sum(part.shape[dim] for part in whole.example[:number])
            positional = whole.positional[0], dim, start, start + item.example.shape[dim]
            return Operation(torch.ops.aten.slice.Tensor, positional, {}, item.example, source)
        if whole.name == "_native_batch_norm_legit_no_training" and number == 0:
            positional = *whole.positional[:5], False, *whole.positional[5:], False
            return Operation(
                torch.ops.aten.batch_norm.default, positional, {}, item.example, source
            )
        return item

    def _linear_as_line(self, operation: Operation) -> View | None:
        """As a convolution over a line of all its rows, where our kernels are the faster.

        They are for a pruned weight, and for one row, which PyTorch may multiply on one thread.
        """
        x, weight, bias = operation.arguments.values()
        if operation.views != [x] or x.moved or weight.ndim != 2 or not operation.example.numel():
            return None
        (outputs, inputs), result = weight.shape, operation.output()
        rows = operation.example.numel() // outputs
        is_vector = rows == 1 and weight.is_cpu and weight.numel() >= _FEWEST_FOR_ONE_ROW
        if not is_vector and weight.count_nonzero() > _MOST_LINE_DENSITY * weight.numel():
            return None
        line, product = (
            Value((1, n, rows), result.dtype, result.device) for n in (inputs, outputs)
        )
        if not line.suits_kernels or (bias is not None and bias.shape != (outputs,)):
            return None
        if (conv := windowed.convolution(line, product, weight[..., None], bias, {})) is None:
            return None
        name = layer_name(operation.traced)
        into = Call(inputs=[x.value], output=line, function=lambda x: x.reshape(1, rows, -1).mT)
        back = Call(inputs=[product], output=result, function=lambda y: y.mT.reshape(result.shape))
        into.name = back.name = name
        self.graph.nodes.append(into)
        self._append(conv, operation)
        self.graph.nodes.append(back)
        return View(result)

    def _opaque(self, operation: Operation, moved: bool = False) -> View:
        inputs, function = [view.value for view in operation.views], operation.function(moved)
        node = Call(inputs=inputs, output=operation.output(moved), function=function)
        node.is_random = is_random(operation.traced)
        return self._append(node, operation, moved)

    def _append(self, node: Node, operation: Operation, moved: bool = False) -> View:
        node.name = layer_name(operation.traced) or operation.traced.name
        node.origins = [(operation.traced.name, operation.name)]
        self.graph.nodes.append(node)
        return View(node.output, moved)


def _same_value(operation: Operation) -> View | None:
    """The first argument, if the operation only copies it or moves its channel axis."""
    x, example = operation.positional[0], operation.example
    if not isinstance(x, View) or not isinstance(example, Tensor):
        return None
    if operation.name in _COPIES:
        return x if (x.value.dtype, x.value.device) == (example.dtype, example.device) else None
    if operation.name in _RESHAPES and example.shape == x.shape:
        return x if example.dtype == x.value.dtype else None
    if operation.name not in ("permute", "transpose", "movedim") or not x.value.is_map:
        return None
    rank = len(x.value.shape)
    axes = torch.empty(list(range(rank)), device="meta")  # each axis has its number as its size
    seen = operation.target(axes.movedim(1, -1) if x.moved else axes, *operation.positional[1:])
    if seen.shape == axes.shape:
        return View(x.value)
    return View(x.value, moved=True) if seen.shape == axes.movedim(1, -1).shape else None
