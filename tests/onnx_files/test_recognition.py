"""Activations and norms that exporters take apart are put together, where that changes nothing."""

import math

import pytest
import torch

from onnx_files.building import assert_as_runtime, operators, written

CONSTANTS = {"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": [6.0]}
CONSTANTS |= {"sixth": 0.1666667, "root": math.sqrt(2), "inverse_root": math.sqrt(0.5)}
CONSTANTS |= {"cubic": 0.044715, "slope": math.sqrt(2 / math.pi), "eps": 1e-3}
CONSTANTS |= {"w": (6,), "b": (6,), "wc": (4, 1, 1), "bc": (1, 4, 1, 1), "deep": [[[[[0.5]]]]]}
CONSTANTS |= {"ones": [1.0, 1.0], "zeros": [0.0, 0.0], "groups": [0, 2, -1], "own": [2, 4, 5, 6]}
CONSTANTS |= {"first": 0, "second": 1, "rest": [-1], "four": [4], "rows": [-1, 4], "row": [1, -1]}

RELU6 = "a = Add(x, three); r = Clip(a, zero, top); "
ERF = "d = Div(x, root); e = Erf(d); a = Add(e, one); "
TANH = "k = Mul(cubic, c); s = Add(x, k); u = Mul(slope, s); t = Tanh(u); a = Add(one, t); "
CENTRED = "m = ReduceMean<axes=[{0}]>(x); c = Sub(x, m); q = Pow(c, two); "
CENTRED += "v = ReduceMean<axes=[{1}]>(q); e = Add(v, eps); s = Sqrt(e); "
LAST, CHANNELS = CENTRED.format(-1, 3), CENTRED.format(1, 1)
GROUPED = "g = Reshape(x, groups); i = InstanceNormalization<epsilon=0.01>(g, {}, zeros); "
AFFINE = "k = Mul(n, wc); y = Add(k, bc)"
BATCH = "s = Shape(x); g = Gather(s, {}); n = Unsqueeze<axes=[0]>(g); t = Concat<axis=0>(n, rest); "
LEADING = "f = ReduceMax<axes=[1]>(p); s = Shape(f); "
POOLED = "c = Conv(x, kernel); p = GlobalAveragePool(c); "


def loaded_operators(body, folder, outputs="y"):
    constants = CONSTANTS | {"top": 6.0, "kernel": (4, 4, 1, 1)}
    path = written(folder, body.replace(";", "\n"), 11, outputs=outputs, **constants)
    return operators(assert_as_runtime(path, torch.randn(2, 4, 5, 6) * 3))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = Sigmoid(x); y = Mul(s, x)", "Swish"),
        (RELU6 + "y = Div(r, six)", "HardSigmoid"),
        (RELU6 + "h = Mul(r, sixth); y = Mul(x, h)", "HardSwish"),
        (RELU6 + "h = Mul(x, r); y = Div(h, six)", "HardSwish"),
        ("h = HardSigmoid<alpha=0.1666667>(x); y = Mul(x, h)", "HardSwish"),
        (ERF + "m = Mul(x, a); y = Mul(m, half)", "Gelu"),
        (ERF + "m = Mul(half, a); y = Mul(x, m)", "Gelu"),
        (ERF.replace("Div(x, ", "Mul(x, inverse_") + "m = Mul(x, half); y = Mul(m, a)", "Gelu"),
        ("c = Pow(x, three); " + TANH + "m = Mul(x, half); y = Mul(m, a)", "Gelu"),
        ("q = Mul(x, x); c = Mul(x, q); " + TANH + "m = Mul(x, a); y = Mul(half, m)", "Gelu"),
        ("s = Softplus(x); t = Tanh(s); y = Mul(x, t)", "Mish"),
        (LAST + "n = Div(c, s); k = Mul(n, w); y = Add(k, b)", "LayerNorm"),
        (LAST + "n = Div(c, s); y = Mul(w, n)", "LayerNorm"),
        (
            LAST + "r = Reciprocal(s); g = Mul(r, w); k = Mul(x, g); l = Mul(m, g); o = Sub(b, l);"
            "y = Add(k, o)",
            "LayerNorm",
        ),
        (CHANNELS + "n = Div(c, s); " + AFFINE, "Transpose LayerNorm Transpose"),
        (
            LAST.replace("Pow(c", "Pow(x") + "r = Div(one, s); n = Mul(x, r); y = Mul(n, w)",
            "RMSNormalization",
        ),
        (GROUPED.format("ones") + "s = Shape(x); n = Reshape(i, s); " + AFFINE, "GroupNorm"),
        (GROUPED.format("ones") + "n = Reshape(i, own); " + AFFINE, "Reshape GroupNorm"),
        (BATCH.format("first") + "y = Reshape(x, t)", "Flatten"),
        (POOLED + "y = Reshape(p, rows)", "Conv2d GlobalAveragePool Flatten"),
        (POOLED + "y = Squeeze<axes=[2, 3]>(p)", "Conv2d GlobalAveragePool Flatten"),
    ],
)
def test_recognised(body, expected, tmp_path):
    assert loaded_operators(body, tmp_path) == expected.split()


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("s = Sigmoid(x); r = Relu(x); y = Mul(s, r)", "Sigmoid"),
        ("h = HardSigmoid(x); y = Mul(x, h)", "Mul"),
        (RELU6 + "y = Div(r, three)", "Clip"),
        (ERF + "m = Mul(x, a); y = Mul(m, deep)", "Erf"),
        (CENTRED.format(-1, 2) + "n = Div(c, s); y = Mul(n, w)", "Sqrt"),
        (LAST + "n = Div(c, s); " + AFFINE, "Sqrt"),
        (GROUPED.format("zeros") + "n = Reshape(i, own); " + AFFINE, "InstanceNormalization"),
        (BATCH.format("second") + "y = Reshape(x, t)", "Reshape"),
        (POOLED + "y = Reshape(p, row)", "Reshape"),
        ("y = Reshape(x, rows)", "Reshape"),
        (
            POOLED + LEADING + "t = Concat<axis=0>(s, four); y = Reshape(p, t)",
            "Reshape",
        ),
    ],
)
def test_what_only_looks_alike_is_kept(body, kept, tmp_path):
    assert kept in loaded_operators(body, tmp_path)


def test_a_pattern_whose_inner_result_is_read_is_kept(tmp_path):
    body = "s = Sigmoid(x); y = Mul(s, x)"
    assert loaded_operators(body, tmp_path, outputs="y, s") == ["Sigmoid", "Mul"]


def test_a_norm_whose_groups_become_the_batch_is_kept(tmp_path):
    body = (
        "x = Conv(image, kernel); " + GROUPED.format("ones") + "n = Reshape(i, folded); " + AFFINE
    ).replace(";", "\n")
    constants = CONSTANTS | {"folded": [-1, 4, 5, 6], "kernel": (8, 3, 1, 1)}
    path = written(tmp_path, body, inputs="float[n, c, h, w] image", **constants)
    assert_as_runtime(path, torch.randn(1, 3, 5, 6))
