"""Writes small models from ONNX's text syntax, and compares them with ONNX Runtime."""

import os

import numpy as np
import onnx
import torch
from torch.torch_version import TorchVersion

import skimconv as sc
from skimconv.compiler.capture.tracing import Manner, trace
from skimconv.compiler.structure import split

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when it is imported
import onnxruntime

# Python 3.10 gets no later one.
HAS_OLD_RUNTIME = TorchVersion(onnxruntime.__version__) < "1.24"

WRAPPERS = sc.optimize, sc.Masked, sc.Stream


def proto(body, opset=13, inputs="float[n, c, h, w] x", outputs="y", after="", **constants):
    """A tuple among `constants` is the shape of random weights. `after` holds functions."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}, "local" : 1]>'
        f"net ({inputs}) => ({outputs}) {{\n{body}\n}}\n{after}"
    )
    model.graph.initializer.extend(tensor(name, value) for name, value in constants.items())
    return model


def tensor(name, value):
    if isinstance(value, tuple):
        value = (torch.randn(value) / np.prod(value[1:]) ** 0.5).numpy()
    elif not isinstance(value, np.ndarray | np.generic):
        value = torch.tensor(value).numpy()  # float32 and int64
    return onnx.numpy_helper.from_array(np.asarray(value), name)


def saved(folder, model, name="model.onnx", **options):
    onnx.save(model, str(folder / name), **options)
    return folder / name


def written(folder, *arguments, **named):
    return saved(folder, proto(*arguments, **named))


def runtime_results(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    results = [torch.from_numpy(each) for each in session.run(None, feed)]
    return results[0] if len(results) == 1 else tuple(results)


def assert_as_runtime(path, *inputs, wrappers=(), tolerance=2e-5):
    """Returns the loaded model."""
    model, expected = sc.load_onnx(path), runtime_results(path, *inputs)
    with torch.no_grad():
        for each in model, *(wrapper(model, strict=True) for wrapper in wrappers):
            torch.testing.assert_close(each(*inputs), expected, rtol=tolerance, atol=tolerance)
    return model


def operators(model):
    """Those of its graph, with the class of each layer."""
    return [
        type(model.get_submodule(node.attributes["path"])).__name__
        if "path" in node.attributes
        else node.operator
        for node in model._graph.nodes
    ]


def traced(model, *inputs):
    with torch.no_grad():
        return trace(model, *split((inputs, {})), Manner())


def torch_calls(model, *inputs):
    """The names of the PyTorch operators that a call takes."""
    nodes = traced(model, *inputs).graph.nodes
    return [str(node.target).split(".")[1] for node in nodes if str(node.target)[:5] == "aten."]
