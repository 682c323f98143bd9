"""Dtypes, layouts, masks, and each choice of gradients."""

import itertools

import pytest
import torch

from depthwise.checks import channels_last, check, contiguous, each_layout, launches, layer
from support.compare import assert_exact, assert_within_rounding
from support.tensors import DTYPES, LAYOUTS, integers

SMALL = layer((9, 11), (3, 3), padding=1)
STRIDED = layer((11, 13), (3, 3), stride=2, padding=1)
TRANSPOSED = layer((5, 7), (3, 3), transposed=True, stride=2, padding=1, output_padding=1)
MULTIPLIED = layer((9, 11), (3, 3), 5, multiplier=2, padding=1)
WIDE = layer((70,), (31,), padding=[(30, 0)])


@each_layout
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_exactly(dtype, lay_out):
    check(SMALL, lay_out, dtype=dtype)


@each_layout
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_lose_no_precision(dtype, lay_out):
    x, weight, bias = SMALL.randoms(dtype)
    grad = torch.randn(SMALL.output_shape).to(dtype)

    def reference(grad, x, weight, bias):
        return SMALL.expected(x, weight, bias), *SMALL.expected_gradients(grad, x, weight)

    operands = lay_out(x), weight, bias
    found = SMALL.run(*operands), *SMALL.gradients(lay_out(grad), *operands)
    expected = reference(grad, x, weight, bias)
    magnitudes = reference(grad.abs(), x.abs(), weight.abs(), bias.abs())
    terms = [SMALL.terms] * 2 + [grad[:, 0].numel()] * 2
    for arguments in zip(found, expected, magnitudes, terms, strict=True):
        assert_within_rounding(*arguments)


@pytest.mark.parametrize("grad_layout", LAYOUTS)
@pytest.mark.parametrize("x_layout", LAYOUTS)
def test_any_layout_of_x_with_any_of_the_gradient(x_layout, grad_layout):
    check(SMALL, LAYOUTS[x_layout], grad_layout=LAYOUTS[grad_layout])


@each_layout
@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_of_the_weight(name, lay_out):
    x, weight, bias = SMALL.integers()
    SMALL.check(lay_out(x), LAYOUTS[name](weight), bias)
    SMALL.check_gradients(lay_out(x), LAYOUTS[name](weight), bias)


@each_layout
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 19, 1, 1), (1, 1, 9, 11)], ids=str)
def test_expanded_gradients_as_from_a_sum_or_a_mean(shape, lay_out):
    x, weight, bias = SMALL.integers()
    grad = integers(*shape).expand(SMALL.output_shape)
    SMALL.check_gradients(lay_out(x), weight, bias, grad=grad)


@each_layout
@pytest.mark.parametrize("problem", [SMALL, MULTIPLIED], ids=str)
@pytest.mark.parametrize("wanted", [*itertools.product([False, True], repeat=3)][1:], ids=str)
def test_each_choice_of_gradients(wanted, problem, lay_out):
    x, weight, bias = problem.integers()
    grad = lay_out(integers(*problem.output_shape))
    leaves = [*map(torch.Tensor.requires_grad_, (lay_out(x), weight, bias), wanted)]
    problem.run(*leaves).backward(grad)
    expected = problem.expected_gradients(grad, x, weight)
    for leaf, gradient in itertools.compress(zip(leaves, expected, strict=True), wanted):
        assert_exact(leaf.grad, gradient)


@each_layout
def test_no_bias(lay_out):
    x, weight, _ = SMALL.integers()
    SMALL.check(lay_out(x), weight)
    SMALL.check_gradients(lay_out(x), weight)


@each_layout
@pytest.mark.parametrize("share", [0.1, 0.9])
@pytest.mark.parametrize("problem", [SMALL, STRIDED, TRANSPOSED, MULTIPLIED, WIDE], ids=str)
def test_masks(problem, share, lay_out):
    check(problem, lay_out, mask=problem.mask(share))


@each_layout
def test_a_mask_that_leaves_most_boxes_empty(lay_out):
    problem = layer((70, 100), (3, 3), padding=1)
    mask = torch.zeros(2, 70, 100, dtype=torch.bool)
    mask[0, 30:50, 25:67] = mask[1, -1, -1] = mask[1, 0, 0] = True
    check(problem, lay_out, mask=mask)


@pytest.mark.parametrize("share", [0, 0.01])
def test_masks_with_next_to_nothing(share):
    x, weight, bias = SMALL.integers()
    mask, grad = SMALL.mask(share), integers(*SMALL.output_shape)
    assert_exact(SMALL.run(x, weight, bias, mask=mask), SMALL.expected(x, weight, bias, mask))
    found = SMALL.gradients(grad, x, weight, bias, mask=mask)
    for pair in zip(found, SMALL.expected_gradients(grad, x, weight, mask), strict=True):
        assert_exact(*pair)


@each_layout
@pytest.mark.parametrize("out_layout", LAYOUTS)
def test_out_keeps_its_values_outside_the_mask(out_layout, lay_out):
    x, weight, bias = SMALL.integers()
    for mask in SMALL.mask(), None:
        out = LAYOUTS[out_layout](integers(*SMALL.output_shape))
        with launches() as plans:
            SMALL.check(lay_out(x), weight, bias, mask=mask, out=out)
        assert plans


@pytest.mark.parametrize("lay_out", [channels_last, contiguous])
def test_a_nan_stays_in_its_channel_and_its_window(lay_out):
    x, weight, bias = SMALL.integers()
    x[1, 17, 4, 10] = torch.nan
    assert SMALL.check(lay_out(x), weight, bias).isnan().sum() == 6
