"""The reference itself, against PyTorch where PyTorch has the operation."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings

from support.compare import assert_exact, assert_within_rounding
from support.strategies import PADDING_MODES, cases
from support.tensors import integers


def in_pytorch(case, x, weight, bias):
    options, rank = case.options, len(case.kernel)
    amounts = [amount for pair in options["padding"][::-1] for amount in pair]
    steps = {"stride": options["stride"], "dilation": options["dilation"], "groups": case.groups}
    if not case.transposed:
        padded = F.pad(x, amounts, options["padding_mode"].replace("zeros", "constant"))
        return getattr(F, f"conv{rank}d")(padded, weight, bias, **steps)
    whole = getattr(F, f"conv_transpose{rank}d")(
        x, weight, bias, output_padding=options["output_padding"], **steps
    )
    return F.pad(whole, [-amount for amount in amounts])


@pytest.mark.parametrize("transposed", [False, True])
def test_reference_agrees_with_pytorch(transposed):
    @settings(max_examples=40)
    @given(cases(transposed, PADDING_MODES))
    def agrees(case):
        operands = [each.requires_grad_() for each in case.integers(torch.float64)]
        mask = case.mask()
        y = in_pytorch(case, *operands) * mask[:, None]
        assert_exact(case.expected(*operands, mask=mask), y)
        grad = integers(*y.shape, dtype=y.dtype)
        found = case.expected_gradients(grad, *operands[:2], mask=mask)
        for ours, theirs in zip(found, torch.autograd.grad(y, operands, grad), strict=True):
            assert_exact(ours, theirs)

    agrees()


def test_rounding_bound_catches_lost_precision():
    left, right = torch.randn(2, 50, 30).double()
    expected, magnitude = (left * right).sum(1).numpy(), (left * right).abs().sum(1).numpy()
    assert_within_rounding((left.float() * right.float()).sum(1), expected, magnitude, 30)
    with pytest.raises(AssertionError, match="out of bounds"):
        assert_within_rounding((left.half() * right.float()).sum(1), expected, magnitude, 30)
