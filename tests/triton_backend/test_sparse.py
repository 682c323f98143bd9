"""Neighbour maps, and the tiles of the kernels for sparse input."""

import math

import pytest
import torch

import skimconv as sc
from sparse.checks import check_conv, check_pool, random_coords, random_sparse
from support.compare import assert_exact
from support.tensors import integers
from triton_backend.watching import arguments_of, launches

pytestmark = pytest.mark.usefixtures("triton", "fresh_memory_is_nan")


def on_a_line(rows, channels):
    """Unsorted."""
    coords = random_coords(1, (2 * rows,), rows)
    return sc.SparseTensor(integers(rows, channels), coords, (2 * rows,), 1)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "tile"),
    [
        (1, 15, 31, (32, 16)),
        (63, 16, 32, (32, 16)),
        (64, 17, 33, (64, 32)),
        (65, 33, 65, (64, 32)),
        (3, 65, 64, (64, 32)),
    ],
)
def test_products(rows, inputs, outputs, tile, tf32_card):
    x = on_a_line(rows, inputs)
    with launches() as seen:
        check_conv(x, integers(outputs, inputs, 2), integers(outputs), padding="same", sites=x)
    assert tile in arguments_of(seen, "sparse_conv", "OUTPUTS", "STEP")


@pytest.mark.parametrize(("rows", "channels"), [(64, 32), (65, 33)])
def test_kernels_for_each_channel(rows, channels):
    x = on_a_line(rows, channels)
    check_conv(x, integers(channels, 1, 3), padding=1, groups=channels, sites=x)
    check_pool("max", x, 2)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("taps", [7, 8, 9])
def test_blocks_of_taps(taps, is_sorted):
    x = random_sparse((12,), 2)
    if is_sorted:
        x = sc.SparseTensor(x.features, x.coords.unique(dim=0), (12,), 2)
    check_conv(x, integers(2, 2, taps), padding="same", sites=x)


def test_more_taps_than_a_signature_has_bits():
    x = random_sparse((9, 9), 2, 0.02, batch=1)
    weight, bias = integers(2, 2, 9, 9), integers(2)
    y = sc.conv(x, weight, bias, padding=4, sites=x)
    with sc.backend("torch"):
        assert_exact(y.features, sc.conv(x, weight, bias, padding=4, sites=x).features)


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [
        ("dense", "sparse_weight_gradient"),
        ("depthwise", "sparse_depthwise_gradient"),
        ("pruned", "sparse_pruned_gradient"),
    ],
)
def test_reductions_in_several_parts(kind, kernel):
    x, groups = on_a_line(8 * 64 + 1, 2), 2 if kind == "depthwise" else 1
    values, grad = integers(2, 2 // groups, 2), integers(len(x.features), 2)
    weight = sc.PrunedWeight.from_dense(values) if kind == "pruned" else values
    leaf = (weight.values if kind == "pruned" else weight).requires_grad_()

    def gradient():
        y = sc.conv(x, weight, padding="same", groups=groups, sites=x)
        return torch.autograd.grad(y.features, leaf, grad)[0]

    with launches() as seen:
        found = gradient()
    with sc.backend("torch"):
        assert_exact(found, gradient())
    assert min(arguments_of(seen, kernel, "parts")) > (1,)


def test_tiles_skip_the_taps_that_their_sites_lack():
    """Lone sites alternate with pairs, so only sorting by taps gives the lone ones a tile."""
    lone = torch.arange(64) * 6
    cells = torch.stack([lone, lone + 2, lone + 3], 1).flatten()
    x = sc.SparseTensor(integers(192, 2), torch.stack([0 * cells, cells], 1), (384,))
    weight = integers(2, 2, 3)
    with launches() as seen:
        expected = check_conv(x, weight, padding=1, sites=x).features
    lists = {each.name: each.arguments.get("neighbours") for each in seen}
    assert sorted(lists["sparse_conv"].counts.tolist()) == [1, 2, 2]
    assert lists["sparse_weight_gradient"].counts.tolist() == [1, 3, 1]
    weight[..., [0, 2]] = math.nan  # multiplied by a missing neighbour's zeros, it would show
    assert_exact(sc.conv(x, weight, padding=1, sites=x).features[::3], expected[::3])


def test_no_sites_launch_nothing():
    with launches() as seen:
        check_conv(random_sparse((4, 4), 2, 0), integers(3, 2, 3, 3), integers(3))
    assert not [each for each in seen if "gradient" not in each.name]


def test_sources_without_targets_and_targets_without_sources():
    some, none = random_sparse((4, 4), 2), random_sparse((4, 4), 2, 0)
    for x, sites in (some, none), (none, some):
        check_conv(x, integers(3, 2, 3, 1), integers(3), padding="same", sites=sites)
