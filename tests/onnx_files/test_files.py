"""The places where a file may keep its weights, its harmless faults, and the errors of bad ones."""

import contextlib
import random
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import skimconv as sc
from onnx_files.building import assert_as_runtime, operators, proto, saved, tensor, written
from skimconv.compiler.onnx.checking import SUPPORTED

X = torch.randn(1, 8, 6, 6, generator=torch.Generator().manual_seed(0), device="cpu")


def small():
    body = "a = Conv <pads = [1, 1, 1, 1]> (x, w, b)\n c = Relu (a)\n y = Reshape (c, shape)"
    return proto(body, w=(8, 8, 3, 3), b=(8,), shape=[0, 8, -1])


def with_external_data(folder, **options):
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    return saved(folder, small(), **external, **options)


@pytest.mark.parametrize("is_one_file", [True, False])
def test_external_data(is_one_file, tmp_path, monkeypatch):
    torch.manual_seed(1)
    expected = assert_as_runtime(saved(tmp_path, small(), "whole.onnx"), X)(X)
    torch.manual_seed(1)
    path = with_external_data(tmp_path, all_tensors_to_one_file=is_one_file)
    assert torch.equal(sc.load_onnx(path)(X), expected)
    monkeypatch.chdir(tmp_path)
    assert torch.equal(sc.load_onnx(path.name)(X), expected)


def test_external_data_that_is_missing_or_short(tmp_path):
    path, data = with_external_data(tmp_path), tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(ValueError, match='"w"'):
        sc.load_onnx(path)
    data.unlink()
    with pytest.raises(ValueError, match=r'external file "weights.bin", which is not in'):
        sc.load_onnx(path)


def test_a_model_and_its_data_may_be_links_into_one_folder(tmp_path):
    for name in "blobs", "snapshot":
        (tmp_path / name).mkdir()
    path = with_external_data(tmp_path)
    expected = sc.load_onnx(path).state_dict()
    for number, file in enumerate([path, tmp_path / "weights.bin"]):
        (tmp_path / "snapshot" / file.name).symlink_to(file.rename(tmp_path / f"blobs/{number}"))
    torch.testing.assert_close(
        sc.load_onnx(tmp_path / "snapshot" / path.name).state_dict(), expected
    )


def test_external_data_must_lie_beside_the_model(tmp_path):
    model = onnx.load(with_external_data(tmp_path), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match=r'"\.\./weights.bin", which cannot be read'):
        sc.load_onnx(tmp_path / "inner" / "model.onnx")


@pytest.mark.parametrize(
    "body",
    [
        "w = Identity (plain)",
        "w = Cast <to = 1> (half)",
        "w = Transpose <perm = [3, 2, 0, 1]> (last)",
        "s = Shape (plain)\n f = Flatten (plain)\n w = Reshape (f, s)",
        "w = DequantizeLinear <axis = 0> (integers, scales)",
        "q = QuantizeLinear (plain, step, zero)\n w = DequantizeLinear (q, step, zero)",
        """w = If (yes) <then_branch = a () => (o) { o = Neg (plain) },
                         else_branch = b () => (o) { o = Abs (plain) }>""",
    ],
)
def test_weights_behind_other_nodes(body, tmp_path):
    weight = torch.randn(4, 8, 3, 3).numpy() / 8
    constants = {"plain": weight, "half": weight.astype(np.float16), "last": (3, 3, 8, 4)}
    constants |= {"integers": (weight * 99).astype(np.int8), "scales": [0.01, 0.02, 0.03, 0.04]}
    constants |= {"step": 0.01, "zero": np.uint8(128), "yes": True}
    path = written(tmp_path, f"{body}\n y = Conv (x, w)", **constants)
    kind = "QuantizedConv2d" if "Dequantize" in body else "Conv2d"
    assert operators(assert_as_runtime(path, X)) == [kind]


@pytest.mark.parametrize("are_flat", [True, False])
@pytest.mark.parametrize("is_node", [True, False])
def test_sparse_weights(are_flat, is_node, tmp_path):
    weight = torch.randn(16, 8, 3, 3) * (torch.rand(16, 8, 3, 3) < 0.3)
    indices = weight.flatten().nonzero()[:, 0] if are_flat else weight.nonzero()
    parts = tensor("w", weight[weight != 0].numpy()), tensor("", indices.numpy())
    model, sparse = proto("y = Conv (x, w)"), helper.make_sparse_tensor(*parts, weight.shape)
    if is_node:
        model.graph.node.append(helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    (loaded,) = sc.load_onnx(saved(tmp_path, model)).parameters()
    assert torch.equal(loaded, weight)


def test_a_model_in_half_precision(tmp_path):
    body = "a = Cast <to = 10> (x)\n b = Conv (a, w)\n c = Mul (b, two)\n y = Cast <to = 1> (c)"
    weight = (torch.randn(4, 8, 1, 1) / 4).half().numpy()
    path = written(tmp_path, body, w=weight, two=np.float16(2))
    model = assert_as_runtime(path, X, wrappers=[sc.optimize], tolerance=1e-2)
    torch.testing.assert_close(model(X), model.float()(X), rtol=1e-2, atol=1e-2)


def test_local_functions_are_inlined(tmp_path):
    function = """
        <domain: "local", opset_import: ["" : 13]>
        Block <slope> (a, w) => (c) {
            b = Conv (a, w)
            c = LeakyRelu <alpha: float = @slope> (b)
        }
    """
    body = "a = local.Block <slope = 0.1> (x, v)\n y = local.Block <slope = 0.5> (a, w)"
    path = written(tmp_path, body, after=function, v=(8, 8, 3, 3), w=(2, 8, 1, 1))
    assert operators(assert_as_runtime(path, X)) == ["Conv2d", "LeakyRelu"] * 2


def test_faults_that_runtimes_forgive(tmp_path):
    model = small()
    model.ir_version, model.graph.name, nodes = 3, "", [*model.graph.node]
    model.graph.input.append(helper.make_tensor_value_info("w", 1, [8, 8, 3, 3]))
    model.graph.value_info.append(helper.make_tensor_value_info("a", 1, [5, 5]))
    model.graph.initializer.append(tensor("unused", np.zeros(3, np.uint64)))
    model.graph.node.extend(nodes[::-1])
    del model.graph.node[:3]
    with pytest.raises(onnx.checker.ValidationError):
        onnx.checker.check_model(model)
    loaded = sc.load_onnx(saved(tmp_path, model))
    assert (loaded.input_names, loaded(X).shape) == (("x",), (1, 8, 36))


def test_all_that_is_unsupported_is_listed_in_one_error(tmp_path):
    body = """
        a = Det (x)
        b = com.example.Magic (a)
        c = Resize <mode = "area"> (b, , w)
        d = Cast <to = 13> (c)
        e = Relu <shine = 1> (d)
        y = If (e) <then_branch = one () => (o) { o = Unique (x) },
                    else_branch = other () => (o) { o = Det (x) }>
    """
    expected = (
        "unsupported operators: Det, Unique, com.example.Magic; and unsupported settings: "
        "Relu with shine, Resize with mode='area'; and unsupported types: uint64"
    )
    with pytest.raises(ValueError, match=rf"cannot load .*model.onnx: it has {expected}$"):
        sc.load_onnx(written(tmp_path, body, w=(4,)))


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = Relu (x)", 1000, "opset 1000, but version"),
        ("y = PRelu (x, w)", 6, "PRelu of opset 6"),
        ("y = Gelu (x)", 13, "Gelu of opset 13"),
        ("y = Relu (nothing)", 13, 'reads the value "nothing"'),
        ("a = Relu (y)\n y = Relu (a)", 13, "cycle"),
        ("y = Conv (x)", 13, "Conv node is malformed"),
        ("y = Concat (x, x)", 13, "Concat node is malformed.*axis"),
        ("y = Conv <strides = [1]> (x, w)", 13, 'Conv node "y" is malformed'),
        ("y = Conv <strides = [0, 0]> (x, w)", 13, "Conv node is malformed.*strides"),
        ("y = Conv (x, w, w)", 13, "its bias is"),
        ("y = Concat <axis = 9> (w, w)", 13, 'Concat node "y" fails on its constants'),
        ("y = If (x)", 13, "does not fit its subgraphs"),
        ("y = Dropout (x, , yes)", 13, "training mode"),
        ('y = LSTM <activations = ["Relu", "Tanh", "Tanh"]> (x, w, w)', 14, "with activations"),
    ],
)
def test_bad_graph(body, opset, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        sc.load_onnx(written(tmp_path, body, opset, w=(2, 8, 3, 3), yes=True))


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = ReduceMean <axes = [7]> (x)", 13, "axis 7"),
        ("y = Softmax <axis = -5> (x)", 11, "axis -5"),
        ("y = Unsqueeze (x, seven)", 13, "axis 7"),
        ("y = Pad (x, pads, , seven)", 18, "axis 7"),
        ("y = Resize <axes = [7]> (x, , , seven)", 18, "axis 7"),
        ("y = Reshape (x, floats)", 13, "float"),
    ],
)
def test_a_node_that_does_not_suit_its_input_is_named(body, opset, message, tmp_path):
    path = written(tmp_path, body, opset, seven=[7], pads=[1, 1], floats=[2.0, 8.0])
    with pytest.raises((ValueError, TypeError), match=rf'{message}.* node "y"'):
        sc.load_onnx(path)(torch.ones(2, 2, 2, 2))


def test_bad_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        sc.load_onnx(tmp_path / "absent.onnx")
    with pytest.raises(ValueError, match="it is a folder"):
        sc.load_onnx(tmp_path)
    with pytest.raises(TypeError, match="path is a ModelProto"):
        sc.load_onnx(small())


def test_files_that_are_not_onnx(tmp_path):
    path, whole = tmp_path / "model.onnx", small().SerializeToString()
    torch.save(torch.ones(3), path)
    for data in path.read_bytes(), b"", b"some text", whole[:200], whole[:-3]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match="not an ONNX file, or is cut short"):
            sc.load_onnx(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="Git LFS"):
        sc.load_onnx(path)


def test_a_damaged_file_loads_or_raises_a_value_error(tmp_path):
    body = """
        a = Conv <pads = [1, 1, 1, 1], auto_pad = "NOTSET"> (x, w)
        k = Constant <value = float[2] {1, 2}> ()
        b = BatchNormalization <epsilon = 0.1> (a, k, k, k, k)
        c = Sigmoid (b)
        d = Mul (b, c)
        e = Cast <to = 1> (d)
        f = Reshape (e, shape)
        y = Gemm <transB = 1> (f, m)
    """
    whole = proto(body, w=(2, 1, 1, 1), shape=[0, -1], m=(1, 2)).SerializeToString()
    path, draw = tmp_path / "model.onnx", random.Random(0)
    for _ in range(1000):
        data = bytearray(whole)
        for at in draw.sample(range(len(data)), draw.randint(1, 2)):
            data[at] = draw.choice([0, 1, 2, 255, data[at] ^ 1 << draw.randrange(8)])
        path.write_bytes(data)
        with contextlib.suppress(ValueError):
            sc.load_onnx(path)


def test_the_docs_list_the_supported_operators():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    section = page.partition("## Operators")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| [\w ,]+ \| (`.*) \|$", section, re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", " ".join(rows))) == sorted(SUPPORTED)


def test_a_model_of_declared_sizes_is_saved_without_a_call(tmp_path):
    body, file, x = "y = Conv (x, w)", tmp_path / "saved", torch.rand(1, 3, 8, 8)
    model = sc.load_onnx(written(tmp_path, body, inputs="float[1, 3, 8, 8] x", w=(4, 3, 3, 3)))
    sc.save(sc.Stream(model), file)
    torch.testing.assert_close(sc.load(file)(x), model(x))
    with pytest.raises(ValueError, match="call the wrapper first"):
        sc.save(sc.optimize(sc.load_onnx(written(tmp_path, body, w=(4, 3, 3, 3)))), file)
