"""`sc.nn.prune_blocks` against a plain list of runs, and with PyTorch's pruning tools."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import skimconv as sc

LAYERS = {
    "linear": lambda: nn.Linear(18, 5),
    "1-D": lambda: nn.Conv1d(8, 3, 3),
    "2-D, three channels": lambda: nn.Conv2d(3, 4, 3),
    "2-D, groups": lambda: nn.Conv2d(12, 4, (2, 3), groups=2),
    "depthwise": lambda: nn.Conv2d(4, 4, 3, groups=4),
    "channels-last": lambda: nn.Conv2d(9, 4, 2).to(memory_format=torch.channels_last),
    "3-D": lambda: nn.Conv3d(5, 2, 2),
    "transposed 1-D": lambda: nn.ConvTranspose1d(9, 5, 2),
    "transposed 2-D, groups": lambda: nn.ConvTranspose2d(18, 6, 2, groups=3),
    "transposed 3-D": lambda: nn.ConvTranspose3d(8, 2, 2),
    "our 4-D": lambda: sc.nn.Conv4d(6, 2, 2),
    "our transposed": lambda: sc.nn.ConvTranspose(10, 4, (2, 2), groups=2),
    "our submanifold": lambda: sc.nn.SubmanifoldConv2d(7, 2, 3),
    "bfloat16": lambda: nn.Linear(16, 8, dtype=torch.bfloat16),
    "float64": lambda: nn.Linear(16, 8, dtype=torch.float64),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def runs_of(layer, size):
    """Each as an index of the weight."""
    first, second, *kernel = layer.weight.shape
    for tap in itertools.product(*map(range, kernel)):
        if getattr(layer, "transposed", False):
            inputs = first // layer.groups
            for group, output in itertools.product(range(0, first, inputs), range(second)):
                for start in range(0, inputs, size):
                    yield slice(group + start, group + min(start + size, inputs)), output, *tap
        else:
            for output, start in itertools.product(range(first), range(0, second, size)):
                yield output, slice(start, start + size), *tap


def expected_mask(layer, share, size=4):
    mask = getattr(layer, "weight_mask", torch.ones_like(layer.weight)).clone()
    weight = getattr(layer, "weight_orig", layer.weight).detach().double() * mask
    left = [run for run in runs_of(layer, size) if mask[run].any()]
    for run in sorted(left, key=lambda run: weight[run].abs().mean())[: round(share * len(left))]:
        mask[run] = 0
    return mask


@pytest.mark.parametrize("size", [1, 3, 4, 10**9])
@pytest.mark.parametrize("name", LAYERS)
def test_the_smallest_runs_go_and_then_the_smallest_of_the_rest(name, size):
    layer = LAYERS[name]()
    for share in 0.4, 0.5:
        expected = expected_mask(layer, share, size)
        assert sc.nn.prune_blocks(layer, share, size) is layer
        torch.testing.assert_close(layer.weight_mask, expected, atol=0, rtol=0)
        assert torch.equal(layer.weight, layer.weight_orig * expected)


def test_a_shorter_run_counts_by_its_mean():
    layer = nn.Linear(5, 1)
    layer.weight.data = torch.tensor([[1.0, -1, 1, -1, 2]])
    assert sc.nn.prune_blocks(layer, 1).weight_mask.tolist() == [[0, 0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("amount", "runs"),
    [(0, 0), (0.0, 0), (1, 1), (1.0, 12), (12, 12), (np.int64(5), 5), (np.float32(0.5), 6)],
)
def test_an_int_is_a_count_and_a_float_a_share(amount, runs):
    assert (sc.nn.prune_blocks(nn.Linear(16, 3), amount).weight_mask == 0).sum() == 4 * runs


def test_equal_runs_go_in_order_and_nan_stays():
    layer = nn.Linear(4, 4)
    nn.init.ones_(layer.weight).data[0, 1] = torch.nan
    assert sc.nn.prune_blocks(layer, 2).weight_mask[:, 0].tolist() == [1, 0, 0, 1]


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("channels", [(0, 4), (4, 0)])
@pytest.mark.parametrize("kind", [sc.nn.Conv2d, sc.nn.ConvTranspose2d])
def test_a_layer_without_weights(kind, channels):
    layer = sc.nn.prune_blocks(kind(*channels, 3), 0.5)
    assert layer.weight_mask.shape == layer.weight_orig.shape


def test_it_mixes_with_pytorchs_methods():
    layer = prune.l1_unstructured(nn.Conv2d(8, 6, 3), "weight", 0.7)
    expected = expected_mask(layer, 0.5)
    assert torch.equal(sc.nn.prune_blocks(layer, 0.5).weight_mask, expected)
    prune.l1_unstructured(layer, "weight", 3)
    assert (expected - layer.weight_mask).abs().sum() == 3


def test_a_second_pruning_sees_the_optimisers_last_step():
    layer = sc.nn.prune_blocks(nn.Linear(32, 8), 0.25)
    layer(torch.randn(4, 32)).square().sum().backward()
    assert not layer.weight_orig.grad[layer.weight_mask == 0].any()
    torch.optim.SGD(layer.parameters(), lr=1).step()
    expected = expected_mask(layer, 0.5)
    assert torch.equal(sc.nn.prune_blocks(layer, 0.5).weight_mask, expected)


def test_it_can_be_pickled_and_removed():
    layer = pickle.loads(pickle.dumps(sc.nn.prune_blocks(nn.Linear(16, 4), 0.75)))
    assert prune.is_pruned(layer)
    mask = layer.weight_mask
    prune.remove(layer, "weight")
    assert set(layer.state_dict()) == {"weight", "bias"}
    assert torch.equal(layer.weight != 0, mask != 0)


def test_convert_and_optimize_take_the_pruned_model():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ConvTranspose2d(16, 8, 2), nn.Linear(8, 20))
    for layer, amount in itertools.product(model, [0.5, 0.8]):
        sc.nn.prune_blocks(layer, amount)
    x, converted = torch.randn(2, 16, 9, 9), sc.convert(model)
    kinds = [sc.nn.PrunedConv, sc.nn.PrunedConvTranspose, sc.nn.PrunedLinear]
    assert list(map(type, converted)) == kinds
    torch.testing.assert_close(converted(x), model(x))
    torch.testing.assert_close(sc.optimize(model.eval(), strict=True)(x), model(x))


@pytest.mark.parametrize("pruned_before", [False, True])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1.5,), ValueError, "amount is 1.5, but a share must be from 0 to 1"),
        ((-0.1,), ValueError, "amount is -0.1"),
        ((float("nan"),), ValueError, "amount is nan"),
        ((-1,), ValueError, "amount is -1, but a count"),
        ((9,), ValueError, r"amount is 9, but must be at most \d, the runs that are left"),
        (("weight", 0.5), TypeError, "amount is 'weight'"),
        ((True,), TypeError, "amount is True"),
        ((0.5, 0), ValueError, "size is 0"),
        ((0.5, 2.5), TypeError, "size is 2.5"),
    ],
)
def test_bad_arguments_leave_the_layer_as_it_was(arguments, error, message, pruned_before):
    layer = sc.nn.prune_blocks(nn.Linear(8, 4), 2) if pruned_before else nn.Linear(8, 4)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(error, match=message):
        sc.nn.prune_blocks(layer, *arguments)
    torch.testing.assert_close(layer.state_dict(), before)
    assert prune.is_pruned(layer) == pruned_before


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 4)), TypeError, "layer is a Sequential"),
        (lambda: torch.ones(4, 4), TypeError, "layer is a Tensor"),
        (lambda: nn.Embedding(4, 4), TypeError, "layer is a Embedding"),
        (lambda: sc.nn.PrunedConv(4, 4, (3,)), TypeError, "to_dense"),
        (lambda: nn.LazyLinear(4), ValueError, "call it once"),
        (lambda: nn.Linear(4, 4, device="meta"), ValueError, "meta device"),
        (lambda: parametrizations.weight_norm(nn.Linear(4, 4)), ValueError, "is computed"),
        (lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), ValueError, "is computed"),
    ],
)
def test_other_layers_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        sc.nn.prune_blocks(build(), 0.5)
