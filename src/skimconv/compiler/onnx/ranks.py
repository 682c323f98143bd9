"""Fills in the ranks that ONNX's inference loses, as it does at a reshape before opset 14."""

from skimconv.compiler.onnx.draft import Draft
from skimconv.compiler.onnx.graph import Graph, Node

_AS_FIRST_INPUT = """
    AveragePool BatchNormalization Cast Clip Concat DepthToSpace DequantizeLinear Elu Erf Exp Gelu
    GroupNormalization HardSigmoid HardSwish InstanceNormalization LRN LayerNormalization LeakyRelu
    MaxPool Mish Neg PRelu Pad QuantizeLinear Reciprocal Relu Resize Sigmoid Slice Softmax Softplus
    Split Sqrt Tanh Upsample
""".split()  # noqa: SIM905
_BROADCASTING = "Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Where"


def add_ranks(graph: Graph, draft: Draft) -> None:
    draft.shapes.update((name, tuple(x.shape)) for name, x in draft.constants.items())
    for node in graph.all_nodes():
        if node.outputs[0] not in draft.shapes and (rank := _rank(node, draft)) is not None:
            outputs = node.outputs if node.operator == "Split" else node.outputs[:1]
            draft.shapes.update(dict.fromkeys(outputs, (None,) * rank))
        if node.operator == "Shape" and not node.attributes and node.inputs[0] in draft.shapes:
            draft.shapes[node.outputs[0]] = (draft.rank(node.inputs[0]),)


def _rank(node: Node, draft: Draft) -> int | None:
    name, ranks = node.operator, [*map(draft.rank, node.inputs)]
    if name in _AS_FIRST_INPUT or (name.startswith("Global") and name.endswith("Pool")):
        return ranks[0]
    if name.startswith("Reduce"):
        return ranks[0] if node.attributes.get("keepdims", 1) else None
    if name in ("Conv", "ConvTranspose"):
        return ranks[1]
    if name in ("Flatten", "Gemm"):
        return 2
    if name == "Transpose":
        return len(node.attributes.get("perm", ())) or ranks[0]
    if name == "Reshape":
        return draft.shapes[node.inputs[1]][0] if ranks[1:] == [1] else None
    known = [rank for rank in ranks if rank is not None]
    is_broadcast = name in _BROADCASTING or (name == "MatMul" and min(known, default=0) > 1)
    return max(known) if is_broadcast and known and len(known) == len(ranks) else None
