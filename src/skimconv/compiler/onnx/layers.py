"""Turns nodes with constant weights into PyTorch's own layers, which can be pruned and swapped."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from skimconv.compiler.onnx.draft import Draft, inside_out
from skimconv.compiler.onnx.graph import CROP, LAYER, PAD_SAME, Graph, Node
from skimconv.compiler.onnx.naming import attach
from skimconv.compiler.onnx.operators.convolution import (
    as_own_padding,
    is_own_padding,
    spatial_rank,
    transposed_crops,
)
from skimconv.compiler.onnx.operators.padding import extents, fixed_pads
from skimconv.compiler.onnx.quantized_layers import set_quantized
from skimconv.compiler.onnx.quantized_weights import permuted
from skimconv.ops.quantization import QuantizedWeight

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_BATCH_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}

_Step = tuple[str, tuple[str, ...], dict[str, Any]]  # an operator, further inputs, attributes


def with_layers(graph: Graph, draft: Draft, model: nn.Module) -> Graph:
    """The layers become submodules of `model`."""
    return inside_out(graph, _Layers(draft, model).graph)


class _Layers:
    def __init__(self, draft: Draft, model: nn.Module) -> None:
        self._draft, self._model = draft, model
        self._paths: dict[str, str] = {}  # of the layers, by all that they are made of
        self._adopted: set[int] = set()  # the addresses of constants that layers now own
        self._rules: dict[str, Callable[..., list[_Step] | None]] = {
            "BatchNormalization": self._batch_norm,
            "Conv": self._conv,
            "ConvTranspose": self._conv_transpose,
            "Gemm": self._gemm,
            "GroupNormalization": self._group_norm,
            "LayerNormalization": self._layer_norm,
            "MatMul": self._matmul,
        }

    def graph(self, graph: Graph) -> Graph:
        nodes = [each for node in self._with_biases(graph) for each in self._node(node)]
        return graph._replace(nodes=nodes)

    def _with_biases(self, graph: Graph) -> list[Node]:
        """A constant added to a product with a constant matrix becomes its third input."""
        constants, uses = self._draft.constants, Counter(graph.reads())
        products, nodes = dict[str, Node](), dict[tuple[str, ...], Node]()
        for node in graph.nodes:
            nodes[node.outputs] = node
            if node.operator == "MatMul" and _is_matrix(constants.get(node.inputs[1])):
                products[node.outputs[0]] = node
            for y, bias in (node.inputs, node.inputs[::-1]) if node.operator == "Add" else ():
                if y in products and uses[y] == 1 and bias in constants:
                    product = products[y]
                    if constants[bias].shape == constants[product.inputs[1]].shape[1:]:
                        del nodes[product.outputs]
                        inputs = *product.inputs, bias
                        nodes[node.outputs] = product._replace(inputs=inputs, outputs=node.outputs)
        return [*nodes.values()]

    def _node(self, node: Node) -> list[Node]:
        rule, draft = self._rules.get(node.operator), self._draft
        weights = [draft.constants.get(name) for name in node.inputs[1:]]
        if rule is None or len(node.outputs) > 1 or not weights:
            return [node]
        if not all(x is not None and x.is_floating_point() and x.numel() for x in weights):
            return [node]
        try:
            steps = rule(node, *weights)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{node.title} is malformed: {error}") from error
        nodes, x = [], node.inputs[0]
        for count, (operator, further, attributes) in enumerate(steps or [], 1):
            y = node.outputs[0] if count == len(steps or []) else draft.new_name(node.outputs[0])
            nodes.append(Node(operator, (x, *further), (y,), attributes, node.name))
            x = y
        return nodes or [node]

    def _layer(self, node: Node, layer: nn.Module, **tensors: Tensor | None) -> _Step:
        """`layer` is on the meta device. Nodes that would get equal layers share one."""
        key = repr((layer, node.inputs[1:], sorted(node.attributes.items())))
        if key not in self._paths:
            if (found := self._quantized(node)) is not None:
                source, weight = found
                del tensors["weight"]
                if weight.integers.shape != (expected := layer.get_parameter("weight").shape):
                    raise ValueError(f"its weight does not have the shape {tuple(expected)}")
                integers, scale, zero = map(self._own, weight[:3])
                set_quantized(layer, QuantizedWeight(integers, scale, zero, weight.axis))
                names = (each.removesuffix("_quantized") for each in (source, *node.inputs[2:]))
                node = node._replace(inputs=(node.inputs[0], *names))
            for name, x in tensors.items():
                if x is None:
                    continue
                if x.shape != (expected := getattr(layer, name).shape):
                    raise ValueError(f"its {name} is {tuple(x.shape)}, not {tuple(expected)}")
                is_parameter = isinstance(getattr(layer, name), nn.Parameter)
                setattr(layer, name, nn.Parameter(self._own(x)) if is_parameter else self._own(x))
            self._paths[key] = attach(self._model, layer, node)
        return LAYER, (), {"path": self._paths[key]}

    def _quantized(self, node: Node) -> tuple[str, QuantizedWeight] | None:
        """The layer's weight, if the file has it in integers; and its name."""
        found, given = self._draft.quantized.get(node.inputs[1]), node.attributes
        if found is None or "Norm" in node.operator:
            return None
        name, weight = found
        if node.operator in ("MatMul", "Gemm") and not given.get("transB"):
            weight = permuted(weight)
        return name, weight._replace(scale=weight.scale * given.get("alpha", 1))

    def _own(self, x: Tensor) -> Tensor:
        """In memory that no other layer has, without copying what need not be."""
        storage = x.untyped_storage()
        is_whole = x.is_contiguous() and storage.nbytes() == x.numel() * x.element_size()
        if is_whole and storage.data_ptr() not in self._adopted:
            self._adopted.add(storage.data_ptr())
            return x
        return x.clone(memory_format=torch.contiguous_format)

    def _conv(self, node: Node, weight: Tensor, bias: Tensor | None = None) -> list[_Step]:
        rank, given = spatial_rank(weight), node.attributes
        strides, dilations = _steps(node, rank)
        extent, auto_pad = extents(weight.shape[2:], dilations), given.get("auto_pad", "")
        pads = fixed_pads(extent, strides, given.get("pads"), auto_pad)
        steps, padding, groups = list[_Step](), [0] * rank, given.get("group", 1)
        if pads is None:
            steps = [(PAD_SAME, (), {"extent": extent, "strides": strides, "auto_pad": auto_pad})]
        elif is_own_padding(pads, strides, dilations):
            padding = [before for before, _ in pads]
        else:
            amounts = [each for side in zip(*pads, strict=True) for each in (0, 0, *side)]
            steps = [("Pad", (), {"pads": amounts})]
        outputs, inputs, *kernel = weight.shape
        settings: Any = *map(tuple, (kernel, strides, padding, dilations)), groups, bias is not None
        layer = _CONVOLUTIONS[rank - 1](inputs * groups, outputs, *settings, device="meta")  # type: ignore[misc]
        return [*steps, self._layer(node, layer, weight=weight, bias=bias)]

    def _conv_transpose(
        self, node: Node, weight: Tensor, bias: Tensor | None = None
    ) -> list[_Step]:
        rank, given = spatial_rank(weight), node.attributes
        strides, dilations = _steps(node, rank)
        more, auto_pad = given.get("output_padding") or [0] * rank, given.get("auto_pad", "")
        extent, shape = extents(weight.shape[2:], dilations), given.get("output_shape")
        crops = transposed_crops(extent, strides, given.get("pads"), auto_pad, more)
        steps, own = list[_Step](), None if shape else as_own_padding(crops, strides)
        if own is None:
            how = {"crops": crops, "output_shape": shape, "output_padding": more}
            steps, own = [(CROP, (), how | {"auto_pad": auto_pad})], ([0] * rank, [0] * rank)
            # What the crop adds must get the bias too.
            if bias is not None and (shape or min(map(min, crops)) < 0):
                shift = self._draft.new_constant(node.inputs[2], bias.reshape(-1, *[1] * rank))
                steps, bias = [*steps, ("Add", (shift,), {})], None
        (inputs, outputs, *kernel), groups = weight.shape, given.get("group", 1)
        settings: Any = (
            *map(tuple, (kernel, strides, *own)),
            groups,
            bias is not None,
            (*dilations,),
        )
        layer = _TRANSPOSED[rank - 1](inputs, outputs * groups, *settings, device="meta")  # type: ignore[misc]
        return [self._layer(node, layer, weight=weight, bias=bias), *steps]

    def _linear(self, node: Node, weight: Tensor, bias: Tensor | None) -> _Step:
        layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
        return self._layer(node, layer, weight=weight, bias=bias)

    def _matmul(self, node: Node, matrix: Tensor, bias: Tensor | None = None) -> list[_Step] | None:
        return [self._linear(node, matrix.T, bias)] if matrix.ndim == 2 else None

    def _gemm(self, node: Node, matrix: Tensor, bias: Tensor | None = None) -> list[_Step] | None:
        given = node.attributes
        if matrix.ndim != 2 or (bias is not None and bias.shape[:-1].numel() > 1):
            return None
        weight, alpha = matrix if given.get("transB") else matrix.T, given.get("alpha", 1)
        if bias is not None:
            bias = (bias.flatten() * given.get("beta", 1)).expand(len(weight))
        steps: list[_Step] = [("Transpose", (), {})] if given.get("transA") else []
        return [*steps, self._linear(node, weight if alpha == 1 else weight * alpha, bias)]

    def _batch_norm(
        self, node: Node, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
    ) -> list[_Step] | None:
        given, kind = node.attributes, _BATCH_NORMS.get(self._draft.rank(node.inputs[0]) or 0)
        dtypes = {each.dtype for each in (weight, bias, mean, variance)}
        epsilon = given.get("epsilon", 1e-5)
        if kind is None or given.get("training_mode") or len(dtypes) > 1 or epsilon <= 0:
            return None
        layer = kind(len(weight), epsilon, 1 - given.get("momentum", 0.9))
        statistics = {"running_mean": mean, "running_var": variance}
        return [self._layer(node, layer, weight=weight, bias=bias, **statistics)]

    def _layer_norm(
        self, node: Node, weight: Tensor, bias: Tensor | None = None
    ) -> list[_Step] | None:
        axis, rank = node.attributes.get("axis", -1), self._draft.rank(node.inputs[0])
        count = -axis if axis < 0 else rank and rank - axis
        if count != weight.ndim or 1 in weight.shape:  # it may be broadcast
            return None
        if bias is not None and bias.shape != weight.shape:
            return None
        epsilon = node.attributes.get("epsilon", 1e-5)
        layer = nn.LayerNorm([*weight.shape], epsilon, bias=bias is not None, device="meta")
        return [self._layer(node, layer, weight=weight, bias=bias)]

    def _group_norm(self, node: Node, weight: Tensor, bias: Tensor) -> list[_Step] | None:
        groups, epsilon = node.attributes["num_groups"], node.attributes.get("epsilon", 1e-5)
        if len(weight) == groups:  # which in opset 18 says nothing of the channels
            return None
        layer = nn.GroupNorm(groups, len(weight), epsilon, device="meta")
        return [self._layer(node, layer, weight=weight, bias=bias)]


def _steps(node: Node, rank: int) -> tuple[list[int], list[int]]:
    """A convolution's strides and dilations."""
    for name, count in ("strides", rank), ("dilations", rank), ("pads", 2 * rank):
        if len(given := node.attributes.get(name, ())) not in (0, count):
            raise ValueError(f"its {name} are {given}, but must be {count} numbers")
    return node.attributes.get("strides") or [1] * rank, node.attributes.get("dilations") or [
        1
    ] * rank


def _is_matrix(x: Tensor | None) -> bool:
    return x is not None and x.ndim == 2 and x.is_floating_point() and x.numel() > 0
