"""Damaged, foreign and forged files. The forged ones have the right checksum."""

import json
import math
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import skimconv as sc
from skimconv.compiler.saving import container, model, reading, sizes
from support.files import File, Pruned, Value

X, WEIGHT = torch.rand(1, 2, 4, 4), torch.rand(2, 2, 3, 3)
INPUT, FIRST, SECOND = map(Value, range(3))
LARGE = 2**31 - 1


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def content(path):
    fast = sc.optimize(nn.Conv2d(2, 1, 1).eval())
    fast(X)
    sc.save(fast, path)
    return path.read_bytes()


def aten(name, *positional, **named):
    return f"aten.{name}" if "." in name else f"aten.{name}.default", [*positional], named


def convolving():
    return File.calling([X], aten("conv2d", INPUT, WEIGHT))


def refuses(path, reason):
    with pytest.raises(ValueError, match=f"cannot be loaded: .*{reason}"):
        sc.load(path)


def test_a_forged_file_loads_if_nothing_is_wrong_with_it(path):
    torch.testing.assert_close(sc.load(convolving().write(path))(X), torch.conv2d(X, WEIGHT))


def test_every_truncation(content, path):
    for size in range(len(content)):
        path.write_bytes(content[:size])
        refuses(path, "damaged")


def test_every_flipped_byte(content, path):
    for at, byte in enumerate(content):
        path.write_bytes(content[:at] + bytes([byte ^ 1 << at % 8]) + content[at + 1 :])
        refuses(path, "(damaged|newer|not one that skimconv.save wrote)")


class _Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_an_onnx_file_is_sent_to_its_reader(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"\x08\x08")
    refuses(path, "load_onnx reads")


def test_foreign_files(path):
    code = _Touching(path.with_name("touched"))
    onnx = b"\x08\x08\x12\x07pytorch:\x06\x12\x04mainB\x02\x10\x11"
    torch.save(code, path)
    for content in path.read_bytes(), pickle.dumps(code), onnx, b"", b"{}", b"\xff" * 64:
        path.write_bytes(content)
        refuses(path, "no safetensors file")
    assert not code.path.exists()
    safetensors.torch.save_file({"weight": WEIGHT}, path)
    refuses(path, "not one that skimconv.save wrote")


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"version": "2"}, "version '2', not 1: it is newer, so upgrade"),
        ({"version": "9" * 5000}, "damaged"),
        ({"version": "0"}, "damaged"),
        ({"checksum": ""}, "checksum does not match"),
        ({"description": "{"}, "Expecting"),
        ({"description": "[]"}, "its description is a list"),
        ({"description": "[" * 10**6}, "recursion"),
        ({"description": "9" * 10**6}, "(digits|is a int)"),
    ],
)
def test_metadata(metadata, reason, path):
    refuses(convolving().write(path, **metadata), reason)


@pytest.mark.parametrize(
    ("module", "limit"),
    [
        (container, "MOST_CHARACTERS"),
        (container, "MOST_TENSORS"),
        (model, "MOST_GRAPHS"),
        (reading, "MOST_NODES"),
    ],
)
def test_limits_of_counts(module, limit, path, monkeypatch):
    file = convolving()
    count = len(json.dumps(file.description)) if "CHARACTERS" in limit else 1
    monkeypatch.setattr(module, limit, count)
    assert sc.load(file.write(path))(X).shape == (1, 2, 2, 2)
    monkeypatch.setattr(module, limit, count - 1)
    refuses(path, f"(limits? (is|are) .*|1 to ){count - 1}")


_COLLIDING = {"dict": [[n * (2**61 - 1), 0] for n in range(5000)]}  # all have one hash


@pytest.mark.parametrize(
    ("forge", "reason"),
    [
        (lambda f: f.description.update(wrapper="os.system"), "its wrapper is"),
        (lambda f: f.description.update(settings={"exact": 1}), "exact is 1"),
        (lambda f: f.description.update(settings={"model": 1}), "model"),
        (lambda f: f.description.update(more=1), "must have"),
        (lambda f: f.graph.update(results={"value": 2}), "names value 2"),
        (lambda f: f.graph.update(results={"value": True}), "is a bool"),
        (lambda f: f.graph.update(results={"torch": "load"}), "means nothing"),
        (lambda f: f.graph.update(results=_COLLIDING), "the results in over 65,536"),
        (lambda f: f.graph["nodes"][0].update(positional=[_COLLIDING]), "a node in over 65,536"),
        (lambda f: f.graph["call"].update(arguments=[0] * 30000), "a call in over 65,536"),
        (lambda f: f.graph["call"]["inputs"][0].update(dtype="qint8"), "unknown dtype"),
        (lambda f: f.tensors.clear(), "names tensor 0"),
        (lambda f: f.tensors.update({"2": X}), "tensor 1 is missing"),
        (lambda f: f.tensors.update({"1.bits": X}), "tensor 1 is missing"),
        (lambda f: f.tensors.update({"0": X.to(torch.uint16)}), "dtype"),
    ],
)
def test_descriptions_and_tensors(forge, reason, path):
    forge(file := convolving())
    refuses(file.write(path), reason)


def _pruned(positions, shape=(2, 2, 3, 3)):
    return Pruned(torch.ones(2), torch.tensor(positions), [*shape])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (("os.system", ["true"]), "no operator"),
        (aten("as_strided", INPUT, [99], [1]), "no operator"),
        (aten("relu_", INPUT), "no operator"),
        (aten("add.out", INPUT, INPUT, out=INPUT), "no operator"),
        (aten("view.dtype", INPUT, torch.bool), "no operator"),
        (aten("repeat_interleave.Tensor", INPUT, output_size=2), "no operator"),
        (aten("narrow.Tensor", INPUT, 0, INPUT, 1), "no operator"),
        (aten("median.dim", INPUT, 1), "no operator"),  # it crashes on an expanded axis
        (aten("relu", FIRST), "names value 1"),
        (aten("relu", Value(-1)), "names value -1"),
        (aten("relu", X), "nothing but constants"),
        (aten("relu"), "is given 0 arguments"),
        (aten("clone", self=INPUT), "without a name"),
        (aten("view", INPUT, [INPUT]), "not of the type"),
        (aten("to.dtype", INPUT, 12), "not of the type"),
        (("getitem", [INPUT, 0]), "getitem must"),
        (aten("view", INPUT, [LARGE + 1]), "further than 2,147,483,647"),
        (aten("roll", INPUT, [1] * 65, [0] * 65), "over 64 entries"),
        (aten("add.Tensor", INPUT, torch.ones([1] * 21)), "21 axes, but the limit is 20"),
        (aten("add.Tensor", INPUT, torch.ones(0, 2**40)), "stands for over 4,294,967,296"),
        (aten("conv2d", INPUT, _pruned([0, 36])), "holds 36"),
        (aten("conv2d", INPUT, _pruned([-1, 0])), "holds -1"),
        (aten("conv2d", INPUT, _pruned([3, 3])), "duplicate"),
        (aten("conv2d", INPUT, _pruned([0, 1, 2])), "one value for each"),
        (aten("conv2d", INPUT, _pruned([0, 1], [2**17, 2**17, 1])), "over 4,294,967,296"),
        (aten("add.Tensor", INPUT, _pruned([0, 1])), "where a tensor must"),
    ],
)
def test_calls_that_load_refuses(call, reason, path):
    refuses(File.calling([X], call).write(path), reason)


def _our_conv(output_size, backend="auto"):
    settings = [output_size, [1, 1], [0, 0], [1, 1], 1, False, "zeros", backend]
    return "skimconv.conv.default", [INPUT, WEIGHT, None, None, *settings]


def _gru(state):
    return aten("gru.input", INPUT, state, [torch.ones(3, 4), torch.ones(3, 1)], *_OF_A_GRU)


_OF_A_GRU = False, 1, 0.0, False, False, False
_LEAST, _UNFIT = torch.tensor([-(2**31)], dtype=torch.int32), "with these settings and operands"
_THREE = torch.ones(3)


@pytest.mark.parametrize(
    ("x", "call", "reason"),
    [
        # Each of these ends the process, or reads memory that is not its own.
        (_LEAST, aten("div.Scalar_mode", INPUT, -1, rounding_mode="trunc"), "may be -1"),
        (_LEAST, aten("div.Tensor_mode", INPUT, 2**32 - 1, rounding_mode="trunc"), "may be -1"),
        (_LEAST, aten("div.Tensor_mode", _LEAST, INPUT, rounding_mode="trunc"), "may be -1"),
        (X, aten("_upsample_bilinear2d_aa", INPUT, [19, 7], False, 2.0), _UNFIT),
        (X, aten("upsample_nearest2d", INPUT, [8, 8], math.nan), "NaN"),
        (X, aten("grid_sampler", INPUT, torch.ones(1, 2, 2, 2), 7, 0, False), _UNFIT),
        (X, aten("_native_batch_norm_legit_no_training", INPUT, *[_THREE] * 4, 0, 0), _UNFIT),
        (X, aten("group_norm", INPUT, 0), _UNFIT),
        (X, aten("scaled_dot_product_attention", INPUT, X, X[:, :, :1]), _UNFIT),
        (X[0], _gru(torch.ones(1, 3, 1)), _UNFIT),
        # These would fail or differ only later.
        (X, aten("scaled_dot_product_attention", INPUT, X, X, None, -1.0), _UNFIT),
        (X, aten("_upsample_bilinear2d_aa.vec", INPUT, [8, 1], False, None), _UNFIT),
        (X, aten("conv2d", INPUT, WEIGHT, None, [1], [0], [0]), _UNFIT),
        (X, aten("conv_transpose2d.input", INPUT, WEIGHT, None, [1], [0], [0, 6]), _UNFIT),
        (X, aten("conv2d", INPUT, WEIGHT, _THREE), "bias"),
        (X[0], aten("convolution", INPUT, WEIGHT, None, [1], [0], [1], False, [0], 1), _UNFIT),
        (X, aten("linear", INPUT, torch.ones(3, 4), _THREE.half()), _UNFIT),
        (X, aten("group_norm", INPUT, 1, _THREE[:2].int()), _UNFIT),
        (X, aten("linear", INPUT, torch.ones(1, 4), torch.ones(0)), _UNFIT),
        (X, aten("conv2d", INPUT, WEIGHT.double()), "needs floats, all alike"),
        (X.int(), aten("conv2d", INPUT, WEIGHT.int()), "needs floats"),
        (X[0].int(), aten("max_pool1d", INPUT, [2]), "needs floats"),
        (X, _our_conv([1, 2]), "leaves out windows"),
        (X, _our_conv([2, 2], "other"), "backend is 'other'"),
        (X, aten("batch_norm", INPUT, *[_THREE[:2]] * 4, True, 0.1, 0.1, False), "statistics"),
        (X > 0, aten("index.Tensor", X, [INPUT]), "a size depends on the data"),
        # And these would exhaust memory or patience.
        (X, aten("max_pool2d", INPUT, [2049], [1], [1024]), "over 4,194,304"),
        (X, aten("conv2d", INPUT, _pruned([0, 1], [1, 2, 2049, 2049])), "over 4,194,304"),
        (X, aten("view", INPUT, [-1] + [1] * 20), "21 axes"),
    ],
)
def test_operands_that_the_first_call_refuses(x, call, reason, path):
    loaded = sc.load(File.calling([x], call, results=INPUT).write(path))
    for _ in range(2):
        with pytest.raises(ValueError, match=reason):
            loaded(x)


_HUGE = 2**24
_COLUMN, _ROW = aten("expand", INPUT, [_HUGE, 1]), aten("expand", INPUT, [1, _HUGE])


@pytest.mark.parametrize(
    "call",
    [
        aten("add.Tensor", FIRST, SECOND),
        aten("mm", FIRST, SECOND),
        aten("einsum", "ab,cd->ad", [FIRST, SECOND]),
        aten("repeat", FIRST, [1, _HUGE]),
        aten("pad", FIRST, [0, _HUGE]),
        aten("index.Tensor", SECOND, [torch.zeros(2**16, dtype=torch.int64)]),
        aten("rand", [_HUGE, _HUGE]),
        aten("expand", INPUT, [0, _HUGE, _HUGE]),  # which a sum would fill
        aten("unbind.int", FIRST),
        aten("split.Tensor", FIRST, 1),
        aten("tensor_split.sections", INPUT, LARGE),
    ],
    ids=lambda call: call[0],
)
def test_results_are_bounded_before_they_are_made(call, path):
    x = torch.ones(1, 1)
    loaded = sc.load(File.calling([x], _COLUMN, _ROW, call, results=INPUT).write(path))
    with pytest.raises(ValueError, match=r"over (4,294,967,296 elements|40,000 results)"):
        loaded(x)


def test_only_the_results_that_are_alive_count(path, monkeypatch):
    monkeypatch.setattr(sizes, "MOST_ELEMENTS", 3 * X.numel())
    calls = [aten("neg", Value(number)) for number in range(6)]
    assert torch.equal(sc.load(File.calling([X], *calls).write(path))(X), X)
    file = File.calling([X], *calls, results=[*map(Value, range(7))])
    with pytest.raises(ValueError, match="over 96 elements at once"):
        sc.load(file.write(path))(X)


def test_an_index_is_checked_in_every_call(path):
    x = torch.tensor([1])
    loaded = sc.load(File.calling([x], aten("embedding", torch.eye(2), INPUT)).write(path))
    assert loaded(x).tolist() == [[0, 1]]
    with pytest.raises(IndexError, match="out of range"):
        loaded(x + 1)
