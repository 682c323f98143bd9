"""A window of very many taps costs what it finds, or is refused before any work."""

import random
from unittest import mock

import pytest
import torch

import skimconv as sc
from skimconv.backends.llvm.sparse import neighbours
from skimconv.backends.torch import sparse as torch_sparse
from skimconv.backends.torch.reach import reached_by_axis
from skimconv.geometry import Axis, Geometry
from skimconv.jit import kernel
from sparse.checks import check_conv, check_pool, listed, random_sparse
from support.tensors import integers


def diagonal(side, places):
    indices = torch.tensor([[0, 0, place, place] for place in places]).T
    return sc.PrunedWeight.from_coo(indices, torch.ones(len(places)), (1, 1, side, side))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("few_taps", [0, 1024])
def test_reached_keys_agree_with_plain_pytorch(transposed, few_taps, monkeypatch):
    monkeypatch.setattr(neighbours, "FEW_TAPS", few_taps)
    draw = random.Random(0).randint
    for _ in range(200):
        axes = tuple(
            Axis(draw(1, 12), draw(1, 20), draw(1, 6), draw(1, 6), draw(1, 6), draw(0, 9))
            for _ in range(draw(1, 3))
        )
        geometry = Geometry(axes, transposed=transposed)
        sites = random_sparse(geometry.input_shape, 1, draw(0, 4) ** 2 / 16).sites
        expected = torch_sparse.reached_by_tap(sites, geometry)
        assert torch.equal(neighbours.reached_keys(sites, geometry), expected), geometry
        assert torch.equal(reached_by_axis(sites, geometry), expected), geometry


@pytest.mark.parametrize(
    "axes",
    [
        (Axis(2, 2**11, 2**11, 1, 1, 2**11 - 1), Axis(2**61, 2, 2, 2**60, 1, 0)),
        (Axis(2, 2, 1, 1, 1, 0), Axis(2**61, 2**59, 2000, 3, 2**45 + 3, 0)),
    ],
    ids=["one axis grows and one shrinks", "huge dilation"],
)
def test_reached_keys_of_the_largest_grids(axes):
    sites = listed([1, 1], [(1, 2**60 + 1), (0, 2**60)], (2, 2**61)).sites
    expected = torch_sparse.reached_by_tap(sites, Geometry(axes))
    assert len(expected)
    assert torch.equal(neighbours.reached_keys(sites, Geometry(axes)), expected)


def test_results_and_gradients_of_a_large_window(llvm):
    x = random_sparse((40, 45), 1, 0.01)
    check_pool("max", x, (33, 34), 3, 8)
    check_conv(x, integers(2, 1, 33, 34), stride=(2, 3), padding=4)
    check_conv(random_sparse((3, 4), 1), integers(1, 2, 33, 34), transposed=True, stride=2)


@pytest.mark.interpreted
def test_a_huge_pruned_kernel_costs_its_non_zeros(backend):
    x = listed([1, 2, 4], [(5, 5), (9999, 9999), (10000, 9999)], (10001, 10001))
    y = sc.conv(x, diagonal(10000, [5, 9999]))
    assert y.to_dense().tolist() == [[[[3, 0], [4, 0]]]]


def test_scratch_follows_the_sites_and_a_large_table_is_not_kept(llvm):
    x = listed([1, 3, 2], [(0, 0), (7, 200), (299, 299)], (300, 300))
    neighbours._small_windows.cache_clear()
    with mock.patch.object(kernel, "scratch_for", wraps=kernel.scratch_for) as scratch:
        assert sc.max_pool(x, 300).features.tolist() == [[3]]
    assert max(call.args[1] for call in scratch.call_args_list) < 2**20
    assert neighbours._small_windows.cache_info().currsize == 0


def test_too_large_a_map_is_refused(backend):
    with pytest.raises(ValueError, match=r"kernel_size is \[400, 400, 40\].* at most 2\^20 taps"):
        sc.max_pool(listed([1], [(0, 0, 0)], (400, 400, 40)), (400, 400, 40))
    with pytest.raises(ValueError, match=r"1048576 taps at 1048576 sites.* 2\^36"):
        sc.avg_pool(listed([1], [(2000, 2000)], (4000, 4000)), 1024, 1)


def test_too_many_outputs_are_refused_before_they_are_made(llvm):
    x = listed([1], [(10**6, 10**6)], (10**7, 10**7))
    with pytest.raises(ValueError, match="reaches 10000000000 sites"):
        sc.conv(x, diagonal(10**5, [0]))
