"""ONNX's own cases for every supported operator, and the nine networks that it ships."""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases
from torch.torch_version import TorchVersion

import skimconv as sc
from onnx_files.building import assert_as_runtime, runtime_results, saved, written
from skimconv.compiler.onnx.checking import SUPPORTED
from skimconv.compiler.onnx.files import graphs_of
from skimconv.compiler.onnx.values import DTYPES

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
NETWORKS = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet"
NETWORKS += " vgg19 zfnet512"

# Each of these must raise a ValueError. So must a case with a type that PyTorch cannot compute in.
REFUSED = {
    r"attention.*(past|softcap|qk_matmul|padded_kv|nonpad|(local|bidirectional)_window(?!_def))": (
        "caches, caps and windows belong to language models"
    ),
    r"batchnorm.*training_mode": "new running statistics are only for training",
    r"training_dropout(?!_zero)": "a loaded model is for inference",
    r"(gru|lstm)_batchwise|peepholes": "no exporter of vision networks writes them",
    r"col2im_5d": "PyTorch folds two axes only",
}
DIFFERENT = {
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts what a last window has beyond the padding, unlike ONNX Runtime and PyTorch"
    ),
}
if TorchVersion(onnx.__version__) < "1.24":
    DIFFERENT[r"maxunpool.*_with_output|resize_downsample_scales_(linear|cubic)_align_corners"] = (
        "later releases of onnx have other results for it"
    )
# ONNX's cases of these take a sequence as an input, or it has none.
ONLY_INSIDE = {"ConcatFromSequence", "SequenceAt", "SequenceEmpty", "SequenceInsert"}
ONLY_INSIDE |= {"SequenceLength"}


def operators_of(case):
    return {node.op_type for graph in graphs_of(case.model.graph) for node in graph.node}


@functools.cache
def all_cases():
    """But not those that spell one operator out in others, in the same numbers."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    return [case for case in cases if "_expanded" not in case.name]


def is_listed(case, reasons):
    return any(re.search(pattern, case.name) for pattern in reasons)


def is_refused(case):
    graph = case.model.graph
    codes = [each.type.tensor_type.elem_type for each in graph.input]  # 0 for a sequence
    codes += filter(None, (each.type.tensor_type.elem_type for each in graph.output))
    return is_listed(case, REFUSED) or not DTYPES.keys() >= {*codes}


def as_tensor(value):
    if isinstance(value, list):
        return [*map(as_tensor, value)]
    is_proto = isinstance(value, onnx.TensorProto)
    array = np.array(onnx.numpy_helper.to_array(value) if is_proto else value)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array)


def check(case, folder):
    model = sc.load_onnx(saved(folder, case.model))
    for inputs, outputs in case.data_sets:
        results = model(*map(as_tensor, inputs))
        results = results if isinstance(results, tuple) else (results,)
        for result, expected in zip(results, map(as_tensor, outputs), strict=True):
            # In 16 bits the reference rounds after other steps than PyTorch does.
            dtype = getattr(expected, "dtype", None)
            rtol = max(case.rtol, {torch.float16: 2e-3, torch.bfloat16: 2e-2}.get(dtype, 0))
            settings = {"rtol": rtol, "atol": max(case.atol, 1e-6), "equal_nan": True}
            torch.testing.assert_close(
                result, expected, msg=lambda text: f"{case.name}: {text}", **settings
            )


def test_every_operator_passes_its_cases(tmp_path):
    """In one test, since making the cases takes seconds in each process."""
    passed, failures = set(), []
    for case in all_cases():
        if not operators_of(case) <= SUPPORTED or is_listed(case, DIFFERENT):
            continue
        try:
            if is_refused(case):
                with pytest.raises(ValueError, match=r"unsupported|not declared|training|must"):
                    check(case, tmp_path)
            else:
                check(case, tmp_path)
                passed |= operators_of(case)
        except (Exception, pytest.fail.Exception) as error:  # noqa: BLE001  (all are listed below)
            failures.append(f"{case.name}: {error!r}")
    assert not failures, "\n".join(failures)
    defined = {schema.name for schema in onnx.defs.get_all_schemas()}
    assert (SUPPORTED & defined) - passed <= ONLY_INSIDE


def test_the_operators_of_sequences(tmp_path):
    body = """
        parts = SplitToSequence <axis = 1> (x)
        count = SequenceLength (parts)
        none = SequenceEmpty ()
        reversed = Loop (count, , none) <body = turn (int64 i, bool on, seq(float) before)
                                                  => (bool still, seq(float) after) {
            part = SequenceAt (parts, i)
            after = SequenceInsert (before, part, zero)
            still = Identity (on)
        }>
        y = ConcatFromSequence <axis = 1> (reversed)
    """
    x = torch.randn(2, 3, 4, 5)
    model = assert_as_runtime(written(tmp_path, body, zero=0), x, wrappers=[sc.optimize])
    assert torch.equal(model(x), x.flip(1))
    assert all(name in body for name in ONLY_INSIDE)


@pytest.mark.parametrize("name", NETWORKS.split())
def test_shipped_network(name):
    model = sc.load_onnx(LIGHT / f"light_{name}.onnx")
    (shape,) = model.input_shapes
    x = torch.arange(np.prod(shape)).reshape(shape) / np.prod(shape)  # as ONNX's runner makes it
    expected = as_tensor(onnx.load_tensor(LIGHT / f"light_{name}_output_0.pb"))
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected, rtol=2e-3, atol=1e-7)
    assert any(isinstance(layer, torch.nn.Conv2d) for layer in model.modules())


@pytest.mark.parametrize("name", ["inception_v1", "inception_v2", "shufflenet", "squeezenet"])
def test_shipped_network_with_random_weights(name, tmp_path):
    """Theirs are all equal, and so are all their results, whatever is computed."""
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    shapes = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    variances = {node.input[4] for node in model.graph.node if node.op_type.startswith("Batch")}
    for node in model.graph.node:
        if node.op_type == "ConstantOfShape":
            shape = shapes[node.input[0]].tolist()
            weight = torch.randn(shape) * (2 / np.prod(shape[1:])) ** 0.5
            is_positive = len(shape) == 1 or node.output[0] in variances
            weight = torch.rand(shape) / 2 + 0.5 if is_positive else weight
            value = onnx.numpy_helper.from_array(weight.numpy())
            node.CopyFrom(onnx.helper.make_node("Constant", [], node.output, value=value))
        elif node.op_type == "Softmax":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
    path, x = saved(tmp_path, model), torch.randn(1, 3, 224, 224)
    expected = runtime_results(path, x)
    assert expected.std() > 0
    with torch.no_grad():
        error = (sc.load_onnx(path)(x) - expected).abs().max()
    assert error <= 1e-4 * expected.abs().max()
