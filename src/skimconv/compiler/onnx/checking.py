"""Finds all that a model needs and that is not supported, and then any malformed node.

ONNX's checker sees single nodes only. It would refuse whole files for faults that runtimes
forgive: nodes out of order, outputs without shapes, a graph without a name.
"""

from collections.abc import Iterator

import onnx
import onnx.inliner
from onnx import ModelProto, NodeProto, TensorProto

from skimconv.compiler.onnx.contributed import CONTRIBUTED
from skimconv.compiler.onnx.files import graphs_of, subgraphs_of, tensors_of
from skimconv.compiler.onnx.operators import OPERATORS
from skimconv.compiler.onnx.operators.attention import ACTIVATIONS
from skimconv.compiler.onnx.running import CONTROL
from skimconv.compiler.onnx.values import DTYPES

OLDEST_OPSET, NEWEST_OPSET = 7, 29
SUPPORTED = {name for name in OPERATORS if "." not in name} | CONTROL | {"Constant"}
_STANDARD = "", "ai.onnx"
_DTYPE_ATTRIBUTES = {"to", "dtype", "output_dtype"}
_TEXTS = "value_string", "value_strings"
_POSITIVE = {"strides", "dilations", "kernel_shape", "group", "num_groups", "blocksize", "size"}
_ZERO = onnx.helper.make_tensor("zero", TensorProto.INT64, [1], [0])
# The checker refuses these versions, which files still use, so it is shown an equal one.
_DEPRECATED: dict[tuple[str, int | None], int] = {
    ("Upsample", 10): 9,
    ("Scatter", 11): 9,
    ("GroupNormalization", 18): 21,
}


def check(proto: ModelProto) -> int:
    """Returns the opset. Local functions are inlined on the way."""
    opset = _opset(proto)
    if proto.functions:
        _inline(proto)
    nodes = [node for graph in graphs_of(proto.graph) for node in graph.node]
    for node in nodes:
        node.domain = "" if node.domain in _STANDARD else node.domain
    missing = {name for node in nodes if (name := _missing(node, opset))}
    known = [node for node in nodes if not _missing(node, opset)]
    read = {name for node in nodes for name in node.input}
    read |= {each.name for graph in graphs_of(proto.graph) for each in graph.output}
    read.discard("")
    features = {each for node in known for each in _unsupported_features(node, read)}
    dtypes = {_dtype_name(code) for code in _dtypes(proto, known, read) if code not in DTYPES}
    kinds = {"operators": missing, "settings": features, "types": dtypes}
    if lacking := [f"{kind}: {', '.join(sorted(each))}" for kind, each in kinds.items() if each]:
        raise ValueError(f"it has unsupported {'; and unsupported '.join(lacking)}")
    for node in nodes:
        _check_node(node, opset)
    return opset


def _opset(proto: ModelProto) -> int:
    versions = [each.version for each in proto.opset_import if each.domain in _STANDARD]
    if not proto.opset_import:
        raise ValueError("it is cut short, or names no opset")
    opset, installed = max(versions, default=OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if not 1 <= opset <= installed:
        raise ValueError(
            f"it has opset {opset}, but version {onnx.__version__} of the onnx package knows "
            f"only those up to {installed}"
        )
    return int(opset)


def _inline(proto: ModelProto) -> None:
    # The inliner passes over a function whose opset is not the model's, as no runtime does.
    versions = {each.domain: each.version for each in proto.opset_import}
    for function in proto.functions:
        for each in function.opset_import:
            if each.domain and each.domain in versions:
                each.version = versions[each.domain]
    try:
        proto.CopyFrom(onnx.inliner.inline_local_functions(proto))
    except (onnx.checker.ValidationError, RuntimeError) as error:
        raise ValueError(f"its functions cannot be inlined: {error}") from error


def _since(operator: str, opset: int) -> int | None:
    try:
        return int(onnx.defs.get_schema(operator, opset).since_version)
    except onnx.defs.SchemaError:
        return None


def _name(node: NodeProto) -> str:
    return f"{node.domain!s}.{node.op_type!s}".lstrip(".")


def _missing(node: NodeProto, opset: int) -> str | None:
    if node.domain or node.op_type not in SUPPORTED:
        return None if _name(node) in CONTRIBUTED else _name(node) or "one without a name"
    since = _since(node.op_type, opset)
    is_outdated = opset < OLDEST_OPSET and since != _since(node.op_type, OLDEST_OPSET)
    if since is None or is_outdated or since > NEWEST_OPSET:
        return f"{node.op_type} of opset {opset}"
    return None


def _unsupported_features(node: NodeProto, read: set[str]) -> Iterator[str]:
    name = _name(node)
    if name in CONTRIBUTED:
        known = CONTRIBUTED[name].attributes
        yield from (f"{name} with {each.name}" for each in node.attribute if each.name not in known)
    if name == "Constant":
        yield from (f"{name} with {each.name}" for each in node.attribute if each.name in _TEXTS)
    if (operator := OPERATORS.get(name)) is None:
        return
    for each in node.attribute:
        if each.name not in operator.attributes:
            yield f"{name} with {each.name}"
        elif each.name == "activations":
            if [text.lower() for text in each.strings] not in (
                ACTIVATIONS[name] * n for n in (1, 2)
            ):
                yield f"{name} with activations other than the usual"
        elif (choices := operator.attributes[each.name]) is not None:
            value = (
                each.s.decode(errors="replace") if each.type == each.STRING else each.i or each.f
            )
            if value not in choices:
                yield f"{name} with {each.name}={value!r}"
    if not operator.is_variadic and any(node.input[len(operator.forms) :]):
        yield f"{name} with more than {len(operator.forms)} inputs"
    if operator.most_outputs and read.intersection(node.output[operator.most_outputs :]):
        yield f"{name} with output {operator.most_outputs + 1} or later"


def _dtypes(proto: ModelProto, nodes: list[NodeProto], read: set[str]) -> Iterator[int]:
    unread = {each.name for graph in graphs_of(proto.graph) for each in graph.initializer} - read
    unread.discard("")
    yield from (each.data_type for each in tensors_of(proto) if each.name not in unread)
    for each in *proto.graph.input, *proto.graph.output:
        if each.type.tensor_type.elem_type and each.name not in unread:
            yield each.type.tensor_type.elem_type
    for node in nodes:
        for attribute in node.attribute:
            if attribute.name in _DTYPE_ATTRIBUTES and (attribute.i or attribute.name == "to"):
                yield attribute.i


def _dtype_name(code: int) -> str:
    is_named = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if is_named else f"number {code}"


def _check_node(node: NodeProto, opset: int) -> None:
    if subgraphs_of(node) or node.op_type in CONTROL:
        _check_control(node)
        return
    bare = NodeProto()
    bare.CopyFrom(node)
    for each in bare.attribute:
        if each.name in _POSITIVE and min(each.ints or [each.i]) < 1:
            value = [*each.ints] or each.i
            raise ValueError(f"a {node.op_type} node is malformed: it has {each.name}={value}")
        if each.HasField("t"):  # whose data has been taken out
            each.t.CopyFrom(_ZERO)
        if each.HasField("sparse_tensor"):
            each.sparse_tensor.CopyFrom(onnx.helper.make_sparse_tensor(_ZERO, _ZERO, [1]))
    if node.domain:  # of which ONNX knows nothing
        return
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {
        "": _DEPRECATED.get((node.op_type, _since(node.op_type, opset)), opset)
    }
    try:
        onnx.checker.check_node(bare, context)
    except onnx.checker.ValidationError as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"a {node.op_type} node is malformed: {reason}") from error


def _check_control(node: NodeProto) -> None:
    graphs = {each.name: each.g for each in node.attribute if each.HasField("g")}
    if node.op_type == "If":
        fits = graphs.keys() == {"then_branch", "else_branch"} and [*map(bool, node.input)] == [
            True
        ]
        fits &= all((len(g.input), len(g.output)) == (0, len(node.output)) for g in graphs.values())
    else:
        fits = node.op_type == "Loop" and graphs.keys() == {"body"}
        sizes = max(len(node.input), 2), len(node.output) + 1
        fits &= all((len(g.input), len(g.output)) == sizes for g in graphs.values())
    if not fits:
        raise ValueError(f'the {node.op_type} node "{node.name}" does not fit its subgraphs')
