"""ONNX and saved files as MODEL."""

import sys
from pathlib import Path

import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import save_file
from torch import nn

import skimconv as sc

pytestmark = pytest.mark.usefixtures("_project", "_clip")

ONE = "--threshold", "2%", "--tolerance", "0"
SMALL = 1, 3, 8, 12  # half the clip's size
LARGE = 1, 3, 64, 96  # so that skipping pays


def write_onnx(name, shape=SMALL, kind=TensorProto.FLOAT, channels=3, is_nhwc=False, last="Relu"):
    nodes = [
        helper.make_node("Cast", ["x"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node(
            "Transpose", ["floats"], ["map"], perm=[0, 3, 1, 2] if is_nhwc else [0, 1, 2, 3]
        ),
        helper.make_node("Conv", ["map", "weight"], ["sums"], name="stem"),
        helper.make_node(last, ["sums"], ["y"]),
    ]
    weight = numpy_helper.from_array(torch.rand(16, channels, 1, 1).numpy(), "weight")
    x = helper.make_tensor_value_info("x", kind, shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * 4)
    graph = helper.make_graph(nodes, "net", [x], [y], [weight])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), name)


class Net(nn.Module):
    def __init__(self, is_sized=False):
        super().__init__()
        self.stem, self.is_sized = nn.Conv2d(3, 16, 1), is_sized

    def forward(self, x, scale=1):
        return self.stem(x) * (len(str(x.shape[2])) if self.is_sized else scale)


def write_saved(name, wrapper, *shapes, **named):
    for shape in shapes or [SMALL]:
        wrapper(torch.rand(shape), **named)
    sc.save(wrapper, name)


def tuned_stream():
    return sc.Stream(Net().eval(), 5.0, tolerance=0.3, layer_thresholds={"stem": 0.25}, exact=True)


def settings(stream):
    return stream.threshold, stream.tolerance, stream.layer_thresholds, stream._exact


@pytest.fixture
def profiled(layers, monkeypatch):
    """Runs `profile`, and returns the wrapper, its inputs and the layers."""
    calls, profile = [], sc.profile

    def watched(wrapper, *inputs, **named):
        calls.append((wrapper, inputs))
        return profile(wrapper, *inputs, **named)

    def run(*arguments):
        found = layers(*arguments)
        return *calls[-1], found

    monkeypatch.setattr(sc, "profile", watched)
    return run


@pytest.fixture
def swept(skimconv, monkeypatch, llvm):
    """Runs `stream`, and returns the stream, its frames, its report and what was printed."""
    calls, sweep = [], sc.Stream.sweep

    def watched(stream, frames, *others, **named):
        calls.append((stream, [*frames], sweep(stream, frames, *others, **named)))
        return calls[-1][-1]

    def run(model, *arguments):
        status, output, errors = skimconv("stream", model, "clip.mkv", "--frames", 3, *arguments)
        assert status == 0, errors
        return *calls[-1], output, errors

    monkeypatch.setattr(sc.Stream, "sweep", watched)
    monkeypatch.setattr("skimconv.models.sweeping.report._LEAST_SPEED_UP", 0)
    return run


@pytest.mark.parametrize(
    ("kind", "dtype"), [(TensorProto.FLOAT, torch.float32), (TensorProto.UINT8, torch.uint8)]
)
def test_profile_takes_shape_and_dtype_from_onnx(profiled, llvm, kind, dtype):
    write_onnx("net.ONNX", LARGE, kind)
    _, (x,), found = profiled("net.ONNX", "--stream", "25%")
    assert (x.shape, x.dtype) == (LARGE, dtype)
    assert found["stem"]["computed"] == 0.25


def test_profile_names_the_input_that_it_chose(skimconv):
    write_onnx("net.onnx")
    status, output, errors = skimconv("profile", "net.onnx", "--repeats", 1)
    assert (status, errors) == (0, "")
    assert output.startswith("Input, from the file: float32 [1, 3, 8, 12]\n")


@pytest.mark.parametrize(("shape", "warnings"), [(SMALL, 1), (("n", 3, "h", "w"), 0)])
def test_onnx_takes_another_size_with_a_warning_unless_dynamic(skimconv, shape, warnings):
    write_onnx("net.onnx", shape)
    status, _, errors = skimconv("profile", "net.onnx", "2x3x5x5", "--repeats", 1)
    assert (status, len(errors.splitlines())) == (0, warnings)
    assert errors.count("warning: net.onnx takes float32 [1, 3, 8, 12]") == warnings


@pytest.mark.parametrize("name", ["net.safetensors", "net.skim", "net"])
def test_a_saved_file_has_any_name_and_may_take_other_sizes(profiled, name):
    write_saved(name, sc.optimize(Net().eval()))
    assert profiled(name)[1][0].shape == SMALL
    assert profiled(name, "1x3x5x5")[2]["stem"]["multiply_adds"] == 25 * 48


def test_profile_has_the_saved_settings_unless_overridden(profiled, llvm):
    write_saved("net.sc", tuned_stream(), LARGE)
    stream, _, found = profiled("net.sc", "--stream", "25%")
    assert settings(stream) == settings(tuned_stream())
    assert found["stem"]["computed"] == 0.25  # so the change is above the threshold
    stream, *_ = profiled("net.sc", "--stream", "25%", "--no-exact", "--no-layer-thresholds")
    assert settings(stream) == (5, 0.3, {}, False)
    assert profiled("net.sc")[0]._exact
    assert profiled("net.sc", "--mask", "25%")[0]._exact


def test_any_model_can_be_exact(profiled):
    assert not profiled("nets:build", "1x3x4x4")[0]._exact
    assert profiled("nets:build", "1x3x4x4", "--exact")[0]._exact


@pytest.mark.parametrize(
    ("shape", "options", "size"),
    [
        (SMALL, "", (8, 12)),
        (("n", 3, "h", "w"), "", (16, 24)),
        ((1, 3, 8, "w"), "", (8, 24)),
        (("n", 3, "h", "w"), "--size 6x4", (4, 6)),
    ],
)
def test_frames_have_the_size_of_the_flag_or_the_file_or_the_video(swept, shape, options, size):
    write_onnx("net.onnx", shape)
    _, frames, *_, errors = swept("net.onnx", *ONE, *options.split())
    assert frames[0].shape == (1, 3, *size)
    assert "warning" not in errors


def test_of_saved_sizes_the_videos_own_is_preferred(swept):
    write_saved("net.sc", sc.optimize(Net(is_sized=True).eval()), SMALL, (1, 3, 16, 24))
    assert swept("net.sc", *ONE)[1][0].shape == (1, 3, 16, 24)


def test_onnx_that_takes_bgr_bytes_with_channels_last(swept):
    write_onnx("net.onnx", (1, 16, 24, 3), TensorProto.UINT8, is_nhwc=True)
    _, frames, report, output, _ = swept("net.onnx", *ONE, "--channels", "bgr", "--max-error", 9)
    assert (frames[1].dtype, frames[1][0, :, 9, 9].tolist()) == (torch.uint8, [51, 102, 255])
    assert report.settings[0].work == pytest.approx(16 / 384)
    names = {"sc": sc, "model": sc.load_onnx("net.onnx")}
    exec("\n".join(output.splitlines()[-2:]), names)
    assert names["stream"].threshold == 5.1
    assert names["stream"](frames[1]).shape == (1, 16, 16, 24)


def test_a_saved_model_with_channels_last_warns(swept):
    write_onnx("net.onnx", (1, 16, 24, 3), is_nhwc=True)
    write_saved("net.sc", sc.optimize(sc.load_onnx("net.onnx")), (1, 16, 24, 3))
    _, frames, *_, errors = swept("net.sc", *ONE)
    assert frames[0].shape == (1, 16, 24, 3)
    assert "with its channels last" in errors


def test_a_saved_stream_is_swept_around_its_own_settings(swept):
    write_saved("net.sc", tuned_stream())
    stream, _, report, *_ = swept("net.sc", "--white", 255)
    assert settings(stream) == settings(tuned_stream())
    assert {each.threshold for each in report.settings} == {0, 2.5, 5, 10}
    assert 0.3 in {each.tolerance for each in report.settings}


def test_the_line_to_paste_takes_a_saved_stream(swept):
    write_saved("net.sc", tuned_stream())
    *_, output, _ = swept("net.sc", *ONE, "--no-layer-thresholds", "--max-error", 9)
    exec(output.splitlines()[-1], names := {"sc": sc, "model": sc.load("net.sc")})
    assert settings(names["stream"]) == (0.02, 0, {}, True)


def refused(skimconv, arguments):
    status, output, errors = skimconv(*arguments.split())
    assert (status, output) == (1, "")
    (line,) = errors.splitlines()
    assert line.startswith("skimconv: error: ")
    return line


@pytest.mark.parametrize(
    ("made", "arguments", "words"),
    [
        ({"shape": ("n", 3, 8, "w")}, "profile", "takes float32 [?, 3, 8, ?], with dynamic axes"),
        ({}, "profile 1x4x8x8", "[1, 3, 8, 12], and fails on input of shape [1, 4, 8, 8]"),
        ({}, "profile 4 4", "[1, 3, 8, 12], but the input is [4] and [4]"),
        ({"last": "StringNormalizer"}, "profile", "StringNormalizer"),
        ({"shape": (1, 1, 8, 8), "channels": 1}, "stream clip.mkv", "add --channels gray"),
        ({"shape": (1, 5, 8, 8), "channels": 5}, "stream clip.mkv", "rgb frames have 3 channels"),
        ({}, "stream clip.mkv --channels gray", "use --channels rgb or bgr"),
        ({"kind": TensorProto.UINT8}, "stream clip.mkv --white 255 --mean 127", "-127 to 128"),
        ({"kind": TensorProto.BOOL}, "stream clip.mkv", "must take floats or whole numbers"),
    ],
)
def test_onnx_that_does_not_fit_gets_one_line(skimconv, made, arguments, words):
    write_onnx("net.onnx", **made)
    command, _, rest = arguments.partition(" ")
    assert words in refused(skimconv, f"{command} net.onnx {rest}")


def test_a_saved_model_that_does_not_fit_gets_one_line(skimconv):
    write_saved("sized.sc", sc.optimize(Net(is_sized=True).eval()), SMALL, (1, 3, 4, 4))
    for arguments in "profile sized.sc 1x3x5x5", "stream sized.sc clip.mkv --size 5x5":
        line = refused(skimconv, arguments)
        assert all(str([*shape]) in line for shape in (SMALL, (1, 3, 4, 4), (1, 3, 5, 5)))
    write_saved("named.sc", sc.optimize(Net().eval()), scale=2)
    assert "use it from Python" in refused(skimconv, "profile named.sc")
    write_saved("flat.sc", sc.optimize(nn.Linear(4, 2).eval()), (1, 4))
    assert "must take one frame" in refused(skimconv, "stream flat.sc clip.mkv")


@pytest.mark.parametrize("command", ["profile {}", "stream {} clip.mkv"])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("absent.onnx", "cannot read absent.onnx: No such file"),
        ("absent.safetensors", "cannot read absent.safetensors: No such file"),
        ("absent.skim", "'absent.skim', which is no file"),
        ("empty.sc", "the file is empty"),
        ("cut.onnx", "cut short"),
        ("cut.sc", "cut.sc cannot be loaded: it is damaged"),
        ("weights.safetensors", "not one that skimconv.save wrote"),
    ],
)
def test_a_bad_file_gets_one_line(skimconv, command, name, words):
    write_onnx("cut.onnx")
    write_saved("cut.sc", sc.optimize(Net().eval()))
    for path in Path().glob("cut.*"):
        path.write_bytes(path.read_bytes()[:-40])
    Path("empty.sc").touch()
    save_file(Net().state_dict(), "weights.safetensors")
    assert words in refused(skimconv, command.format(name))


def test_the_missing_extra_is_named(skimconv, monkeypatch):
    write_onnx("net.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "from the 'onnx' extra" in refused(skimconv, "profile net.onnx")
