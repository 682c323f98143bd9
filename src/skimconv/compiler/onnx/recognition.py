"""Puts together again the activations and norms that exporters take apart.

Each becomes the operator that a later opset has for it.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.onnx.draft import Draft, inside_out
from skimconv.compiler.onnx.graph import Graph, Node, without_unread
from skimconv.compiler.onnx.matching import Match, Pattern, Rewrite, rewritten
from skimconv.compiler.onnx.operators.table import axis_of


def recognised(graph: Graph, draft: Draft) -> Graph:
    def recognise(graph: Graph) -> Graph:
        for pattern, rewrite in _RULES:
            changed = rewritten(graph, draft, pattern, rewrite)
            graph = graph if changed.nodes == graph.nodes else without_unread(changed)
        return graph

    return inside_out(graph, recognise)


def _times(x: Pattern, factor: float) -> Pattern:
    return [("Mul", x, factor), ("Div", x, 1 / factor)]


def _product(a: Pattern, b: Pattern, factor: float) -> Pattern:
    """With the factor applied to either, or to both together."""
    return [
        _times(("Mul", a, b), factor),
        ("Mul", _times(a, factor), b),
        ("Mul", a, _times(b, factor)),
    ]


def _square(x: Pattern) -> Pattern:
    return [("Pow", x, 2.0), ("Mul", x, x)]


def _last(match: Match, operator: str, *inputs: str, **attributes: Any) -> Node:
    return Node(operator, inputs, match.nodes[0].outputs, attributes, match.nodes[0].name)


def _as(operator: str, **attributes: Any) -> Rewrite:
    return lambda match: [_last(match, operator, match.values["x"], **attributes)]


def _mean_axis(match: Match) -> int | None:
    """The one axis of all its means, which they must keep. Negative wherever the rank is known."""
    means, rank = match.all_of("ReduceMean"), match.draft.rank(match.values["x"])
    axes = [match.setting(node, "axes", 1) for node in means]
    if not all(node.attributes.get("keepdims", 1) for node in means):
        return None
    if not all(isinstance(each, list) and len(each) == 1 for each in axes):
        return None
    found = {axis_of(each[0], rank) - rank if rank else each[0] for each in axes}
    return found.pop() if len(found) == 1 and min(found) < 0 else None


def _along(x: Tensor | None, axis: int, rank: int | None) -> Tensor | None:
    """As a vector, if it is one along that axis from the end, and adds no axes."""
    if x is None or not -axis <= x.ndim <= (rank or -axis) or not 1 < x.numel() == x.shape[axis]:
        return None
    return x.flatten()


def _norm(operator: str, match: Match) -> list[Node] | None:
    draft, x, axis = match.draft, match.values["x"], _mean_axis(match)
    epsilon, names = match.constant("epsilon"), [n for n in ("scale", "bias") if n in match.values]
    if axis is None or epsilon is None or epsilon.numel() != 1:
        return None
    vectors = [_along(match.constant(name), axis, draft.rank(x)) for name in names]
    if len({None if each is None else each.shape for each in vectors}) > 1 or vectors[0] is None:
        return None
    if epsilon.ndim > (draft.rank(x) or 1) or (axis != -1 and draft.rank(x) is None):
        return None
    weights = [_renamed(match, name) for name in names]
    norm = _last(match, operator, x, *weights, epsilon=epsilon.item())
    if axis == -1:
        return [norm]
    rank, (before, after) = len(draft.shapes[x]), (draft.new_name(x) for _ in range(2))
    order = [*(each for each in range(rank) if each != rank + axis), rank + axis]
    return [
        Node("Transpose", (x,), (before,), {"perm": order}),
        norm._replace(inputs=(before, *weights), outputs=(after,)),
        _last(match, "Transpose", after, perm=[order.index(each) for each in range(rank)]),
    ]


def _renamed(match: Match, name: str) -> str:
    """A constant as a vector."""
    value: str = match.values[name]
    x = match.draft.constants[value]
    return value if x.ndim == 1 else match.draft.new_constant(value, x.flatten())


def _group_norm(match: Match) -> list[Node] | None:
    draft, x, ones, zeros = match.draft, match.values["x"], *map(match.constant, ("1", "0"))
    grouped, shape, scale = map(match.constant, ("grouped", "shape", "scale"))
    if ones is None or zeros is None or grouped is None or scale is None:
        return None
    if (ones != 1).any() or zeros.any() or not ones.numel() or scale.numel() % ones.numel():
        return None
    if shape is None:
        rank, batch = (draft.rank(x) or 0) if _is_whole_shape(match) else 0, 0
    else:
        rank, batch = shape.numel(), shape.flatten().tolist()[0] if shape.numel() else 0
    if rank < 3 or grouped.tolist() not in ([each, ones.numel(), -1] for each in (0, batch)):
        return None
    vectors = [_along(match.constant(name), 1 - rank, rank) for name in ("scale", "bias")]
    if any(each is None or each.numel() != scale.numel() for each in vectors):
        return None
    nodes = []
    if shape is not None:  # which is nearly always the shape that it has
        channels = draft.shapes.get(x, ())[1:2]
        if shape[1:].min() < 1 or channels not in ((), (None,), (scale.numel(),)):
            return None
        # The groups lie within the items of the batch that the first reshape makes.
        kept = draft.new_constant(match.values["shape"], torch.cat([grouped[:1], shape[1:]]))
        nodes = [Node("Reshape", (x, kept), (x := draft.new_name(x),), {})]
    weights = _renamed(match, "scale"), _renamed(match, "bias")
    settings = match.all_of("InstanceNormalization")[0].attributes | {"num_groups": ones.numel()}
    return [*nodes, _last(match, "GroupNormalization", x, *weights, **settings)]


def _is_whole_shape(match: Match) -> bool:
    return any(node.attributes in ({}, {"start": 0}) for node in match.all_of("Shape"))


def _row_size(match: Match) -> int | None:
    """The elements of each item of the batch, if no input's size changes that."""
    _, *sizes = match.draft.shapes.get(match.values["x"]) or (None,)
    return math.prod(filter(None, sizes)) if sizes and all(sizes) else None


def _flattening(match: Match) -> list[Node] | None:
    """A reshape to rows, where it gives what `Flatten` does or else fails."""
    shape, last = match.constant("shape"), match.constant("last")
    if match.nodes[0].attributes.get("allowzero") and shape is not None and not shape.all():
        return None
    if shape is not None and shape.shape == (2,):
        keeps_batch, size = bool(shape[0] == 0), int(shape[1])
    elif last is not None and last.shape == (1,) and len(match.all_of("Concat")[0].inputs) == 2:
        keeps_batch, size = _is_batch_size(match), int(last)
        if not keeps_batch and match.draft.shapes.get(match.nodes[0].inputs[1]) != (2,):
            return None
    else:
        return None
    is_flat = size == _row_size(match) or (keeps_batch and size == -1)
    return [_last(match, "Flatten", match.values["x"])] if is_flat else None


def _is_batch_size(match: Match) -> bool:
    if not (shapes := match.all_of("Shape")):
        return False
    if not (gathers := match.all_of("Gather")):
        return shapes[0].attributes in ({"end": 1}, {"start": 0, "end": 1})
    return _is_whole_shape(match) and match.setting(gathers[0], "", 1) in (0, [0])


def _flattening_for_product(match: Match) -> list[Node] | None:
    """Only a true flattening gives the rows that the matrix takes."""
    (product, reshape), matrix, shape = match.nodes, *map(match.constant, ("matrix", "shape"))
    if matrix is None or shape is None or matrix.ndim != 2 or shape.shape != (2,):
        return None
    width = matrix.shape[1 if product.attributes.get("transB") else 0]
    if width != _row_size(match) or product.attributes.get("transA"):
        return None
    rows = match.draft.new_name(reshape.outputs[0])
    flatten = Node("Flatten", (match.values["x"],), (rows,), {}, reshape.name)
    return [flatten, product._replace(inputs=(rows, *product.inputs[1:]))]


def _squeezed_pixel(match: Match) -> list[Node] | None:
    shape = match.draft.shapes.get(match.values["x"], ())
    axes = match.setting(match.nodes[0], "axes", 1)
    if not isinstance(axes, list) or {*shape[2:]} != {1}:
        return None
    is_flat = sorted(axis_of(axis, len(shape)) for axis in axes) == [*range(2, len(shape))]
    return [_last(match, "Flatten", match.values["x"])] if is_flat else None


_RELU6 = ("Clip", ("Add", "x", 3.0), 0.0, 6.0)
_HARD_SIGMOID = [_times(_RELU6, 1 / 6), ("Clip", ("Add", _times("x", 1 / 6), 0.5), 0.0, 1.0)]
_HARD_SWISH = [_product("x", _RELU6, 1 / 6), ("Mul", "x", ("HardSigmoid", "x", 1 / 6, 0.5))]
_ERF = ("Add", ("Erf", _times("x", math.sqrt(0.5))), 1.0)
_CUBE = [("Pow", "x", 3.0), ("Mul", "x", _square("x"))]
_CUBIC = ("Add", "x", ("Mul", _CUBE, 0.044715))
_TANH = ("Add", ("Tanh", ("Mul", _CUBIC, math.sqrt(2 / math.pi))), 1.0)
_SOFTPLUS = [("Softplus", "x"), ("Log", ("Add", ("Exp", "x"), 1.0))]

_MEAN = ("ReduceMean", "x")
_CENTRED = ("Sub", "x", _MEAN)
_DEVIATION = ("Sqrt", ("Add", ("ReduceMean", _square(_CENTRED)), "epsilon"))
_ROOT_MEAN_SQUARE = ("Sqrt", ("Add", ("ReduceMean", _square("x")), "epsilon"))


def _over(x: Pattern, divisor: Pattern) -> Pattern:
    return [("Div", x, divisor), ("Mul", x, [("Reciprocal", divisor), ("Div", 1.0, divisor)])]


_SCALED = ("Mul", _over(_CENTRED, _DEVIATION), "scale")
_GAIN = _over("scale", _DEVIATION)  # TensorFlow scales the input and the mean apart
_LAYER_NORM = [
    ("Add", _SCALED, "bias"),
    ("Add", ("Mul", "x", _GAIN), ("Sub", "bias", ("Mul", _MEAN, _GAIN))),
]
_BY_GROUP = ("InstanceNormalization", ("Reshape", "x", "grouped"), "1", "0")
_GROUP_NORM = ("Add", ("Mul", ("Reshape", _BY_GROUP, [("Shape", "x"), "shape"]), "scale"), "bias")
_SIZE = ("Gather", ("Shape", "x"))
_BATCH = [("Unsqueeze", _SIZE), _SIZE, ("Shape", "x"), "anything"]

_RULES: list[tuple[Pattern, Rewrite]] = [
    (("Mul", "x", ("Sigmoid", "x")), _as("Swish")),
    (_HARD_SIGMOID, _as("HardSigmoid", alpha=1 / 6, beta=0.5)),
    (_HARD_SWISH, _as("HardSwish")),
    (_product("x", _ERF, 0.5), _as("Gelu")),
    (_product("x", _TANH, 0.5), _as("Gelu", approximate="tanh")),
    (("Mul", "x", ("Tanh", _SOFTPLUS)), _as("Mish")),
    (_LAYER_NORM, functools.partial(_norm, "LayerNormalization")),
    (_SCALED, functools.partial(_norm, "LayerNormalization")),
    (("Mul", _over("x", _ROOT_MEAN_SQUARE), "scale"), functools.partial(_norm, "RMSNormalization")),
    (_GROUP_NORM, _group_norm),
    # Unlike these, `Flatten` lets a capture hold for all sizes.
    (("Reshape", "x", [("Concat", _BATCH, "last"), "shape"]), _flattening),
    (
        [(product, ("Reshape", "x", "shape"), "matrix") for product in ("Gemm", "MatMul")],
        _flattening_for_product,
    ),
    (("Squeeze", "x"), _squeezed_pixel),
]
