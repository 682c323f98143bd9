"""Winograd's kernel. Every check also sees that it is the kernel that ran."""

import contextlib
import itertools
import math

import numpy as np
import pytest
import torch

from llvm.steering import each_tile, forcing
from skimconv import select
from skimconv.core.activation import RELU, Activation
from skimconv.core.layout import spec_of
from skimconv.core.problem import Conv, ConvInputs, Mode
from skimconv.geometry import Axis, Geometry
from skimconv.jit.target import use_target
from skimconv.jit.types import F32
from support import reference
from support.cases import case
from support.compare import assert_exact, assert_layout, assert_within_rounding
from support.kernels import kernels_launched
from support.tensors import (
    DTYPES,
    GUARDED_SIDES,
    channels_last,
    guarded,
    integers,
    random_mask,
    sliced,
    sliced_channels_last,
)

each_direction = pytest.mark.parametrize("transposed", [False, True], ids=["conv", "transposed"])
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def layer(spatial=(15, 17), inputs=16, outputs=16, *, outer=(), padding=1, **options):
    return case(spatial, (*outer, 3, 3), inputs, outputs, padding=padding, **options)


@pytest.fixture(autouse=True)
def _wherever_it_applies():
    with forcing("winograd_2x2", "channels_last(winograd_2x2)"):
        yield


@contextlib.contextmanager
def computed_by(name="winograd"):
    with kernels_launched() as names:
        yield
    assert names & {"direct", "winograd"} == {name}


def clustered_mask(problem):
    """Patches of 6 x 6 at odd offsets, which cut through quads, and a few stray pixels."""
    batch, _, *outer, height, width = problem.output_shape
    coarse = random_mask(batch, *outer, height // 6 + 2, width // 6 + 2, share=0.75)
    fine = coarse.repeat_interleave(6, -2).repeat_interleave(6, -1)
    mask = fine[..., 1 : height + 1, 3 : width + 3] ^ problem.mask(0.02)
    mask[0, ..., 0, 0] = mask[-1, ..., -1, -1] = True
    return mask


def nans(problem, dtype=torch.float32):
    return torch.full(problem.output_shape, math.nan, dtype=dtype)


def check(problem, dtype=torch.float32, lay_out=channels_last):
    """Exactly, with and without a mask, into NaN, with every operand beside an unreadable page."""
    for side, mask in itertools.product(GUARDED_SIDES, [None, clustered_mask(problem)]):
        x, weight, bias = problem.integers(dtype, most=3 if dtype.itemsize > 2 else 1)
        operands = [guarded(each, side) for each in (channels_last(x), weight, bias)]
        out = guarded(lay_out(nans(problem, dtype)), side)
        with computed_by():
            problem.check(*operands, mask=None if mask is None else guarded(mask, side), out=out)


@pytest.mark.parametrize(
    "problem",
    [
        layer(inputs=15),
        layer(outputs=15),
        layer(groups=2),
        layer((31, 33), stride=(1, 2)),
        layer(dilation=(2, 1)),
        layer(padding_mode="reflect"),
        layer((3, 15, 17), outer=(3,), stride=(2, 1, 1), transposed=True),
        case((15, 17), (3, 5), 16, 16),
        case((255,), (3,), 16, 16),
    ],
    ids=str,
)
def test_other_layers_stay_with_the_direct_kernel(problem):
    x, weight, bias = problem.integers()
    with computed_by("direct"):
        problem.check(channels_last(x), weight, bias)


def test_a_small_map():
    check(layer((5, 5), batch=1))


@pytest.mark.parametrize(
    "spatial",
    [(16, 16), (15, 16), (16, 15), (17, 19), (7, 31), (7, 32), (7, 33), (7, 67), (60, 4), (4, 60)],
    ids=str,
)
def test_even_and_odd_sizes(spatial):
    check(layer(spatial))


@each_direction
@pytest.mark.parametrize(
    "padding", [0, 1, "valid", "same", "full", (0, 2), [(2, 0), (0, 1)], [(0, 3), (5, 0)]], ids=str
)
def test_paddings(padding, transposed):
    check(layer((21, 22), padding=padding, transposed=transposed))


def test_tiles_that_lie_wholly_on_padding():
    check(layer((40, 20), padding=(5, 1), batch=1))
    check(layer((2, 10, 12), outer=(1,), padding=(2, 1, 1)))


@pytest.mark.parametrize(
    "problem",
    [
        layer((4, 9, 12), outer=(3,)),
        layer((4, 9, 12), outer=(3,), transposed=True),
        layer((3, 9, 12), outer=(1,), padding=(0, 1, 1)),
        layer((7, 9, 12), outer=(2,), stride=(2, 1, 1), dilation=(3, 1, 1)),
        layer((5, 9, 12), outer=(2,), dilation=(2, 1, 1), transposed=True),
        layer((3, 2, 8, 9), outer=(3, 3)),
        layer((2, 3, 8, 9), outer=(2, 3), padding="same", transposed=True),
    ],
    ids=str,
)
def test_three_and_four_dimensions(problem):
    check(problem)


@each_direction
@pytest.mark.parametrize(
    ("spatial", "outer", "padding"), [((15, 17), (), 1), ((16, 19), (), 0), ((3, 9, 12), (3,), 1)]
)
def test_the_input_gradient(spatial, outer, padding, transposed):
    problem = layer(spatial, 17, 19, outer=outer, padding=padding, transposed=transposed)
    x, weight, _ = problem.integers()
    grad = channels_last(integers(*problem.output_shape))
    for mask in None, problem.mask(0.9):
        y = problem.run(leaf := channels_last(x).requires_grad_(), weight, mask=mask)
        with computed_by():
            y.backward(grad)
        assert_exact(leaf.grad, problem.expected_gradients(grad, x, weight, mask=mask)[0])


@pytest.mark.parametrize(("inputs", "outputs"), [(17, 17), (23, 31), (31, 33), (32, 63), (33, 65)])
def test_channel_tails(inputs, outputs):
    check(layer(inputs=inputs, outputs=outputs))


@each_dtype
def test_each_dtype_with_the_output_in_both_layouts(dtype):
    for lay_out in channels_last, torch.Tensor.contiguous:
        check(layer(inputs=17, outputs=19), dtype, lay_out)


def test_channels_first_input_and_strided_operands():
    problem = layer(inputs=17, outputs=33)
    x, weight, bias = problem.integers()
    for mask in None, clustered_mask(problem) | problem.mask(0.6):
        with computed_by():
            assert_layout(problem.check(x, weight, bias, mask=mask), channels_last=False)
            problem.check(channels_last(x), channels_last(weight), mask=mask)
            operands = sliced_channels_last(x), sliced(weight), sliced(bias)
            problem.check(*operands, mask=mask, out=sliced(nans(problem)))


@each_tile
def test_every_tile(target):
    (tile,) = target.machine.tiles
    width = tile.vectors * target.lanes(F32)
    whole = -(-17 // width) * width
    with use_target(target):
        for spatial, outputs in ((16, 30), whole), ((21, 21), whole - 1), ((13, 33), whole + 1):
            check(layer(spatial, 17, outputs, batch=1))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(layer((61, 53), 16, 31), id="many quads"),
        pytest.param(layer((18, 20), 201, 131), id="several slabs"),
    ],
)
def test_work_split_into_many_tasks(problem, threads, set_threads):
    set_threads(threads)
    x, weight, bias = problem.integers()
    for mask in None, clustered_mask(problem):
        with computed_by():
            problem.check(channels_last(x), weight, bias, mask=mask, out=nans(problem))


@pytest.mark.parametrize(
    ("activation", "function", "adds"),
    [
        (RELU, lambda y: np.maximum(y, 0), False),
        (Activation("leaky_relu", (0.25,)), lambda y: np.maximum(y, y / 4), True),
    ],
    ids=["relu", "residual and leaky relu"],
)
def test_fused_activation_and_residual(activation, function, adds):
    problem = layer(inputs=17, outputs=19)
    x, weight, bias = problem.integers()
    x, geometry = channels_last(x), Geometry(tuple(Axis(n, n, 3, 1, 1, 1) for n in problem.spatial))
    fused = {"is_into": True, "activation": activation, "has_residual": adds, "mode": Mode.MASKED}
    layouts, masks = [channels_last, torch.Tensor.contiguous], [None, clustered_mask(problem)]
    for lay_out, mask, side in itertools.product(layouts, masks, GUARDED_SIDES):
        residual = guarded(lay_out(integers(*problem.output_shape)), side) if adds else None
        y = lay_out(nans(problem))
        choice = select.LLVM.choice(Conv(*map(spec_of, (x, weight, y)), geometry, **fused))
        region = None if mask is None else select.LLVM.region(mask[:, None])
        with computed_by():
            choice.run(ConvInputs(x, weight, bias, None, residual, {}), y, region)
        total = problem.expected(x, weight, bias) + (reference.as_array(residual) if adds else 0)
        assert_exact(y, np.where(reference.active(mask, y.shape), function(total), math.nan))


@each_direction
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_input_reaches_exactly_the_outputs_whose_window_holds_it(poison, transposed):
    problem = layer((21, 22), transposed=transposed)
    x, weight, bias = problem.integers()
    poisoned = random_mask(2, 1, 21, 22, share=0.03)
    is_reached = torch.nn.functional.max_pool2d(poisoned.float(), 3, 1, 1) > 0
    expected = np.where(is_reached, math.nan, problem.expected(x, weight, bias))
    x[:, 5:6].masked_fill_(poisoned, poison)
    for mask in None, ~is_reached:
        with computed_by():
            y = problem.run(channels_last(x), weight, bias, mask=mask)
        if poison == math.inf:  # which gives an infinity or NaN
            y = y.masked_fill(y.isinf(), math.nan)
        assert_exact(y, np.where(reference.active(mask, y.shape), expected, 0))


@each_dtype
@pytest.mark.parametrize("outer", [(), (2,)], ids=["2-D", "3-D"])
def test_random_input_is_within_rounding(outer, dtype):
    """An output is a sum of signed terms g * d / 2^k, for weights g and inputs d of its window.

    Along one axis, the first output of a pair is g0 (d0 - d2) + (g0 + g1 + g2) (d1 + d2) / 2 +
    (g0 - g1 + g2) (d2 - d1) / 2, and the second is its mirror image. So each g meets each d with
    factors whose sizes add to at most 2, and along both axes to at most 4. A term is rounded twice
    with the input, four times with the weight, once for each of the n channels and outer taps that
    are summed, four times with the output and once with the bias: n + 11 times.
    """
    problem = layer((*outer, 15, 17), outer=outer, padding=(*[0] * len(outer), 1, 1))
    x, weight, bias = problem.randoms(dtype)
    x *= 10 ** torch.randint(-3, 2, x[:, :1].shape).to(dtype)  # neighbours of unlike size
    with computed_by():
        y = problem.run(channels_last(x), weight, bias)
    sums = weight.double().abs().sum((-2, -1), keepdim=True).expand_as(weight)
    magnitude = problem.expected(x.abs(), 4 * sums, bias.abs())
    terms = problem.inputs * math.prod(outer) + 11
    assert_within_rounding(y, problem.expected(x, weight, bias), magnitude, terms)
