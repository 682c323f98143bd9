"""A model's depthwise convolutions line by line, alone and with their 1 x 1 neighbours."""

import pytest
import torch
from torch import nn

import skimconv as sc
from llvm.plans import (
    CLAMP,
    Layer,
    check_convolutions,
    cropped,
    each_variant,
    expanded,
    lanes_of,
)
from skimconv.backends.adapters import OneByOne
from skimconv.backends.llvm.conv import Direct
from skimconv.backends.llvm.separable import DepthwiseLines, Separable
from skimconv.jit.target import AVX2, AVX512
from support.cases import case
from support.tensors import channels_last, random_mask, sliced_channels_last


def depthwise(spatial, channels, kernel=(3, 3), group=1, batch=2, **options):
    options = {"padding": 1} | options
    own = case(spatial, kernel, group, group, groups=channels // group, batch=batch, **options)
    return Layer(own, CLAMP)


def block(middle, inputs=5, outputs=7):
    (_, channels, *spatial), batch = middle.case.shapes[0], middle.case.batch
    expand = case((*spatial,), (1, 1), inputs, channels, batch=batch)
    project = case(middle.case.output_shape[2:], (1, 1), channels, outputs, batch=batch)
    return [Layer(expand, CLAMP), middle, Layer(project, has_residual=True)]


@each_variant
def test_channels_around_a_vector_and_lines_around_a_tile(target, dtype):
    lanes = lanes_of(dtype)
    for channels, width in (lanes, 8), (lanes + 1, 15), (2 * lanes - 1, 16), (3 * lanes + 1, 23):
        layer = depthwise((3, width), channels, batch=1)
        check_convolutions(DepthwiseLines, [layer], dtype, cropped, sliced_channels_last)


WINDOWS = {
    "one pixel": ((1, 1), (3, 3), {}),
    "narrower than the kernel": ((2, 3), (7, 7), {"padding": 3}),
    "strided": ((9, 14), (3, 3), {"stride": 2}),
    "padded after only": ((8, 10), (5, 5), {"stride": 2, "padding": ((0, 3), (0, 3))}),
    "unpadded": ((7, 12), (2, 4), {"padding": 0, "stride": (3, 2)}),
    "dilated": ((11, 9), (3, 3), {"dilation": (5, 4), "padding": (5, 4)}),
    "lines of padding alone": ((5, 9), (2, 1), {"padding": ((4, 4), (0, 0))}),
}


@pytest.mark.parametrize(("spatial", "kernel", "options"), WINDOWS.values(), ids=WINDOWS)
def test_windows(spatial, kernel, options):
    layer = depthwise(spatial, 19, kernel, **options)
    check_convolutions(DepthwiseLines, [layer], torch.float32, expanded)
    check_convolutions(Separable, block(layer), torch.float32)


@pytest.mark.parametrize("target", [AVX2.on_host(), AVX512.on_host()], indirect=True)
@pytest.mark.parametrize("group", [2, 4, 8])
def test_small_groups_with_a_last_vector_that_overlaps(target, group):
    layer = depthwise((4, 9), 2 * lanes_of(torch.float32) + group, group=group)
    check_convolutions(DepthwiseLines, [layer], torch.float32)


@each_variant
def test_a_whole_block_in_bands(target, dtype):
    for channels in 2 * lanes_of(dtype) - 1, 2 * lanes_of(dtype):
        layers = block(depthwise((13, 15), channels, batch=1))
        check_convolutions(Separable, layers, dtype, cropped, cropped)


@pytest.mark.parametrize("parts", [slice(2), slice(1, 3)], ids=["expanding", "projecting"])
def test_with_one_neighbour(parts):
    layers = block(depthwise((13, 15), 19, stride=2))[parts]
    check_convolutions(Separable, layers, torch.float32, sliced_channels_last, cropped)


@pytest.mark.parametrize("stride", [1, 2])
def test_parts_one_by_one(stride):
    check_convolutions(
        OneByOne.using([Direct]), block(depthwise((9, 9), 16, stride=stride)), torch.float32
    )


@pytest.mark.parametrize("stride", [1, 2])
def test_a_block_at_the_start_of_a_masked_model_skips(stride):
    model = nn.Sequential(
        *(nn.Conv2d(16, 96, 1), nn.ReLU()),
        *(nn.Conv2d(96, 96, 3, stride, 1, groups=96), nn.ReLU()),
        nn.Conv2d(96, 16, 1),
    ).eval()
    x, mask = (
        channels_last(torch.randn(1, 16, 56, 56)),
        random_mask(*[56 // stride] * 2, share=0.02),
    )
    masked = sc.Masked(model)
    torch.testing.assert_close(masked(x, mask=mask), model(x) * mask)
    layers = sc.profile(masked, x, mask=mask, repeats=1).layers
    assert not {"separable", "one_by_one"} & {layer.algorithm for layer in layers}
