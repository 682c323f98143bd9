"""TF32's factors are rounded, and each drop-in uses it only where its original does."""

import contextlib
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import skimconv as sc
import skimconv.compat.minkowski as me
from skimconv.compat import spconv
from support.cases import case
from triton_backend.watching import launches

pytestmark = [
    pytest.mark.usefixtures("triton", "tf32_card"),
    pytest.mark.skipif(bool(torch.version.hip), reason="AMD's cards take float32 as it is"),
]
each_setting = pytest.mark.parametrize("is_allowed", [False, True])

ULP = 2.0**-10  # of TF32, from 1 to 2
NEAREST = {
    1 + ULP: 1 + ULP,
    1 + ULP / 2 - 2.0**-23: 1,
    1 + ULP / 2: 1 + ULP,
    -1 - ULP / 2: -1 - ULP,
    2 - 2.0**-23: 2,
    math.inf: math.inf,
    -math.inf: -math.inf,
}
NAN_BITS = 0x7F800001, 0x7FFFFFFF, -1  # which cutting off or a carry would turn into numbers


def precisions(seen):
    return [each.arguments["PRECISION"] for each in seen if "PRECISION" in each.arguments]


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("rounded", ["x", "weight", "x for the weight", "grad for the weight"])
def test_each_factor_is_rounded_to_the_nearest(rounded, is_sparse):
    nans = torch.tensor(NAN_BITS, dtype=torch.int32).view(torch.float32)
    numbers, one = torch.cat([torch.tensor([*NEAREST]), nans]), torch.ones(1)
    expected = torch.tensor([*NEAREST.values(), *[math.nan] * len(nans)])
    x, weight, grad = {
        "x": (numbers.view(1, 1, -1), one.view(1, 1, 1), None),
        "weight": (one.view(1, 1, 1), numbers.view(-1, 1, 1), None),
        "x for the weight": (numbers.view(1, -1, 1), torch.ones(1, len(numbers), 1), one),
        "grad for the weight": (one.view(1, 1, 1), torch.ones(len(numbers), 1, 1), numbers),
    }[rounded]
    weight = weight.clone().requires_grad_()
    y = sc.conv(sc.SparseTensor.from_dense(x), weight).features if is_sparse else sc.conv(x, weight)
    found = y if grad is None else torch.autograd.grad(y, weight, grad.view(y.shape))[0]
    torch.testing.assert_close(found.flatten(), expected, rtol=0, atol=0, equal_nan=True)


@each_setting
def test_it_follows_pytorchs_switch(is_allowed, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", is_allowed)
    problem = case((5,), (3,))
    for dtype in torch.float32, torch.float64:
        x, weight, bias = problem.integers(dtype)
        with launches() as seen:
            problem.check_gradients(x, weight, bias)
            sc.conv(sc.SparseTensor.from_dense(x), weight)
        assert {*precisions(seen)} == {"tf32" if is_allowed and dtype == torch.float32 else "ieee"}


def check_layer(is_allowed, forward, watcher=contextlib.nullcontext):
    features, indices = torch.ones(3, 2, requires_grad=True), torch.tensor([[0, 0], [0, 1], [0, 3]])
    with launches() as seen:
        with watcher():
            y = forward(features, indices.int())
        y.sum().backward()
    assert precisions(seen) == ["tf32" if is_allowed else "ieee"] * 3


@each_setting
@pytest.mark.parametrize("how", ["eager", "watched", "compiled"])
def test_spconv_follows_its_constant(how, is_allowed, monkeypatch):
    assert spconv.constants.SPCONV_ALLOW_TF32 is False
    monkeypatch.setattr(spconv.constants, "SPCONV_ALLOW_TF32", is_allowed)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", not is_allowed)
    layer = spconv.SubMConv1d(2, 2, 3) if how == "eager" else spconv.SparseConv1d(2, 2, 3)
    run = torch.compile(layer, backend="aot_eager") if how == "compiled" else layer
    check_layer(
        is_allowed,
        lambda *rows: run(spconv.SparseConvTensor(*rows, [4], 1)).features,
        (lambda: FlopCounterMode(display=False)) if how == "watched" else contextlib.nullcontext,
    )


@each_setting
def test_minkowski_follows_the_switch_for_matrix_products(is_allowed, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", not is_allowed)
    layer = me.MinkowskiConvolution(2, 2, 3, dimension=1)
    torch.backends.cuda.matmul.allow_tf32 = is_allowed
    try:
        check_layer(is_allowed, lambda *rows: layer(me.SparseTensor(*rows)).F)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
