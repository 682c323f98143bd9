"""Keeps quantized maps as bytes from layer to layer.

A quantized model computes in floats between a `Dequantize` and a `Quantize`. Convolutions take
both in, and what only picks or moves elements is done on the bytes.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from skimconv.backends.llvm.dots.shapes import FEW_BYTES
from skimconv.compiler.graph import Convolution, Graph, Node, Slice, Value, View
from skimconv.compiler.instruction import Context
from skimconv.core import operations
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.operations import Dequantize, Formula, Padding, Quantize
from skimconv.core.quantization import IntegerWeight, Requantization, Steps
from skimconv.geometry import Geometry

SUMS = Formula.of("add", 0, 1), Formula.of("add", 1, 0)


class _Bytes(NamedTuple):
    value: Value
    steps: Steps


def is_quantized(graph: Graph) -> bool:
    return any(isinstance(node.operation, Quantize | Dequantize) for node in graph.nodes)


def with_integers(graph: Graph, context: Context) -> Graph:
    """What is left of `Quantize` and `Dequantize` becomes formulas."""
    if context.selector.chains_regions:
        graph = _with_epilogues(_Moving(graph, context).moved())
    return replace(graph, nodes=[_as_formula(node, graph, context) for node in graph.nodes])


def _number(number: float, like: Value, graph: Graph, context: Context) -> Value:
    kind = {"dtype": torch.float32, "device": like.device}
    return Value.holding(context.store.derived(graph, torch.tensor, number, **kind))


def _as_formula(node: Node, graph: Graph, context: Context) -> Node:
    numbers: tuple[float, ...]
    match node.operation:
        case Quantize(Steps(scale, zero, low, high), divides):
            formula = Formula.of("quantize", Formula.of("div" if divides else "mul", 0, 1), 2, 3, 4)
            numbers = scale if divides else 1 / scale, zero, low - zero, high - zero
        case Dequantize(steps):
            formula, numbers = Formula.of("dequantize", 0, 1, 2), (steps.zero, steps.scale)
        case _:
            return node
    constants = [_number(each, node.output, graph, context) for each in numbers]
    return replace(node, operation=formula, inputs=node.inputs + constants)


def _picked(node: Node) -> list[Value]:
    """Its inputs, if each element of its result is one of theirs, or 0."""
    match node.operation:
        case operations.Pooled(average=False) | operations.PixelShuffle():
            return node.inputs
        case operations.Interpolation(axes) if axes[0].method.startswith("nearest"):
            return node.inputs
        case Padding() if node.inputs[1].constant is not None and not node.inputs[1].constant.any():
            return node.inputs[:1]
    is_move = isinstance(node.operation, View | operations.Concatenation)
    return node.inputs if is_move and all(x.dtype == torch.float32 for x in node.inputs) else []


class _Moving:
    """Moves each `Dequantize` on and each `Quantize` back. Nodes on floats may then die."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._context, self._uses = graph, context, graph.uses()
        self._producers: dict[Value, Node] = {}
        self._renamed: dict[Value, Value] = {}

    def moved(self) -> Graph:
        for given in self._graph.nodes:
            node = replace(given, inputs=[self._renamed.get(x, x) for x in given.inputs])
            if isinstance(node.operation, Quantize) and node.output not in self._graph.outputs:
                self._renamed[node.output] = self._quantized(node.inputs[0], node)
            else:
                self._add(self._on_bytes(node) or self._dequantized_later(node) or node)
        return self._graph.with_nodes([*self._producers.values()])

    def _add(self, node: Node) -> Value:
        self._producers[node.output] = node
        return node.output

    def _twin(self, node: Node, inputs: list[Value], steps: Steps) -> Node | None:
        """The same on bytes, if a kernel does that."""
        y = replace(node.output, dtype=torch.uint8, steps=steps)
        if isinstance(node.operation, Padding):
            fill = min(max(steps.zero, steps.low), steps.high)
            inputs = [*inputs, _number(fill, y, self._graph, self._context)]
        twin = replace(node, inputs=inputs, output=y)
        is_done = isinstance(node.operation, View) or self._context.choice(twin).costs
        return twin if is_done else None

    def _bytes_of(self, value: Value) -> _Bytes | None:
        node = self._producers.get(value)
        if node is None or not isinstance(node.operation, Dequantize):
            return None
        return _Bytes(node.inputs[0], node.operation.steps)

    def _dequantized_later(self, node: Node) -> Node | None:
        sources = _picked(node)
        parts = [each for x in sources if (each := self._bytes_of(x))]
        if len(parts) < len(sources) or len({each.steps for each in parts}) != 1:
            return None
        twin = self._twin(node, [each.value for each in parts], steps := parts[0].steps)
        return twin and Node(Dequantize(steps), [self._add(twin)], node.output, node.name)

    def _quantized(self, x: Value, node: Node) -> Value:
        """As early as can be, since rounding keeps the order of numbers."""
        assert isinstance(node.operation, Quantize)
        steps, source = node.operation.steps, self._producers.get(x)
        if (found := self._bytes_of(x)) is not None and found.steps == steps:
            return found.value
        if source and self._uses[x] == 1 and not isinstance(source.operation, Slice):
            parts = [self._quantized(each, node) for each in _picked(source)]
            if parts and (twin := self._twin(source, parts, steps)):
                return self._add(twin)
        y = Value(x.shape, torch.uint8, x.device, steps=steps)
        return self._add(replace(node, inputs=[x], output=y))

    def _on_bytes(self, node: Node) -> Node | None:
        conv = node.operation
        if not isinstance(conv, Convolution) or not isinstance(conv.weights.weight, IntegerWeight):
            return None
        x, *added = map(self._bytes_of, node.inputs)
        if (
            x is None
            or not x.value.is_on_cpu
            or len(conv.weights.weight.scales) != node.output.shape[1]
        ):
            return None
        residual = added[0] if added else None
        conv = replace(conv, steps=Requantization(x.steps, residual=residual and residual.steps))
        inputs = [x.value, *([residual.value] if residual else node.inputs[1:])]
        found = self._with_whole_lines(replace(node, operation=conv, inputs=inputs), x.steps)
        return found if self._context.choice(found).costs else None

    def _with_whole_lines(self, node: Node, steps: Steps) -> Node:
        """Few channels fill no word, but the taps of a line do once its padding is there.

        As a part of a concatenation, the input is written between that in the first place.
        """
        conv, (x, *rest) = node.operation, node.inputs
        assert isinstance(conv, Convolution)
        geometry, (*outer, last) = conv.geometry, conv.geometry.axes
        is_plain = geometry == Geometry(geometry.axes) and last.dilation == 1 and last.before >= 0
        if not is_plain or x.shape[1] >= FEW_BYTES or last.before == 0 >= last.after:
            return node
        padded, dim = geometry.padded().axes[-1], len(x.shape) - 1
        before, after = (self._margin(x, each, steps.zero) for each in (last.before, last.after))
        y = Value((*x.shape[:-1], padded.input), torch.uint8, x.device, steps=steps)
        joined = Node(operations.Concatenation(dim), [*before, x, *after], y, node.name)
        conv = replace(conv, geometry=geometry._replace(axes=(*outer, padded)))
        return replace(node, operation=conv, inputs=[self._add(joined), *rest])

    def _margin(self, x: Value, width: int, byte: int) -> list[Value]:
        if width <= 0:
            return []
        shape = *x.shape[:-1], width
        return [Value.holding(self._context.store.derived(self._graph, _filled, shape, byte))]


def _filled(shape: tuple[int, ...], byte: int) -> Tensor:
    return torch.full((), byte, dtype=torch.uint8, device="cpu").expand(shape)


def _with_epilogues(graph: Graph) -> Graph:
    """A merged node takes the place of its last part."""
    uses, producers = graph.uses(), dict[Value, Node]()

    def only_source(value: Value) -> Node | None:
        return producers.get(value) if uses[value] == 1 else None

    for node in graph.nodes:
        merged = None
        if isinstance(node.operation, Quantize) and (first := only_source(node.inputs[0])):
            merged = _ending_in(first, node, node.operation.steps)
        elif isinstance(node.operation, Formula) and len(node.inputs) == 2:
            for x, other in node.inputs, node.inputs[::-1]:
                middle = only_source(x)
                if middle and middle.inputs and (first := only_source(middle.inputs[0])):
                    merged = _with_sum(first, middle, node, other, producers.get(other)) or merged
        producers[node.output] = merged or node
    return graph.with_nodes([*producers.values()])


def _ending_in(first: Node, second: Node, out: Steps) -> Node | None:
    if not isinstance(conv := first.operation, Convolution) or conv.steps is None:
        return None
    conv, origins = (
        replace(conv, steps=conv.steps._replace(out=out)),
        first.origins + second.origins,
    )
    return replace(first, operation=conv, output=second.output, origins=origins)


def _with_sum(first: Node, middle: Node, last: Node, other: Value, its: Node | None) -> Node | None:
    """For a convolution whose bytes are dequantized and added to `other`, which `its` computes."""
    conv, formula, activation = first.operation, last.operation, IDENTITY
    assert isinstance(formula, Formula)
    if isinstance(formula.step, Activation):
        activation, formula = formula.step, formula.operands[0]
    if not (isinstance(conv, Convolution) and conv.steps and (sums := conv.steps.out)):
        return None
    is_alike = all(
        (x.shape, x.dtype) == (other.shape, torch.float32) for x in (*last.inputs, last.output)
    )
    is_plain = not first.has_residual and conv.activation.kind in ("identity", "clamp")
    if not (formula in SUMS and is_alike and is_plain) or other is middle.output:
        return None
    if middle.operation != Dequantize(Steps(sums.scale, sums.zero)):
        return None
    if bounds := conv.activation.numbers:
        low, high = (
            min(max(each / sums.scale + sums.zero, sums.low), sums.high) for each in bounds
        )
        sums = sums._replace(low=round(low), high=round(high))
    residual = None
    if its is not None and isinstance(its.operation, Dequantize):
        other, residual = its.inputs[0], its.operation.steps
    conv = replace(conv, activation=activation, steps=Requantization(conv.steps.x, sums, residual))
    origins = first.origins + middle.origins + last.origins
    return Node(conv, [*first.inputs, other], last.output, first.name, origins)
