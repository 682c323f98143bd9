"""Channel counts around the vectors and tiles of every target, between unreadable pages."""

import pytest
import torch

import skimconv as sc
from skimconv.jit.target import TARGETS, use_target
from sparse.checks import check_conv, check_pool, random_sparse
from support.tensors import GUARDED_SIDES, guarded, integers, random_mask

pytestmark = pytest.mark.usefixtures("llvm")


@pytest.fixture(params=TARGETS, ids=lambda target: target.machine.name)
def lanes(request):
    """Runs the test with each target's width, and with NaN in all fresh memory."""
    torch.use_deterministic_algorithms(True)
    with use_target(request.param.on_host()):
        yield request.param.machine.vector_bytes // 4
    torch.use_deterministic_algorithms(False)


def around(*edges):
    return sorted({1} | {edge + step for edge in edges for step in (-1, 0, 1)})


def guarded_input(channels, side):
    x = random_sparse((6, 7), channels, 0.6)
    return x.with_features(guarded(x.features, side))


def check_guarded(inputs, outputs, groups):
    for side in GUARDED_SIDES:
        weight = guarded(integers(outputs, inputs // groups, 3, 2), side)
        operands = guarded_input(inputs, side), weight, guarded(integers(outputs), side)
        check_conv(*operands, groups=groups, prepare=lambda grad, side=side: guarded(grad, side))


def test_output_channels(lanes):
    for outputs in around(lanes, 2 * lanes, 3 * lanes, 4 * lanes, 5 * lanes):
        check_guarded(3, outputs, 1)


def test_input_channels(lanes):
    for inputs in range(1, 10):
        check_guarded(inputs, 2 * lanes, 1)


def test_groups(lanes):
    for outputs in around(lanes):
        check_guarded(3 * 3, 3 * outputs, 3)


def test_per_channel_kernels(lanes):
    for channels in [*around(lanes, 2 * lanes, 4 * lanes), 12 * lanes, 29 * lanes + 1]:
        check_guarded(channels, channels, channels)
        for side in GUARDED_SIDES:
            for kind in "max", "avg":
                check_pool(kind, guarded_input(channels, side), 2)


@pytest.mark.parametrize("side", GUARDED_SIDES)
def test_pruned_weights(side):
    weight = sc.PrunedWeight.from_dense(integers(5, 7, 3, 2) * random_mask(5, 7, 3, 2))
    weight = weight.with_values(guarded(weight.values, side))
    check_conv(guarded_input(7, side), weight, prepare=lambda grad: guarded(grad, side))


@pytest.mark.parametrize("rows", around(8, 256, 512))
def test_row_counts(rows):
    x = random_sparse((17, 17), 3, 1).select(torch.arange(rows))
    check_conv(x, integers(5, 3, 3, 3), integers(5), padding=1, sites=x)


def test_wide_layers_have_several_slabs():
    x = random_sparse((5, 5, 5), 160, most=1)
    check_conv(x, integers(200, 160, 3, 3, 3, most=1), padding=1, sites=x)
