"""One to three dimensions, where PyTorch gives the meaning of skimconv and of the reference."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import skimconv as sc
from pool import reference
from pool.checks import with_gradient
from support.compare import assert_exact
from support.strategies import seeds
from support.tensors import channels_last, integers

pytestmark = pytest.mark.usefixtures("backend")


@st.composite
def inputs(draw, least):
    """Few different values, so that most windows hold a tie."""
    torch.manual_seed(draw(seeds))
    sizes = [size + draw(st.integers(0, 24 if len(least) == 1 else 4)) for size in least]
    x = integers(draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 17])), *sizes)
    return channels_last(x) if draw(st.booleans()) else x


@st.composite
def problems(draw, dilated):
    rank = draw(st.integers(1, 3))
    kernel, stride, dilation = (
        [draw(st.integers(1, most)) for _ in range(rank)] for most in (4, 3, 2 if dilated else 1)
    )
    options = {
        "kernel_size": kernel,
        "stride": draw(st.sampled_from([None, stride])),
        "padding": [draw(st.integers(0, size // 2)) for size in kernel],
        "ceil_mode": draw(st.booleans()),
        **({"dilation": dilation} if dilated else {"count_include_pad": draw(st.booleans())}),
    }
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
    return draw(inputs(spans)), options


def check_like(ours, theirs, x):
    y, grad, grad_x = with_gradient(ours, x)
    leaf = x.contiguous().detach().requires_grad_()
    expected = theirs(leaf)
    torch.testing.assert_close(y, expected, equal_nan=True)
    torch.testing.assert_close(grad_x, torch.autograd.grad(expected, leaf, grad)[0])
    return expected


@settings(max_examples=40)
@given(problems(dilated=True), st.sampled_from([3, math.nan, -math.inf]))
def test_max_pool(problem, special):
    x, options = problem
    x.masked_fill_(x < 0, special)
    theirs = getattr(F, f"max_pool{x.ndim - 2}d")
    check_like(lambda x: sc.max_pool(x, **options), lambda x: theirs(x, **options), x)
    expected = theirs(x.contiguous(), **options, return_indices=True)
    by_hand = reference.maxima(x, reference.sliding(x.shape[2:], **options))
    for found in sc.max_pool(x, **options, return_indices=True), by_hand:
        assert_exact(found[0], expected[0])
        assert_exact(found[1], expected[1])
    assert_exact(sc.max_pool(x, **options), expected[0])


@settings(max_examples=40)
@given(problems(dilated=False), st.sampled_from([None, None, 5, -2]))
def test_avg_pool(problem, divisor):
    x, options = problem
    axes = reference.sliding(x.shape[2:], **options)
    if x.ndim > 3:
        options = {**options, "divisor_override": divisor}
    theirs = getattr(F, f"avg_pool{x.ndim - 2}d")
    given_options = {name: value for name, value in options.items() if value is not None}
    y = check_like(lambda x: sc.avg_pool(x, **options), lambda x: theirs(x, **given_options), x)
    by_hand = reference.averages(x, axes, options.get("divisor_override"))
    torch.testing.assert_close(y, torch.as_tensor(by_hand).float())


@pytest.mark.parametrize("kind", ["max", "avg"])
@settings(max_examples=20)
@given(data=st.data(), output=st.lists(st.integers(1, 7), min_size=1, max_size=3))
def test_adaptive_pools(kind, data, output):
    x = data.draw(inputs([1] * len(output)))
    ours = getattr(sc, f"adaptive_{kind}_pool")
    theirs = getattr(F, f"adaptive_{kind}_pool{len(output)}d")
    y = check_like(lambda x: ours(x, output), lambda x: theirs(x, output), x)
    axes = reference.adaptive(x.shape[2:], output)
    by_hand = reference.maxima(x, axes)[0] if kind == "max" else reference.averages(x, axes)
    torch.testing.assert_close(y, torch.as_tensor(by_hand).float())


def test_none_keeps_an_axis():
    x = torch.randn(2, 3, 7, 9)
    torch.testing.assert_close(sc.adaptive_avg_pool(x, (None, 4)), F.adaptive_avg_pool2d(x, (7, 4)))


@pytest.mark.parametrize("sizes", [(9,), (4, 5), (2, 3, 4), (2, 3, 2, 3, 2)], ids=str)
@pytest.mark.parametrize("reduce", ["mean", "max", "sum"])
def test_global_pool(reduce, sizes):
    theirs = {"mean": torch.mean, "max": torch.amax, "sum": torch.sum}[reduce]
    x = torch.randn(2, 3, *sizes)
    for each in x, channels_last(x):
        y = check_like(lambda x: sc.global_pool(x, reduce), lambda x: theirs(x.flatten(2), 2), each)
        torch.testing.assert_close(sc.global_pool(each, reduce), y)


def test_the_rank_comes_from_ndim_or_a_tuple_or_x():
    x = torch.randn(4, 6, 8)
    assert_exact(sc.max_pool(x, 2), F.max_pool1d(x, 2))
    assert_exact(sc.max_pool(x, 2, []), F.max_pool1d(x, 2))
    assert_exact(sc.max_pool(x[0], (2,)), F.max_pool1d(x[0], 2))
    assert_exact(sc.max_pool(x[None], (2,)), F.max_pool2d(x[None], 2))
    assert_exact(sc.max_pool(x, 2, (1, 2)), F.max_pool2d(x, 2, (1, 2)))
    found = sc.max_pool(x, 2, return_indices=True, ndim=2)
    torch.testing.assert_close(found, F.max_pool2d(x, 2, return_indices=True))
    torch.testing.assert_close(sc.avg_pool(x, 2, ndim=2), F.avg_pool2d(x, 2))
    torch.testing.assert_close(sc.adaptive_avg_pool(x, (2, 3)), F.adaptive_avg_pool2d(x, (2, 3)))
    assert_exact(sc.adaptive_max_pool(x, 3, ndim=2), F.adaptive_max_pool2d(x, 3))
