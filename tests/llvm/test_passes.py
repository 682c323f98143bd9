"""Weights that outgrow the cache are summed in several launches."""

import dataclasses

import pytest
import torch
from torch import nn

import skimconv as sc
from llvm.plans import CLAMP, Layer, check_convolutions, planar
from llvm.steering import forcing
from models.networks import Lambda, assert_same, patches, ready
from skimconv.backends.llvm import conv, passes, winograd
from support.cases import case
from support.tensors import channels_last


@pytest.fixture
def counts(monkeypatch):
    """Of each phase's passes, with every panel too large and room for about a tenth."""
    found = []

    def cut(problem, phase, size, machine, axes):
        small = dataclasses.replace(machine, l2_bytes=size // 8)
        found.append(len(parts := passes.passes(problem, phase, size, small, axes)))
        return parts

    for family in conv, winograd:
        monkeypatch.setattr(family, "passes", cut)
    return found


@pytest.mark.parametrize("share", [None, 0.5])
@pytest.mark.parametrize(
    ("algorithm", "problem", "lay_out"),
    [
        (conv.Direct, case((4, 3, 5), (3, 3, 3), 5, 19, padding=1), planar),
        (conv.Direct, case((40,), (23,), 3, 4, padding=9, stride=2, dilation=2), channels_last),
        (conv.Direct, case((4, 5), (5, 4), 3, 4, stride=2, transposed=True), channels_last),
        (winograd.Winograd2, case((3, 4, 5, 4), (3,) * 4, 16, 19, padding=1), channels_last),
        (winograd.Winograd2, case((3, 3, 4), (3,) * 3, 16, 16, transposed=True), channels_last),
    ],
)
def test_bias_residual_and_activation_apply_once(algorithm, problem, lay_out, share, counts):
    layers = [Layer(problem, CLAMP, has_residual=True)]
    check_convolutions(algorithm, layers, torch.float32, lay_out=lay_out, share=share)
    assert min(counts) > 1


@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_results_and_gradients(mode, counts):
    problem = case((5, 6), (3, 3), 4, 5, padding=2, padding_mode=mode)
    with forcing("direct"):
        problem.check(mask=problem.mask())
        problem.check_gradients()
    assert set(counts) == {9}


def test_16_bit_sums_are_not_cut(counts):
    layers = [Layer(case((4, 5), (3, 3), 5, 6))]
    check_convolutions(conv.Direct, layers, torch.bfloat16)
    assert set(counts) == {1}


@pytest.mark.parametrize("name", ["direct", "winograd_2x2"])
def test_in_a_chain(name, counts):
    layers = [nn.Conv3d(16, 16, 3, padding=1) for _ in range(2)]
    model = ready(Lambda(lambda x, a, b: b((a(x) + x).relu()), *layers))
    with forcing(name):
        fast, part, video = sc.optimize(model), sc.Masked(model), sc.Stream(model, 0)
        x = channels_last(torch.randn(1, 16, 4, 12, 12))
        for _ in range(3):
            mask = patches(4, 12, 12)[None, None]
            x = x + mask
            assert_same(fast(x), model(x))
            assert_same(part(x, mask=mask), model(x) * mask)
            assert_same(video(x), model(x))
    assert min(counts) > 1
