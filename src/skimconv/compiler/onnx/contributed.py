"""The quantized operators of ONNX Runtime's own domain, spelt out in those of the standard."""

from collections.abc import Callable
from typing import Any, NamedTuple

from skimconv.compiler.onnx.draft import Draft, inside_out
from skimconv.compiler.onnx.graph import Graph, Node
from skimconv.compiler.onnx.spelling import Spelling

DOMAIN = "com.microsoft"


class Contributed(NamedTuple):
    spell: Callable[[Spelling], None]
    inputs: range  # how many it may have
    attributes: dict[str, type] = {}  # noqa: RUF012


def with_standard_operators(graph: Graph, draft: Draft) -> Graph:
    def spelt(node: Node) -> list[Node]:
        if (known := CONTRIBUTED.get(node.operator)) is None:
            return [node]
        spelling = Spelling(node, draft)
        if len(node.inputs) not in known.inputs or [*map(bool, node.outputs)] != [True]:
            raise spelling.malformed("it has the wrong number of inputs or outputs")
        for name, value in node.attributes.items():
            entries = value if type(value) is list else []
            if type(value) is not known.attributes[name] or {*map(type, entries)} - {int}:
                raise spelling.malformed(f"it has {name}={value!r}")
        known.spell(spelling)
        return spelling.nodes

    return inside_out(graph, lambda g: g._replace(nodes=[x for n in g.nodes for x in spelt(n)]))


def _same(s: Spelling) -> None:
    s.finish(s.node.operator.rpartition(".")[2], s.input(0), s.input(1), s.optional(2), **s.given)


def _on_floats(operator: str, operands: int, **settings: type) -> Contributed:
    """It has integers, a scale and a zero point for each operand; then the result's two."""

    def spell(s: Spelling) -> None:
        given: dict[str, Any] = {name: s.given[name] for name in settings if name in s.given}
        if s.given.get("channels_last"):
            raise s.malformed("it has channels_last=1, as only ONNX Runtime's optimizer writes")
        if "kernel_shape" in settings and "kernel_shape" not in given:
            raise s.malformed("it has no kernel_shape")
        if operator == "Softmax" and (s.given.get("opset", 13) < 13) != (s.draft.opset < 13):
            raise s.malformed("it follows another opset than the model's")
        floats = [s.dequantized(3 * number) for number in range(operands)]
        s.finish_quantized(s.add(operator, *floats, **given), 3 * operands, like=0)

    others: dict[str, type] = {"channels_last": int} if "Pool" in operator else {}
    others |= {"opset": int} if operator == "Softmax" else {}
    return Contributed(spell, range(3 * operands + 1, 3 * operands + 3), settings | others)


def _concat(s: Spelling) -> None:
    if "axis" not in s.given:
        raise s.malformed("it has no axis")
    parts = [s.dequantized(at) for at in range(2, len(s.node.inputs), 3)]
    s.finish_quantized(s.add("Concat", *parts, **s.given), 0, like=2)


def _where(s: Spelling) -> None:
    s.finish_quantized(s.add("Where", s.input(0), s.dequantized(1), s.dequantized(4)), 7, like=1)


def _gemm(s: Spelling) -> None:
    operands = [s.dequantized(0), s.dequantized(3, axis=0 if s.given.get("transB") else 1)]
    if s.optional(6):
        operands.append(s.bias(6, s.input(1), s.input(4)))
    settings = s.given | {"beta": s.given.get("alpha", 1.0)}  # the bias is among the sums
    if s.optional(7):
        s.finish_quantized(s.add("Gemm", *operands, **settings), 7, like=0)
    else:
        s.finish("Gemm", *operands, **settings)


_WINDOWS: dict[str, type] = dict.fromkeys(("kernel_shape", "pads", "strides"), list)
_WINDOWS |= {"auto_pad": str, "ceil_mode": int, "count_include_pad": int}
_BY_NAME = {
    "DequantizeLinear": Contributed(_same, range(2, 4), {"axis": int}),
    "QGemm": Contributed(_gemm, range(6, 10), {"alpha": float, "transA": int, "transB": int}),
    "QLinearAdd": _on_floats("Add", 2),
    "QLinearAveragePool": _on_floats("AveragePool", 1, **_WINDOWS),
    "QLinearConcat": Contributed(_concat, range(5, 1 << 31, 3), {"axis": int}),
    "QLinearGlobalAveragePool": _on_floats("GlobalAveragePool", 1),
    "QLinearLeakyRelu": _on_floats("LeakyRelu", 1, alpha=float),
    "QLinearMul": _on_floats("Mul", 2),
    "QLinearSigmoid": _on_floats("Sigmoid", 1),
    "QLinearSoftmax": _on_floats("Softmax", 1, axis=int),
    "QLinearWhere": Contributed(_where, range(9, 10)),
    "QuantizeLinear": Contributed(_same, range(2, 4), {"axis": int}),
}
CONTRIBUTED = {f"{DOMAIN}.{name}": each for name, each in _BY_NAME.items()}
