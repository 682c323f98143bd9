"""Bad input raises before any kernel runs, also after a good call and through `torch.ops`."""

import contextlib

import pytest
import torch

import skimconv as sc
from pruned.cases import LAYER
from support.compare import assert_exact


def resized(weight, size):
    weight.values.data = torch.ones(size)
    return weight


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_ARGUMENTS = [
    ("x", lambda x: x[:, :3], ValueError, "x has 3 channels"),
    ("x", lambda x: x[0, 0], ValueError, "x has shape"),
    ("x", torch.Tensor.double, TypeError, "weight is torch.float32, but must have the dtype of x"),
    ("x", torch.Tensor.int, TypeError, "x is torch.int32"),
    ("x", freed, ValueError, "x needs .* bytes"),
    ("weight", lambda w: w.to(torch.float16), TypeError, "weight is torch.float16"),
    ("weight", lambda w: w.to("meta"), ValueError, "weight is on meta"),
    ("weight", lambda w: resized(w, 3), ValueError, "one value for each position"),
    ("weight", lambda w: resized(w, (w.nnz, 1)), ValueError, "must have one axis"),
    ("weight", lambda w: w.with_values(freed(w.values)), ValueError, "values needs .* bytes"),
    ("weight", sc.PrunedWeight.to_sparse, TypeError, "weight is a torch.sparse_coo tensor"),
    ("weight", lambda _: sc.PrunedWeight.from_dense(torch.ones(6, 4)), ValueError, "kernel axes"),
    ("bias", lambda bias: bias[:5], ValueError, r"bias has shape \[5\]"),
    ("bias", torch.Tensor.double, TypeError, "bias is torch.float64"),
    ("bias", freed, ValueError, "bias needs .* bytes"),
    ("groups", lambda _: 2, ValueError, "groups=2 takes 8"),
    ("stride", lambda _: 0, ValueError, "stride is 0"),
    ("dilation", lambda _: 9, ValueError, "the kernel must fit"),
    ("padding_mode", lambda _: "mirror", ValueError, "padding_mode is 'mirror'"),
    ("mask", lambda _: torch.ones(9, 9), ValueError, "mask has shape"),
]


@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD_ARGUMENTS)
def test_bad_arguments(name, spoil, error, message, has_out, backend):
    x, values, bias = LAYER.integers()
    arguments = {"x": x, "weight": LAYER.weight.with_values(values), "bias": bias, "padding": 1}
    y = sc.conv(**arguments)
    out = y.clone() if has_out else None
    arguments[name] = spoil(arguments.get(name))
    with pytest.raises(error, match=message):
        sc.conv(**arguments, out=out)
    assert out is None or torch.equal(out, y)


def test_bad_out(backend):
    x, values, _ = LAYER.integers()
    out = torch.ones(LAYER.output_shape)
    with pytest.raises(ValueError, match="out has shape"):
        LAYER.run(x, values, out=out[:1])
    with pytest.raises(ValueError, match="out shares memory with values"):
        LAYER.run(x, out.flatten()[: len(values)], out=out)
    with pytest.raises(ValueError, match="weight requires grad"):
        LAYER.run(x, values.requires_grad_(), out=out)
    assert (out == 1).all()


def call_operator(x, values, positions, shape=LAYER.weight_shape):
    settings = LAYER.output_shape[2:], [1, 1], [1, 1], [1, 1], 1, False, "zeros", "current"
    return torch.ops.skimconv.pruned_conv(x, values, None, None, positions, shape, *settings)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda positions: positions + 200, ValueError, "outside the shape"),
        (lambda positions: positions - 200, ValueError, "outside the shape"),
        (lambda positions: positions // 2, ValueError, "duplicate"),
        (lambda positions: positions[1:], ValueError, "one value for each position"),
        (lambda positions: positions.to("meta"), ValueError, "positions is on meta"),
        (lambda positions: freed(positions.clone()), ValueError, "positions needs .* bytes"),
        (torch.Tensor.float, TypeError, "must hold integers"),
    ],
)
def test_the_operator_refuses_bad_positions(spoil, error, message, backend):
    x, values, _ = LAYER.integers()
    with pytest.raises(error, match=message):
        call_operator(x, values, spoil(LAYER.weight.pattern.positions))


def test_valid_positions_do_not_vouch_for_another_shape(backend):
    (x, values, _), own = LAYER.integers(), LAYER.weight.pattern.positions
    for positions in own, own.clone():
        call_operator(x, values, positions)
        with pytest.raises(ValueError, match="outside the shape"):
            call_operator(x, values, positions, (1, 4, 3, 3))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("is_own", [False, True])
def test_edited_positions_are_validated_again(is_own, mode, backend):
    x, values, _ = LAYER.integers()
    with mode():
        weight = sc.PrunedWeight.from_coo(LAYER.weight.indices, values, LAYER.weight_shape)
        positions = weight.pattern.positions if is_own else weight.pattern.positions.clone()
        assert_exact(call_operator(x, values, positions), LAYER.expected(x, values))
        positions.copy_(positions.flip(0))
        assert_exact(call_operator(x, values, positions), LAYER.expected(x, values.flip(0)))
        positions[0] = 10**9
        with pytest.raises(ValueError, match="outside the shape"):
            call_operator(x, values, positions)


def test_an_edit_that_hides_from_the_version_reaches_no_kernel(backend):
    (x, values, _), positions = LAYER.integers(), LAYER.weight.pattern.positions.clone()
    call_operator(x, values, positions)
    positions.data.fill_(10**9)
    assert_exact(call_operator(x[:1], values, positions), LAYER.expected(x[:1], values))
