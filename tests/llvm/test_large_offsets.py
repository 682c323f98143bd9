"""Offsets beyond 2^31, in memory that is reserved but hardly touched."""

import math

import pytest
import torch

import skimconv as sc
from support import reference
from support.algorithms import chosen, preferring
from support.cases import case
from support.compare import assert_exact
from support.tensors import channels_last, integers, untouched

DTYPE = torch.bfloat16  # the fewest bytes to reserve


def spread(tensor, axis):
    """A copy whose last slice along `axis` lies more than 2^31 elements from its first."""
    strides = list(tensor.stride())
    strides[axis] = 2**31 // (tensor.shape[axis] - 1) + tensor.numel()
    memory = untouched(2**31 + tensor.shape[axis] * tensor.numel(), tensor.dtype)
    return memory.as_strided(tensor.shape, strides).copy_(tensor)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize(
    "problem",
    [
        case((4, 5), (3, 3), padding=1),
        case((4, 5), (3, 3), transposed=True, stride=2),
    ],
    ids=str,
)
def test_huge_strides(problem, axis):
    x, weight, bias = problem.integers(DTYPE, most=1)
    operands = spread(channels_last(x), axis), spread(weight, axis), spread(bias, 0)
    result = spread(integers(*problem.output_shape, dtype=DTYPE, most=1), axis)
    for mask in None, problem.mask(0.2):
        problem.check_gradients(*operands, grad=result, mask=mask)
    for mask in None, problem.mask():
        problem.check(*operands, mask=mask, out=result.fill_(math.nan))


def test_the_far_corner_of_a_huge_map():
    size, channels = 4100, 128
    count = size * size * channels
    assert count > 2**31
    x, out = (untouched(count, DTYPE).view(1, size, size, -1).movedim(-1, 1) for _ in range(2))
    corner = x[..., -4:, -4:].copy_(integers(1, channels, 4, 4, most=1))
    weight = integers(channels, channels, 3, 3, dtype=DTYPE, most=1)
    mask = untouched(size * size, torch.bool).view(size, size)
    mask[-3:, -2:] = True
    with preferring("direct"):
        sc.conv(x, weight, padding=1, mask=mask, out=out)
    assert_exact(out[..., -4:, -4:], reference.conv(corner, weight, padding=1, mask=mask[-4:, -4:]))


def test_a_mask_with_more_than_two_billion_positions():
    rows, columns = 2**16 + 1, 2**15
    line = integers(1, 2, 1, columns, dtype=DTYPE).abs()
    x, weight = channels_last(line).expand(1, 2, rows, columns), torch.ones(1, 2, 1, 1, dtype=DTYPE)
    mask = untouched(rows * columns, torch.bool).view(rows, columns)
    out = untouched(rows * columns, DTYPE).view(1, 1, rows, columns)
    mask[-1, ::3] = True
    sc.conv(x, weight, mask=mask, out=out)
    assert_exact(out[0, 0, -2:], line[0].sum(0) * mask[-2:])


def huge_batch(sample):
    """More than 2^31 elements, dense in memory, of which only the last sample is not zero."""
    batch = 2**31 // sample.numel() + 2
    x = untouched(batch * sample.numel(), DTYPE).view(batch, *sample.shape[2:], -1).movedim(-1, 1)
    x[-1:] = sample
    return x


def test_strided_windows_over_a_huge_batch():
    """The kernels visit every sample, but only a few pages of each."""
    sample = integers(1, 16, 1024, 64, dtype=DTYPE, most=1)
    x, options = huge_batch(sample), {"stride": (1022, 8)}
    weight, filters = (integers(16, inputs, 2, 2, dtype=DTYPE, most=1) for inputs in (16, 1))
    for name, kernel, dense, groups in (
        ("direct", weight, weight, 1),
        ("depthwise", filters, filters, 16),
        ("pruned_tiles", sc.PrunedWeight.from_dense(weight), weight, 1),
    ):
        with preferring(name), chosen() as names:
            y = sc.conv(x, kernel, groups=groups, **options)
        assert names == [name]
        assert_exact(y[-1:], reference.conv(sample, dense, groups=groups, **options))
        assert not y[:-1].any()
    assert_exact(sc.max_pool(x, 2, **options)[-1:], torch.max_pool2d(sample, 2, **options))


def test_blocks_at_the_end_of_a_huge_batch():
    sample = integers(1, 1024, 32, 32, dtype=DTYPE)
    x = huge_batch(sample)
    mask = torch.zeros(len(x), 32, 32)
    mask[-1, -1, -1] = 1
    blocks = sc.Blocks(mask, 4, 0)
    blocks.scatter(blocks.gather(x), x, add=True, inplace=True)
    sample[..., -4:, -4:] *= 2
    assert_exact(x[-1:], sample)
