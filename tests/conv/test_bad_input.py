"""Bad input raises an error that names the argument, and leaves `out` as it was."""

import numpy as np
import pytest
import torch
from torch import ones

import skimconv as sc

pytestmark = pytest.mark.usefixtures("backend")

X, WEIGHT, OUT = (2, 4, 5, 6), (6, 4, 3, 3), (2, 6, 3, 4)


def freed(*shape, kept_bytes=0):
    tensor = ones(shape)
    tensor.untyped_storage().resize_(kept_bytes)
    return tensor


def rows(*table):
    """Each row is a change to a valid call, an error and a part of its message."""
    ids = [f"{'+'.join(change)}-{number}" for number, (change, _, _) in enumerate(table)]
    return pytest.mark.parametrize(("change", "error", "message"), table, ids=ids)


def assert_refused(function, arguments, error, message):
    out = torch.full(OUT, 7.0)
    for more in {}, {"out": out}:
        with pytest.raises(error, match=message):
            function(**arguments, **more)
    assert (out == 7).all()


BAD_TENSORS = [
    ({"x": ones(X).long()}, TypeError, "x is torch.int64"),
    ({"x": ones(X, dtype=torch.complex64)}, TypeError, "x is torch.complex64"),
    ({"x": ones(5, 6)}, ValueError, r"x has shape \[5, 6\]"),
    ({"x": ones(2, 3, 5, 6)}, ValueError, "x has 3 channels.*takes 4"),
    ({"x": ones(X, device="meta")}, ValueError, "weight is on (cpu|cuda).*x on meta"),
    ({"x": freed(*X)}, ValueError, "x needs 960 bytes.*holds 0"),
    ({"x": freed(*X, kept_bytes=956)}, ValueError, "x needs 960 bytes.*holds 956"),
    ({"weight": ones(WEIGHT).double()}, TypeError, "weight is torch.float64.*float32"),
    ({"weight": ones(WEIGHT, device="meta")}, ValueError, "weight is on meta"),
    ({"weight": ones(6, 4)}, ValueError, "weight"),
    ({"weight": ones(6, 4, 3, 0)}, ValueError, "kernel size of weight on spatial axis 1 is 0"),
    ({"weight": freed(*WEIGHT)}, ValueError, "weight needs"),
    ({"bias": ones(5)}, ValueError, r"bias has shape \[5\].*\[6\]"),
    ({"bias": ones(6, 1)}, ValueError, r"bias has shape \[6, 1\]"),
    ({"bias": ones(6).half()}, TypeError, "bias is torch.float16"),
    ({"bias": ones(6, device="meta")}, ValueError, "bias is on meta"),
    ({"bias": freed(6)}, ValueError, "bias needs"),
    ({"mask": ones(5, 6)}, ValueError, r"mask has shape \[5, 6\].*\[3, 4\]"),
    ({"mask": ones(OUT)}, ValueError, r"mask has shape \[2, 6, 3, 4\].*\[2, 1, 3, 4\]"),
    ({"mask": ones(3, 3, 4)}, ValueError, r"mask has shape \[3, 3, 4\]"),
    ({"mask": ones(4)}, ValueError, r"mask has shape \[4\]"),
    ({"mask": ones(())}, ValueError, r"mask has shape \[\]"),
    ({"mask": ones(3, 4, device="meta")}, ValueError, "mask is on meta"),
    ({"mask": freed(3, 4)}, ValueError, "mask needs"),
    ({"groups": 0}, ValueError, "groups is 0"),
    ({"groups": 3}, ValueError, "groups is 3.*4 channels"),
    ({"groups": 4, "weight": ones(6, 1, 3, 3)}, ValueError, "groups is 4.*6 output channels"),
    ({"padding_mode": "mirror"}, ValueError, "padding_mode is 'mirror'.*reflect"),
]


@rows(
    *BAD_TENSORS,
    ({"x": np.ones(X, np.float32)}, TypeError, "x is a ndarray"),
    ({"x": ones(X).to_sparse()}, TypeError, "x is a torch.sparse_coo tensor"),
    ({"weight": None}, TypeError, "weight is a NoneType"),
    ({"bias": 1.0}, TypeError, "bias is a float"),
    ({"mask": [[1] * 4] * 3}, TypeError, "mask is a list"),
    ({"stride": 0}, ValueError, "stride is 0"),
    ({"stride": (1, -1)}, ValueError, r"stride is \(1, -1\)"),
    ({"stride": (1, 1, 1)}, ValueError, "stride is .*2 spatial axes"),
    ({"stride": 1.0}, TypeError, "stride is 1.0"),
    ({"stride": True}, TypeError, "stride is True"),
    ({"stride": 2**64}, ValueError, f"stride is {2**64}"),
    ({"dilation": 0}, ValueError, "dilation is 0"),
    ({"dilation": (1, 3)}, ValueError, "spatial axis 1 the kernel spans 7.*size 6"),
    ({"padding": -1}, ValueError, "padding is -1"),
    ({"padding": None}, TypeError, "padding is None"),
    ({"padding": "SAME"}, ValueError, "padding is 'SAME'"),
    ({"padding": (1, 1, 1, 1)}, ValueError, "padding is .*2 spatial axes"),
    ({"padding": (1, (1, 1, 1))}, ValueError, r"padding is .*\(before, after\)"),
    ({"padding": (5, 0), "padding_mode": "reflect"}, ValueError, "5 on spatial axis 0.*at most 4"),
    ({"padding": (0, 7), "padding_mode": "circular"}, ValueError, "7 on spatial axis 1.*at most 6"),
    ({"padding_mode": None}, TypeError, "padding_mode is None"),
    ({"groups": 2.0}, TypeError, "groups is 2.0"),
    ({"x": ones((1,) * 19), "weight": ones((1,) * 19)}, ValueError, "weight gives 17 spatial"),
)
def test_conv(change, error, message):
    assert_refused(sc.conv, {"x": ones(X), "weight": ones(WEIGHT)} | change, error, message)


@rows(
    ({"weight": ones(WEIGHT)}, ValueError, "x has 4 channels.*takes 6"),
    ({"bias": ones(4)}, ValueError, r"bias has shape \[4\].*\[6\]"),
    ({"groups": 3}, ValueError, "groups is 3"),
    ({"mask": ones(1, 2)}, ValueError, r"mask has shape \[1, 2\].*\[3, 4\]"),
    ({"output_padding": (0, 1)}, ValueError, "output_padding is 1 on spatial axis 1"),
    ({"output_padding": -1}, ValueError, "output_padding is -1"),
    ({"padding": (0, 2)}, ValueError, "spatial axis 1.*must leave at least one"),
)
def test_conv_transpose(change, error, message):
    valid = {"x": ones(2, 4, 1, 2), "weight": ones(4, 6, 3, 3)}
    assert_refused(sc.conv_transpose, valid | change, error, message)


def operator_arguments():
    return {
        "x": ones(X),
        "weight": ones(WEIGHT),
        "bias": None,
        "mask": None,
        "output_size": [3, 4],
        "stride": [1, 1],
        "padding": [0, 0],
        "dilation": [1, 1],
        "groups": 1,
        "transposed": False,
        "padding_mode": "zeros",
        "backend": "current",
    }


def call_operator(**arguments):
    return (torch.ops.skimconv.conv_into if "out" in arguments else torch.ops.skimconv.conv)(
        **arguments
    )


def call_backward(bias, **arguments):
    valid = {"grad": ones(OUT), "wanted": [True, True, bias is not None]}
    return torch.ops.skimconv.conv_backward(**valid | arguments)


BAD_SETTINGS = [
    ({"output_size": [3]}, ValueError, "output_size"),
    ({"output_size": [3, -4]}, ValueError, "output_size is -4 on spatial axis 1"),
    ({"stride": [0, 1]}, ValueError, "stride on spatial axis 0 is 0"),
    ({"dilation": [1, -1]}, ValueError, "dilation on spatial axis 1 is -1"),
    ({"padding": [2**40, 0]}, ValueError, "padding on spatial axis 0"),
    ({"stride": [9, 1], "padding_mode": "circular"}, ValueError, "on spatial axis 0.*at most 5"),
    ({"backend": "fast"}, ValueError, "backend is 'fast'"),
]


@rows(*BAD_TENSORS, *BAD_SETTINGS)
def test_the_operators_check_for_themselves(change, error, message):
    assert_refused(call_operator, operator_arguments() | change, error, message)
    if "bias" not in change:
        with pytest.raises(error, match=message):
            call_backward(**operator_arguments() | change)


@rows(
    ({"grad": ones(2, 6, 3, 3)}, ValueError, r"grad has shape \[2, 6, 3, 3\]"),
    ({"grad": ones(OUT).half()}, TypeError, "grad is torch.float16"),
    ({"grad": freed(*OUT)}, ValueError, "grad needs"),
    ({"wanted": [True]}, ValueError, r"wanted is \[True\]"),
)
def test_the_backward_operator(change, error, message):
    with pytest.raises(error, match=message):
        call_backward(**operator_arguments() | change)


def through_function(**change):
    return sc.conv(**{"x": ones(X), "weight": ones(WEIGHT)} | change)


def through_operator(**change):
    return call_operator(**operator_arguments() | change)


each_door = pytest.mark.parametrize("call", [through_function, through_operator])


@each_door
@rows(
    ({"out": ones(2, 6, 3, 3)}, ValueError, r"out has shape \[2, 6, 3, 3\].*\[2, 6, 3, 4\]"),
    ({"out": ones(2, 6, 4, 4)}, ValueError, "out has shape"),
    ({"out": ones(0)}, ValueError, "out has shape"),
    ({"out": ones(OUT).double()}, TypeError, "out is torch.float64"),
    ({"out": ones(OUT[1:]).expand(OUT)}, ValueError, "out .*overlaps itself"),
    ({"out": ones(144).as_strided(OUT, (72, 12, 3, 1))}, ValueError, "out .*overlaps itself"),
)
def test_bad_out_is_left_as_it_was(call, change, error, message):
    before = change["out"].clone()
    with pytest.raises(error, match=message):
        call(**change)
    assert torch.equal(change["out"], before)


@each_door
def test_out_without_memory(call):
    with pytest.raises(ValueError, match="out is on meta"):
        call(out=ones(OUT, device="meta"))
    with pytest.raises(ValueError, match="out needs 576 bytes"):
        call(out=freed(*OUT, kept_bytes=572))


@each_door
@pytest.mark.parametrize(
    ("name", "shape"), [("x", X), ("weight", WEIGHT), ("bias", (6,)), ("mask", (3, 4))]
)
def test_out_sharing_one_element_with_an_operand(call, name, shape):
    memory = ones(400)
    operand = memory[143:][: np.prod(shape)].view(shape)
    with pytest.raises(ValueError, match=f"out shares memory with {name}"):
        call(out=memory[:144].view(OUT), **{name: operand})
    assert (memory == 1).all()


@each_door
def test_out_made_in_inference_mode(call):
    with torch.inference_mode():
        out = ones(OUT)
    with pytest.raises(ValueError, match="out was made in inference mode"):
        call(out=out)
    assert (out == 1).all()


@pytest.mark.parametrize("name", ["x", "weight", "bias", "out"])
def test_out_with_a_tensor_that_requires_grad(name):
    tensors = {"x": ones(X), "weight": ones(WEIGHT), "bias": ones(6), "out": ones(OUT)}
    tensors[name].requires_grad_()
    with pytest.raises(ValueError, match=f"{name} requires grad"):
        sc.conv(**tensors)
    assert (tensors["out"] == 1).all()


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("dtype", [torch.quint8, torch.bits8, torch.uint4], ids=str)
@pytest.mark.parametrize("wrap", [torch.clone, sc.PrunedWeight.from_dense], ids=["dense", "pruned"])
def test_masks_whose_elements_are_not_plain_numbers(dtype, wrap, backend):
    if dtype == torch.quint8:
        mask = torch.quantize_per_tensor(torch.ones(2, 2), 1.0, 0, dtype)
    else:
        mask = torch.ones(2, 2, dtype=torch.uint8).view(dtype)
    with pytest.raises(TypeError, match=f"mask is {dtype}, but must hold booleans or numbers"):
        sc.conv(torch.ones(1, 1, 4, 4), wrap(torch.ones(1, 1, 3, 3)), mask=mask)
