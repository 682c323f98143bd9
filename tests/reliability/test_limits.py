"""Past the limits in docs/limits.md a call is refused before any work. Up to them it runs."""

import random

import pytest
import torch
from torch import ones

import skimconv as sc
from skimconv.geometry import Axis, Geometry
from sparse.checks import listed
from support.cases import case

LARGEST = 2**31 - 1
IMAGE = ones(1, 1, 4, 4)


def one_tap(*kernel):
    indices = torch.zeros(2 + len(kernel), 1, dtype=torch.int64)
    return sc.PrunedWeight.from_coo(indices, ones(1), (1, 1, *kernel))


def test_sixteen_axes_and_no_more(backend):
    case((3, *[1] * 14, 2), (2, *[1] * 15)).check()
    x = ones([1] * 19)
    for call in lambda: sc.conv(x, x), lambda: sc.max_pool(x, 1):
        with pytest.raises(ValueError, match=r"17 spatial axes.* 1 to 16"):
            call()


HUGE_RESULTS = {
    "conv": lambda x: sc.conv(x, x, padding=2**20),
    "transposed": lambda x: sc.conv_transpose(x, x, stride=2**20),
    "pruned": lambda x: sc.conv(x, one_tap(2**21, 2**21).to(x.device), padding="full"),
    "max": lambda x: sc.max_pool(x, 1, padding=2**20),
    "average": lambda x: sc.avg_pool(x, 1, padding=2**20),
    "adaptive": lambda x: sc.adaptive_avg_pool(x, 2**21),
}


@pytest.mark.parametrize("name", HUGE_RESULTS)
@pytest.mark.parametrize("kind", [torch.Tensor, torch.nn.Parameter])
def test_a_huge_result_is_refused(name, kind, backend):
    with pytest.raises(ValueError, match=r"would have shape \[1, 1, \d+, \d+\].* 2\^40 elements"):
        HUGE_RESULTS[name](kind(IMAGE))


@pytest.mark.parametrize("name", HUGE_RESULTS)
def test_a_result_without_memory_may_be_huge(name):
    assert HUGE_RESULTS[name](IMAGE.to("meta")).numel() > 2**40


@pytest.mark.parametrize(("pool", "expected"), [(sc.max_pool, 1), (sc.avg_pool, 16 / LARGEST**2)])
def test_the_largest_pooling_window_costs_only_its_input(pool, expected, backend):
    y = pool(IMAGE.double(), LARGEST, padding=2**30)
    assert y.item() == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize("pool", [sc.max_pool, sc.avg_pool])
def test_too_long_a_pooled_axis_is_refused(pool, backend):
    with pytest.raises(ValueError, match=r"2147483652 outputs on spatial axis 0.* 2\^29"):
        pool(ones(1, 1, 4), 1, padding=2**30)


@pytest.mark.parametrize("pool", [sc.max_pool, sc.avg_pool])
def test_plain_pytorch_refuses_too_many_long_windows(pool):
    with sc.backend("torch"), pytest.raises(ValueError, match=r"199999 windows.* 100000.* 2\^31"):
        pool(ones(1, 1, 10**5), 10**5, stride=1, padding=10**5 - 1)


def test_a_huge_stack_of_blocks_is_refused(backend):
    with pytest.raises(ValueError, match=r"\[1, 1, 2097152, 2097152\].* 2\^40.* size or halo"):
        sc.Blocks(IMAGE, 2**21, 0).gather(IMAGE)


def test_plain_pytorch_refuses_too_many_cells_in_blocks():
    blocks, stack = sc.Blocks(IMAGE, 2**16, 0), ones(1).expand(1, 1, 2**16, 2**16)
    for call in lambda: blocks.gather(IMAGE), lambda: blocks.scatter(stack, IMAGE):
        with sc.backend("torch"), pytest.raises(ValueError, match=r"4294967296 cells.* 2\^31"):
            call()


def test_no_blocks_cost_nothing_however_large(backend):
    blocks = sc.Blocks(0 * IMAGE, 2**30, 0)
    assert (stack := blocks.gather(IMAGE)).shape == (0, 1, 2**30, 2**30)
    assert torch.equal(blocks.scatter(stack, IMAGE), IMAGE)


def test_too_many_dense_taps_are_refused_but_not_pruned_ones(llvm):
    with pytest.raises(ValueError, match=r"10000200001 taps.* 2\^28.* PrunedWeight"):
        sc.conv(IMAGE, ones(1).expand(1, 1, 100_001, 100_001), padding="same")
    assert sc.conv(IMAGE, one_tap(LARGEST, LARGEST), padding="same").shape == IMAGE.shape


def test_too_many_phases_are_refused_before_anything_is_written(llvm):
    x, weight, out = ones(1, 1, 2), ones(1, 1, 1), torch.zeros(1, 1, 10**6 + 1)
    with pytest.raises(ValueError, match=r"stride is \[1000000\].* 2\^18"):
        sc.conv_transpose(x, weight, stride=10**6, out=out)
    assert not out.any()
    with sc.backend("auto"):
        assert sc.conv_transpose(x, weight, stride=10**6).sum() == 2
    y = sc.conv(out.requires_grad_(), weight, stride=10**6)
    with pytest.raises(ValueError, match="1000000 phases"):
        y.sum().backward()


def test_phases_are_counted_without_listing_them():
    draw = random.Random(0).randint
    for _ in range(200):
        axes = tuple(
            Axis(3, draw(6, 9), draw(1, 6), draw(1, 6), draw(1, 4), draw(0, 5)) for _ in range(3)
        )
        geometry = Geometry(axes, transposed=True)
        assert geometry.most_phases == len(geometry.phases())


@pytest.mark.parametrize("side", [40_000, 2**28, 2**30])
def test_a_pruned_window_that_reaches_too_many_sites_is_refused(side, backend):
    x = listed([1], [(2**30 - 1, 2**30 - 1)], (LARGEST, LARGEST))
    with pytest.raises(ValueError, match=rf"reaches {side**2} sites.* 2\^29.* sites="):
        sc.conv(x, one_tap(side, side))
    assert sc.conv(x, one_tap(side, side), padding="same", sites=x).features.shape == (1, 1)
