"""First and second derivatives."""

import itertools
import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support.cases import case
from support.compare import assert_exact, assert_within_rounding
from support.strategies import PADDING_MODES, cases, seeds
from support.tensors import DTYPES, LAYOUTS, channels_last, integers

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("transposed", [False, True], ids=["conv", "transposed"])
def test_any_geometry(transposed):
    @settings(max_examples=40)
    @given(
        cases(transposed, PADDING_MODES, max_rank=4),
        st.sampled_from(sorted(LAYOUTS)),
        st.sampled_from([None, 0.1, 0.6]),
        seeds,
    )
    def is_exact(case, layout, share, seed):
        torch.manual_seed(seed)
        x, weight, bias = case.integers()
        mask = None if share is None else case.mask(share)
        case.check_gradients(LAYOUTS[layout](x), weight, bias, mask=mask, require=assume)

    is_exact()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("share", [None, 0.4])
@pytest.mark.parametrize("groups", [1, 13], ids=["dense", "depthwise"])
@pytest.mark.interpreted(every=5)
def test_random_numbers_err_only_by_rounding(groups, share, dtype, backend):
    problem = case((7, 9), (3, 3), 13 // groups, 13 // groups, groups=groups, padding=1)
    x, weight, bias = problem.randoms(dtype)
    grad = torch.randn(problem.output_shape).to(dtype)
    mask = None if share is None else problem.mask(share)
    positions = grad[:, 0].numel()
    for gradient, expected, magnitude, terms in zip(
        problem.gradients(grad, x, weight, bias, mask=mask),
        problem.expected_gradients(grad, x, weight, mask),
        problem.expected_gradients(grad.abs(), x.abs(), weight.abs(), mask),
        (problem.outputs * math.prod(problem.kernel), positions, positions),
        strict=True,
    ):
        assert gradient.dtype == dtype
        assert_within_rounding(gradient, expected, magnitude, terms)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("transposed", [False, True], ids=["conv", "transposed"])
@pytest.mark.parametrize("rank", [1, 2, 3, 4])
@pytest.mark.parametrize("dilation", [1, 2])
def test_16_bit_sums_round_once(dilation, rank, transposed, dtype, backend):
    options = {"transposed": transposed, "dilation": dilation, "padding": 1}
    problem = case((5,) * rank, (3,) * rank, batch=4, **options)
    x, weight, _ = problem.integers(dtype, most=60)  # exact in float32, but not in 16 bits
    x, weight, grad = x / 64, weight / 64, integers(*problem.output_shape, dtype=dtype, most=60)
    found = problem.run(x, weight), *problem.gradients(grad, x, weight)
    expected = problem.expected(x, weight), *problem.expected_gradients(grad, x, weight)[:2]
    for each, wanted in zip(found, expected, strict=True):
        assert_exact(each, torch.tensor(wanted).to(dtype))


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.interpreted(every=5)
def test_any_subset_of_the_gradients(mode, wanted):
    problem = case((5, 6), (3, 3), padding=1, padding_mode=mode)
    operands, grad = problem.integers(), integers(*problem.output_shape)
    for mask in None, problem.mask():
        leaves = [each.clone().requires_grad_(w) for each, w in zip(operands, wanted, strict=True)]
        problem.run(*leaves, mask=mask).backward(grad)
        expected = problem.expected_gradients(grad, *operands[:2], mask=mask)
        for leaf, gradient in itertools.compress(zip(leaves, expected, strict=True), wanted):
            assert_exact(leaf.grad, gradient)


@pytest.mark.interpreted
def test_backward_changes_none_of_its_inputs():
    problem = case((5, 6), (3, 3), padding=1, padding_mode="circular")
    tensors = [integers(*problem.output_shape), *problem.integers(), problem.mask()]
    copies = [tensor.clone() for tensor in tensors]
    problem.gradients(*tensors[:-1], mask=tensors[-1])
    assert all(map(torch.equal, tensors, copies))


def test_a_mask_changed_before_backward_raises():
    problem = case((5, 6), (3, 3))
    x, weight, _ = problem.integers()
    mask = problem.mask()
    y = problem.run(x.requires_grad_(), weight, mask=mask)
    mask.logical_not_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
@pytest.mark.parametrize("masked", [False, True], ids=["dense", "masked"])
@pytest.mark.parametrize(
    "problem",
    [
        case((4, 5), (2, 3), 2, 2, groups=2, stride=(1, 2), padding=(1, (2, 0))),
        case((5,), (3,), 2, 2, dilation=2, padding=2, padding_mode="reflect"),
        case((3, 2), (2, 3), 2, 2, transposed=True, stride=2, padding=1, output_padding=1),
        case((2, 3, 2, 2), (2, 2, 1, 2), 2, 2, padding="same"),
    ],
    ids=str,
)
@pytest.mark.interpreted(every=16)
def test_against_finite_differences(problem, masked, check):
    leaves = [each.requires_grad_() for each in problem.randoms(torch.float64)]
    mask = problem.mask() if masked else None
    assert check(lambda *operands: problem.run(*operands, mask=mask), leaves, fast_mode=True)


@pytest.mark.parametrize("transposed", [False, True], ids=["conv", "transposed"])
@pytest.mark.parametrize("stride", [(1, 2), (2, 2)], ids=str)
def test_strided_pointwise_layers_with_few_channels_last(stride, transposed):
    """PyTorch 2.13's own weight gradient is wrong at random on these, or corrupts memory."""
    options = {"output_padding": (stride[0] - 1, 1)} if transposed else {}
    for spatial, channels in itertools.product([(4, 2), (5, 7), (32, 32)], [2, 3, 7, 9, 17] * 2):
        problem = case(
            spatial, (1, 1), channels, channels, transposed=transposed, stride=stride, **options
        )
        x, weight, bias = problem.integers()
        grad = channels_last(integers(*problem.output_shape))
        problem.check_gradients(channels_last(x), channels_last(weight), bias, grad=grad)
