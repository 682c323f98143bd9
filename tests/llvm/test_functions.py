"""Each step of a formula over the whole range of float32, against float64."""

import functools
import math

import pytest
import torch
from torch.nn import functional as F

from llvm.plans import applied, each_target
from skimconv.backends.llvm.pointwise import Elementwise
from skimconv.backends.torch.functions import function_of
from skimconv.core.activation import Activation
from skimconv.core.operations import Formula
from support.compare import assert_exact

_EPS, _TINY = torch.finfo(torch.float32).eps, torch.finfo(torch.float32).tiny
_SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan]


@functools.cache
def everywhere():
    """All exponents, subnormal numbers included, and closely where the functions bend."""
    spread = torch.arange(1, 0x7F800000, 40009, dtype=torch.int32).view(torch.float32)
    close = torch.linspace(-110, 110, 100001)
    return torch.cat([spread, -spread, close, close / 16, torch.tensor(_SPECIAL)])


def evaluate(step, *inputs):
    formula = Formula.of(step, *range(len(inputs)))
    return applied(Elementwise, formula, inputs, torch.empty_like(inputs[0]))


def gelu(x):
    """Without the cancellation in PyTorch's."""
    return torch.where(x == -math.inf, 0, x * torch.special.erfc(-x / math.sqrt(2)) / 2)


# The step, its other operands, its meaning, and its error: in eps of the result, and absolute.
STEPS = {
    "exp": ("exp", [], torch.exp, 3, _TINY * _EPS),
    "log": ("log", [], torch.log, 3, 0),
    "softplus": ("softplus", [20.0], F.softplus, 5, _TINY * _EPS),
    "elu": ("elu", [1.5], lambda x: F.elu(x, 1.5), 4, _TINY * _EPS),
    "mish": ("mish", [], F.mish, 6, _TINY * 128),
    "rsqrt": ("rsqrt", [], torch.rsqrt, 1, 0),
    # The error of the logarithm grows with the result's exponent.
    "root": ("pow", [0.375], lambda x: x**0.375, 40, 0),
    "inverse power": ("pow", [-1.5], lambda x: x**-1.5, 120, _TINY),
    "sigmoid": (Activation("sigmoid"), [], torch.sigmoid, 4, _EPS / 64),
    "silu": (Activation("silu"), [], F.silu, 4, _EPS / 8),
    "tanh": (Activation("tanh"), [], torch.tanh, 12, 0),
    "gelu": (Activation("gelu"), [], gelu, 2, _EPS),
    "gelu_tanh": (
        Activation("gelu_tanh"),
        [],
        lambda x: F.gelu(x, approximate="tanh"),
        4,
        _EPS / 4,
    ),
    "hardsigmoid": (Activation("hardsigmoid"), [], F.hardsigmoid, 1, _EPS / 2),
    "hardswish": (Activation("hardswish"), [], lambda x: x * F.hardsigmoid(x), 2, _EPS),
}


@each_target
@pytest.mark.parametrize("name", STEPS)
def test_accuracy(target, dtype, name):
    (step, numbers, meaning, relative, absolute), x = STEPS[name], everywhere()
    found, expected = evaluate(step, x, *map(torch.tensor, numbers)), meaning(x.double())
    expected = expected.where(expected.float().isfinite(), expected.float())
    close = {"rtol": relative * _EPS, "atol": absolute, "equal_nan": True}
    torch.testing.assert_close(found.double(), expected, **close)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "maximum", "minimum"])
def test_special_values_in_pairs(name, dtype):
    left, right = torch.cartesian_prod(*[torch.tensor(_SPECIAL, dtype=dtype)] * 2).T.contiguous()
    assert_exact(evaluate(name, left, right), getattr(torch, name)(left, right))


@pytest.mark.parametrize("name", ["neg", "abs", "sqrt", "reciprocal"])
def test_exact_steps_keep_the_sign_of_zero(name):
    x = torch.tensor(_SPECIAL)
    assert_exact(1 / evaluate(name, x), 1 / getattr(torch, name)(x))


def test_softplus_in_pytorch_does_not_overflow_float16_below_its_threshold():
    x = torch.linspace(-30, 30, 241).half()
    softplus = function_of(Formula.of("softplus", 0, 1), x.shape)
    torch.testing.assert_close(softplus(x, torch.tensor(20.0)), F.softplus(x))
