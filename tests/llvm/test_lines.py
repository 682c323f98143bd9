"""A model's layers with few input or few output channels."""

import pytest
import torch

from llvm.plans import (
    CLAMP,
    Layer,
    check_convolutions,
    cropped,
    each_variant,
    expanded,
    lanes_of,
    planar,
)
from skimconv.backends.llvm.lines import FewInputs, FewOutputs
from skimconv.core.layout import dense_spec
from skimconv.core.problem import Conv, Mode
from skimconv.geometry import Axis, Geometry
from skimconv.jit.target import current_machine
from support.cases import case
from support.tensors import channels_last, sliced, sliced_channels_last


@each_variant
def test_few_inputs_around_a_vector_of_outputs_and_a_tile_of_pixels(target, dtype):
    lanes = lanes_of(dtype)
    for outputs, width, lay_in in [
        (lanes - 1, 27, planar),
        (lanes, 28, channels_last),
        (lanes, 29, sliced),
        (3 * lanes + 1, 1, planar),
    ]:
        stem = case((5, 2 * width), (3, 3), 3, outputs, stride=2, padding=1)
        check_convolutions(FewInputs, [Layer(stem, CLAMP, True)], dtype, lay_in, cropped)


@each_variant
def test_few_outputs_around_a_vector_of_pixels(target, dtype):
    lanes = lanes_of(dtype)
    for width, inputs, lay_in in [
        (lanes - 1, 9, channels_last),
        (lanes, 8, sliced_channels_last),
        (lanes + 1, 3, planar),
        (6 * lanes + 1, 17, channels_last),
    ]:
        head = case((4, width), (3, 3), inputs, 3, padding=1)
        check_convolutions(FewOutputs, [Layer(head, CLAMP, True)], dtype, lay_in, planar)


GEOMETRIES = [
    ((40,), (5,), {"dilation": 3, "padding": ((7, 0),)}),
    ((9, 21), (4, 2), {"stride": (3, 1), "dilation": (2, 1), "padding": ((1, 4), (2, 3))}),
    ((2, 20), (7, 3), {"padding": (3, 1)}),
    ((3, 20), (1, 3), {"padding": (1, 1)}),  # two lines meet nothing but padding
    ((4, 5, 19), (3, 2, 3), {"stride": (2, 1, 1), "padding": 1}),
    ((3, 2, 3, 18), (2, 3, 2, 3), {"dilation": (2, 1, 1, 1), "padding": 1}),
]


@pytest.mark.parametrize("algorithm", [FewInputs, FewOutputs])
@pytest.mark.parametrize(("spatial", "kernel", "options"), GEOMETRIES, ids=str)
def test_ranks_and_windows(algorithm, spatial, kernel, options):
    layer = Layer(case(spatial, kernel, 8, 11, **options), has_bias=len(spatial) != 1)
    check_convolutions(algorithm, [layer], torch.float32, expanded, sliced_channels_last)


@pytest.mark.parametrize("lay_out", [planar, channels_last])
@pytest.mark.parametrize(
    ("spatial", "kernel", "options"),
    [
        ((17,), (4,), {"stride": 2, "padding": 1}),
        ((1,), (2,), {"stride": 3}),
        ((4, 17), (3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        ((3, 18), (2, 2), {"stride": 3, "output_padding": 2}),  # some phases have no taps
        ((4, 17), (3, 3), {"stride": 2, "dilation": 2, "padding": ((3, 0), (0, 3))}),
        ((2, 3, 16), (2, 3, 3), {"stride": (2, 1, 1)}),
    ],
    ids=str,
)
def test_transposed_with_few_outputs(spatial, kernel, options, lay_out):
    layer = Layer(case(spatial, kernel, 9, 2, transposed=True, **options), has_residual=True)
    check_convolutions(FewOutputs, [layer], torch.float32, lay_out=lay_out)


@pytest.mark.parametrize("algorithm", [FewInputs, FewOutputs])
def test_an_outer_axis_whose_table_would_be_huge_is_refused(algorithm):
    axes = Axis(64000, 63750, 251, 1, 1, 0), Axis(1, 1, 1, 1, 1, 0)
    shapes = (1, 1, 64000, 1), (8, 1, 251, 1), (1, 8, 63750, 1)
    specs = (dense_spec(shape, True, torch.float32) for shape in shapes)
    problem = Conv(*specs, Geometry(axes), mode=Mode.WHOLE)
    assert algorithm.estimate(problem, current_machine()) is None
