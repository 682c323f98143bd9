"""`mask=` and `out=`."""

import math

import pytest
import torch

import skimconv as sc
from support.cases import case
from support.compare import assert_exact
from support.tensors import (
    LAYOUTS,
    channels_last,
    integers,
    random_mask,
    reversed_axes,
    sliced,
)

pytestmark = pytest.mark.usefixtures("backend")

PROBLEM = case((7, 9), (3, 3), padding=1)
each_problem = pytest.mark.parametrize(
    "problem",
    [
        PROBLEM,
        case((7, 9), (3, 3), 1, 1, groups=9, padding=1),
        case((4, 5), (3, 2), transposed=True, stride=(2, 3), output_padding=1),
        case((3, 4, 2, 5), (2, 2, 1, 3), padding="same"),
    ],
    ids=str,
)


@each_problem
@pytest.mark.parametrize("leading", [(), (2,), (2, 1), (1,), (1, 1)], ids=str)
@pytest.mark.interpreted(every=9)
def test_every_shape_of_mask(problem, leading):
    mask = random_mask(*leading, *problem.output_shape[2:])
    problem.check(mask=mask)
    problem.check_gradients(mask=mask)


@pytest.mark.parametrize(
    ("dtype", "active"),
    [
        (torch.uint8, 128),
        (torch.int8, -1),
        (torch.int16, 256),
        (torch.int32, 2**16),
        (torch.int64, 2**32),
        (torch.float16, 0.25),
        (torch.bfloat16, -0.5),
        (torch.float32, math.nan),
        (torch.float64, 1e-300),
        (torch.complex64, 1j),
    ],
    ids=str,
)
def test_any_non_zero_of_any_dtype_is_active(dtype, active):
    flags, operands = PROBLEM.mask(), PROBLEM.integers()
    mask = torch.full(flags.shape, -0.0).to(dtype).masked_fill(flags, active)
    assert_exact(PROBLEM.run(*operands, mask=mask), PROBLEM.expected(*operands, mask=flags))


@pytest.mark.parametrize(
    "lay_out",
    [sliced, reversed_axes, lambda mask: mask[..., :1].expand_as(mask)],
    ids=["sliced", "reversed_axes", "expanded"],
)
@pytest.mark.interpreted
def test_strided_masks(lay_out):
    mask = lay_out(PROBLEM.mask())
    PROBLEM.check(mask=mask)
    PROBLEM.check_gradients(mask=mask)


@each_problem
@pytest.mark.interpreted(every=4)
def test_single_full_and_clustered_masks(problem):
    first, last, block = (problem.mask(0) for _ in range(3))
    first.view(-1)[0] = last.view(-1)[-1] = block[1, 1:3, 1:] = True
    for mask in first, last, ~last, block, problem.mask(1):
        problem.check(mask=mask)


@pytest.mark.interpreted
def test_a_mask_is_read_on_every_call():
    mask = PROBLEM.mask()
    PROBLEM.check(mask=mask)
    mask.data.logical_not_()
    PROBLEM.check(mask=mask)


@each_problem
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("operand", range(3), ids=["x", "weight", "bias"])
@pytest.mark.interpreted(every=7)
def test_non_finite_operands_never_reach_outside_the_mask(problem, operand, poison):
    operands, mask = problem.integers(), problem.mask()
    operands[operand].fill_(poison)
    outside = ~mask[:, None].expand(problem.output_shape)
    y = problem.run(*operands, mask=mask)
    assert not y[outside].any()
    assert not y.isfinite().all()
    out = torch.full(problem.output_shape, 7.0)
    assert (problem.run(*operands, mask=mask, out=out)[outside] == 7).all()


@each_problem
@pytest.mark.interpreted(every=4)
def test_the_gradient_outside_the_mask_is_ignored(problem):
    mask = problem.mask()
    grad = integers(*problem.output_shape).masked_fill(~mask[:, None], math.nan)
    for lay_out in torch.Tensor.contiguous, channels_last:
        problem.check_gradients(grad=lay_out(grad), mask=mask)


@each_problem
@pytest.mark.parametrize("layout", sorted(LAYOUTS))
@pytest.mark.interpreted(every=5)
def test_out_is_overwritten_inside_the_mask_and_kept_outside(problem, layout):
    for mask in None, problem.mask(0.3):
        problem.check(mask=mask, out=LAYOUTS[layout](torch.full(problem.output_shape, math.nan)))
    problem.check(mask=problem.mask(0.3), out=LAYOUTS[layout](integers(*problem.output_shape)))


@pytest.mark.interpreted
def test_an_all_zero_mask_keeps_all_of_out():
    before = integers(*PROBLEM.output_shape)
    assert_exact(PROBLEM.run(*PROBLEM.integers(), mask=PROBLEM.mask(0), out=before.clone()), before)


@pytest.mark.interpreted
def test_x_and_out_may_be_different_channels_of_one_buffer():
    x, weight, bias = PROBLEM.integers()
    buffer = channels_last(torch.full((2, 10, 7, 9), math.nan))
    buffer[:, :3] = x
    PROBLEM.check(buffer[:, :3], weight, bias, out=buffer[:, 4:9])
    assert_exact(buffer[:, :3], x)
    assert buffer[:, [3, 9]].isnan().all()


def test_autograd_notices_that_out_was_overwritten():
    out = torch.ones(PROBLEM.output_shape)
    product = (torch.ones((), requires_grad=True) * out).sum()
    PROBLEM.run(*PROBLEM.integers(), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_parameters_may_be_used_with_out_under_no_grad():
    operands = [torch.nn.Parameter(each) for each in PROBLEM.integers()]
    with torch.no_grad():
        assert not PROBLEM.check(*operands, out=torch.zeros(PROBLEM.output_shape)).requires_grad


def test_large_fresh_outputs_are_zero_outside_the_mask():
    """From 32 MiB on, they are cleared by another means. This size ends inside a page."""
    x, weight = channels_last(torch.ones(1, 2, 725, 727)), torch.ones(17, 2, 1, 1)
    mask = torch.zeros(725, 727, dtype=torch.bool)
    mask[300, 5] = True
    for _ in range(2):
        sc.conv(x, weight)  # leaves used memory for the allocator to hand out again
        y = sc.conv(x, weight, mask=mask)
        assert y.nbytes > 32 << 20
        assert y[0, :, 300, 5].tolist() == [2] * 17
        assert y.count_nonzero() == 17
