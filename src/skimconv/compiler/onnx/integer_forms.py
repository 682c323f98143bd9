"""Rewrites the standard's operators on integers as float ones, in the QDQ form.

That is the one form which the wrappers compute in int8. What does not fit it, such as a lone
`ConvInteger` or one with computed scales, stays as it is, and exact.
"""

import torch
from torch import Tensor

from skimconv.compiler.onnx.draft import Draft, inside_out
from skimconv.compiler.onnx.graph import Graph, Node, without_unread
from skimconv.compiler.onnx.matching import Match, rewritten
from skimconv.compiler.onnx.spelling import Spelling
from skimconv.compiler.onnx.values import CODES

# Each gives the same integers again, if it is computed on what they stand for.
_MOVING = """
    Concat DepthToSpace Expand Flatten Gather GlobalMaxPool MaxPool Pad Reshape Resize Slice
    SpaceToDepth Split Squeeze Tile Transpose Unsqueeze Upsample
""".split()  # noqa: SIM905
_SUMS = [("ConvInteger", "x", "weight"), ("MatMulInteger", "x", "weight")]
_RESCALED = "Mul", ("Cast", [("Add", _SUMS, "bias"), _SUMS]), "factor"
_BYTES = torch.uint8, torch.int8


def in_qdq_form(graph: Graph, draft: Draft) -> Graph:
    """The new nodes on constants are left to be folded."""
    return inside_out(graph, _Rewriting(draft).graph)


class _Rewriting:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._makers: dict[str, Node] = {}  # of the integers that have one known scale and zero

    def graph(self, graph: Graph) -> Graph:
        nodes: list[Node] = []
        for node in graph.nodes:
            for each in self._node(node) or [node]:
                if each.operator == "QuantizeLinear" and self._are_steps(each.inputs[1:]):
                    self._makers[each.outputs[0]] = each
                nodes.append(each)
        graph = graph._replace(nodes=nodes)
        return without_unread(rewritten(graph, self._draft, _RESCALED, self._rescaled))

    def _are_steps(self, names: tuple[str, ...]) -> bool:
        """Whether they are a usual scale and perhaps a zero point, for a whole tensor."""
        found = [self._draft.constants.get(name) for name in names]
        known = [x for x in found if x is not None and x.numel() == 1]
        if not known or len(known) < len(found) or known[0].dtype != torch.float32:
            return False
        return 1e-30 < known[0].item() < 1e30

    def _node(self, node: Node) -> list[Node] | None:
        if node.operator in ("QLinearConv", "QLinearMatMul"):
            return self._product(node)
        return self._moved(node) if node.operator in _MOVING else None

    def _product(self, node: Node) -> list[Node] | None:
        s, constants = Spelling(node, self._draft), self._draft.constants
        scale, is_conv = constants.get(s.input(4)), node.operator == "QLinearConv"
        if not (self._are_steps(node.inputs[1:3]) and self._are_steps(node.inputs[6:8])):
            return None
        if scale is None or scale.ndim > 1 or scale.dtype != torch.float32:
            return None
        if is_conv and not all(name in constants for name in node.inputs[3:]):
            return None
        operands = [s.dequantized(0), s.dequantized(3, axis=0 if is_conv else -1)]
        operands += [s.bias(8, s.input(1), s.input(4))] if s.optional(8) else []
        s.finish_quantized(s.add("Conv" if is_conv else "MatMul", *operands, **s.given), 6, like=0)
        return s.nodes

    def _moved(self, node: Node) -> list[Node] | None:
        s, draft = Spelling(node, self._draft), self._draft
        count = len(node.inputs) if node.operator == "Concat" else 1
        makers = [self._makers[name] for name in node.inputs[:count] if name in self._makers]
        if not makers or (len(node.outputs) > 1 and node.operator != "Split"):
            return None
        if s.given.get("coordinate_transformation_mode") == "tf_crop_and_resize":
            return None
        steps, inputs = makers[0].inputs[1:], [*node.inputs]
        inputs[:count] = [s.add("DequantizeLinear", name, *steps) for name in inputs[:count]]
        if node.operator == "Pad" and s.given.get("mode", "constant") == "constant":
            if len(inputs) < 2 or len(steps) < 2:
                return None
            zero = torch.zeros((), dtype=draft.constants[steps[1]].dtype)
            fill = s.optional(2) or draft.new_constant("fill", zero)
            inputs[2:3] = [s.add("DequantizeLinear", fill, *steps)]
        floats = tuple(map(draft.new_name, node.outputs))
        last = [
            makers[0]._replace(inputs=(y, *steps), outputs=(name,), name=node.name)
            for y, name in zip(floats, node.outputs, strict=True)
        ]
        return [*s.nodes, node._replace(inputs=(*inputs,), outputs=floats), *last]

    def _rescaled(self, match: Match) -> list[Node] | None:
        """The factor is the product of both scales, and the input's own is taken out of it."""
        draft, (last, cast, *_, product) = self._draft, match.nodes
        s = Spelling(product._replace(outputs=last.outputs), draft)
        is_conv = product.operator == "ConvInteger"
        weight, rank = match.constant("weight"), draft.rank(product.inputs[0])
        if weight is None or weight.dtype not in _BYTES or is_conv == (weight.ndim == 2):
            return None
        if weight.ndim < 2 or cast.attributes["to"] != CODES[torch.float32]:
            return None
        channels, after = (len(weight), weight.ndim - 2) if is_conv else (weight.shape[1], 0)
        most_axes = weight.ndim if is_conv else rank or 1
        factor = _by_channel(match.constant("factor"), channels, after, most_axes)
        bias = _by_channel(match.constant("bias"), channels, after, most_axes)
        zeros = [draft.constants.get(name) for name in product.inputs[2:] if name]
        if factor is None or (bias is None and "bias" in match.values):
            return None
        if any(each is None or each.shape not in ((), (1,), (channels,)) for each in zeros):
            return None
        if s.optional(2) and draft.constants[s.input(2)].numel() > 1:
            return None
        maker = self._makers.get(s.input(0))
        scale = maker.inputs[1] if maker else draft.new_constant("scale", torch.ones(()))
        weight_scale = factor / draft.constants[scale].reshape(())
        if s.optional(3) and draft.constants[s.input(3)].numel() > 1:
            weight_scale = weight_scale.expand(channels)
        steps = draft.new_constant("scale", weight_scale), s.optional(3)
        x = s.add("DequantizeLinear", s.input(0), scale, s.optional(2))
        operands = [x, s.add("DequantizeLinear", s.input(1), *steps, axis=0 if is_conv else 1)]
        if bias is not None:
            operands.append(draft.new_constant("bias", (bias * factor).expand(channels)))
        if is_conv:
            s.finish("Conv", *operands, **s.given)
        elif bias is None:
            s.finish("MatMul", *operands)
        else:
            s.finish("Add", s.add("MatMul", *operands[:2]), operands[2])
        return s.nodes


def _by_channel(x: Tensor | None, channels: int, after: int, most_axes: int) -> Tensor | None:
    """One number, or one for each channel; which so many axes come `after`."""
    if x is None or x.ndim > most_axes:
        return None
    if x.numel() == 1:
        return x.reshape(())
    is_along = x.ndim > after and x.numel() == x.shape[-1 - after] == channels
    return x.flatten() if is_along else None
