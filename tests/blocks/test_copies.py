"""The operators on arbitrary boxes, against one slice at a time."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from skimconv.jit.target import AVX512, NEON, use_target
from skimconv.ops.blocks.grid import gather, scatter
from support.compare import assert_exact, assert_layout
from support.kernels import variants_used
from support.tensors import DTYPES, GUARDED_SIDES, LAYOUTS, guarded, integers, untouched

DENSE = ["contiguous", "channels_last"]


def overlaps(corners, extents, shape):
    """For each box that meets the tensor, what they share as an index into either."""
    for block, (sample, *starts) in enumerate(corners.tolist()):
        sides = zip(starts, extents, shape[2:], strict=True)
        spans = [(start, max(start, 0), min(start + extent, size)) for start, extent, size in sides]
        if 0 <= sample < shape[0] and all(low < high for _, low, high in spans):
            yield (
                (sample, ..., *(slice(low, high) for _, low, high in spans)),
                (block, ..., *(slice(low - start, high - start) for start, low, high in spans)),
            )


def gathered(x, corners, extents):
    stack = x.new_zeros(len(corners), x.shape[1], *extents)
    for in_x, in_stack in overlaps(corners, extents, x.shape):
        stack[in_stack] = x[in_x]
    return stack


def scattered(stack, corners, base, add):
    y = base.clone()
    for in_y, in_stack in overlaps(corners, stack.shape[2:], base.shape):
        y[in_y] = stack[in_stack] + (y[in_y] if add else 0)
    return y


def random_corners(count, shape, extents):
    """In no order: overlapping, over the edges and wholly outside."""
    columns = [
        torch.randint(-extent, size + 1, (count,))
        for extent, size in zip(extents, shape[2:], strict=True)
    ]
    samples = torch.randint(shape[0], (count,))
    samples[3::7], samples[5::7] = -1, shape[0]
    return torch.stack([samples, *columns], 1)


def check_copies(shape, extents, count, arrange, arrange_stack=None, dtype=torch.float32):
    x, stack = integers(*shape, dtype=dtype), integers(count, shape[1], *extents, dtype=dtype)
    corners = random_corners(count, shape, extents)
    assert_exact(gather(arrange(x), corners, extents), gathered(x, corners, extents))
    for add, inplace in itertools.product([False, True], repeat=2):
        base, expected = arrange(x.clone()), scattered(stack, corners, x, add)
        y = scatter((arrange_stack or arrange)(stack), corners, base, add, inplace)
        assert_exact(y, expected)
        assert_exact(base, expected if inplace else x)


layouts = st.sampled_from(DENSE) | st.sampled_from(sorted(LAYOUTS))


@settings(max_examples=40)
@given(
    sides=st.lists(st.tuples(st.integers(1, 6), st.integers(1, 4)), max_size=3),
    last=st.tuples(st.integers(1, 40), st.integers(1, 20)),
    leading=st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 3, 8, 13])),
    count=st.integers(0, 12),
    arranged=st.tuples(layouts, layouts),
)
def test_any_boxes_in_any_rank_and_layout(sides, last, leading, count, arranged, backend):
    sizes, extents = zip(*sides, last, strict=True)
    check_copies((*leading, *sizes), extents, count, *map(LAYOUTS.get, arranged))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype, backend):
    for layout in DENSE:
        check_copies((2, 3, 9, 41), (4, 19), 12, LAYOUTS[layout], dtype=dtype)


@pytest.mark.parametrize("target", [AVX512, NEON], ids=lambda target: target.machine.name)
def test_other_vector_widths(target, llvm):
    with use_target(target.on_host()):
        check_copies((2, 3, 9, 41), (4, 19), 12, LAYOUTS["channels_last"])


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_overlapping_blocks_keep_their_order_across_tasks(layout, threads, set_threads, llvm):
    set_threads(threads)
    check_copies((3, 16, 40, 50), (12, 12), 150, LAYOUTS[layout])
    check_copies((3, 16, 900), (100,), 150, LAYOUTS[layout])


@pytest.mark.parametrize("side", GUARDED_SIDES)
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("width", [1, 7, 8, 9, 19])
def test_nothing_is_touched_beyond_the_operands(side, layout, width, llvm):
    def fenced(tensor):
        return guarded(LAYOUTS[layout](tensor), side)

    x, extents = integers(2, 3, 4, 21), (3, width)
    starts = itertools.product([-1, 0, 1, 2], [-2, 0, 1, 3], [1 - width, -1, 0, 21 - width, 20])
    corners = guarded(torch.tensor([[0, 0, 0], *starts, [1, 1, 21 - width]]), side)
    stack = integers(len(corners), 3, *extents)
    assert_exact(gather(fenced(x), corners, extents), gathered(x, corners, extents))
    for add in False, True:
        y = scatter(fenced(stack), corners, fenced(x), add, inplace=True)
        assert_exact(y, scattered(stack, corners, x, add))


@pytest.mark.interpreted
def test_the_farthest_corners_lie_outside(backend):
    far = [-(2**63), 2**63 - 1, 0]
    corners, x = torch.tensor(list(itertools.product(far, repeat=3))), integers(1, 2, 5, 9)
    stack = integers(len(corners), 2, 3, 8)
    assert_exact(gather(x, corners, (3, 8)), gathered(x, corners, (3, 8)))
    assert_exact(scatter(stack, corners, x, True, False), scattered(stack, corners, x, True))


def test_offsets_beyond_32_bits(llvm):
    x = untouched(2**31 + 64, torch.bfloat16).as_strided((2, 2, 2, 16), (2**31, 32, 16, 1))
    corners, stack = torch.tensor([[1, 0, 0]]), integers(1, 2, 2, 16, dtype=torch.bfloat16)
    scatter(stack, corners, x, False, inplace=True)
    assert_exact(x[1:], stack)
    assert_exact(gather(x, corners, (2, 16)), stack)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.interpreted
def test_results_have_the_layout_of_the_map(layout, backend):
    x = LAYOUTS[layout](integers(2, 3, 6, 7))
    corners = random_corners(5, x.shape, (2, 3))
    assert_layout(gather(x, corners, (2, 3)), layout == "channels_last")
    y = scatter(integers(5, 3, 2, 3), corners, x, False, False)
    assert_layout(y, layout == "channels_last")


@pytest.mark.parametrize("add", [False, True])
def test_derivatives_of_overlapping_blocks(add, backend):
    corners = torch.tensor([[0, -1, 0], [0, 0, 1], [1, 2, 2], [0, 0, 1], [2, 0, 0], [0, 1, 0]])
    x, base = (torch.randn(2, 2, 3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    scales = torch.randn(6, 1, 1, 1, dtype=torch.float64)

    def through_blocks(x, base):
        return scatter(gather(x, corners, (2, 3)).sin() * scales, corners, base, add, False)

    assert torch.autograd.gradcheck(through_blocks, (x, base))
    assert torch.autograd.gradgradcheck(through_blocks, (x, base), fast_mode=True)


def test_half_precision_gradients_are_summed_in_float32(backend):
    x = torch.ones(1, 1, 4, dtype=torch.bfloat16, requires_grad=True)
    gather(x, torch.zeros(512, 2, dtype=torch.int64), (4,)).sum().backward()
    assert x.grad.flatten().tolist() == [512] * 4  # bfloat16 sums of ones stop at 256


def test_new_sizes_need_no_new_kernels(llvm):
    with variants_used() as used:
        for size in range(3, 9):
            check_copies((1, size, size, 11 * size), (2, size), size, LAYOUTS["contiguous"])
    assert len(used) == 3
