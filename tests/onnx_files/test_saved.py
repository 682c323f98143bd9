"""A saved wrapper of an ONNX model is called as that model is."""

import copy

import onnx.parser
import pytest
import torch

import skimconv as sc
from support.files import File

TEXT = """
    <ir_version: 8, opset_import: ["" : 17]>
    difference (float[batch, 2, 4, 4] left, float[batch, 2, 4, 4] right) => (float[?, 2, 4, 4] gap)
    { gap = Sub (left, right) }
"""
LEFT, RIGHT = torch.rand(2, 1, 2, 4, 4)
CALLS = [
    lambda model: model(LEFT, RIGHT),
    lambda model: model(LEFT, right=RIGHT),
    lambda model: model(right=RIGHT, left=LEFT),
]


@pytest.fixture
def model(tmp_path):
    onnx.save(onnx.parser.parse_model(TEXT), tmp_path / "model.onnx")
    return sc.load_onnx(tmp_path / "model.onnx")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("first", CALLS)
def test_it_keeps_its_names_and_takes_inputs_in_any_way(model, path, first):
    first(fast := sc.optimize(model))
    sc.save(fast, path)
    sc.save(sc.Stream(sc.load(path), 0.0), path)
    loaded = copy.deepcopy(sc.load(path))
    assert (loaded.input_names, loaded.output_names) == (("left", "right"), ("gap",))
    assert loaded.input_shapes == ((None, 2, 4, 4),) * 2
    assert loaded.input_dtypes == (torch.float32,) * 2
    for call in CALLS:
        assert torch.equal(call(loaded), LEFT - RIGHT)
    with pytest.raises(ValueError, match=r"as \(tensor, other=tensor\), but the saved model takes"):
        loaded(LEFT, other=RIGHT)


def test_a_hook_sees_the_call_as_it_was_made_and_voids_the_names(model, path):
    model.register_forward_pre_hook(lambda _, given: given[::-1])
    fast = sc.optimize(model)
    for call in CALLS:
        assert torch.equal(call(fast), call(model))
    sc.save(fast, path)
    assert not hasattr(sc.load(path), "input_names")


def test_an_array_gets_advice(model, path):
    (fast := sc.optimize(model))(LEFT, RIGHT)
    sc.save(fast, path)
    for wrapper in fast, sc.load(path):
        with pytest.raises((TypeError, ValueError), match=r"ndarray.*torch\.from_numpy"):
            wrapper(LEFT.numpy(), RIGHT.numpy())


@pytest.mark.parametrize(
    "forged", [{"name": "right"}, {"name": 1}, {"dtype": "text"}, {"shape": 4}, {"shape": ["4"]}]
)
def test_forged_names_are_refused(model, path, forged):
    (fast := sc.optimize(model))(LEFT, RIGHT)
    sc.save(fast, path)
    (file := File.read(path)).description["declared"]["inputs"][0].update(forged)
    with pytest.raises(ValueError, match="cannot be loaded"):
        sc.load(file.write(path))
