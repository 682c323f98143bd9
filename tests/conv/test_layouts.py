"""Tensors as they come, and the layout of what is returned."""

import pytest
import torch

from support.cases import case
from support.compare import assert_exact, assert_layout
from support.tensors import LAYOUTS, channels_last, integers, negated, sliced

pytestmark = pytest.mark.usefixtures("backend")

PROBLEMS = [
    case((9,), (3,), padding=1),
    case((6, 7), (3, 2), groups=2, padding=((1, 0), 1)),
    case((6, 7), (3, 3), 1, 1, groups=9, padding=1),
    case((4, 3, 5), (2, 3, 2), padding=1, padding_mode="reflect"),
    case((4, 3), (3, 3), groups=2, transposed=True, stride=2),
    case((3, 2, 3, 4), (2, 2, 1, 3), padding="same"),
]
each_problem = pytest.mark.parametrize("problem", PROBLEMS, ids=str)
IS_CHANNELS_LAST = {
    "contiguous": False,
    "channels_last": True,
    "sliced": False,
    "sliced_channels_last": True,
    "negated": False,
}


@each_problem
def test_every_layout_of_every_operand(problem):
    x, weight, bias = problem.integers()
    grad = integers(*problem.output_shape)
    for name, lay_out in LAYOUTS.items():
        odd_bias = negated(bias) if name == "negated" else sliced(bias)
        for operands in (lay_out(x), weight), (x, lay_out(weight), odd_bias):
            problem.check(*operands)
            problem.check_gradients(*operands, grad=lay_out(grad))


@each_problem
def test_output_is_channels_last_exactly_if_x_is(problem):
    x, weight, bias = problem.integers()
    for name, expected in IS_CHANNELS_LAST.items():
        for mask in None, problem.mask():
            for weights in weight, channels_last(weight):
                assert_layout(problem.run(LAYOUTS[name](x), weights, bias, mask=mask), expected)


@pytest.mark.parametrize("lay_out", [torch.Tensor.contiguous, channels_last])
@pytest.mark.interpreted
def test_one_channel_keeps_its_layout_as_in_pytorch(lay_out):
    problem = case((6, 7), (3, 3), inputs=1)
    x, weight, _ = problem.integers()
    assert_layout(problem.check(lay_out(x), weight), lay_out is channels_last)


@each_problem
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.interpreted(every=4)
def test_expanded_operands(problem, axis):
    x, weight, bias = problem.integers()
    grad = integers(*problem.output_shape)
    x, weight, grad = (each.narrow(axis, 0, 1).expand_as(each) for each in (x, weight, grad))
    problem.check(x, weight, bias[:1].expand_as(bias))
    problem.check_gradients(x, weight, grad=grad)


@each_problem
def test_without_a_batch_axis(problem):
    x, weight, bias = problem.integers()
    x, mask, grad = x[:1], problem.mask()[0], integers(*problem.output_shape[1:])
    expected = problem.expected(x, weight, bias, mask)[0]
    assert_exact(problem.run(x[0], weight, bias, mask=mask), expected)
    assert_layout(problem.run(channels_last(x)[0], weight)[None], channels_last=True)
    out = torch.zeros(expected.shape)
    assert problem.run(x[0], weight, bias, mask=mask, out=out) is out
    assert_exact(out, expected)
    (grad_x, _) = problem.gradients(grad, x[0], weight)
    assert_exact(grad_x, problem.expected_gradients(grad[None], x, weight)[0][0])


@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(case((4, 5), (3, 3), batch=0), id="no samples"),
        pytest.param(case((4, 5), (3, 3), batch=0, transposed=True), id="no samples, transposed"),
        pytest.param(case((3,) * 4, (2,) * 4, batch=0), id="no samples, 4-D"),
        pytest.param(
            case((4, 5), (3, 3), batch=0, padding=1, padding_mode="circular"),
            id="no samples, circular",
        ),
        pytest.param(case((4, 5), (3, 3), inputs=0), id="no input channels"),
        pytest.param(
            case((4, 5), (3, 3), inputs=0, padding=1, padding_mode="reflect"),
            id="no input channels, reflect",
        ),
        pytest.param(case((4, 5), (3, 3), outputs=0), id="no output channels"),
        pytest.param(case((0, 5), (3, 3), padding=2), id="nothing but padding"),
    ],
)
@pytest.mark.interpreted
def test_empty_operands(problem):
    operands, grad = problem.integers(), integers(*problem.output_shape)
    for mask in None, problem.mask():
        assert_exact(problem.run(*operands, mask=mask), problem.expected(*operands, mask=mask))
        expected = problem.expected_gradients(grad, *operands[:2], mask=mask)
        found = problem.gradients(grad, *operands, mask=mask)
        for gradient, wanted in zip(found, expected, strict=True):
            assert_exact(gradient, wanted)
