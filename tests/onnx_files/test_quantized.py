"""Quantized files, in all the forms that tools write, against ONNX Runtime."""

import copy
import pickle

import numpy as np
import onnx
import pytest
import torch

import skimconv as sc
from onnx_files.building import WRAPPERS, operators, proto, runtime_results, saved, written
from quantizing.checks import assert_in_qdq_form, assert_near, traced

from onnxruntime import quantization  # isort: skip  (only after its telemetry is off)

X = torch.linspace(-2, 2, 2 * 4 * 12 * 12).sin().mul(99).sin().view(2, 4, 12, 12)
FORMATS, TYPES = quantization.QuantFormat, quantization.QuantType
NETWORK = """
    a = Conv <pads = [1, 1, 1, 1]> (x, "stem.weight", "stem.bias")
    b = Relu (a)
    c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
    d = Conv <group = 8, pads = [1, 1, 1, 1]> (c, "depthwise.weight")
    e = LeakyRelu <alpha = 0.1> (d)
    f = Add (c, e)
    g = Sigmoid (f)
    h = Mul (f, g)
    i = Resize <mode = "nearest"> (h, , twice)
    j = Concat <axis = 1> (i, b)
    k = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (j)
    z = Conv <pads = [0, 0, 1, 1], strides = [2, 2]> (k, "head.weight")
    l = GlobalAveragePool (z)
    m = Flatten (l)
    n = Gemm <transB = 1> (m, "hidden.weight", "hidden.bias")
    o = MatMul (n, "last.weight")
    y = Softmax (o)
"""
WEIGHTS = {"stem.weight": (8, 4, 3, 3), "stem.bias": (8,), "depthwise.weight": (8, 1, 3, 3)}
WEIGHTS |= {"head.weight": (12, 16, 3, 3), "hidden.weight": (10, 12), "hidden.bias": (10,)}
WEIGHTS |= {"last.weight": (10, 6), "twice": [1.0, 1.0, 2.0, 2.0]}
STEPS = {"s": 0.01, "z": np.uint8(120), "t": 0.02, "u": np.uint8(131)}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self._feeds = iter([{"x": X.numpy()}])

    def get_next(self):
        return next(self._feeds, None)


def by_runtime(folder, body=NETWORK, outputs="z, y", weights=WEIGHTS, **options):
    """Signed weights have 7 bits, since ONNX Runtime's sums saturate on some CPUs."""
    model = onnx.shape_inference.infer_shapes(proto(body, outputs=outputs, **weights))
    del model.opset_import[1:]
    options.setdefault("reduce_range", options.get("weight_type") != TYPES.QUInt8)
    quantization.quantize_static(saved(folder, model), folder / "int8.onnx", Samples(), **options)
    return folder / "int8.onnx"


def contributing(folder, body, **named):
    model = proto(body, **STEPS, **named)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return saved(folder, model)


def assert_near_runtime(path, layers, wrappers=(sc.optimize,)):
    """Returns the loaded model."""
    model, expected = sc.load_onnx(path), runtime_results(path, X)
    assert_in_qdq_form(traced(model, X), layers)
    for each in model, *(wrapper(model, strict=True) for wrapper in wrappers):
        results = (y if isinstance(y, tuple) else [y] for y in (each(X), expected))
        for pair in zip(*results, strict=True):
            assert_near(*pair)
    return model


@pytest.mark.parametrize(
    ("form", "values", "weights", "by_channel", "extra"),
    [
        (FORMATS.QDQ, TYPES.QInt8, TYPES.QInt8, True, {}),
        (FORMATS.QDQ, TYPES.QUInt8, TYPES.QUInt8, False, {"UseQDQContribOps": True}),
        (FORMATS.QDQ, TYPES.QUInt8, TYPES.QInt8, True, {"AddQDQPairToWeight": True}),
        (FORMATS.QOperator, TYPES.QUInt8, TYPES.QInt8, True, {}),
        (FORMATS.QOperator, TYPES.QUInt8, TYPES.QUInt8, False, {}),
        (FORMATS.QOperator, TYPES.QInt8, TYPES.QInt8, False, {}),
    ],
)
def test_what_onnx_runtime_writes(form, values, weights, by_channel, extra, tmp_path):
    options = {"activation_type": values, "weight_type": weights, "per_channel": by_channel}
    path = by_runtime(tmp_path, quant_format=form, extra_options=extra, **options)
    model = assert_near_runtime(path, 5, WRAPPERS if by_channel and not extra else [])
    found = traced(model, X)
    assert found.is_general
    assert {*found.constants.values()} <= {*model.parameters(), *model.buffers()}
    assert all(x.itemsize == 1 for x in model.state_dict().values() if x.ndim > 1)
    names = {name for name, layer in model.named_modules() if hasattr(layer, "weight_integers")}
    assert names == {"stem", "depthwise", "head", "hidden", "last"}


def test_the_module_is_an_ordinary_one(tmp_path):
    model = sc.load_onnx(by_runtime(tmp_path, per_channel=True))
    assert isinstance(model.stem, torch.nn.Conv2d)
    expected, blank = model(X)[0], copy.deepcopy(model)
    blank.stem.weight_integers.zero_()
    assert not blank.stem.weight.equal(model.stem.weight)
    blank.load_state_dict(model.state_dict())
    exported = torch.export.export(model, (X,)).module()
    (fast := sc.optimize(model))(X)
    sc.save(fast, tmp_path / "saved")
    for each in blank, pickle.loads(pickle.dumps(model)), exported, sc.load(tmp_path / "saved"):
        assert_near(each(X)[0], expected)
    assert_near(sc.convert(model).double()(X.double())[0].float(), expected)


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = ConvTranspose <strides = [2, 2]> (x, w, b)", (4, 6, 2, 2)),
        ("f = Flatten (x)\n y = Gemm <alpha = 0.5> (f, w, b)", (576, 6)),
        ("m = MatMul (x, w)\n y = Add (m, b)", (12, 6)),
    ],
)
def test_other_layers(body, shape, tmp_path):
    assert_near_runtime(
        by_runtime(tmp_path, body, "y", {"w": shape, "b": (6,)}, per_channel=True), 1
    )


def integers(*shape):
    return torch.randint(256, shape).byte().numpy()


def test_a_weight_that_is_transposed_after_it_is_dequantized(tmp_path):
    body = """
        q = QuantizeLinear (x, s, z)
        d = DequantizeLinear (q, s, z)
        v = DequantizeLinear <axis = 0> (w, scales, zeros)
        m = Transpose (v)
        y = MatMul (d, m)
    """
    weight = {"w": integers(3, 12), "scales": [0.1, 0.2, 0.4], "zeros": integers(3)}
    assert_near_runtime(written(tmp_path, body, **weight, **STEPS), 1)


@pytest.mark.parametrize("by_channel", [False, True])
def test_rescaled_sums_as_deepsparse_has_them(by_channel, tmp_path):
    body = """
        q = QuantizeLinear (x, s, z)
        p = MaxPool <kernel_shape = [2, 2]> (q)
        a = ConvInteger <pads = [1, 1, 1, 1]> (p, "conv.weight_quantized", z, middle)
        b = Add (a, bias)
        c = Cast <to = 1> (b)
        d = Mul (c, factor)
        e = Relu (d)
        f = QuantizeLinear (e, t, u)
        g = ConvInteger (f, plain, u, middle)
        h = Cast <to = 1> (g)
        i = Mul (small, h)
        j = GlobalAveragePool (i)
        k = QuantizeLinear (j, t, u)
        l = Flatten (k)
        m = MatMulInteger (l, matrix, u, middle)
        n = Add (m, shifts)
        o = Cast <to = 1> (n)
        y = Mul (o, small)
    """
    weights = {"conv.weight_quantized": integers(6, 4, 3, 3), "plain": integers(8, 6, 1, 1)}
    weights |= {"matrix": integers(8, 5), "middle": np.uint8(128), "small": 1e-4}
    weights |= {"bias": 99 * integers(1, 6, 1, 1).astype("i"), "shifts": integers(5).astype("i")}
    factor = np.linspace(1e-5, 4e-5, 6, dtype="f").reshape(6, 1, 1) if by_channel else 3e-5
    model = assert_near_runtime(written(tmp_path, body, factor=factor, **weights, **STEPS), 3)
    assert model.conv.weight_integers.dtype == torch.int8
    assert not model.conv.weight_zero.any()


@pytest.mark.parametrize(
    "body",
    [
        "r = Reshape (q, shape)",
        "r = Transpose <perm = [0, 2, 3, 1]> (q)",
        "r = MaxPool <kernel_shape = [3, 3], pads = [0, 0, 2, 2]> (q)",
        'r = Resize <mode = "nearest"> (q, , twice)',
        "r = Pad (q, pads)",
        "r = Pad (q, pads, u)",
        "a, b = Split <axis = 1> (q)\n r = Concat <axis = 2> (b, a)",
        "other = QuantizeLinear (x, t, u)\n r = Concat <axis = 1> (q, other)",
    ],
)
def test_moving_integers_is_done_in_floats_and_exactly(body, tmp_path):
    constants = {"shape": [-1, 6], "twice": [1.0, 1.0, 2.0, 2.0], "pads": [0, 0, 1, 0, 0, 0, 0, 2]}
    body = f"q = QuantizeLinear (x, s, z)\n {body}\n y = DequantizeLinear (r, t, u)"
    model = sc.load_onnx(path := written(tmp_path, body, **constants, **STEPS))
    assert_in_qdq_form(traced(model, X), 0)
    for each in model, sc.optimize(model, strict=True):
        assert torch.equal(each(X), runtime_results(path, X))


@pytest.mark.parametrize(
    "last", ["y = Identity (a)", "c = Cast <to = 1> (a)\n y = Mul (c, by_column)"]
)
def test_other_sums_stay_exact(last, tmp_path):
    body = f"q = QuantizeLinear (x, s, z)\n a = ConvInteger (q, w, z)\n {last}"
    path = written(tmp_path, body, w=integers(12, 4, 1, 1), by_column=(12,), **STEPS)
    assert "ConvInteger" in operators(model := sc.load_onnx(path))
    assert torch.equal(model(X), runtime_results(path, X))


def test_scales_that_follow_the_data(tmp_path):
    model = proto("y = MatMul (x, w)", w=(12, 5))
    path = tmp_path / "dynamic.onnx"
    quantization.quantize_dynamic(saved(tmp_path, model), path, weight_type=TYPES.QUInt8)
    assert_near(sc.optimize(sc.load_onnx(path), strict=True)(X), runtime_results(path, X))


@pytest.mark.parametrize(
    "body",
    [
        "r = com.microsoft.QLinearAdd (q, s, z, q, t, u, t, u)",
        "r = com.microsoft.QLinearWhere (odd, q, s, z, q, t, u, t, u)",
        "p = Transpose <perm = [0, 1, 3, 2]> (q)\n r = QLinearMatMul (q, s, z, p, s, z, big, u)",
    ],
)
def test_operators_of_two_computed_operands(body, tmp_path):
    body = f"q = QuantizeLinear (x, s, z)\n {body}\n y = DequantizeLinear (r, t)"
    assert_near_runtime(contributing(tmp_path, body, odd=np.arange(12) % 2 == 1, big=0.1), 0)


def test_a_result_without_a_zero_point_has_the_type_of_its_operand(tmp_path):
    body = "q = QuantizeLinear (x, s, signed)\n y = com.microsoft.QLinearSigmoid (q, s, , t)"
    y = sc.load_onnx(contributing(tmp_path, body, signed=np.int8(0)))(X)
    assert y.dtype == torch.int8
    assert_near(0.02 * y, X.sigmoid())


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("FusedConv (q)", "unsupported operators: com.microsoft.FusedConv"),
        ("QLinearSigmoid <beta = 1> (q, s, z, t, u)", "QLinearSigmoid with beta"),
        ("QLinearSigmoid (q, s)", "wrong number of inputs"),
        ("QLinearSigmoid (q, , z, t, u)", "lacks its input 1"),
        ('QLinearLeakyRelu <alpha = "1"> (q, s, z, t, u)', "it has alpha='1'"),
        ("QLinearGlobalAveragePool <channels_last = 1> (q, s, z, t, u)", "channels_last=1"),
        ("QLinearAveragePool (q, s, z, t, u)", "no kernel_shape"),
        ("QLinearAveragePool <kernel_shape = [0, 1]> (q, s, z, t, u)", "kernel_shape="),
        ("QLinearSoftmax <opset = 11> (q, s, z, t, u)", "another opset"),
        ("QLinearConcat (t, u, q, s, z)", "no axis"),
    ],
)
def test_malformed_nodes_of_onnx_runtime(node, reason, tmp_path):
    path = contributing(tmp_path, f"q = QuantizeLinear (x, s, z)\n y = com.microsoft.{node}")
    with pytest.raises(ValueError, match=reason):
        sc.load_onnx(path)
