"""Rows, growth and per-pixel work of the "torch" backend."""

import math

import numpy as np
import pytest
import torch

from skimconv.backends.torch import apply
from skimconv.backends.torch.region import TorchRegion
from skimconv.core.activation import RELU
from skimconv.core.layout import spec_of
from skimconv.core.machine import BASELINE
from skimconv.core.operations import COPY, Formula
from skimconv.core.problem import Apply
from skimconv.geometry import Axis, Geometry, Spans
from support.compare import assert_exact
from support.tensors import LAYOUTS, integers, random_mask


def test_rows_are_listed_in_the_numbering_of_each_walk():
    flags = random_mask(2, 1, 6, 7)
    active = TorchRegion(flags)
    assert (active.count, active.share) == (42, 0.5)
    axes = Axis(3, 6, 2, 2, 1, 0), Axis(7, 7, 1, 1, 1, 0)
    for phase, walk in enumerate(Geometry(axes, transposed=True).phases()):
        assert_exact(active.of(walk).listed(), np.flatnonzero(flags[:, :, phase::2]))


@pytest.mark.parametrize("step", [1, 2])
def test_growth_reads_each_span_also_around_the_end(step):
    random, flags = np.random.default_rng(step), random_mask(2, 1, 9, 11, share=0.1)
    spans = [Spans(random.integers(0, 9, n), random.integers(0, 4, n), step) for n in (7, 13)]
    expected = flags.numpy()
    for dim, axis in enumerate(spans, 2):
        cells = (a + step * np.arange(n) for a, n in zip(axis.first, axis.count, strict=True))
        expected = np.stack([expected.take(at, dim, mode="wrap").any(dim) for at in cells], dim)
    assert 0 < expected.mean() < 1
    assert_exact(TorchRegion.growth(flags.shape, spans)(flags), expected)


def test_growth_without_windows_gives_the_mask_itself():
    flags = random_mask(1, 1, 5)
    growth = TorchRegion.growth(flags.shape, [Spans(np.arange(5), np.ones(5, int), 1)])
    assert growth(flags) is flags


@pytest.mark.parametrize("share", [None, 0, 0.1, 0.6])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_formula_writes_only_active_pixels(layout, share):
    x, residual, old = (LAYOUTS[layout](integers(2, 32, 30, 40)) for _ in range(3))
    scale, shift, slopes = (integers(32, 1, 1) for _ in range(3))
    flags = random_mask(2, 1, 30, 40, share=1 if share is None else share)
    active, total = None if share is None else TorchRegion(flags), x * scale + shift + residual
    inputs = x, residual, scale[None], shift[None], slopes[None]
    summed = Formula.of("add", Formula.of("affine", 0, 2, 3), 1)
    for formula, expected in [
        (COPY, x),
        (Formula.of(RELU, summed), total.relu()),
        (Formula.of("prelu", summed, 4), total.where(total > 0, total * slopes)),
    ]:
        for kind in apply.Whole, apply.OnChunks:
            plan = kind(Apply(formula, (*map(spec_of, inputs),), spec_of(old)), BASELINE)
            plan.run(inputs, out := old.clone(), active)
            assert_exact(out, expected.where(flags, old))
    if active is not None:
        active.copy(x, out := old.clone())
        assert_exact(out, x.where(flags, old))


def test_hold_takes_the_active_pixels_that_moved():
    held = torch.tensor([[[0, 0, 0, math.inf, math.nan, 0], [0.0] * 6]])
    x = torch.tensor([[[1, 1, math.nan, math.inf, 0, 9], [-1, -2, 0, 1, 0, 9]]])
    moved = torch.tensor([[[False, True, True, False, True, False]]])
    expected = x.where(moved, held)
    within = TorchRegion(torch.arange(6).view(1, 1, 6) < 5)
    assert_exact(TorchRegion.follow(x, within, held, 1.0).flags, moved)
    assert_exact(held, expected)


def test_hold_does_not_wrap_bytes():
    held, x = torch.tensor([[[[5, 0]]], [[[4, 255]]]], dtype=torch.uint8)
    assert TorchRegion.follow(x, None, held, 2.0).flags.tolist() == [[[False, True]]]
