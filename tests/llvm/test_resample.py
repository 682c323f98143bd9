"""A model's pooling, interpolation, padding and pixel shuffle, by tables of taps."""

import math
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from llvm.plans import check_apply, cropped, each_variant, expanded, lanes_of, planar
from skimconv.backends.llvm import resample
from skimconv.backends.llvm.resample import Resample, ResamplePlanes
from skimconv.core.layout import dense_spec
from skimconv.core.operations import Interpolation, Padding, PixelShuffle, Pooled
from skimconv.core.problem import Apply
from skimconv.geometry import AdaptiveAxis, Pooling
from skimconv.geometry.pooling import SlidingAxis
from skimconv.geometry.resampling import InterpolatedAxis
from skimconv.jit.target import current_machine
from support.tensors import channels_last, integers, sliced

each_algorithm = pytest.mark.parametrize("algorithm", [Resample, ResamplePlanes])
_SPATIAL = (21,), (7, 19), (4, 5, 9)


def check(algorithm, operation, inputs, expected, rounds=False):
    tolerance = 8 * torch.finfo(torch.promote_types(inputs[0].dtype, torch.float32)).eps * rounds
    problem = algorithm, operation, inputs, expected.double()
    if algorithm is ResamplePlanes:
        check_apply(*problem, planar, tolerance=tolerance)
        return
    for share in None, 0.3:
        check_apply(*problem, cropped, share=share, tolerance=tolerance)


def check_pooling(algorithm, x, kernel, stride, padding, average, **options):
    function = getattr(F, f"{'avg' if average else 'max'}_pool{x.ndim - 2}d")
    y = function(x.double().contiguous(), kernel, stride, padding, **options)
    window = kernel, stride, options.get("dilation", 1), padding, padding
    counts = options.get("count_include_pad", True)
    axes = (
        SlidingAxis(*sizes, *window, counts) for sizes in zip(x.shape[2:], y.shape[2:], strict=True)
    )
    pooling = Pooling((*axes,), options.get("divisor_override"))
    check(algorithm, Pooled(pooling, average), [x], y, rounds=average)


def check_interpolation(algorithm, x, method, sizes=None, factor=None, aligns=False):
    """PyTorch finds the sources in the input's dtype, so that is the reference's too."""
    is_nearest = method.startswith("nearest")
    mode = method if is_nearest else ("", "bi", "tri")[x.ndim - 3] + method
    y = F.interpolate(x.contiguous(), sizes, factor, mode, None if is_nearest else aligns)
    pairs = zip(x.shape[2:], y.shape[2:], strict=True)
    axes = (InterpolatedAxis(*pair, method, aligns, factor) for pair in pairs)
    check(algorithm, Interpolation((*axes,)), [x], y, rounds=0 if is_nearest else 16)


@each_variant
def test_channels_around_one_to_four_vectors(target, dtype):
    lanes = lanes_of(dtype)
    for channels in lanes - 1, lanes, 3 * lanes + 1, 5 * lanes - 1:
        x = cropped(integers(2, channels, 5, 6, dtype=dtype, most=50))
        check_pooling(Resample, x, 3, 2, 1, average=False)


@each_variant
def test_planar_lines_around_a_vector(target, dtype):
    lanes = lanes_of(dtype)
    for width in lanes - 1, lanes, 3 * lanes + 1:
        x = integers(2, 3, 5, 2 * width, dtype=dtype, most=50)
        check_pooling(ResamplePlanes, x, 3, 2, 1, average=True, count_include_pad=False)


@each_algorithm
@pytest.mark.parametrize("spatial", _SPATIAL, ids=str)
def test_pooling(algorithm, spatial):
    x = expanded(integers(2, 17, *spatial, most=50))
    check_pooling(algorithm, x, 3, 2, 1, average=False, dilation=2, ceil_mode=True)
    check_pooling(algorithm, x, 3, 2, 1, average=True, ceil_mode=True)
    if len(spatial) > 1:
        check_pooling(algorithm, x, 4, 1, 2, average=True, divisor_override=3)
    sizes = [size * 2 // 3 for size in spatial]
    y = getattr(F, f"adaptive_avg_pool{len(spatial)}d")(x.double(), sizes)
    check(algorithm, Pooled(Pooling((*map(AdaptiveAxis, spatial, sizes),)), True), [x], y, True)


@each_algorithm
@pytest.mark.parametrize("average", [False, True])
def test_special_values_reach_only_their_windows(algorithm, average):
    x = channels_last(integers(1, 17, 9, 19))
    x[0, 0, 0, 0], x[0, 16, 8, 18], x[0, 1, 4, 4] = math.nan, math.nan, math.inf
    x[0, 2, :4] = -math.inf
    check_pooling(algorithm, x, 3, 1, 1, average)


@each_algorithm
@pytest.mark.parametrize(
    ("spatial", "method"),
    [(each, method) for each in _SPATIAL for method in ("nearest", "nearest-exact", "linear")]
    + [((7, 19), "cubic"), ((1, 2), "cubic")],
    ids=str,
)
def test_interpolation(algorithm, spatial, method):
    x = channels_last(torch.randn(2, 17, *spatial))
    for factor in 2.0, 3.25:
        check_interpolation(algorithm, x, method, factor=factor)
    for sizes in [1] * len(spatial), [size // 2 + 1 for size in spatial], [*spatial[:-1], 31]:
        check_interpolation(algorithm, x, method, sizes)
        if not method.startswith("nearest"):
            check_interpolation(algorithm, x, method, sizes, aligns=True)


@each_algorithm
def test_interpolation_in_float64(algorithm):
    check_interpolation(algorithm, torch.randn(1, 5, 7, 9).double(), "cubic", [10, 23])


@each_algorithm
@pytest.mark.parametrize(
    ("mode", "amounts"),
    [
        ("zeros", (2, -3, -1, 2, 0, 1, 3, 0)),
        ("reflect", (4, 1, 0, 3)),
        ("replicate", (9, 0, 1, 1, 2, 5)),
        ("circular", (5, 2)),
    ],
    ids=str,
)
def test_padding(algorithm, mode, amounts):
    x, fill = sliced(integers(2, 17, *[5] * (len(amounts) // 2), most=50)), torch.tensor(-7.0)
    y = F.pad(x, amounts, value=-7.0) if mode == "zeros" else F.pad(x, amounts, mode)
    check(algorithm, Padding(amounts[-2::-2], mode), [x, fill], y)


@each_algorithm
@pytest.mark.parametrize("lay_in", [planar, cropped])
@pytest.mark.parametrize(("channels", "factor"), [(1, 4), (3, 3), (17, 2)])
def test_pixel_shuffle(algorithm, channels, factor, lay_in):
    x = lay_in(integers(2, channels * factor**2, 3, 7, most=50))
    check(algorithm, PixelShuffle(factor), [x], F.pixel_shuffle(x.contiguous(), factor))


@each_algorithm
def test_long_windows_are_refused_before_their_taps_are_listed(algorithm):
    """The table of this moving average of a sound would take gigabytes."""
    axis = SlidingAxis(160000, 144001, 16000, 1, 1, 0, 0)
    x, out = (dense_spec((1, 1, size), False, torch.float32) for size in axis[:2])
    with mock.patch.object(resample, "pooling_taps", side_effect=MemoryError):
        problem = Apply(Pooled(Pooling((axis,)), True), (x,), out)
        assert algorithm.estimate(problem, current_machine()) is None
