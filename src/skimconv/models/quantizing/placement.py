"""Which values of an exported graph are to be integers: all that lie between two layers.

A sum is rounded only after its residual and its activation, as a kernel's epilogue does it. What
comes before the first layers or after the last stays in floats, such as a detector's decoding.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from skimconv.compiler.capture.operators import name_of
from skimconv.core import private


def _named(names: str, ranked: str = "") -> set[str]:
    return {*names.split(), *(f"{name}{n}d" for name in ranked.split() for n in (1, 2, 3))}


HIDDEN = "hidden_operator"  # in the `meta` of a node that torchao is not to recognise
LAYERS = _named("linear", "conv conv_transpose")
# These give some of their inputs' own values, so all share one scale.
_MOVING = _named(
    """cat concat concatenate max_pool amax pad pixel_shuffle pixel_unshuffle channel_shuffle
    flatten unflatten view _unsafe_view reshape squeeze unsqueeze permute transpose movedim
    contiguous clone slice narrow select index_select stack""",
    "max_pool upsample_nearest _upsample_nearest_exact",
)
_SPLITTING = _named("chunk split split_with_sizes unbind")
_AVERAGING = _named(
    "mean avg_pool upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
    "avg_pool adaptive_avg_pool",
)
_ARITHMETIC = _named("add sub mul div")
_POINTWISE = _named(
    """relu relu6 hardtanh clamp clamp_min leaky_relu prelu elu gelu silu mish sigmoid hardsigmoid
    hardswish tanh batch_norm _native_batch_norm_legit_no_training"""
)
_PASSING = _MOVING | _SPLITTING | _AVERAGING | _ARITHMETIC | _POINTWISE | {"getitem"}


class Placement(NamedTuple):
    layers: list[fx.Node]  # each reads its input and its weight as integers
    values: list[fx.Node]  # integers for all that read them
    shared: list[list[fx.Node]]  # of those, the ones that have one scale


def name(node: fx.Node) -> str:
    if node.target is operator.getitem:
        return "getitem"
    target = node.meta.get(HIDDEN, node.target)
    return name_of(target) if private.has_schema(target) else ""


def placed(graph: fx.Graph) -> Placement:
    computed = set[fx.Node]()
    for node in graph.nodes:
        if node.op == "placeholder" or not computed.isdisjoint(node.all_input_nodes):
            computed.add(node)
    layers = [node for node in graph.nodes if _is_layer(node, computed)]
    after, before = {*layers}, {*layers}
    for node in graph.nodes:
        if _passes(node) and not after.isdisjoint(_operands(node)):
            after.add(node)
    for node in reversed(graph.nodes):
        if node in before and (node in layers or _passes(node)):
            before.update(_operands(node))
    values: list[Any] = [node.args[0] for node in layers if node.args[0] in after]
    shared = []
    for node in graph.nodes:
        if node not in after or node not in before or node in layers:
            continue
        operands = _operands(node)
        if name(node) in _MOVING | _SPLITTING:
            parts = [each for each in node.users if each in before]
            results = parts if name(node) in _SPLITTING else [node]
            shared.append([*(each for each in operands if each in computed), *results])
            values += shared[-1]
        elif name(node) in _AVERAGING:
            values += operands
        elif name(node) in _ARITHMETIC and len(operands) == 2 and after >= {*operands}:
            values += _rounded_operands(node, operands, layers)
    return Placement(layers, [*dict.fromkeys(values)], shared)


def _is_layer(node: fx.Node, computed: set[fx.Node]) -> bool:
    if name(node) not in LAYERS or not _is_float(node) or node.args[0] not in computed:
        return False
    return computed.isdisjoint(each for each in node.args[1:3] if isinstance(each, fx.Node))


def _is_float(node: fx.Node) -> bool:
    example = node.meta.get("val")
    first = example[0] if isinstance(example, (list, tuple)) and example else example
    return isinstance(first, Tensor) and first.dtype == torch.float32


def _passes(node: fx.Node) -> bool:
    return name(node) in _PASSING and _is_float(node)


def _operands(node: fx.Node) -> list[fx.Node]:
    if name(node) in LAYERS:
        return node.all_input_nodes[:1]
    return [*filter(_is_float, node.all_input_nodes)]


def _rounded_operands(
    node: fx.Node, operands: list[fx.Node], layers: list[fx.Node]
) -> list[fx.Node]:
    """Of a residual sum or a gate, but not of an activation such as x * sigmoid(x)."""
    if len({_source(each) for each in operands}) == 1:
        return []
    sums = sorted(each for each in operands if each in layers and len(each.users) == 1)
    return [each for each in operands if name(node) != "add" or each not in sums[-1:]]


def _source(node: fx.Node) -> fx.Node:
    """The value of which it is a pointwise function."""
    while name(node) in _POINTWISE | _ARITHMETIC and len(operands := _operands(node)) == 1:
        node = operands[0]
    return node
