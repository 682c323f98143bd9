"""The steps from a file to a module."""

import re

import torch
from torch import Tensor

from skimconv.compiler.onnx import checking, files, reading
from skimconv.compiler.onnx.contributed import with_standard_operators
from skimconv.compiler.onnx.draft import Draft
from skimconv.compiler.onnx.folding import folded
from skimconv.compiler.onnx.graph import LAYER, Graph, with_lifetimes, without_unread
from skimconv.compiler.onnx.integer_forms import in_qdq_form
from skimconv.compiler.onnx.layers import with_layers
from skimconv.compiler.onnx.model import OnnxModel
from skimconv.compiler.onnx.operators import OPERATORS
from skimconv.compiler.onnx.operators.table import Form
from skimconv.compiler.onnx.ranks import add_ranks
from skimconv.compiler.onnx.recognition import recognised
from skimconv.compiler.onnx.splitting import split
from skimconv.compiler.onnx.values import DTYPES

_MOST_INDICES, _MOST_SETTINGS = 1024, 16  # elements of a constant on the host: integers, floats
_TARGETS = {"Reshape": 1, "Resize": 3}  # which of their inputs has the sizes of the result
_QDQ = "QuantizeLinear", "DequantizeLinear"


def load(path: str) -> OnnxModel:
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
            return _load(path)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error


def _load(path: str) -> OnnxModel:
    proto, weights = files.read(path)
    opset = checking.check(proto)
    declared = reading.interface(proto.graph)
    graph, draft = reading.translated(proto, weights, opset)
    del proto, weights
    model = OnnxModel(*declared, opset)
    graph = folded(without_unread(with_standard_operators(graph, draft)), draft)
    graph = without_unread(folded(in_qdq_form(without_unread(graph), draft), draft))
    add_ranks(graph, draft)
    network, graph = split(without_unread(recognised(graph, draft)), draft)
    if network is not None:
        model.network = OnnxModel(*declared[:3], network.outputs, opset)
        _fill(model.network, network, draft)
    _fill(model, graph, draft)
    return model.eval()


def _fill(model: OnnxModel, graph: Graph, draft: Draft) -> None:
    """Constants that say how to compute stay on the host, and the others become buffers."""
    graph = without_unread(with_layers(graph, draft, model))
    constants = {name: draft.constants[name] for name in graph.reads() if name in draft.constants}
    settings, on_host, buffer_names = _settings(graph, constants), {}, {}
    # As buffers these are the same tensors in the captures of all sizes, which can then share.
    steps = {name for x in graph.all_nodes() if x.operator in _QDQ for name in x.inputs[1:]}
    for name, x in constants.items():
        if _suits_host(x, name in settings) and (name in settings or name not in steps):
            on_host[name] = x.numpy().copy()
            continue
        own = re.sub(r"\W+", "_", name).strip("_") or "constant"
        while hasattr(model.constants, own):
            own += "_"
        buffer_names[name] = own
        model.constants.register_buffer(own, x.clone(memory_format=torch.contiguous_format))
    codes = (node.attributes.get(key) for node in graph.all_nodes() for key in ("to", "dtype"))
    dtypes = {DTYPES[code] for code in codes if code} | {x.dtype for x in constants.values()}
    floats = [each for each in {*dtypes, *draft.input_dtypes} if each.is_floating_point]
    floats = sorted(floats or [torch.float32], key=str)
    model.fill(with_lifetimes(graph), on_host, buffer_names, floats, _holds_batch(graph, constants))


def _holds_batch(graph: Graph, constants: dict[str, Tensor]) -> bool:
    """Whether a node fixes the first axis. In a batch of another size, it would mix the items."""
    for node in graph.all_nodes():
        at = _TARGETS.get(node.operator)
        if at and len(node.inputs) > at and 0 in node.attributes.get("axes", [0]):
            sizes = constants.get(node.inputs[at])
            if sizes is not None and sizes.numel() > 1 and sizes.flatten()[0] > 0:
                return True
    return False


def _suits_host(x: Tensor, is_setting: bool) -> bool:
    if x.dtype in (torch.int32, torch.int64):
        return x.numel() <= _MOST_INDICES
    return x.dtype != torch.bfloat16 and x.numel() <= (_MOST_SETTINGS if is_setting else 1)


def _settings(graph: Graph, constants: dict[str, Tensor]) -> set[str]:
    """The values that Python reads, and those that they or other shapes are computed from."""
    nodes = [node for node in graph.all_nodes() if node.operator != LAYER]
    small = {name for name, x in constants.items() if _suits_host(x, is_setting=True)}
    shapes, found = set[str](), set[str]()
    for node in nodes:
        inputs = {*filter(None, node.inputs)}
        if node.operator in ("Shape", "Size") or all(x in shapes or x in small for x in inputs):
            shapes.update(node.outputs)
            found |= inputs
        elif known := OPERATORS.get(node.operator):
            found |= {x for at, x in enumerate(node.inputs) if known.form(at) is Form.NUMBERS}
    return found
