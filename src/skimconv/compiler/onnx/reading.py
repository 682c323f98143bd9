"""Turns a checked model into a graph of plain data, with what shape inference can tell."""

import contextlib
import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import onnx
import torch
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto
from torch import Tensor

from skimconv.compiler.onnx.draft import Draft
from skimconv.compiler.onnx.files import Weights, graphs_of, subgraphs_of
from skimconv.compiler.onnx.graph import Graph, Node
from skimconv.compiler.onnx.model import Shape
from skimconv.compiler.onnx.values import CODES, DTYPES


def interface(graph: GraphProto) -> tuple[list[str], list[Shape], list[torch.dtype], list[str]]:
    """The names, shapes and dtypes of the inputs, and the names of the outputs."""
    inputs = _true_inputs(graph)
    for each in inputs:
        if not each.type.tensor_type.elem_type:
            raise ValueError(f'its input "{each.name}" is not declared as a tensor')
    dtypes = [DTYPES[each.type.tensor_type.elem_type] for each in inputs]
    outputs = [_text(each.name) for each in graph.output]
    return [_text(each.name) for each in inputs], [*map(_shape, inputs)], dtypes, outputs


def translated(proto: ModelProto, weights: Weights, opset: int) -> tuple[Graph, Draft]:
    for graph in graphs_of(proto.graph):
        _sort(graph)
    draft = Draft(opset, interface(proto.graph)[2])
    return _Reader(weights, draft).graph(_inferred(proto).graph, {}), draft


def _weight_names(graph: GraphProto) -> set[str]:
    dense = {each.name for each in graph.initializer}
    return dense | {each.values.name for each in graph.sparse_initializer}


def _true_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    weights = _weight_names(graph)
    return [each for each in graph.input if each.name not in weights]


def _shape(value: ValueInfoProto) -> Shape:
    if not value.type.tensor_type.HasField("shape"):
        return None
    sizes = (each.dim_value for each in value.type.tensor_type.shape.dim)
    return tuple(size if size > 0 else None for size in sizes)  # Paddle writes -1


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in subgraphs_of(node):
        own = {name for inner in graph.node for name in inner.output} | _weight_names(graph)
        own |= {each.name for each in graph.input}
        read = [name for inner in graph.node for name in _reads(inner)]
        yield from {*read, *(each.name for each in graph.output)} - own


def _sort(graph: GraphProto) -> None:
    """Puts each node after those that it reads, and otherwise keeps their order."""
    makers = {name: at for at, node in enumerate(graph.node) for name in node.output if name}
    waits = [{makers[name] for name in _reads(node) if name in makers} for node in graph.node]
    if all(other < at for at, others in enumerate(waits) for other in others):
        return
    readers, order = defaultdict(list), []
    for at, others in enumerate(waits):
        for other in others:
            readers[other].append(at)
    ready = [at for at, others in enumerate(waits) if not others]
    while ready:
        order.append(graph.node[done := heapq.heappop(ready)])
        for at in readers[done]:
            waits[at].remove(done)
            if not waits[at]:
                heapq.heappush(ready, at)
    if len(order) < len(waits):
        raise ValueError("its nodes form a cycle")
    ordered = GraphProto(node=order)
    graph.ClearField("node")
    graph.MergeFrom(ordered)


def _inferred(proto: ModelProto) -> ModelProto:
    """With the declared sizes forgotten, so that what is found holds for all."""
    inputs = GraphProto(input=_true_inputs(proto.graph))
    proto.graph.ClearField("input")
    proto.graph.MergeFrom(inputs)
    proto.ir_version = max(proto.ir_version, 4)  # before, weights had to be inputs too
    for each in proto.graph.input:
        for axis in each.type.tensor_type.shape.dim:
            axis.Clear()
    for graph in graphs_of(proto.graph):
        graph.ClearField("value_info")
        for each in *graph.output, *(() if graph is proto.graph else graph.input):
            each.ClearField("type")
    # Without it, fewer nodes become layers, and all still run.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return onnx.shape_inference.infer_shapes(proto, data_prop=True)
    return proto


class _Reader:
    """Gives every value a name of its own, so that the constants of all subgraphs can be pooled."""

    def __init__(self, weights: Weights, draft: Draft) -> None:
        self._weights, self._draft = weights, draft

    def graph(self, proto: GraphProto, outer: dict[str, str]) -> Graph:
        draft, names = self._draft, outer | {"": ""}
        for dense in proto.initializer:
            if dense.data_type in DTYPES:  # else nothing reads it
                self._define_constant(dense.name, dense, names)
        for sparse in proto.sparse_initializer:
            self._define_constant(sparse.values.name, sparse, names)
        inputs = tuple(self._defined(each.name, names) for each in _true_inputs(proto))
        nodes = [node for each in proto.node if (node := self._node(each, names))]
        for each in *proto.input, *proto.value_info, *proto.output:
            if each.name in names and each.name not in outer:
                if (shape := _shape(each)) is not None:
                    draft.shapes[names[each.name]] = shape
                if dtype := DTYPES.get(each.type.tensor_type.elem_type):
                    draft.dtypes[names[each.name]] = dtype
        if not all(each.name for each in proto.output):
            raise ValueError("one of its outputs has no name")
        return Graph(inputs, nodes, tuple(_known(each.name, names) for each in proto.output))

    def _defined(self, name: str, names: dict[str, str]) -> str:
        names[name] = name and self._draft.new_name(_text(name))
        return names[name]

    def _define_constant(self, name: str, proto: Any, names: dict[str, str]) -> None:
        if name:
            self._draft.constants[self._defined(name, names)] = self._weights.tensor(proto)

    def _node(self, proto: NodeProto, names: dict[str, str]) -> Node | None:
        attributes = {each.name: self._attribute(each, names) for each in proto.attribute}
        inputs = [_known(name, names) for name in proto.input]
        while inputs and not inputs[-1] and proto.op_type != "Loop":
            inputs.pop()
        outputs = tuple(self._defined(name, names) for name in proto.output)
        operator = f"{proto.domain}.{proto.op_type}" if proto.domain else proto.op_type
        node = Node(operator, tuple(inputs), outputs, attributes, _text(proto.name))
        if node.operator == "Constant":
            if len(attributes) != 1 or len(outputs) != 1:
                raise ValueError(f"{node.title} must have one value")
            self._draft.constants[outputs[0]] = _constant(*attributes.popitem())
            return None
        if node.operator == "BatchNormalization" and self._draft.opset < 14 and any(outputs[1:]):
            attributes["training_mode"] = 1  # which further outputs meant until then
        if node.operator == "ConstantOfShape" and (fill := attributes.get("value")) is not None:
            if not isinstance(fill, Tensor) or fill.numel() != 1:
                raise ValueError(f"{node.title} must have one value")
            attributes.update(value=fill.item(), dtype=CODES[fill.dtype])
        return node

    def _attribute(self, proto: AttributeProto, names: dict[str, str]) -> Any:
        if proto.ref_attr_name:
            raise ValueError(f'it refers to the attribute "{proto.ref_attr_name}" of no function')
        value = onnx.helper.get_attribute_value(proto)
        if proto.type in (proto.TENSOR, proto.SPARSE_TENSOR):
            return self._weights.tensor(value)
        if proto.type == proto.GRAPH:
            return self.graph(value, names)
        if proto.type == proto.STRINGS:
            return [each.decode() for each in value]
        return value.decode() if proto.type == proto.STRING else value


def _text(name: str | bytes) -> str:
    """Protobuf gives bytes for what is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _known(name: str, names: dict[str, str]) -> str:
    if name not in names:
        raise ValueError(f'it reads the value "{name}", which nothing makes')
    return names[name]


def _constant(kind: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=torch.float32 if "float" in kind else torch.int64)
