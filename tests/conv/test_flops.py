"""What `FlopCounterMode` counts for convolutions of dense input."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import skimconv as sc


def flops(function, *operands, **options):
    """With those of the backward pass, if there is one."""
    with FlopCounterMode(display=False) as counter:
        y = function(*operands, **options)
        if y.requires_grad:
            y.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("trained", [(), (0,), (1,), (2,), (0, 1, 2)], ids=str)
@pytest.mark.parametrize(
    ("ours", "theirs"), [(sc.conv, F.conv2d), (sc.conv_transpose, F.conv_transpose2d)]
)
def test_a_dense_weight_counts_as_in_pytorch(ours, theirs, trained):
    operands = torch.randn(2, 4, 7, 6), torch.randn(4, 4, 3, 2), torch.randn(4)
    for number in trained:
        operands[number].requires_grad_()
    options = {"stride": 2, "padding": 1}
    assert flops(ours, *operands, **options) == flops(theirs, *operands, **options) > 0


@pytest.mark.parametrize("is_pruned", [False, True])
def test_only_stored_weights_and_marked_pixels_count(is_pruned):
    x, weight, mask = torch.randn(2, 4, 6, 6), torch.zeros(6, 2, 3, 3), torch.zeros(4, 4)
    weight[:5, 0, 1, 1], mask[0, :3] = 1, 7
    each_pixel = 2 * (5 if is_pruned else weight.numel())
    weight = sc.PrunedWeight.from_dense(weight) if is_pruned else weight
    assert flops(sc.conv, x, weight, groups=2) == 2 * 16 * each_pixel
    options = {"groups": 2, "mask": mask}
    assert flops(sc.conv, x, weight, **options) == 2 * 3 * each_pixel
    assert flops(sc.conv, x, weight, out=torch.zeros(2, 6, 4, 4), **options) == 2 * 3 * each_pixel
    assert flops(sc.conv, x.requires_grad_(), weight, **options) == 2 * 2 * 3 * each_pixel


@pytest.mark.parametrize("without_values", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_mask_without_values_counts_as_full(without_values):
    with without_values():
        x, weight, mask = torch.empty(1, 2, 5), torch.empty(3, 2, 1), torch.zeros(5)
        assert flops(sc.conv, x, weight, mask=mask) == 2 * 5 * 6
