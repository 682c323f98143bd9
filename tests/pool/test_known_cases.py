"""Cases that other libraries got wrong, and the known answers of NNlib.jl's tests."""

import math

import pytest
import torch

import skimconv as sc
from pool.checks import CHECKS
from support.compare import assert_exact
from support.data import known_answers
from support.tensors import integers

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.interpreted
def test_ceil_mode_drops_a_window_that_starts_past_the_input():
    assert sc.max_pool(torch.ones(1, 1, 6, 7), 1, 2, ceil_mode=True).shape == (1, 1, 3, 4)
    assert sc.max_pool(torch.ones(1, 1, 5), 2, 2, 1, ceil_mode=True).shape == (1, 1, 3)


@pytest.mark.interpreted
def test_ceil_mode_averages_only_the_cells_that_exist():
    y = sc.avg_pool(torch.arange(49.0).view(1, 1, 7, 7), 2, 3, ceil_mode=True)
    assert y[0, 0].tolist() == [[4, 7, 9.5], [25, 28, 30.5], [42.5, 45.5, 48]]


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
@pytest.mark.interpreted
def test_nan_wins_and_minus_infinity_has_an_index(rank):
    x = torch.tensor([[1, math.nan, 5, 6], [-math.inf] * 4]).view(1, 2, *[1] * (rank - 1), 4)
    y, indices = sc.max_pool(x, x.shape[2:], return_indices=True)
    for found in y, sc.max_pool(x, x.shape[2:]), sc.global_pool(x, "max"):
        assert_exact(found.flatten(), [math.nan, -math.inf])
    assert indices.flatten().tolist() == [1, 0]


@pytest.mark.interpreted
def test_padding_never_wins():
    x = torch.tensor([[[-3.0, -1]]])
    y, indices = sc.max_pool(x, 2, 1, 2, return_indices=True)
    assert y.flatten().tolist() == [-math.inf, -3, -1, -1, -math.inf]
    assert indices.flatten().tolist() == [-1, 0, 1, 1, -1]
    assert sc.avg_pool(x, 2, 1, 2, count_include_pad=False).flatten().tolist() == [0, -3, -2, -1, 0]


@pytest.mark.interpreted
def test_infinity_reaches_only_its_own_averages():
    x = torch.tensor([[[math.inf, 2, 4, 6, math.nan]]])
    y = sc.avg_pool(x, 2, 1, [(2, 0)], count_include_pad=False)
    assert_exact(y.flatten(), [0, math.inf, math.inf, 3, 5, math.nan])


def test_same_with_kernel_7_and_stride_2_on_224_pads_2_and_3():
    y = sc.avg_pool(torch.ones(1, 1, 224), 7, 2, "same", divisor_override=1)
    assert y.flatten().tolist() == [7 - 2] + [7] * 109 + [7 - 1, 7 - 3]


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        pytest.param((1,) * 6, {"kernel_size": 1}, id="six axes of size 1"),
        pytest.param((2, 3, 2), {"kernel_size": 5, "padding": 2}, id="kernel larger than input"),
        pytest.param((5, 5), {"kernel_size": 2, "padding": 3}, id="padding wider than kernel"),
        pytest.param((40,), {"kernel_size": 2, "stride": 7}, id="stride wider than kernel"),
        pytest.param((2, 2), {"kernel_size": 3, "ceil_mode": True}, id="only a partial window"),
        pytest.param((2, 2), {"kernel_size": 2, "padding": 1, "dilation": 3}, id="taps miss"),
    ],
)
@pytest.mark.interpreted(every=2)
def test_odd_geometry(check, sizes, options):
    check(integers(2, 3, *sizes), **options)


@pytest.mark.parametrize(("op", "pool"), [("maxpool", sc.max_pool), ("meanpool", sc.avg_pool)])
def test_nnlib_answers(op, pool):
    for known in known_answers("nnlib", op):
        x = torch.tensor([[known["inputs"]["x"]]], dtype=torch.float64, requires_grad=True)
        y = pool(x, **known["args"])
        (y.square().sum() / 2).backward()
        assert {"y": y[0, 0].tolist(), "dx": x.grad[0, 0].tolist()} == known["expected"], known[
            "id"
        ]
