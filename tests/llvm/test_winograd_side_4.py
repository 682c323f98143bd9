"""Winograd's squares of 4 x 4, which only callers that keep their packed weights get."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import skimconv as sc
from llvm.steering import forcing
from skimconv import select
from skimconv.core.activation import IDENTITY, RELU
from skimconv.core.layout import spec_of
from skimconv.core.problem import Conv, ConvInputs, Mode
from skimconv.geometry import Axis, Geometry
from skimconv.jit.target import AVX2, AVX512, NEON, use_target
from support.algorithms import chosen
from support.cases import case
from support.kernels import kernels_launched
from support.reference import as_array
from support.tensors import GUARDED_SIDES, channels_last, guarded

FOUR, TWO = "winograd_4x4", "winograd_2x2"


@pytest.fixture(autouse=True)
def plans():
    """The names of those that are chosen."""
    with forcing(FOUR, f"channels_last({FOUR})", TWO, f"channels_last({TWO})"), chosen() as names:
        yield names


def geometry_of(problem):
    sizes = zip(problem.spatial, problem.output_shape[2:], problem.kernel, strict=True)
    axes = tuple(Axis(*each, 1, 1, problem.options["padding"]) for each in sizes)
    return Geometry(axes, transposed=problem.transposed)


def convolve(problem, inputs, out, mode, flags=None, activation=IDENTITY):
    specs = map(spec_of, (inputs.x, inputs.weight, out))
    adds = inputs.residual is not None
    conv = Conv(*specs, geometry_of(problem), None, True, activation, adds, mode)
    select.LLVM.choice(conv).run(inputs, out, None if flags is None else select.LLVM.region(flags))


def check(problem, flags=None, dtype=torch.float32, lay_out=channels_last):
    x, weight, bias = problem.randoms(dtype)
    residual, packings = lay_out(torch.randn(problem.output_shape).to(dtype)), {}
    expected = np.maximum(problem.expected(x, weight, bias) + as_array(residual), 0)
    tolerance = max(2e-5, 4 * torch.finfo(dtype).eps) * expected.std()
    for side in GUARDED_SIDES:
        out = guarded(lay_out(torch.full_like(residual, -1)), side)
        source, added = guarded(channels_last(x), side), guarded(residual, side)
        inputs = ConvInputs(source, weight, bias, None, added, packings)
        convolve(problem, inputs, out, Mode.WHOLE if flags is None else Mode.MASKED, flags, RELU)
        wanted = expected if flags is None else np.where(flags.numpy(), expected, -1)
        np.testing.assert_allclose(as_array(out), wanted, atol=tolerance, rtol=0)


def with_holes(problem):
    flags = torch.rand(problem.batch, 1, *problem.output_shape[2:]) < 0.99
    flags[..., 5:9, 3:14] = False
    return guarded(flags, "end")


PROBLEMS = [
    case((24, 24), (3, 3), 16, 16, padding=1),
    case((27, 41), (3, 3), 19, 33, padding=1),
    case((32, 25), (3, 3), 32, 24, padding=0),
    case((22, 23), (3, 3), 16, 17, padding=0, transposed=True),
    case((3, 23, 20), (2, 3, 3), 16, 16, padding=1),
]


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_whole_and_masked(problem, plans):
    check(problem)
    assert set(plans) == {FOUR}
    with kernels_launched() as launched:
        check(problem, with_holes(problem))
    assert "mark_full_squares" in launched


@pytest.mark.parametrize("target", [AVX512, NEON], ids=lambda target: target.machine.name)
def test_other_widths_a_planar_output_and_half_precision(target, plans):
    problem = case((27, 26), (3, 3), 17, 64, padding=1)
    with use_target(target.on_host()):
        check(problem, with_holes(problem), lay_out=torch.Tensor.contiguous)
        check(problem, dtype=torch.bfloat16)
    assert FOUR in plans


def test_float64_and_single_calls_keep_the_exact_squares(plans):
    problem = case((24, 24), (3, 3), 16, 16, padding=1)
    check(problem, dtype=torch.float64)
    with sc.backend("llvm"):
        problem.check()
    assert set(plans) == {TWO, f"channels_last({TWO})"}


def test_the_documented_bound_holds_for_inputs_of_every_size(plans):
    problem, out = case((24, 24), (3, 3), 16, 16, padding=1), torch.empty(2, 16, 24, 24)
    x, weight, bias = problem.randoms()
    x = channels_last(x * 10 ** (3 * torch.randn(x.shape)))
    convolve(problem, ConvInputs(x, weight, bias, packed={}), out, Mode.WHOLE)
    largest = F.max_pool2d(F.pad(x.abs().double(), [1] * 4), 6, 4)
    sums = torch.einsum("ncij,kc->nkij", largest, weight.abs().amax((2, 3)).double())
    bound = (
        (16 + 24) * 2**-24 * (583 * F.interpolate(sums, scale_factor=4) + bias.abs()[:, None, None])
    )
    assert set(plans) == {FOUR}
    assert (np.abs(as_array(out) - problem.expected(x, weight, bias)) <= bound.numpy()).all()


def test_stale_nan_outside_a_region_stays_out_of_it(llvm):
    model = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1) for _ in range(3))).eval()
    part, x, mask = sc.Masked(model), torch.randn(1, 16, 48, 48), torch.zeros(48, 48)
    part(torch.full_like(x, math.nan), mask=mask + 1)
    mask[3:38, 6:41] = 1
    torch.testing.assert_close(part(x, mask=mask), model(x) * mask, atol=1e-5, rtol=0)
    assert sc.profile(part, x, mask=mask, repeats=1).layers[1].algorithm == FOUR


@pytest.mark.parametrize("target", [AVX2, AVX512, NEON], ids=lambda target: target.machine.name)
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_a_stream_keeps_each_input_to_its_windows(problem, target, plans):
    x, weight, bias = problem.randoms()
    packings = {}

    def local(x):
        out = channels_last(torch.empty(problem.output_shape))
        inputs = ConvInputs(guarded(channels_last(x), "end"), weight, bias, packed=packings)
        with use_target(target.on_host()):
            convolve(problem, inputs, out, Mode.STREAM)
        return as_array(out)

    expected = local(x)
    assert plans[0] == FOUR
    for value in math.nan, math.inf, 1e3, 1e25:
        is_bad = torch.rand(x.shape) < 2e-4
        is_reached = problem.expected(is_bad.float(), weight.abs(), bias * 0) > 0
        found = local(x.masked_fill(is_bad, value))
        assert not np.allclose(found[is_reached], expected[is_reached])
        errors = np.abs(found - expected)[~is_reached]
        assert errors.max() < 1e-4 * expected.std()
