"""Ranks, paddings and layouts that PyTorch lacks, against the reference."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import skimconv as sc
from pool.checks import CHECKS, check_average, check_max, with_gradient
from support.algorithms import preferring
from support.compare import assert_exact
from support.strategies import seeds
from support.tensors import DTYPES, GUARDED_SIDES, LAYOUTS, channels_last, guarded, integers

pytestmark = pytest.mark.usefixtures("backend")
both_kinds = pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
WINDOW = {"kernel_size": 3, "stride": 2, "padding": 1}


@st.composite
def problems(draw):
    torch.manual_seed(draw(seeds))
    rank = draw(st.integers(1, 5))
    most = 4 if rank < 3 else 2
    kernel, stride, dilation = ([draw(st.integers(1, most)) for _ in range(rank)] for _ in range(3))
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
    pairs = [[draw(st.integers(0, span + 1 if rank < 3 else 1)) for _ in "ba"] for span in spans]
    padding = draw(st.sampled_from([pairs, pairs, "same", "full", "valid"]))
    sizes = [
        (max(span - sum(pair), 1) if padding is pairs else span if padding == "valid" else 1)
        + draw(st.integers(0, {1: 40, 2: 8, 3: 3}.get(rank, 1)))
        for span, pair in zip(spans, pairs, strict=True)
    ]
    x = integers(draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 9])), *sizes)
    options = {"kernel_size": kernel, "stride": stride, "dilation": dilation, "padding": padding}
    x = channels_last(x) if draw(st.booleans()) else x
    return x, {**options, "ceil_mode": draw(st.booleans())}


@settings(max_examples=50)
@given(problems(), st.sampled_from([3, math.nan, -math.inf]))
def test_max_pool(problem, special):
    x, options = problem
    check_max(x.masked_fill_(x < 0, special), **options)


@settings(max_examples=50)
@given(problems(), st.booleans(), st.sampled_from([None, None, 3]))
def test_avg_pool(problem, counts_padding, divisor):
    x, options = problem
    check_average(x, **options, count_include_pad=counts_padding, divisor_override=divisor)


@both_kinds
@pytest.mark.parametrize("output_size", [1, 2, (3, 1, 5, 2)], ids=str)
def test_adaptive_in_four_dimensions(check, output_size):
    x = integers(2, 3, 5, 4, 3, 7)
    check(x, output_size=output_size, channels_last=False)
    check(channels_last(x), output_size=output_size, channels_last=True)


@both_kinds
@pytest.mark.parametrize("sizes", [(9,), (5, 6), (4, 3, 5), (3, 4, 3, 5)], ids=str)
@pytest.mark.parametrize("layout", sorted(LAYOUTS))
def test_layouts(check, sizes, layout):
    arrange = LAYOUTS[layout]
    is_last = "channels_last" in layout or layout == "reversed_axes"
    check(arrange(integers(2, 5, *sizes)), **WINDOW, channels_last=is_last, arrange=arrange)


@both_kinds
@pytest.mark.interpreted
def test_expanded_input_and_gradient(check):
    def expanded(tensor):
        return tensor[:1, :, :, :1].expand_as(tensor)

    check(expanded(integers(2, 3, 6, 7)), **WINDOW, arrange=expanded)


@both_kinds
@pytest.mark.parametrize("sizes", [(5, 19), (3, 4, 5), (3, 2, 3, 5)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(check, sizes, dtype):
    x = torch.randn(2, 9, *sizes, dtype=dtype)
    check(x, **WINDOW)
    check(channels_last(x), **WINDOW)
    check(x, output_size=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_sums_are_kept_in_float32(dtype):
    x = torch.ones(1, 2, 5000, dtype=dtype, requires_grad=True)
    assert sc.avg_pool(x, 5000).tolist() == [[[1], [1]]]
    for rank, size in (1, 4096), (2, 64):
        point = torch.ones(1, 1, *[1] * rank, dtype=dtype, requires_grad=True)
        for pool in sc.adaptive_max_pool, sc.adaptive_avg_pool:
            for preferred in (), ("torch",):
                with preferring(*preferred):
                    assert torch.autograd.grad(pool(point, size).sum(), point)[0].item() == 4096


@both_kinds
@pytest.mark.parametrize("side", GUARDED_SIDES)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.cpu_only
def test_nothing_is_read_outside_the_operands(check, side, layout):
    def fenced(tensor):
        return guarded(LAYOUTS[layout](tensor), side)

    for shape in (1, 1, 3), (2, 3, 37), (1, 17, 4, 9), (1, 9, 2, 3, 2, 5):
        x = fenced(integers(*shape))
        check(x, **WINDOW, arrange=fenced)
        check(x, kernel_size=2, stride=1, dilation=2, padding="same", arrange=fenced)
        check(x, kernel_size=2, ceil_mode=True, arrange=fenced)
        check(x, output_size=2, arrange=fenced)


@pytest.mark.parametrize("shape", [(0, 3, 4, 6), (2, 0, 4, 6)], ids=str)
@pytest.mark.parametrize("pool", [sc.max_pool, sc.avg_pool])
@pytest.mark.interpreted
def test_no_samples_or_no_channels(pool, shape):
    y, _, grad_x = with_gradient(lambda x: pool(x, 2), torch.empty(shape))
    assert (y.shape, grad_x.shape) == ((*shape[:2], 2, 3), shape)


@pytest.mark.parametrize("reduce", ["mean", "max", "sum"])
def test_global_pool_of_no_positions_is_zero(reduce):
    assert_exact(sc.global_pool(torch.empty(2, 3, 0, 4), reduce), torch.zeros(2, 3))


@pytest.mark.parametrize("pool", [sc.max_pool, sc.avg_pool])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_threads_share_the_work_and_change_nothing(pool, layout, set_threads):
    x, found = LAYOUTS[layout](torch.randn(2, 12, 9, 10, 11, 12)), []
    for count in 1, 3:
        set_threads(count)
        torch.manual_seed(1)
        found.append(with_gradient(lambda x: pool(x, **WINDOW), x))
    torch.testing.assert_close(*found)
