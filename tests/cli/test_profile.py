"""`skimconv profile`, on models in the current folder."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.usefixtures("_project"),
]


@pytest.mark.parametrize("width", [80, 200])
def test_table_has_the_layers_the_reasons_and_the_work(skimconv, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    status, output, errors = skimconv("profile", "nets:build", "1x3x50x50")
    assert (status, errors) == (0, "building\n")
    assert re.search(r"stem +conv2d \+ batch_norm .*dense weight", output)
    assert re.search(r"stem .* 100% +100% +1\.1 +0\.0 +[\d.]+ +[\d.]+", output)
    assert output.startswith("Whole call: ")
    assert "compilation" in output


@pytest.mark.parametrize("width", [80, 200])
def test_many_layers_are_grouped_unless_asked_for(skimconv, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    arguments = "profile", "nets:deep", "1x16x4x4", "--repeats", 1
    assert "(6 layers)" in skimconv(*arguments)[1]
    _, output, _ = skimconv(*arguments, "--every-layer")
    assert "(6 layers)" not in output
    assert re.findall(r"(?m)^ *(\d+) +conv2d", output) == [str(n) for n in range(48)]


def test_json_stays_clean_beside_a_plot(layers):
    found = layers("nets:build", "2,3,20,20", "--plot", "layers.png")
    assert list(found) == ["stem", "head"]
    assert found["head"]["multiply_adds"] == 2 * 20 * 20 * 16 * 16
    assert Path("layers.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("option", "share", "side"),
    [("--mask", "25%", 10), ("--mask", "0", 0), ("--mask", "1e-9", 1), ("--stream", "0.25", 12)],
)
def test_share_sets_what_is_computed(layers, llvm, option, share, side):
    found = layers("nets:build", "1x3x20x20", option, share)
    assert found["head"]["computed"] == pytest.approx(side**2 / 400)


def test_several_inputs_and_outputs_in_the_models_dtype(layers, llvm):
    found = layers("nets:Pair", "1x3x20x20", "5", "--mask", "0.25", "--channels-last")
    assert found["conv"]["computed"] == 0.25
    assert sys.modules["nets"].strides[0] == (1200, 1, 60, 3)


def test_exported_program_keeps_its_layer_names(layers, skimconv):
    model = nn.Sequential()
    model.add_module("stem", nn.Conv2d(3, 16, 3))
    torch.export.save(torch.export.export(model.eval(), (torch.rand(1, 3, 8, 8),)), "net.pt2")
    assert layers("net.pt2", "1x3x8x8")["stem"]["multiply_adds"] == 6 * 6 * 16 * 27
    assert "fails on input of shape [1, 3, 9, 9]" in skimconv("profile", "net.pt2", "1x3x9x9")[2]


def test_a_shape_may_follow_an_option(layers):
    assert layers("nets:build", "--channels-last", "1x3x4x4")["head"]["multiply_adds"] == 16**3


def test_model_that_cannot_be_captured_says_why(layers):
    assert layers("nets:Branching", "4")["Branching"]["reason"].startswith("not captured: ")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("nets 4", "MODEL is 'nets', which is no file, but must be a .onnx file"),
        ("absent:build 4", "cannot import absent: ModuleNotFoundError"),
        ("nets:absent 4", "cannot build nets:absent: AttributeError"),
        ("nets:broken 4", "cannot build nets:broken: OSError: no weights"),
        ("nets:number 4", "nets:number gives an object of type int"),
        ("absent.pt2 4", "cannot read absent.pt2: No such file"),
        ("text.pt2 4", "cannot read text.pt2: it is damaged"),
        ("nets:flat 1x5", "the model fails on input of shape [1, 5]: RuntimeError"),
        ("nets:flat 4 4", "the model fails on input of shape [4] and [4]: TypeError"),
        (f"nets:flat {2**40}x{2**40}", "cannot make input of shape"),
        ("nets:flat 1x4 --mask 0.1", "--mask needs an output [N, C, *spatial]"),
        ("nets:flat 1x4 --stream 0.1", "--stream needs an input [N, C, *spatial]"),
        ("nets:build 1x3x8x8 --plot absent/a.png", "cannot write the plot"),
    ],
)
def test_mistake_gets_one_line(skimconv, arguments, words):
    Path("text.pt2").write_text("Only some words.\n")
    status, output, errors = skimconv("profile", *arguments.split())
    assert (status, output) == (1, "")
    (line,) = errors.splitlines()
    assert line.startswith(f"skimconv: error: {words}")
