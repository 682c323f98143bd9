"""Output sites and neighbour maps are built once, and go with their sites without the collector."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import skimconv as sc
from skimconv.backends.llvm.sparse import LlvmNeighbours
from skimconv.select import selector_for
from sparse.checks import random_sparse, with_grad
from sparse.network import seeded_network
from support.kernels import variants_used
from support.process import run_python
from support.tensors import integers


@pytest.fixture
def maps(backend):
    """Weak references to every map that is built, with the cycle collector off."""
    kind = selector_for(torch.empty(0), backend).neighbour_map(0)
    built, original = [], kind.__init__

    def record(self, *arguments):
        original(self, *arguments)
        built.append(weakref.ref(self))

    gc.disable()
    with mock.patch.object(kind, "__init__", record):
        yield built
    gc.enable()


def alive(references):
    return sum(reference() is not None for reference in references)


@pytest.mark.interpreted
def test_submanifold_layers_train_with_one_map(maps):
    x = with_grad(random_sparse((8, 8), 4))
    layers = [sc.nn.SubmanifoldConv2d(4, 4, 3, groups=groups) for groups in (1, 2, 4)]
    torch.nn.Sequential(*layers)(x).features.sum().backward()
    assert len(maps) == 1


def test_the_way_back_shares_the_maps_of_the_way_down(maps):
    x, weight = with_grad(random_sparse((8, 8), 4)), integers(4, 4, 3, 3).requires_grad_()
    for _ in range(2):
        coarse = sc.conv(x, weight, stride=2) + sc.max_pool(x, 3, 2)
        sc.conv_transpose(coarse, weight, stride=2, sites=x).features.sum().backward()
    assert len(maps) == 2


def test_everything_goes_with_the_sites(maps):
    x = random_sparse((8, 8, 8), 2)
    y = sc.conv(seeded_network()(x), integers(2, 2, 1, 1, 1))
    y = sc.conv(y, integers(2, 2, 1, 1, 1))
    y.features.sum().backward()
    sites = [weakref.ref(each.sites) for each in (x, y)]
    assert alive(maps) == len(maps) > 0
    del x, y
    assert alive(maps) == alive(sites) == 0


def test_nothing_piles_up_when_the_other_sites_change(maps):
    fixed, weight = with_grad(random_sparse((8, 8), 4)), integers(4, 4, 3, 3).requires_grad_()
    for _ in range(5):
        for x, sites in (fixed, random_sparse((8, 8), 4)), (random_sparse((8, 8), 4), fixed):
            sc.conv(x, weight, padding=1, sites=sites).features.sum().backward()
    del x
    assert maps
    assert alive(maps) == 0


def test_few_maps_are_kept_when_a_pattern_keeps_changing(maps):
    x = random_sparse((8, 8), 1)
    for weight in torch.eye(169).view(169, 1, 1, 13, 13):
        sc.conv(x, sc.PrunedWeight.from_dense(weight), padding=6, sites=x)
    assert alive(maps) < len(maps) / 2


def test_few_outputs_are_kept_when_the_window_keeps_changing(maps):
    x = random_sparse((300,), 1)
    outputs = [weakref.ref(sc.max_pool(x, size).sites) for size in range(2, 200)]
    assert 0 < alive(outputs) <= 64
    assert alive(maps) <= 64


@pytest.mark.parametrize(("values", "kernel"), [(2, "pruned_conv"), (200, "fused_conv")])
def test_a_pruned_weight_maps_only_its_taps(values, kernel):
    x, weight = random_sparse((8, 8), 16), torch.zeros(256, 7, 7)
    weight[:values, 0, 1] = weight[:values, 3, 3] = 1
    original = getattr(LlvmNeighbours, kernel)
    with mock.patch.object(LlvmNeighbours, kernel, autospec=True, side_effect=original) as run:
        sc.conv(x, sc.PrunedWeight.from_dense(weight.view(16, 16, 7, 7)), padding=3, sites=x)
    assert [call.args[0].taps for call in run.call_args_list] == [2]


def test_new_sites_compile_nothing(llvm):
    model, used = seeded_network(), []
    for size, batch in (6, 1), (20, 3):
        with variants_used() as variants:
            model(random_sparse((size,) * 3, 2, batch=batch)).features.sum().backward()
        used.append(variants)
    assert used[0] == used[1] != set()


def test_memory_stays_flat_over_500_steps_on_changing_sites():
    pytest.importorskip("resource")
    printed = run_python("""
        import gc, resource, torch
        from sparse.checks import random_sparse
        from sparse.network import seeded_network

        torch.set_num_threads(1)
        model = seeded_network()
        gc.disable()
        for step in range(500):
            x = random_sparse((16, 16, 16), 2, 0.2 + 0.01 * (step % 10))
            model(x).features.square().mean().backward()
            if step in (49, 499):
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """)
    early, late = map(int, printed.split())
    assert late < 1.05 * early
