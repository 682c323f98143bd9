"""Winograd's algorithm for a model's wide or dilated layers."""

import pytest
import torch

from llvm.plans import (
    CLAMP,
    Layer,
    check_convolutions,
    cropped,
    each_narrow_variant,
    expanded,
)
from skimconv.backends.llvm.winograd.blocked import BlockedWinograd2, BlockedWinograd4
from support.cases import case
from support.tensors import sliced_channels_last

# Side 2 only halves, so it is exact. A lost product would change a sum by at least 1.
_TOLERANCES = {BlockedWinograd2: 0, BlockedWinograd4: 2e-3}
each_side = pytest.mark.parametrize("algorithm", _TOLERANCES)


@each_side
@each_narrow_variant
def test_a_last_vector_and_a_last_panel_that_overlap(target, dtype, algorithm):
    layer = Layer(case((5, 7), (3, 3), 65, 67, padding=1), CLAMP, has_residual=True)
    tolerance = _TOLERANCES[algorithm]
    check_convolutions(algorithm, [layer], dtype, cropped, cropped, tolerance=tolerance)


@each_side
@pytest.mark.parametrize(
    ("spatial", "outputs", "options"),
    [
        ((1, 1), 64, {"padding": 1}),
        ((9, 11), 200, {"dilation": (2, 3), "padding": (2, 3)}),
        ((5, 6), 64, {"dilation": 12, "padding": 12}),
        ((7, 6), 64, {"padding": ((0, 4), (3, 0))}),
        ((30, 41), 64, {}),  # in many blocks
    ],
    ids=str,
)
def test_dilations_and_borders(algorithm, spatial, outputs, options):
    layers = [Layer(case(spatial, (3, 3), 64, outputs, **options), has_bias=False)]
    layouts, tolerance = (expanded, sliced_channels_last), _TOLERANCES[algorithm]
    check_convolutions(algorithm, layers, torch.float32, *layouts, tolerance=tolerance)


@pytest.fixture
def _products_may_round_to_bfloat16():
    """PyTorch follows this only on CPUs that have such products."""
    if products := getattr(torch.backends.mkldnn, "matmul", None):
        before, products.fp32_precision = products.fp32_precision, "bf16"
        yield
        products.fp32_precision = before
    else:
        torch.set_float32_matmul_precision("medium")
        yield
        torch.set_float32_matmul_precision("highest")


@pytest.mark.usefixtures("_products_may_round_to_bfloat16")
def test_weights_are_transformed_precisely_whatever_is_set_for_products():
    layers, tolerance = [Layer(case((6, 6), (3, 3), 64, 64))], _TOLERANCES[BlockedWinograd4]
    check_convolutions(BlockedWinograd4, layers, torch.float32, tolerance=tolerance)
