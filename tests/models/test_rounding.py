"""Folding changes no more than rounding does, and `exact` allows only what a direct sum rounds."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import skimconv as sc
from models.networks import Lambda, assert_same, encoder, ready
from support.kernels import kernels_launched
from support.tensors import channels_last

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WRAPPERS = [sc.optimize, sc.Masked, sc.Stream]
ARITHMETIC = {
    "division": lambda x: (x / 41).floor(),
    "division by channel": lambda x: (x / x.new_tensor([41, 4, 49])[:, None, None]).floor(),
    "pressure": lambda x: (x + 101325 - 101325) / 3,
    "pressure as a product": lambda x: (x + 101325 - 101300) * 0.3,
    "rounding by a sum": lambda x: (x / 8 + 12582912) - 12582912,
    "sign of zero": lambda x: 1 / (x * -2),
}


def steps(wrapper, x):
    return [layer.operations for layer in sc.profile(wrapper, x, repeats=1).layers]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_gives_pytorchs_very_numbers(name, dtype, llvm):
    model = Lambda(ARITHMETIC[name]).eval()
    x = channels_last(41 * torch.arange(60).view(1, 3, 4, 5).to(dtype))
    assert torch.equal(sc.optimize(model)(x), model(x))


@pytest.mark.parametrize("name", [*ARITHMETIC][:5])
def test_also_after_a_convolution_that_is_exact(name, llvm):
    counting = nn.Conv2d(3, 3, 2, bias=False)
    nn.init.ones_(counting.weight)
    model = ready(Lambda(lambda x, conv: ARITHMETIC[name](conv(x)), counting))
    x = 41 * torch.randint(9, (1, 3, 9, 9)).float()
    assert torch.equal(sc.optimize(model)(x), model(x))


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize(
    ("weights", "inputs", "scale"),
    [
        (1, 8000, 2**-15),
        (100, 1e-3, 3e4),
        (torch.tensor([1e-3, 1, 1, 1]), torch.tensor([1e4, 1e-2, 1e-2, 1e-2]), 3e-3),
    ],
    ids=["underflow", "overflow", "underflow of one input"],
)
def test_float16_weights_stay_in_range(kind, weights, inputs, scale):
    conv, along = kind(4, 6, 3, bias=False), (-1, *[1] * (2 if kind is nn.Conv2d else 3))
    conv.weight.data *= torch.as_tensor(weights).view(along)
    model = ready(Lambda(lambda x, conv: conv(x) * scale, conv)).half()
    x = (torch.randn(2, 4, 9, 9) * torch.as_tensor(inputs).view(-1, 1, 1)).half()
    assert_same(sc.optimize(model)(x).double(), copy.deepcopy(model).double()(x.double()), 1.5e-3)


def test_one_large_filter_does_not_excuse_a_large_shift_of_another(llvm):
    conv, shift = ready(nn.Conv2d(64, 2, 3)), torch.tensor([1e6, 0]).view(2, 1, 1)
    conv.weight[1] *= 1000
    model, x = Lambda(lambda x, conv: conv(x) + shift, conv).eval(), torch.randn(1, 64, 6, 6)
    assert_same(sc.optimize(model)(x)[:, 0], model(x)[:, 0], 1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_ordinary_batch_norm_is_folded_unless_exact(dtype):
    model = ready(nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU())).to(dtype)
    model[1].weight[0] = 0
    x = torch.randn(1, 8, 9, 9).to(dtype)
    assert steps(sc.optimize(model), x) == [("conv2d", "batch_norm", "relu")]
    assert steps(sc.optimize(model, exact=True), x) == [("conv2d",), ("batch_norm", "relu")]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_exact_rounds_as_a_direct_sum_beside_highlights(wrap, llvm):
    model, x = ready(nn.Conv2d(16, 16, 3, bias=False)), channels_last(torch.rand(1, 16, 42, 42))
    x[..., ::7, ::9] *= 1e5
    expected = F.conv2d(x.double(), model.weight.double())
    bound = 9 * 16 * 2**-24 * F.conv2d(x.double(), model.weight.double().abs())
    assert ((sc.optimize(model)(x) - expected).abs() > bound).any()
    fast = wrap(model, exact=True)
    for each in fast, pickle.loads(pickle.dumps(fast)):
        with kernels_launched() as launched:
            assert ((each(x) - expected).abs() <= bound).all()
        assert "winograd" not in launched


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_exact_is_true_or_false(wrap):
    with pytest.raises(TypeError, match="exact is 'no', but must be True or False"):
        wrap(encoder(1), exact="no")
