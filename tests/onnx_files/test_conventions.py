"""Every convention of resizing and padding, and the forms of old opsets, against ONNX Runtime."""

import itertools
import random

import numpy as np
import pytest
import torch

import skimconv as sc
from onnx_files.building import HAS_OLD_RUNTIME, assert_as_runtime, torch_calls, traced, written
from skimconv.compiler.onnx.operators.indexing import slice_of

COORDINATES = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"
ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
MODES = [f'mode = "nearest", nearest_mode = "{each}"' for each in ROUNDINGS]
MODES += ['mode = "linear"', 'mode = "cubic"', 'mode = "linear", antialias = 1']
MODES += ['mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1']
SCALES = [(2, 2), (3, 1), (0.5, 0.5), (1.5, 2.25), (0.7, 1.3), (1.05, 2)]
SIZES = [(14, 20), (1, 1), (3, 4), (21, 15), (7, 5), (10, 33)]


def resize(mode, coordinates, inputs):
    return f'y = Resize <{mode}, coordinate_transformation_mode = "{coordinates}"> (x, {inputs})'


@pytest.mark.parametrize(
    ("mode", "coordinates", "opset"),
    [
        *itertools.product(MODES, COORDINATES.split(), [19]),
        *itertools.product(MODES[:4], ["tf_half_pixel_for_nn"], [11]),
    ],
)
def test_resize(mode, coordinates, opset, tmp_path):
    if HAS_OLD_RUNTIME and "prefer_ceil" in mode and coordinates == "tf_half_pixel_for_nn":
        pytest.skip("this ONNX Runtime gives other results than later ones")
    x, empty = torch.randn(2, 3, 7, 10), np.zeros(0, np.float32)
    # With antialiasing, ONNX Runtime ignores the scale of an axis that keeps its size.
    for scales in SCALES[: -1 if "antialias" in mode else None]:
        body = resize(mode, coordinates, "empty, scales")
        assert_as_runtime(written(tmp_path, body, opset, empty=empty, scales=[1.0, 1, *scales]), x)
    for sizes in SIZES:
        body = resize(mode, coordinates, "empty, empty, sizes")
        assert_as_runtime(written(tmp_path, body, opset, empty=empty, sizes=[2, 3, *sizes]), x)


@pytest.mark.parametrize(
    ("mode", "coordinates", "call"),
    [
        (MODES[2], "asymmetric", "upsample_nearest2d"),
        (MODES[1], "half_pixel", "_upsample_nearest_exact2d"),
        (MODES[4], "half_pixel", "upsample_bilinear2d"),
        (MODES[4], "pytorch_half_pixel", "upsample_bilinear2d"),
        (MODES[4], "align_corners", "upsample_bilinear2d"),
        (MODES[5], "half_pixel", "upsample_bicubic2d"),
    ],
)
def test_what_pytorch_exports_is_interpolated_again(mode, coordinates, call, tmp_path):
    x = torch.randn(1, 2, 8, 16)
    path = written(tmp_path, resize(mode, coordinates, ", , sizes"), sizes=[1, 2, 13, 20])
    assert torch_calls(assert_as_runtime(path, x), x) == [call]
    path = written(tmp_path, resize(mode, coordinates, ", scales"), scales=[1.0, 1, 2, 4])
    model = assert_as_runtime(path, x)
    assert "cubic" in mode or traced(model, x).is_general


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [[1.0, 1, 2, 3], [1.0, 1, 1.5, 2.5], [1.0, 2, 2, 1]])
def test_resize_in_old_opsets(mode, scales, tmp_path):
    x, listed = torch.randn(1, 4, 5, 6), [*map(float, scales)]
    for opset, body in [
        (7, f'y = Upsample <mode = "{mode}", scales = {listed}> (x)'),
        (9, f'y = Upsample <mode = "{mode}"> (x, scales)'),
        (10, f'y = Resize <mode = "{mode}"> (x, scales)'),
    ]:
        assert_as_runtime(written(tmp_path, body, opset, scales=scales), x)
    assert_as_runtime(written(tmp_path, body, 10, scales=[1.0, 1, 0.7, 0.4]), x)
    assert_as_runtime(written(tmp_path, body, 10, scales=[1.0, 1, 0.7, 1.4]), x)


@pytest.mark.parametrize("mode", [MODES[0], MODES[4]])
def test_resize_of_other_layouts_and_ranks(mode, tmp_path):
    body = resize(mode, "half_pixel", ", scales")
    for scales in [1.0, 2, 2, 1], [1.0, 1, 2, 1.5, 3], [2.0, 1.5], [1.0, 2, 3]:
        x = torch.randn([4] * len(scales))
        assert_as_runtime(written(tmp_path, body, inputs=of_rank(x), scales=scales), x)


def windows(count):
    """Random settings, each with a shape that the window fits."""
    draw = random.Random(0)
    for _ in range(count):
        rank = draw.choice([1, 2, 2, 2, 3])
        kernel = [draw.randint(1, 4) for _ in range(rank)]
        strides = [draw.randint(1, size) for size in kernel]
        pads = [draw.randrange(size) for size in kernel * 2]
        padding = draw.choice(
            [f"pads = {pads}", f"pads = {pads[:rank] * 2}"] * 2
            + [f'auto_pad = "{each}"' for each in ("SAME_UPPER", "SAME_LOWER", "VALID")]
        )
        gaps = [1 if "SAME" in padding else draw.choice([1, 1, 2]) for _ in kernel]
        text = f"kernel_shape = {kernel}, strides = {strides}, dilations = {gaps}, {padding}"
        yield text, kernel, strides, torch.randn(2, 4, *(draw.randint(7, 10) for _ in kernel))


def of_rank(x):
    return f"float[{', '.join('?' * x.ndim)}] x"


@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(
    "start",
    [
        "y = MaxPool <",
        "y, z = MaxPool <",
        "y = AveragePool <",
        "y = AveragePool <count_include_pad = 1,",
    ],
)
def test_pools(start, ceil_mode, tmp_path):
    if HAS_OLD_RUNTIME and "count_include_pad" in start:
        pytest.skip("this ONNX Runtime gives other results than later ones")
    outputs = start.partition("=")[0]
    for text, _, _, x in windows(60):
        body = f"{start} ceil_mode = {ceil_mode}, {text}> (x)"
        assert_as_runtime(written(tmp_path, body, 22, of_rank(x), outputs), x)


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_convolutions(operator, is_constant, tmp_path):
    for number, (text, kernel, strides, x) in enumerate(windows(80)):
        more = ""
        if operator == "ConvTranspose" and number % 2 and "SAME" not in text:
            more = f", output_padding = {[each - 1 for each in strides]}"
        body = f"y = {operator} <group = 2, {text}{more}> (x, w, b)"
        weight = torch.randn(4, 2, *kernel)
        if is_constant:
            path = written(tmp_path, body, 13, of_rank(x), w=weight.numpy(), b=(4,))
            assert_as_runtime(path, x)
        else:
            inputs = f"{of_rank(x)}, {of_rank(x)[:-1]} w"
            assert_as_runtime(written(tmp_path, body, 13, inputs, b=(4,)), x, weight)


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_convolution_whose_taps_all_read_padding(is_constant, tmp_path):
    """PyTorch 2.13 crashes on it as it stands, on AVX-512."""
    x, weight = torch.randn(2, 8, 1, 64).permute(0, 3, 1, 2), torch.randn(4, 64, 1, 3)
    body = "y = Conv <strides = [1, 2], pads = [2, 5, 2, 5], dilations = [1, 2]> (x, w, b)"
    if is_constant:
        path, inputs = written(tmp_path, body, w=weight.numpy(), b=(4,)), [x]
    else:
        declared = "float[n, c, h, v] x, float[4, 64, 1, 3] w"
        path, inputs = written(tmp_path, body, 13, declared, b=(4,)), [x, weight]
    assert_as_runtime(path, *inputs, wrappers=[sc.optimize])


@pytest.mark.parametrize("auto_pad", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
def test_transposed_convolution_to_a_shape(auto_pad, tmp_path):
    x = torch.randn(1, 4, 5, 6)
    for shape in [10, 12], [9, 13], [12, 14], [8, 10]:
        settings = f'strides = [2, 2], auto_pad = "{auto_pad}", output_shape = {shape}'
        body = f"y = ConvTranspose <{settings}> (x, w, b)"
        assert_as_runtime(written(tmp_path, body, w=(4, 2, 3, 3), b=(2,)), x)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode, tmp_path):
    x = torch.randn(2, 4, 5, 6)
    for pads in [
        [0, 0, 1, 2, 0, 0, 3, 0],
        [0, 1, 2, 0, 0, 2, 1, 0],
        [0, 0, 0, 0, 0, 3, 0, 0],
        [1, 1, 1, 1, 0, 1, 1, 1],
        [0, 0, -1, 1, 0, 0, 1, -2],
    ]:
        path = written(tmp_path, f'y = Pad <mode = "{mode}"> (x, pads, v)', 19, pads=pads, v=1.5)
        assert_as_runtime(path, x, wrappers=[sc.optimize])


def test_slices():
    """Of the operator itself, since there are too many for files."""
    x, bounds = torch.arange(5), [-(2**63), -7, -5, -2, 0, 3, 5, 9, 2**63 - 1]
    for start, end, step in itertools.product(bounds, bounds, [1, 2, -1, -3]):
        first, last = (each + 5 if each < 0 else each for each in (start, end))
        first = min(max(first, 0), 5 if step > 0 else 4)
        last = min(max(last, 0), 5) if step > 0 else min(max(last, -1), 4)
        assert slice_of(x, [start], [end], [0], [step]).tolist() == [*range(first, last, step)]


@pytest.mark.parametrize(
    "body",
    [
        "y = Clip <min = -0.5, max = 0.5> (x)",
        "y = Clip <min = 0.0> (x)",
        'y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], mode = "reflect"> (x)',
        "y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 2.0> (x)",
        "y = Slice <starts = [1, -3], ends = [100, -1], axes = [3, 1]> (x)",
        "y, z = Split <axis = 1, split = [1, 3]> (x)",
        "z, y = Split <axis = 3> (x)",
        "z = Unsqueeze <axes = [0, 3]> (x)\n y = Squeeze <axes = [3]> (z)",
        "y = Softmax (x)",
        "y = LogSoftmax <axis = 2> (x)",
        "y = Hardmax <axis = 2> (x)",
        "y = ReduceSum <axes = [1, 3], keepdims = 0> (x)",
        "y, z = TopK <k = 2, axis = 1> (x)",
        "y, z = Dropout <ratio = 0.5> (x)",
        "y = LRN <size = 3, alpha = 0.5> (x)",
        "y, a, b, c, d = BatchNormalization (x, four, four, mean, variance)",
        "y = PRelu (x, per_channel)",
        "y = PRelu (x, per_column)",
        "y = Gather <axis = 1> (x, backwards)",
        "z = Flatten (x)\n y = Gemm <alpha = 0.5, beta = 2.0> (z, matrix, per_column)",
        "z = Flatten <axis = 4> (x)\n y = Gemm <transA = 1> (z, tall, per_column)",
    ],
)
def test_opset_9(body, tmp_path):
    constants = {"per_channel": (4, 1, 1), "per_column": (6,), "backwards": [[3, -2], [1, 0]]}
    constants |= {"mean": (4,), "variance": [1.0, 2, 3, 4]}
    path = written(tmp_path, body, 9, matrix=(120, 6), tall=(240, 6), four=(4,), **constants)
    assert_as_runtime(path, torch.randn(2, 4, 5, 6), wrappers=[sc.optimize])


def test_where_the_docs_say_that_the_runtime_differs(tmp_path):
    def result(body, x, inputs="float[n, c, w] x"):
        constants = {"w": [[[1.0]]], "scales": [1.0, 1, 2]}
        return sc.load_onnx(written(tmp_path, body, 13, inputs, **constants))(x).flatten().tolist()

    x, same = torch.arange(8.0)[None, None], 'auto_pad = "SAME_UPPER"'
    assert result(f"y = Conv <strides = [4], {same}> (x, w)", x) == [0, 4]
    pool = f"y = MaxPool <kernel_shape = [3], dilations = [2], {same}> (x)"
    assert result(pool, x) == [2, 3, 4, 5, 6, 7, 6, 7]
    linear = 'y = Resize <mode = "linear"> (x, , scales)'
    assert result(linear, x[..., :2].byte(), "uint8[n, c, w] x") == [0, 0, 1, 1]
