"""Cases that other libraries got wrong, and the known answers of NNlib.jl's tests."""

import pytest
import torch

import skimconv as sc
from support.algorithms import preferring
from support.cases import case
from support.compare import assert_exact
from support.data import known_answers
from support.tensors import channels_last, integers, random_mask

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.interpreted
def test_bias_is_added_once_in_four_dimensions():
    y = sc.conv(torch.randn(2, 1, 5, 5, 5, 5), torch.zeros(1, 1, 3, 1, 1, 1), torch.ones(1))
    assert_exact(y, torch.ones(2, 1, 3, 5, 5, 5))


@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(case((1,) * 6, (1,) * 6), id="six axes of size 1"),
        pytest.param(case((1,) * 6, (1,) * 6, 1, 8, batch=1), id="one input element"),
        pytest.param(case((2, 3), (5, 7), padding=(2, 3)), id="kernel larger than input"),
        pytest.param(case((5, 5), (2, 2), padding=3), id="padding wider than kernel"),
        pytest.param(case((40,), (2,), stride=7), id="stride wider than kernel"),
        pytest.param(case((5,), (2,), stride=4, transposed=True), id="outputs that no tap meets"),
        pytest.param(case((20, 21), (15, 15), padding="same"), id="large kernel"),
    ],
)
def test_odd_geometry(problem):
    problem.check()
    problem.check_gradients()


@pytest.mark.interpreted
def test_groups_do_not_mix():
    x = torch.tensor([0.0, 0, 0, 1]).view(1, 4, 1, 1)
    assert sc.conv(x, torch.ones(16, 2, 1, 1), groups=2).flatten().tolist() == [0] * 8 + [1] * 8


@pytest.mark.interpreted
def test_one_contiguous_channel_with_channels_last_weights():
    problem = case((6, 7), (3, 3), inputs=1)
    x, weight, bias = problem.integers()
    assert problem.check(x, channels_last(weight), bias).is_contiguous()


def test_same_with_kernel_7_and_stride_2_on_224_pads_2_and_3():
    y = sc.conv(torch.ones(1, 1, 224), torch.ones(1, 1, 7), stride=2, padding="same")
    assert y.flatten().tolist() == [7 - 2] + [7] * 109 + [7 - 1, 7 - 3]


def test_one_channel_to_many_under_a_scattered_mask():
    problem = case((96, 96), (3, 3), 1, 64, batch=1, padding=1)
    problem.check(mask=random_mask(96, 96, share=0.05))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_mask_for_each_sample_with_stride_dilation_and_groups(transposed):
    options = {"stride": (2, 3), "dilation": (3, 2), "padding": 2}
    problem = case((11, 12), (3, 3), groups=2, batch=3, transposed=transposed, **options)
    mask = problem.mask(0.3)
    mask[0], mask[2] = False, True
    problem.check(mask=mask)
    problem.check_gradients(mask=mask)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.interpreted
def test_an_all_zero_mask_gives_zeros_forward_and_backward(transposed):
    problem = case((6, 7), (3, 3), transposed=transposed, stride=2)
    operands, mask = problem.integers(), problem.mask(0)
    assert_exact(problem.run(*operands, mask=mask), torch.zeros(problem.output_shape))
    gradients = problem.gradients(integers(*problem.output_shape), *operands, mask=mask)
    for gradient, operand in zip(gradients, operands, strict=True):
        assert_exact(gradient, torch.zeros_like(operand))


def test_nnlib_answers():
    for known in known_answers("nnlib", "conv"):
        x, weight = (
            torch.tensor([[known["inputs"][name]]], dtype=torch.float64, requires_grad=True)
            for name in "xw"
        )
        options = {name: known["args"][name] for name in ("stride", "padding", "dilation")}
        y = sc.conv(x, weight, **options)
        (y.square().sum() / 2).backward()
        found = {"y": y, "dx": x.grad, "dw": weight.grad}
        assert {name: found[name][0, 0].tolist() for name in found} == known["expected"], known[
            "id"
        ]


def test_one_dilated_tap_that_meets_only_padding(backend):
    """PyTorch 2.13 and 2.14 crash on this call as it stands."""
    x, bias = torch.ones(1, 1, 8).transpose(1, 2), torch.arange(16.0)
    y = sc.conv(x, torch.ones(16, 1, 1), bias, stride=2, padding=1, dilation=2, groups=8)
    assert torch.equal(y, bias.view(1, 16, 1).expand(1, 16, 2))


@pytest.mark.parametrize(("kernel", "stride", "padding", "dilation"), [(3, 2, 5, 2), (2, 3, 7, 3)])
def test_several_dilated_taps_that_meet_only_padding(kernel, stride, padding, dilation):
    """PyTorch 2.13 crashes on these too, on AVX-512."""
    x = channels_last(integers(2, 64, 8, 1)).requires_grad_()
    weight, bias = channels_last(integers(4, 64, 1, kernel)).requires_grad_(), integers(4)
    with preferring("torch"):
        y = sc.conv(x, weight, bias, (1, stride), (2, padding), (1, dilation))
        found = torch.autograd.grad(y.sum(), (x, weight))
    assert torch.equal(y, bias.view(4, 1, 1).expand_as(y))
    assert not any(each.any() for each in found)
