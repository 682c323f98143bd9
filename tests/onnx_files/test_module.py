"""A loaded model is an ordinary module, which the three wrappers capture whole."""

import copy
import pickle
import pickletools
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import skimconv as sc
from onnx_files.building import (
    WRAPPERS,
    assert_as_runtime,
    operators,
    runtime_results,
    traced,
    written,
)
from skimconv.compiler.capture.lowering import lower
from skimconv.compiler.store import Store
from skimconv.core.operations import Operator
from support.data import data_file
from support.process import run_python

RESIDUAL = """
    ["/stem/stem.0/Conv"] a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, first)
    b = BatchNormalization (a, "norm.weight", shift, shift, variance)
    c = Clip (b, zero, six)
    d = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]> (c)
    e = Conv <pads = [1, 1, 1, 1]> (d, "block.0.conv.weight", shift)
    f = Add (d, e)
    g = Resize <nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"> (f, , twice)
    h = Concat <axis = 1> (g, c)
    image = ConvTranspose <strides = [2, 2]> (h, "up.w_0")
    i = GlobalAveragePool (f)
    j = Flatten (i)
    ["head"] k = MatMul (j, matrix)
    scores = Add (offsets, k)
"""
# As PyTorch's first exporter writes `x.view(n, 2, c // 2, h, w)`, a grid and a guarded squeeze.
SHAPES = """
    shape = Shape (x)
    channels = Gather (shape, one)
    half = Div (channels, two)
    listed = Unsqueeze (half, first)
    batch = Slice (shape, first, second)
    sizes = Slice (shape, third, far)
    split = Concat <axis = 0> (batch, third, listed, sizes)
    apart = Reshape (x, split)
    turned = Transpose <perm = [0, 2, 1, 3, 4]> (apart)
    shuffled = Reshape (turned, shape)
    width = Gather (shape, last)
    limit = Cast <to = 1> (width)
    columns = Range (start, limit, step)
    ramp = Div (columns, limit)
    ramped = Add (shuffled, ramp)
    floats = Cast <to = 1> (sizes)
    scaled = Mul (floats, factor)
    floored = Floor (scaled)
    whole = Cast <to = 7> (floored)
    kept = Slice (shape, first, third)
    target = Concat <axis = 0> (kept, whole)
    resized = Resize <mode = "linear"> (ramped, , , target)
    convolved = Conv (resized, w)
    is_single = Equal (batch, second)
    y = If (is_single) <
        then_branch = single () => (out) { out = Squeeze (convolved, first) },
        else_branch = several () => (out) { out = Conv (convolved, w) }
    >
"""
# As tf2onnx leaves a network that takes NHWC.
CHANNELS_LAST = """
    a = Pad (x, border)
    b = Transpose <perm = [0, 3, 1, 2]> (a)
    c = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (b, w)
    d = Conv <pads = [0, 0, 1, 1], strides = [2, 2], group = 8> (c, depthwise)
    e = MaxPool <auto_pad = "SAME_UPPER", kernel_shape = [3, 3], strides = [2, 2]> (d)
    f = AveragePool <auto_pad = "SAME_UPPER", kernel_shape = [2, 2]> (e)
    g = Pad (f, more_channels)
    h = Transpose <perm = [0, 2, 3, 1]> (g)
    i = PRelu (h, slopes)
    j = Resize <mode = "linear"> (i, , twice)
    k = Unsqueeze (j, third)
    l = Tile (k, repeats)
    m = Reshape (l, taller)
    n = MatMul (m, matrix)
    y = Softmax (n)
"""
# As paddle2onnx writes a layer: its weights in nodes, and its bias apart.
PADDLE = """
    "conv2d_0.w_0" = Constant <value = float[2, 3, 1, 1] {1, 2, 3, -4, 5, -6}> ()
    "conv2d_0.b_0" = Constant <value = float[2] {0.5, -1}> ()
    column = Constant <value = int64[4] {1, 2, 1, 1}> ()
    a = Conv (x, "conv2d_0.w_0")
    bias = Reshape ("conv2d_0.b_0", column)
    b = Add (a, bias)
    c = Identity (b)
    gate = HardSigmoid <alpha = 0.2> (c)
    y = Mul (c, gate)
"""


def residual(folder, zeros=0.0):
    weight = torch.randn(32, 32, 3, 3) / 9 * (torch.rand(32, 32, 3, 3) >= zeros)
    constants = {"first": (32, 3, 3, 3), "norm.weight": (32,), "shift": (32,), "zero": 0.0}
    constants |= {"variance": np.full(32, 2, np.float32), "six": 6.0, "twice": [1.0, 1, 2, 2]}
    constants |= {"block.0.conv.weight": weight.numpy(), "up.w_0": (64, 2, 2, 2)}
    constants |= {"matrix": (32, 5), "offsets": (5,)}
    return written(folder, RESIDUAL, 13, "float[1, 3, 16, w] x", "scores, image", **constants)


def with_shapes(folder):
    constants = {"one": 1, "two": 2, "last": -1, "first": [0], "second": [1], "third": [2]}
    constants |= {"far": [2**63 - 1], "start": 0.0, "step": 1.0, "factor": 1.5, "w": (4, 4, 1, 1)}
    return written(folder, SHAPES, **constants)


@pytest.fixture(params=[(residual, 3), (with_shapes, 4)], ids=["residual", "shapes"])
def example(request, tmp_path):
    write, channels = request.param
    return sc.load_onnx(write(tmp_path)), torch.randn(2, channels, 16, 12)


def test_what_it_says_of_itself(tmp_path):
    model = sc.load_onnx(str(residual(tmp_path)))
    assert (model.input_names, model.output_names) == (("x",), ("scores", "image"))
    assert (model.input_shapes, model.input_dtypes) == (((1, 3, 16, None),), (torch.float32,))
    assert not any(each.training for each in model.modules())
    layers = {name: type(each) for name, each in model.named_modules() if hasattr(each, "weight")}
    assert layers == {
        "stem.0": nn.Conv2d,
        "norm": nn.BatchNorm2d,
        "block.0.conv": nn.Conv2d,
        "up": nn.ConvTranspose2d,
        "head": nn.Linear,
    }
    assert model.head.bias is not None


def test_a_plain_network_is_captured_once_for_all_sizes(tmp_path):
    model = assert_as_runtime(residual(tmp_path), x := torch.randn(1, 3, 16, 20), wrappers=WRAPPERS)
    assert traced(model, x).is_general
    other = torch.randn(3, 3, 24, 8)  # not what the file declares
    with torch.no_grad():
        torch.testing.assert_close(sc.optimize(model, strict=True)(other), model(other))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_shape_arithmetic_follows_the_sizes(wrapper, tmp_path):
    path = with_shapes(tmp_path)
    wrapped = wrapper(sc.load_onnx(path), strict=True)
    for shape in (1, 4, 6, 7), (2, 4, 9, 5), (1, 4, 3, 3):
        x = torch.randn(shape)
        torch.testing.assert_close(wrapped(x), runtime_results(path, x))


def assert_no_operator_is_left(model, x):
    operations = [node.operation for node in lower(traced(model, x), Store()).nodes]
    assert [each for each in operations if isinstance(each, Operator)] == []


def test_as_tensorflow_writes_it(tmp_path):
    constants = {"border": [0, 1, 2, 0, 0, 2, 1, 0], "more_channels": [0, 0, 0, 0, 0, 2, 0, 0]}
    constants |= {"w": (8, 3, 3, 3), "depthwise": (8, 1, 3, 3), "slopes": (1, 1, 10)}
    constants |= {"third": [2], "repeats": [1, 1, 2, 1, 1], "taller": [0, -1, 8, 10]}
    path = written(tmp_path, CHANNELS_LAST, twice=[1.0, 2, 2, 1], matrix=(10, 4), **constants)
    assert_as_runtime(path, torch.randn(2, 22, 27, 3))
    model = assert_as_runtime(path, x := torch.randn(1, 29, 26, 3), wrappers=WRAPPERS)
    assert_no_operator_is_left(model, x)


def test_as_paddle_writes_it(tmp_path):
    path = written(tmp_path, PADDLE, 11, "float[-1, 3, -1, -1] x")
    model = assert_as_runtime(path, x := torch.randn(2, 3, 5, 6), wrappers=WRAPPERS)
    assert model.input_shapes == ((None, 3, None, None),)
    assert isinstance(model.conv2d_0, nn.Conv2d)
    assert operators(model) == ["Conv2d", "Add", "HardSigmoid", "Mul"]
    assert traced(model, x).is_general


@pytest.mark.parametrize(
    ("name", "shape"),
    [("fastestdet.onnx", (1, 3, 352, 352)), ("ultraface_640.onnx", (1, 3, 480, 640))],
)
def test_real_detector(name, shape):
    path, x = data_file(f"models/{name}"), torch.rand(shape)
    model = assert_as_runtime(path, x, wrappers=[sc.optimize], tolerance=1e-4)
    assert model.input_shapes == (shape,)
    assert_no_operator_is_left(model, x)


def test_zeros_in_the_file_are_skipped(tmp_path):
    path, x = residual(tmp_path, zeros=0.97), torch.randn(1, 3, 16, 256)
    model = assert_as_runtime(path, x, wrappers=[sc.optimize])
    with sc.backend("llvm"):
        layers = {each.name: each for each in sc.profile(model, x, repeats=1).layers}
    pruned = layers["block.0.conv"]
    assert pruned.skipped_multiply_adds > 0.9 * pruned.multiply_adds


def test_its_layers_can_be_pruned_and_converted(tmp_path):
    model, x = sc.load_onnx(residual(tmp_path)), torch.randn(1, 3, 16, 16)
    before = model(x)
    prune.l1_unstructured(model.get_submodule("block.0.conv"), "weight", 0.95)
    assert not torch.allclose(model(x)[0], before[0])
    converted = sc.convert(model)
    assert type(converted.get_submodule("block.0.conv")) is not nn.Conv2d
    torch.testing.assert_close(converted(x), model(x))


def test_a_layer_that_is_used_twice_is_one(tmp_path):
    body = "a = Conv (x, w)\n b = Conv (a, w)\n y = Conv <strides = [2, 2]> (b, w)"
    model = assert_as_runtime(written(tmp_path, body, w=(2, 2, 1, 1)), torch.randn(1, 2, 4, 4))
    one, other = (each for each in model.modules() if isinstance(each, nn.Conv2d))
    assert one.weight.data_ptr() != other.weight.data_ptr()


@pytest.mark.parametrize("name", ["forward", "constants", "training.0", "a..b", "_graph", "-"])
def test_any_name_will_do(name, tmp_path):
    body = f'a = Conv (x, "{name}.weight")\n b = Conv (a, "{name}.in.weight")'
    body += f'\n y = Add (b, "{name}")'
    constants = {f"{name}.weight": (2, 2, 1, 1), f"{name}.in.weight": (2, 2, 1, 1), name: (4,)}
    assert_as_runtime(written(tmp_path, body, **constants), torch.randn(1, 2, 4, 4))


def test_copies(example):
    model, x = example
    other = copy.deepcopy(model)
    for each in other.state_dict().values():
        each.zero_()
    other.load_state_dict(model.state_dict())
    for each in other, pickle.loads(pickle.dumps(model)):
        torch.testing.assert_close(each(x), model(x), rtol=0, atol=0)


def test_pickles_name_little_and_need_no_onnx(tmp_path):
    data = pickle.dumps(sc.load_onnx(with_shapes(tmp_path)), protocol=2)
    named = {name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    ours = {name.removeprefix("skimconv.compiler.onnx.") for name in named if "skimconv" in name}
    assert ours == {"model OnnxModel", "graph Graph", "graph Node"}
    (tmp_path / "model.pkl").write_bytes(data)
    run_python(f"""
        import pathlib, pickle, sys, pytest, torch, skimconv as sc
        assert not {{"onnx", "skimconv.compiler.onnx.model"}} & sys.modules.keys()
        sys.modules["onnx"] = None
        model = pickle.loads(pathlib.Path({str(tmp_path / "model.pkl")!r}).read_bytes())
        assert model(torch.ones(2, 4, 4, 4)).shape == (2, 4, 6, 6)
        with pytest.raises(ImportError, match=r"skimconv\\[onnx\\]"):
            sc.load_onnx("model.onnx")
    """)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(example, dtype):
    model, x = example
    expected, tolerance = model(x), 1e-5 if dtype == torch.float64 else 0.3
    with torch.autocast("cpu", torch.bfloat16):
        model(x.bfloat16())
    results = model.to(dtype)(x.to(dtype))
    assert model.input_dtypes == (dtype,)
    assert results[0].dtype == dtype
    torch.testing.assert_close(results, expected, check_dtype=False, rtol=tolerance, atol=tolerance)


def test_another_device(example):
    model, x = example
    expected = model(x)[-1].shape
    result = model.to("meta")(x.to("meta"))[-1]
    assert (result.is_meta, result.shape) == (True, expected)


def test_export(example):
    model, x = example
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_gradients(tmp_path):
    with torch.inference_mode():
        model = sc.load_onnx(with_shapes(tmp_path))
    x = torch.randn(2, 4, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(model.double(), x)
    model(x).sum().backward()
    assert all(each.grad is not None for each in model.parameters())


def test_a_result_is_let_go_after_its_last_use(tmp_path):
    model, first, is_alive = sc.load_onnx(residual(tmp_path)), [], []
    model.norm.register_forward_hook(lambda _, __, y: first.append(weakref.ref(y)))
    model.head.register_forward_hook(lambda *_: is_alive.append(first[0]() is not None))
    with torch.no_grad():
        model(torch.randn(1, 3, 16, 16))
    assert is_alive == [False]


def test_writing_to_a_result_changes_no_constant(tmp_path):
    body = "y = Identity (big)\n z = Identity (small)"
    path = written(tmp_path, body, inputs="", outputs="y, z", big=(9,), small=[3])
    model = sc.load_onnx(path)
    expected = copy.deepcopy(model())
    for each in model():
        each.zero_()
    torch.testing.assert_close(model(), expected)


def test_inputs_by_name_and_bad_inputs(tmp_path):
    inputs = 'float[n, 2] "input:0", float[] other'
    model = sc.load_onnx(written(tmp_path, 'y = Sub ("input:0", other)', inputs=inputs))
    a, b = torch.randn(3, 2), torch.randn(2)
    assert model.input_shapes == ((None, 2), None)
    for result in model(a, b), model(a, other=b), model(**{"other": b, "input:0": a}):
        assert torch.equal(result, a - b)
    for positional, named in [
        ((a,), {}),
        ((a, b, b), {}),
        ((a, b), {"other": b}),
        ((a,), {"c": b}),
    ]:
        with pytest.raises(TypeError, match=r"takes the inputs \['input:0', 'other'\], but got"):
            model(*positional, **named)
    with pytest.raises(TypeError, match='"input:0" is a ndarray'):
        model(a.numpy(), b)
    with pytest.raises(TypeError, match=r'"other" has the dtype torch.float64, but must have'):
        model(a, b.double())
    with pytest.raises(ValueError, match=r"shape \(2,\), but must have 2 axes"):
        model(b, b)
    with pytest.raises(RuntimeError, match='in the Sub node "y"'):
        model(a, torch.randn(5))


@pytest.mark.parametrize("wrapper", [lambda model, strict: model, *WRAPPERS])
@pytest.mark.parametrize("last", ["Reshape (c, rows)", "Resize (c, , , sizes)"])
def test_a_batch_size_that_is_written_into_the_graph_is_checked(last, wrapper, tmp_path):
    constants = {"w": (4, 3, 1, 1), "rows": [1, 4, -1], "sizes": [1, 4, 8, 8]}
    body, x = f"c = Conv (x, w)\n y = {last}", torch.randn(2, 3, 4, 4)
    path = written(tmp_path, body, inputs="float[1, 3, 4, 4] x", **constants)
    model = wrapper(sc.load_onnx(path), strict=True)
    torch.testing.assert_close(model(x[:1]), runtime_results(path, x[:1]))
    with pytest.raises(ValueError, match=r"\(2, 3, 4, 4\), but .* for a first axis of 1"):
        model(x)


def test_a_batch_size_that_is_only_declared_is_not_checked(tmp_path):
    body, inputs = "c = Conv (x, w)\n y = Reshape (c, rows)", "float[1, 3, 4, 4] x"
    model = sc.load_onnx(written(tmp_path, body, inputs=inputs, w=(4, 3, 1, 1), rows=[0, 4, -1]))
    assert model(torch.randn(2, 3, 4, 4)).shape == (2, 4, 16)


def test_boxes_are_chosen_outside_a_capture(tmp_path):
    body = """
        convolved = Conv (x, w)
        flat = Reshape (convolved, rows)
        corners, scores = Split <axis = 1> (flat, parts)
        boxes = Transpose <perm = [0, 2, 1]> (corners)
        y = NonMaxSuppression (boxes, scores, most, overlap)
    """
    constants = {"w": (6, 3, 1, 1), "rows": [0, 6, -1], "parts": [4, 2], "most": [9]}
    path, x = written(tmp_path, body, overlap=[0.1], **constants), torch.randn(2, 3, 6, 6)
    model = assert_as_runtime(path, x)
    with pytest.raises(RuntimeError, match="depends on the data"):
        sc.optimize(model, strict=True)(x)
    for wrap in sc.optimize, sc.Masked, sc.Stream:
        with pytest.warns(RuntimeWarning, match="depends on the data.*Captured: network. Left"):
            assert torch.equal(wrap(model)(x), model(x))
    assert [y.shape for y in sc.optimize(model.network, strict=True)(x)] == [(2, 36, 4), (2, 2, 36)]
