"""Regions against the dependencies that autograd finds."""

import math
import random

import numpy as np
import pytest
import torch

import skimconv as sc
from skimconv import select
from skimconv.geometry import PADDING_MODES, Axis, Geometry, Spans
from skimconv.geometry.windows import of_convolution


@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_growth_holds_every_dependency_and_with_zero_padding_no_more(mode, rank):
    draw = random.Random(rank).randint
    for _ in range(25):
        sizes = [draw(7, (150, 100, 36)[rank - 1]) for _ in range(rank)]
        kernel, stride, dilation = ([draw(1, 3) for _ in sizes] for _ in range(3))
        padding = [(draw(0, 5), draw(0, 5)) for _ in sizes]
        x = torch.ones(2, 1, *sizes, requires_grad=True)
        arguments = torch.ones(1, 1, *kernel), None, stride, padding, dilation
        with sc.backend("torch"):
            y = sc.conv(x, *arguments, padding_mode=mode)
            needed, changed = (torch.rand(t.shape) < 8 / math.prod(t.shape) ** 0.7 for t in (y, x))
            reached = sc.conv(changed.float(), *arguments, padding_mode=mode) > 0
        read = torch.autograd.grad(y, x, needed.float())[0] > 0
        befores = [before for before, _ in padding]
        axes = tuple(map(Axis, sizes, y.shape[2:], kernel, stride, dilation, befores))
        windows = of_convolution(Geometry(axes, padding_mode=mode))
        for region in select.LLVM.region, select.TORCH.region:
            backward = region.growth(y.shape, [axis.readers() for axis in windows])(needed)
            forward = region.growth(x.shape, [axis.windows() for axis in windows])(changed)
            for grown, exact in (backward, read), (forward, reached):
                assert torch.equal(grown if mode == "zeros" else grown & exact, exact)


@pytest.mark.parametrize("step", [1, 2, 31, 40])
def test_growth_of_spans_around_the_width_of_a_word(step):
    random = np.random.default_rng(step)
    for spread, most in (0.5, 3), (2, 4), (3.9, 2), (4.5, 3), (0, 34):
        first = (np.arange(45) * spread).astype(int) + random.integers(0, 3, 45)
        spans = [Spans(first, random.integers(0, min(most, 200 // step) + 1, 45), step)]
        flags = torch.from_numpy(random.random((9, 1, 210)) < 0.1)
        ours, plain = (
            each.region.growth(flags.shape, spans) for each in (select.LLVM, select.TORCH)
        )
        assert torch.equal(ours(flags), plain(flags))
