"""Merges nodes that one kernel can do together: padding, scales, residuals and formulas."""

from dataclasses import replace

import torch
from torch import Tensor

from skimconv.compiler.folding import folded
from skimconv.compiler.graph import Convolution, Graph, Node, Value
from skimconv.compiler.instruction import Context
from skimconv.compiler.integers import SUMS, is_quantized, with_integers
from skimconv.compiler.sequences import with_sequences
from skimconv.compiler.striping import with_strips
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.operations import Formula, Padding
from skimconv.core.problem import Mode

# Of a formula, which then keeps its values in registers. Its inputs include the numbers.
_MOST_TENSORS, _MOST_INPUTS, _MOST_STEPS = 8, 24, 32
_NO_SHIFT = -0.0  # which, unlike 0, keeps the sign of a zero
# Activations that models spell out.
_SPELLED = {
    Formula.of("mul", *operands): Formula.of(whole, 0)
    for gate, whole in [
        (Activation("sigmoid"), Activation("silu")),
        (Activation("hardsigmoid"), Activation("hardswish")),
    ]
    for operands in ((0, Formula.of(gate, 0)), (Formula.of(gate, 0), 0))
}


def fuse(graph: Graph, context: Context) -> Graph:
    """A merged node takes the place of its last part, where all that it reads is ready."""
    graph = _merged(replace(graph, derivations=[*graph.derivations]), context)
    if is_quantized(graph):
        graph = _merged(with_integers(graph, context), context)
    if context.mode is Mode.WHOLE and context.selector.chains_regions:
        graph = with_strips(graph, context)
    # A stream holds the inputs of single convolutions.
    return graph if context.mode is Mode.STREAM else with_sequences(graph, context)


def _merged(graph: Graph, context: Context) -> Graph:
    fusion = _Fusion(graph, context)
    for node in graph.nodes:
        fusion.add(node)
    return graph.with_nodes([*fusion.producers.values()])


class _Fusion:
    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self._context, self._uses = graph, context, graph.uses()
        self.producers: dict[Value, Node] = {}

    def add(self, node: Node) -> None:
        if isinstance(node.operation, Convolution) and node.inputs[0] in self.producers:
            padded, node = node, _with_padding(node, self.producers[node.inputs[0]])
            if node is not padded and self._uses[padded.inputs[0]] > 1:
                self._uses[node.inputs[0]] += 1
        while isinstance(node.operation, Formula) and (merged := self._merged(node)) is not None:
            node = merged
        self.producers[node.output] = node

    def _merged(self, node: Node) -> Node | None:
        """With one of the nodes whose results nothing else reads."""
        private = [self.producers.get(x) for x in node.inputs if self._uses[x] == 1]
        for kind, merge in (Convolution, self._in_epilogue), (Formula, self._in_one_formula):
            for first in private:
                if first is None or not isinstance(first.operation, kind):
                    continue
                if first.output.shape == node.output.shape and (merged := merge(first, node)):
                    self._uses.subtract({*first.inputs} & {*node.inputs})
                    return merged
        return None

    def _repays(self, merged: Node, *parts: Node) -> bool:
        together, apart = self._context.choice(merged), map(self._context.choice, parts)
        return bool(together.costs) and together.seconds <= sum(each.seconds for each in apart)

    def _in_one_formula(self, first: Node, second: Node) -> Node | None:
        inner, outer, dtype = first.operation, second.operation, first.output.dtype
        assert isinstance(inner, Formula)
        assert isinstance(outer, Formula)
        assert dtype is not None
        inputs = [*dict.fromkeys(x for x in first.inputs + second.inputs if x is not first.output)]
        inner = inner.given([Formula(inputs.index(x)) for x in first.inputs])
        if dtype.itemsize == 2 or any(x.dtype != dtype for x in first.inputs):
            inner = Formula.of(dtype, inner)
        formula = outer.given(
            [inner if x is first.output else Formula(inputs.index(x)) for x in second.inputs]
        )
        is_wide = len(inputs) > _MOST_INPUTS or sum(bool(x.shape) for x in inputs) > _MOST_TENSORS
        if is_wide or len([*formula.steps()]) > _MOST_STEPS:
            return None
        origins = first.origins + second.origins
        merged = Node(_SPELLED.get(formula, formula), inputs, second.output, first.name, origins)
        return merged if self._repays(merged, first, second) else None

    def _in_epilogue(self, first: Node, second: Node) -> Node | None:
        conv, formula, y = first.operation, second.operation, first.output
        assert isinstance(conv, Convolution)
        assert isinstance(formula, Formula)
        others = [x for x in second.inputs if x is not y]
        if conv.activation != IDENTITY or conv.steps or y.dtype != second.output.dtype:
            return None
        merged = replace(first, output=second.output, origins=first.origins + second.origins)
        if isinstance(step := formula.step, Activation) and formula == Formula.of(step, 0):
            if not step.is_exact and y.dtype == torch.float64:
                return None
            merged.operation = replace(conv, activation=step)
            return merged  # which every algorithm takes, PyTorch's in place
        if len(first.inputs) > 1 or not others:
            return None
        if all(x.constant is not None for x in others):
            return None if self._context.exact else self._scaled(merged, second, y)
        if formula in SUMS and (others[0].shape, others[0].dtype) == (y.shape, y.dtype):
            merged.inputs = first.inputs + others
        else:
            return None
        return merged if self._repays(merged, first, second) else None

    def _scaled(self, merged: Node, second: Node, y: Value) -> Node | None:
        conv, formula, store = merged.operation, second.operation, self._context.store
        assert isinstance(conv, Convolution)
        assert isinstance(formula, Formula)
        operands = [second.inputs[x.step] for x in formula.operands if isinstance(x.step, int)]
        constants = [x.constant for x in operands]
        if len(operands) < len(formula.operands) or operands.count(y) != 1:
            return None
        if any(x.shape and max(x.mask_shape) > 1 for x in operands if x is not y):
            return None
        scaling = store.derived(self.graph, _scaling, formula.step, constants, y.shape[1])
        grouping = conv.geometry.groups, conv.geometry.transposed
        weights = scaling and store.derived(self.graph, folded, conv.weights, *scaling, *grouping)
        return replace(merged, operation=replace(conv, weights=weights)) if weights else None


def _scaling(step: object, constants: list[Tensor | None], size: int) -> tuple[Tensor, ...] | None:
    """A scale and a shift for each channel. None among the `constants` is what they apply to."""
    other, *rest = [each for each in constants if each is not None]
    other = other.to(torch.promote_types(other.dtype, torch.float32))
    is_first = constants[0] is None
    found: tuple[Tensor | float, ...]
    if step == "affine" and is_first:
        found = other, rest[0]
    elif step == "mul":
        found = other, _NO_SHIFT
    elif step == "add":
        found = 1, other
    elif step == "sub":
        found = (1, -other) if is_first else (-1, other)
    elif step == "div" and is_first and not other.is_meta and _is_power_of_two(other):
        found = 1 / other, _NO_SHIFT  # only by a power of two is that the same
    else:
        return None
    tensors = (torch.as_tensor(each, dtype=other.dtype, device=other.device) for each in found)
    return tuple(each.flatten().expand(size).contiguous() for each in tensors)


def _is_power_of_two(numbers: Tensor) -> bool:
    return bool(numbers.cpu().frexp().mantissa.abs().eq(0.5).all())


def _with_padding(node: Node, before: Node) -> Node:
    conv, padding = node.operation, before.operation
    assert isinstance(conv, Convolution)
    if not isinstance(padding, Padding) or (geometry := conv.geometry).transposed or conv.steps:
        return node
    (x, fill), axes = before.inputs, []
    pads_itself = any(axis.before or axis.after > 0 for axis in geometry.axes)
    if pads_itself and not (padding.mode == geometry.padding_mode == "zeros"):
        return node
    assert fill.constant is not None
    for axis, size, added in zip(geometry.axes, x.shape[2:], padding.before, strict=True):
        if not 0 <= added <= axis.input - size:
            return node
        axes.append(axis._replace(input=size, before=axis.before + added))
    if fill.constant.is_meta or fill.constant.any():
        return node
    conv = replace(conv, geometry=geometry._replace(axes=(*axes,), padding_mode=padding.mode))
    return replace(node, operation=conv, inputs=[x], origins=before.origins + node.origins)
