"""Formulas of each element, over tensors of any strides."""

import pytest
import torch

from llvm.plans import check_apply, cropped, each_variant, lanes_of, planar
from skimconv.backends.llvm.pointwise import Elementwise
from skimconv.backends.llvm.pointwise.transposing import Transposing
from skimconv.core.operations import COPY, Formula
from support.tensors import channels_last, integers, reversed_axes, sliced, sliced_channels_last

_AFFINE = Formula.of("affine", 0, 1, 2)


def check_affine(algorithm, shape, lay_in, lay_out, dtype=torch.float32, **options):
    """With a scale for each sample and channel, and one number as the shift."""
    x = lay_in(integers(*shape, dtype=dtype, most=7))
    scale, shift = integers(*shape[:2], *[1] * (len(shape) - 2), dtype=dtype), x.new_tensor(5)
    expected = (x * scale + shift).double()
    check_apply(algorithm, _AFFINE, [x, scale, shift], expected, lay_out, **options)


@each_variant
def test_rows_around_a_vector(target, dtype):
    lanes = lanes_of(dtype)
    for channels in lanes - 1, lanes, lanes + 1, 3 * lanes - 1:
        for share in None, 0.4:
            check_affine(Elementwise, (2, channels, 3, 5), cropped, cropped, dtype, share=share)


@each_variant
def test_elements_that_lie_apart(target, dtype):
    for shape in (2, 3, 300), (2, 2 * lanes_of(dtype) + 1, 3):
        check_affine(Elementwise, shape, sliced, sliced, dtype)


@each_variant
@pytest.mark.parametrize("first", [0, 1])
def test_every_other_channel(target, dtype, first):
    def alternate(x):
        room = x.new_full((len(x), *x.shape[2:], 2 * x.shape[1]), float("nan"))
        return room.movedim(-1, 1)[:, first::2].copy_(x)

    for channels in 3, lanes_of(dtype), 2 * lanes_of(dtype) + 1:
        for share in None, 0.4:
            check_affine(Elementwise, (2, channels, 3, 5), alternate, cropped, dtype, share=share)
    check_affine(Elementwise, (2, 19, 3, 5), cropped, alternate, dtype)


@pytest.mark.parametrize("shape", [(2, 3, 401), (1, 3, 5, 7), (2, 19, 2, 3, 4), (2, 2, 3, 2, 3, 2)])
@pytest.mark.parametrize(
    ("lay_in", "lay_out"),
    [(planar, planar), (planar, channels_last), (reversed_axes, sliced_channels_last)],
)
@pytest.mark.parametrize("share", [None, 0.4, 0])
def test_ranks_layouts_and_regions(shape, lay_in, lay_out, share):
    check_affine(Elementwise, shape, lay_in, lay_out, share=share)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_a_rounding_between_two_steps(half):
    x = torch.randn(2, 37, 9) * 100
    formula = Formula.of("sub", Formula.of(half, 0), 0)
    check_apply(Elementwise, formula, [x], (x.to(half) - x).double(), planar)


def test_a_copy_of_an_expanded_tensor_into_another_dtype():
    x = torch.randn(1, 21, 1, 5).expand(2, 21, 3, 5)
    check_apply(Elementwise, COPY, [x], x.double(), channels_last, dtype=torch.bfloat16)


@each_variant
def test_transposing_around_a_square_and_a_block(target, dtype):
    side = max(lanes_of(dtype), 4)
    for channels, pixels in (side, side), (side + 1, 2 * side - 1), (129, 257), (255, 128):
        check_affine(Transposing, (2, channels, pixels), planar, channels_last, dtype)


@pytest.mark.parametrize("shape", [(2, 4, 5, 7), (1, 9, 3, 2, 40)])
def test_transposing_short_sides_of_sliced_maps(shape):
    check_affine(Transposing, shape, cropped, planar)
    check_affine(Transposing, shape, planar, cropped)
