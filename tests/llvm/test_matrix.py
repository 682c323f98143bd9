"""A model's 1 x 1 convolutions, alone and after a formula."""

from unittest import mock

import pytest
import torch

from llvm.plans import (
    CLAMP,
    SMALL_CACHES,
    Layer,
    check_convolutions,
    cropped,
    each_target,
    each_variant,
    expanded,
    lanes_of,
    planar,
)
from skimconv.backends.llvm.matrix import FormulaAndMatrix, MatrixProduct
from skimconv.core.operations import Formula
from skimconv.jit.target import current_machine
from support.cases import case
from support.compare import assert_exact
from support.tensors import channels_last, integers, sliced_channels_last


def pointwise(spatial, inputs, outputs, batch=2):
    return case(spatial, (1,) * len(spatial), inputs, outputs, batch=batch)


@each_variant
def test_outputs_around_a_vector_and_in_uneven_panels(target, dtype):
    lanes = lanes_of(dtype)
    for outputs in 1, lanes - 1, lanes, lanes + 1, 5 * lanes - 1, 5 * lanes:
        layer = Layer(pointwise((61,), 7, outputs), CLAMP, has_residual=True)
        check_convolutions(MatrixProduct, [layer], dtype, lay_out=sliced_channels_last)


@each_target
def test_rows_around_a_tile_and_inputs_around_the_unrolling(target, dtype):
    for rows, inputs in zip((1, 2, 4, 5, 7, 8, 9, 17), (9, 8, 5, 4, 3, 2, 1, 13), strict=True):
        layer = Layer(pointwise((rows,), inputs, lanes_of(dtype), batch=1), has_bias=False)
        check_convolutions(MatrixProduct, [layer], dtype)


@pytest.mark.parametrize("spatial", [(700,), (9, 11), (3, 4, 5), (2, 3, 2, 4)])
@pytest.mark.parametrize("share", [None, 0.3, 0])
def test_ranks_and_regions_in_many_blocks(spatial, share):
    for inputs, outputs in (9, 20), (130, 70):  # light weights, and heavy ones
        layer = Layer(pointwise(spatial, inputs, outputs), has_residual=True)
        check_convolutions(
            MatrixProduct, [layer], torch.float32, sliced_channels_last, share=share, **SMALL_CACHES
        )


@pytest.mark.parametrize("lay_in", [planar, cropped, expanded])
def test_rows_that_do_not_lie_evenly_are_refused(lay_in):
    with pytest.raises(AssertionError, match="matrix refuses"):
        check_convolutions(MatrixProduct, [Layer(pointwise((3, 4), 5, 6))], torch.float32, lay_in)


def check_gated(spatial, inputs, gate_shape, dtype, **options):
    x, gate = (integers(*shape, dtype=dtype) for shape in ((2, inputs, *spatial), gate_shape))
    before = Formula.of("mul", 0, 1), [cropped(x), channels_last(gate)], (x * gate).double()
    layer = Layer(pointwise(spatial, inputs, 21), CLAMP, has_residual=True)
    check_convolutions(FormulaAndMatrix, [layer], dtype, before=before, **options)


@each_variant
def test_a_gate_of_each_sample_around_a_vector(target, dtype):
    for inputs in lanes_of(dtype) - 1, lanes_of(dtype), 2 * lanes_of(dtype) + 1:
        check_gated((7, 9), inputs, (2, inputs, 1, 1), dtype)


@pytest.mark.parametrize("share", [None, 0.3])
@pytest.mark.parametrize("inputs", [5, 150])
def test_a_gate_of_each_pixel_in_many_blocks(share, inputs):
    spatial = 3, 9, 11
    check_gated(spatial, inputs, (2, 1, *spatial), torch.float32, share=share, **SMALL_CACHES)


def test_an_interrupt_while_packing_leaves_no_weights_behind():
    layer = Layer(pointwise((9,), 5, 3))
    x, out = (channels_last(integers(2, channels, 9)) for channels in (5, 3))
    problem, inputs, expected = layer.posed(x, x, out)
    plan = MatrixProduct(problem, current_machine())
    with mock.patch("torch.nn.functional.pad", side_effect=KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            plan.run(inputs, out, None)
    assert not inputs.packed
    assert_exact(plan.run(inputs, out, None), expected)
