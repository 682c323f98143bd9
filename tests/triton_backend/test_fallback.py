"""Where Triton cannot run, "auto" is "torch", which skips masked work too."""

import pytest
import torch

import skimconv as sc
from skimconv import select
from support.cases import case


@pytest.mark.parametrize("name", ["torch", "auto"])
def test_a_thin_mask_is_gathered_forward_and_backward(name, monkeypatch):
    monkeypatch.setattr(select, "_automatic", lambda _: select.ANY_DEVICE)
    problem = case((96, 96), (3, 3), 128, 128, batch=1, padding=1)
    (x, weight, _), mask = problem.integers(), problem.mask(0.005)
    leaves = x.requires_grad_(), weight.requires_grad_()
    with sc.backend(name), torch.autograd.profiler.profile(with_flops=True) as profile:
        y = problem.run(*leaves, mask=mask)
        found = torch.autograd.grad(y.sum(), leaves)
    assert not [each for each in profile.function_events if each.name == "aten::convolution"]
    dense_flops = 3 * 2 * y.numel() * weight[0].numel()
    assert 0 < sum(each.flops or 0 for each in profile.function_events) < dense_flops / 10
    expected = torch.nn.functional.conv2d(*leaves, padding=1) * mask
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(found, torch.autograd.grad(expected.sum(), leaves))
