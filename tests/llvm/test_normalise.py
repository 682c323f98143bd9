"""Reductions, softmax, and layer and group norm."""

import math

import pytest
import torch
from torch.nn import functional as F

import skimconv as sc
from llvm.plans import check_apply, each_narrow_variant, each_variant, lanes_of, planar
from models.networks import Lambda
from skimconv.backends.llvm.normalise import AcrossRows, AlongRows, SoftmaxAcross
from skimconv.backends.llvm.normalise.kernel import RUN
from skimconv.core.memory import wide_dtype
from skimconv.core.operations import GroupScaling, Normalisation, Reduction
from support.compare import assert_exact
from support.tensors import channels_last, integers, sliced, sliced_channels_last

each_direction = pytest.mark.parametrize("algorithm", [AlongRows, AcrossRows])


def rounding(dtype):
    return 32 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps


def check_reduction(algorithm, kind, x, dims, lay_out=sliced_channels_last, **options):
    function = torch.linalg.vector_norm if kind == "norm" else getattr(torch, kind)
    expected = function(x.double(), dim=dims, keepdim=True)
    tolerance = rounding(x.dtype) if kind in ("mean", "norm") else 0
    operation = Reduction(kind, dims)
    check_apply(algorithm, operation, [x], expected, lay_out, tolerance=tolerance, **options)


def check_normalisation(kind, x, dim, lay_out=sliced_channels_last, algorithm=AlongRows, **options):
    last, size, affine = x.double().movedim(dim, -1), [x.shape[dim]], []
    if kind.endswith("softmax"):
        expected = getattr(torch, kind)(last, -1)
    else:
        affine = [*torch.randn(2, *size, dtype=wide_dtype(x))]
        expected = getattr(F, kind)(last, size, eps=0.25) * affine[0] + affine[1]
    operation, expected = Normalisation(kind, dim, 0.25), expected.movedim(-1, dim)
    options |= {"tolerance": rounding(x.dtype)}
    check_apply(algorithm, operation, [x, *affine], expected, lay_out, **options)


def check_groups(x, groups):
    (batch, channels, *spatial), wide = x.shape, wide_dtype(x)
    weight, bias = torch.randn(2, channels, dtype=wide)
    grouped = x.double().reshape(batch, groups, -1)
    variance, mean = (
        each.repeat_interleave(channels // groups, 1)
        for each in torch.var_mean(grouped, 2, correction=0)
    )
    scale = weight / (variance + 0.25).sqrt()
    expected = torch.cat([scale, bias - mean * scale], 1)[(..., *[None] * len(spatial))]
    options = {"tolerance": rounding(x.dtype), "dtype": wide}
    check_apply(
        AcrossRows, GroupScaling(groups, 0.25), [x, weight, bias], expected, planar, **options
    )


@each_variant
def test_sums_along_rows_around_a_vector_and_a_run(target, dtype):
    lanes = lanes_of(dtype)
    for length in lanes - 1, lanes, lanes + 1, RUN * lanes, RUN * lanes + 1:
        x = sliced_channels_last(integers(2, length, 7, dtype=dtype))
        check_reduction(AlongRows, "sum", x, (1,))


@each_variant
def test_sums_across_rows_around_four_vectors_and_a_run(target, dtype):
    lanes = lanes_of(dtype)
    for channels, depth in (lanes + 1, 1), (4 * lanes - 1, RUN), (5 * lanes + 1, 2 * RUN + 1):
        x = sliced_channels_last(integers(2, channels, depth, dtype=dtype))
        check_reduction(AcrossRows, "sum", x, (2,))


@each_direction
@pytest.mark.parametrize("kind", ["mean", "norm", "amax", "amin"])
def test_special_values_stay_in_their_own_reduction(algorithm, kind):
    """All finite values lie on one side of 0, so lanes beyond a row's end must not count as 0."""
    x = channels_last(torch.rand(3, 19, 10, 15) + 1) * (-1 if kind == "amax" else 1)
    x[0, 0, 0, 0], x[1, 18, 9, 14] = math.nan, math.nan
    x[2, 3, 4, 4], x[2, 5, 5, 5] = math.inf, -math.inf
    check_reduction(algorithm, kind, x, (1,) if algorithm is AlongRows else (2, 3))


@each_direction
@pytest.mark.parametrize("lay_in", [planar, channels_last])
@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((3, 17, 20), (0,)),
        ((2, 17, 4, 5), (1,)),
        ((2, 17, 3, 2, 3), (2, 3, 4)),
        ((17, 9, 2), (1, 2)),
    ],
    ids=str,
)
def test_sums_over_any_axes_that_lie_as_one(algorithm, shape, dims, lay_in):
    check_reduction(algorithm, "sum", lay_in(integers(*shape)), dims)


@each_narrow_variant
def test_softmax_around_a_vector(target, dtype):
    lanes = lanes_of(dtype)
    for channels in lanes - 1, lanes, 2 * lanes + 1:
        x = channels_last(torch.randn(2, channels, 9) - 200).to(dtype)
        check_normalisation("softmax", x, 1)


@each_variant
def test_layer_norm_around_a_vector(target, dtype):
    lanes = lanes_of(dtype)
    for channels in lanes - 1, lanes, 2 * lanes + 1:
        check_normalisation(
            "layer_norm", channels_last(torch.randn(2, channels, 9).to(dtype) + 3), 1
        )


@pytest.mark.parametrize("kind", ["softmax", "log_softmax", "layer_norm", "rms_norm"])
def test_normalisations_of_regions_and_along_other_axes(kind):
    x = torch.randn(2, 19, 3, 21)
    check_normalisation(kind, channels_last(x), 1, share=0.3)
    check_normalisation(kind, sliced(x), 3)


@each_narrow_variant
def test_softmax_across_rows_around_a_vector_and_a_span(target, dtype):
    for classes, length in (1, 3), (2, lanes_of(dtype) + 1), (5, 257), (RUN, lanes_of(dtype)):
        x = (torch.randn(2, classes, length) - 200).to(dtype)
        check_normalisation("softmax", x, 1, planar, SoftmaxAcross)
        check_normalisation("softmax", channels_last(x), 1, algorithm=SoftmaxAcross)


@pytest.mark.parametrize("shape", [(7,), (9, 3), (2, 3, 4, 21)])
def test_softmax_across_rows_along_any_axis(shape):
    for dim in range(len(shape)):
        check_normalisation("log_softmax", sliced(torch.randn(shape)), dim, planar, SoftmaxAcross)


@pytest.mark.parametrize("algorithm", [AlongRows, SoftmaxAcross])
@pytest.mark.parametrize("kind", ["softmax", "log_softmax"])
def test_softmax_of_special_values(kind, algorithm):
    x = channels_last(torch.randn(1, 19, 9))
    x[0, :, 0], x[0, 3:, 1], x[0, 18, 2], x[0, 0, 3] = -math.inf, -math.inf, math.inf, math.nan
    x[0, 5, 4] = 3e38
    check_normalisation(kind, x, 1, algorithm=algorithm)


@each_variant
def test_group_statistics_around_a_vector_and_a_run(target, dtype):
    lanes = lanes_of(dtype)
    for groups, width, pixels in (1, lanes + 1, 1), (lanes, 1, RUN), (3, 2 * lanes - 1, RUN + 1):
        check_groups(channels_last(torch.randn(2, groups * width, pixels).to(dtype)), groups)


@pytest.mark.parametrize("lay_in", [planar, channels_last])
def test_group_statistics_do_not_cancel_far_from_zero(lay_in):
    check_groups(lay_in(torch.randn(2, 18, 7, 8, 9) + 1e4), 3)


def test_nan_stays_in_its_group():
    x = channels_last(torch.randn(2, 18, 300))
    x[0, 0, 0], x[1, 17, 299] = math.nan, math.nan
    check_groups(x, 3)


def test_a_kernel_that_applies_only_in_the_callers_layout_makes_its_own_result():
    """In channels-last these axes do not lie as one, so the graph has no buffer for the result."""
    x = integers(2, 5, 6, 7)
    assert_exact(sc.optimize(Lambda(lambda x: x.sum((1, 2))).eval())(x), x.sum((1, 2)))
