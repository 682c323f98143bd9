"""Quantized wrappers in saved files."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn

import skimconv as sc
from models.networks import Lambda, pruned, ready
from quantizing.checks import WRAPPERS, assert_in_qdq_form, assert_near, resnet
from skimconv.compiler.saving import reading
from skimconv.compiler.structure import split_arguments
from skimconv.ops import quantization
from skimconv.ops.quantization import dequantize
from support.files import File, Quantized, Value
from support.process import run_python

X = torch.linspace(-2, 2, 3 * 16 * 16).sin().mul(99).sin().view(1, 3, 16, 16)
INTEGERS = torch.arange(-3, 3, dtype=torch.int8).view(2, 3, 1, 1)
SCALES, ZEROS = torch.tensor([0.5, 2]), torch.tensor([0, 1], dtype=torch.int8)
VALUES, POSITIONS = INTEGERS.flatten()[:2], torch.tensor([0, 4])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@functools.cache
def quantized():
    torch.manual_seed(0)
    return sc.quantize(resnet(), X)


def saved(wrapper, path):
    wrapper(X)
    sc.save(wrapper, path)
    return wrapper


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_round_trip_keeps_the_integers_and_every_size(wrapper, path):
    fast, other = saved(wrapper(quantized()), path), torch.rand(2, 3, 9, 20)
    assert {x.dtype for x in File.read(path).tensors.values() if x.ndim > 1} == {torch.int8}
    sc.save(sc.load(path), path)
    loaded = sc.load(path)
    assert_in_qdq_form(loaded._model.traced(*split_arguments((X,), {})), layers=4)
    assert torch.equal(loaded._model(other), quantized()(other))
    assert_near(loaded(other), fast(other))


def test_loading_needs_no_extra(path):
    expected = saved(sc.optimize(quantized()), path)(torch.ones(1, 3, 8, 8))
    printed = run_python(f"""
        import sys
        sys.modules.update(torchao=None, onnx=None)
        import torch, skimconv as sc
        print(*sc.load({str(path)!r})(torch.ones(1, 3, 8, 8))[0].tolist())
    """)
    assert_near(torch.tensor([[*map(float, printed.split())]]), expected)


def test_loading_and_checking_make_no_float_weight(path):
    saved(sc.optimize(quantized()), path)
    operator = quantization.dequantize
    with mock.patch.object(operator, "_implementation", wraps=operator._implementation) as run:
        sc.load(path)._model.traced(*split_arguments((X,), {}))
    assert {call.args[0].dtype for call in run.call_args_list} == {torch.uint8}


def test_pruned_integers_are_compact(path):
    model = ready(nn.Sequential(nn.Conv2d(3, 64, 1), pruned(nn.Conv2d(64, 128, 3))))
    small = sc.quantize(model, X)
    saved(sc.optimize(small), path)
    assert path.stat().st_size < 0.32 * model[1].weight.numel()
    assert torch.equal(sc.load(path)._model(X), small(X))


def test_the_zeros_of_a_weight_are_its_zero_points(path):
    zeros = torch.tensor([7, 200], dtype=torch.uint8)
    integers = torch.tensor([[7, 0, 7], [200, 200, 7]], dtype=torch.uint8).view(2, 3, 1, 1)
    model = Lambda(lambda x: torch.conv2d(x, dequantize(integers, SCALES, zeros, 0))).eval()
    saved(sc.optimize(model), path)
    assert all(x.ndim == 1 for x in File.read(path).tensors.values())
    assert torch.equal(sc.load(path)._model(X), model(X))


def convolving(*weight):
    return File.calling([X], ("aten.conv2d.default", [Value(0), Quantized(*weight)]))


def test_a_forged_weight_loads_if_nothing_is_wrong_with_it(path):
    loaded = sc.load(convolving([VALUES, POSITIONS, [2, 3, 1, 1]], SCALES, ZEROS, 0).write(path))
    weight = torch.tensor([-1.5, 0, 0, 0, -6, 0]).view(2, 3, 1, 1)
    torch.testing.assert_close(loaded(X), torch.conv2d(X, weight))


@pytest.mark.parametrize(
    ("weight", "reason"),
    [
        ((INTEGERS.float(), SCALES, ZEROS, 0), "dtype of zero"),
        ((INTEGERS, ZEROS, ZEROS, 0), "scale is torch.int8"),
        ((INTEGERS, SCALES, ZEROS[0], 0), "zero has shape"),
        ((INTEGERS, SCALES, ZEROS, 1), "scale has shape"),
        ((INTEGERS, SCALES, ZEROS, 4), "axis is 4"),
        ((INTEGERS, SCALES[0], ZEROS[0], 2**70), "axis"),
        ((INTEGERS, SCALES, ZEROS, True), "an axis is a bool"),
        (([VALUES, POSITIONS + 2, [2, 3, 1, 1]], SCALES, ZEROS, 0), "outside the shape"),
        (([VALUES, POSITIONS * 0, [2, 3, 1, 1]], SCALES, ZEROS, 0), "duplicate"),
        (([VALUES, POSITIONS.int(), [2, 3, 1, 1]], SCALES, ZEROS, 0), "int64 position"),
        (([VALUES[:1], POSITIONS, [2, 3, 1, 1]], SCALES, ZEROS, 0), "for each of its values"),
        (([VALUES, POSITIONS, [2, -3, 1, 1]], SCALES, ZEROS, 0), "no negative size"),
        (([VALUES, POSITIONS, [2, 3, 2**20, 2**20]], SCALES, ZEROS, 0), "stand for over"),
        (([VALUES, POSITIONS], SCALES, ZEROS, 0), "values, positions and a shape"),
    ],
)
def test_forged_weights(weight, reason, path):
    with pytest.raises(ValueError, match=f"cannot be loaded: .*{reason}"):
        sc.load(convolving(*weight).write(path))


def test_integers_that_many_weights_share_count_for_each(path, monkeypatch):
    monkeypatch.setattr(reading, "MOST_ELEMENTS", INTEGERS.numel())
    file = convolving(INTEGERS, SCALES[0], ZEROS[0], 0)
    sc.load(file.write(path))
    file.graph["nodes"].append(other := {**file.graph["nodes"][0]})
    other["positional"] = [{"value": 0}, {"quantized": [0, 1, 2, 1]}]
    with pytest.raises(ValueError, match="stand for over"):
        sc.load(file.write(path))


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("quantize", [SCALES, ZEROS, 1, 0, 9, True], "scale has shape"),
        ("quantize", [SCALES[0], ZEROS[0], 1, 0, 255, True], "low and high"),
        ("dequantize", [SCALES[0], ZEROS[0], 1], "dtype of zero"),
    ],
)
def test_forged_operands(name, arguments, reason, path):
    file = File.calling([X], (f"skimconv.{name}.default", [Value(0), *arguments]))
    with pytest.raises(ValueError, match=reason):
        sc.load(file.write(path))(X)
