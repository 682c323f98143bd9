"""Parts a detector's network from the steps whose sizes follow the data, which no capture holds."""

from collections.abc import Set

from skimconv.compiler.onnx.draft import Draft
from skimconv.compiler.onnx.graph import COPY, NETWORK, Graph, Node
from skimconv.compiler.onnx.operators import OPERATORS
from skimconv.compiler.onnx.operators.table import Form

_READ_DATA = {"NonMaxSuppression", "NonZero", "Compress", "RoiAlign"}
_CONDITIONS = {"If": 1, "Loop": 2}  # how many of their inputs steer them


def split(graph: Graph, draft: Draft) -> tuple[Graph | None, Graph]:
    """The network, if it has to be parted; and the graph that calls it and does the rest."""
    data, late, first, last = {*graph.inputs}, set[str](), list[Node](), list[Node]()
    for node in graph.nodes:
        if _reads_data(node, data) or not late.isdisjoint(node.reads()):
            late.update(filter(None, node.outputs))
            last.append(node)
        else:
            first.append(node)
    if not last or not any(node.operator == "Conv" for node in first):
        return None, graph
    made = {name for node in first for name in node.outputs}
    passed = [*dict.fromkeys(x for x in graph._replace(nodes=last).reads() if x in made)]
    # Copies, since a part is captured only if its results share no memory.
    copies = [Node(COPY, (name,), (draft.new_name(name),), {}) for name in passed]
    network = Graph(graph.inputs, first + copies, tuple(node.outputs[0] for node in copies))
    return network, graph._replace(nodes=[Node(NETWORK, graph.inputs, (*passed,), {}), *last])


def _reads_data(node: Node, data: set[str]) -> bool:
    """It adds its results to `data`, if they follow from more of the inputs than their shapes."""
    found = node.operator in _READ_DATA or _has_numbers_among(node, data)
    is_fed = not data.isdisjoint(node.reads())
    for graph in node.subgraphs().values():
        data.update(graph.inputs[2:] if is_fed else ())  # what a loop carries
        found |= any([_reads_data(each, data) for each in graph.nodes])  # noqa: C419
    if is_fed and node.operator not in ("Shape", "Size"):
        data.update(filter(None, node.outputs))
    return found and is_fed


def _has_numbers_among(node: Node, data: Set[str]) -> bool:
    if (known := OPERATORS.get(node.operator)) is None:
        return not data.isdisjoint(node.inputs[: _CONDITIONS.get(node.operator, 0)])
    return any(x in data and known.form(at) is Form.NUMBERS for at, x in enumerate(node.inputs))
