"""Regions through views and heads, in one launch, and when a whole program takes over."""

import contextlib
import functools
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import skimconv as sc
from models.networks import Lambda, assert_same, encoder, ready
from skimconv.backends.llvm.region.chained import Recorder
from skimconv.core.collector import without_collections
from skimconv.core.problem import Mode
from skimconv.jit.chain import Chain
from support.algorithms import preferring


def shuffled(y):
    n, c, h, w = y.shape
    halves = y.reshape(n * c // 2, 2, h * w).permute(1, 0, 2).reshape(2, n, c // 2, h, w)
    return torch.cat([halves[1], halves[0].relu()], 1)


def boxes(y):
    """As YOLO decodes them, from two scales."""
    flat = torch.cat([y.flatten(2), F.max_pool2d(y, 2).flatten(2)], 2)
    sides, scores = flat.split([12, 4], 1)
    sides = sides.view(len(y), 4, 3, -1).transpose(1, 2).softmax(1)[:, 1]
    low, high = sides.chunk(2, 1)
    return torch.cat([low + high, high - low, scores.sigmoid()], 1)


def in_windows(y):
    n, c, h, w = y.shape
    windows = y.view(n, c, h // 4, 4, w // 4, 4).permute(0, 2, 4, 1, 3, 5).reshape(-1, c, 4, 4)
    windows = F.avg_pool2d(windows, 3, 1, 1).view(n, h // 4, w // 4, c, 4, 4)
    return windows.permute(0, 3, 1, 4, 2, 5).reshape(y.shape)


VIEWS = {
    "flatten": lambda y: y.flatten(2),
    "transpose": lambda y: y.transpose(2, 3),
    "tokens": lambda y: F.layer_norm(y.flatten(2).mT, [16]).mT.reshape(y.shape),
    "anchors": lambda y: y.permute(0, 2, 3, 1).reshape(len(y), -1, 4).sigmoid().mT,
    "side by side": lambda y: torch.cat([y[..., 24:], y[..., :24]], 3),
    "batches": lambda y: torch.cat([y, y.relu()])[1:],
    "space to depth": lambda y: F.pixel_unshuffle(y, 2),
    "channel shuffle": lambda y: F.channel_shuffle(y, 4),
    "split shuffle": shuffled,
    "boxes": boxes,
    "windows": in_windows,
    "columns": lambda y: y - y.mean(2, keepdim=True),
}


def with_head(name, has_head):
    view = VIEWS[name]
    shape = view(torch.zeros(1, 16, 40, 48)).shape
    head = (nn.Conv1d, nn.Conv2d)[len(shape) - 3](shape[1], 8, 3) if has_head else nn.Identity()
    return ready(nn.Sequential(encoder(2), Lambda(view), head))


def convolutions(report):
    return [layer.computed for layer in report.layers if layer.density is not None]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_a_mask_passes_back_through(name, has_head, batch, backend):
    model = with_head(name, has_head)
    part = sc.Masked(model, strict=True)
    for _ in range(3):
        expected = model(x := torch.randn(batch, 3, 40, 48))
        mask = torch.zeros(expected[:, :1].shape)
        mask.view(-1)[torch.randint(mask.numel(), (2,))] = 1
        assert_same(part(x, mask=mask), expected * mask)
        part(torch.full_like(x, torch.nan), mask=torch.rand_like(mask) < 0.01)
    with preferring("direct", "unfolded"):
        part = sc.Masked(model)
        assert 0 < max(convolutions(sc.profile(part, x, mask=mask, repeats=1))) < 0.3


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", VIEWS)
def test_a_change_passes_through(name, batch, backend):
    model, x = with_head(name, has_head=True), torch.randn(batch, 3, 40, 48)
    video = sc.Stream(model, 0, strict=True)
    for _ in range(4):
        assert_same(video(x), model(x))
        x.view(-1)[torch.randint(x.numel(), ())] += 1
    video(x)
    assert 0 < max(each.flags.float().mean() for each in video._recomputed()) < 0.3


def test_a_head_computes_only_the_anchors_that_are_wanted(llvm):
    model, x = with_head("boxes", has_head=False), torch.randn(1, 3, 80, 96)
    mask = torch.zeros(model(x).shape[2:])
    mask[[3000, 9000]] = 1
    assert max(layer.computed for layer in sc.profile(model, x, mask=mask, repeats=1).layers) < 0.01


@pytest.mark.parametrize("tolerance", [None, 0, 0.1])
def test_a_warm_call_stays_in_the_launch_whatever_its_region(tolerance, llvm):
    model, x = with_head("boxes", has_head=True), torch.randn(1, 3, 40, 48)
    masks = [torch.rand(model(x).shape[2:]) < share for share in (0.001, 0.01)]
    changes = [torch.rand(40, 48) < share for share in (0.001, 0.01)]
    wrapper = sc.Masked(model) if tolerance is None else sc.Stream(model, 0, tolerance=tolerance)

    def calls():
        for mask, change in zip(masks * 2, changes * 2, strict=True):
            wrapper(x, mask=mask) if tolerance is None else wrapper(x + change)

    calls(), calls()
    with mock.patch.object(Chain, "_walk", autospec=True, side_effect=Chain._walk) as walks:
        calls()
    assert walks.call_count == 4 * (2 if tolerance is None else 1)


LAYERS = {
    "few_inputs": lambda: nn.Conv2d(3, 16, 5, 2, 2),
    "few_outputs": lambda: nn.ConvTranspose2d(16, 3, 4, 2, 1),
    "depthwise_lines": lambda: nn.Conv2d(24, 24, 5, 2, 2, groups=24),
    "blocked_winograd_2x2": lambda: nn.Conv2d(64, 72, 3, padding=3, dilation=3),
    "blocked_winograd_4x4": lambda: nn.Conv2d(64, 72, 3, padding=2, dilation=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_algorithms_of_whole_models_take_regions(name, llvm):
    layer = LAYERS[name]()
    model = ready(nn.Sequential(nn.Conv2d(3, layer.in_channels, 1), layer))
    x, part, video = (
        torch.randn(2, 61, 150, 3).movedim(-1, 1),
        sc.Masked(model),
        sc.Stream(model, 0),
    )
    with preferring(name):
        for spoiler in torch.nan, 1e8:
            mask, changed = torch.zeros_like(model(x)[:, :1]), x.clone()
            mask[0, 0, -9:, -13:] = mask[1, 0, 3:8, :20] = mask[1, 0, 20, 33] = 1
            part(torch.full_like(x, spoiler), mask=mask.roll(5, 3))
            assert_same(part(x, mask=mask), model(x) * mask)
            changed[0, 1, -1, -1] = changed[1, 0, 30, 77] = spoiler
            for frame in x, changed:
                video(frame)
            assert_same(video(x), model(x))
        reports = sc.profile(part, x, mask=mask, repeats=1), sc.profile(video, changed, repeats=1)
    for report in reports:
        assert report.layers[-1].algorithm == name
        assert 0 < report.layers[-1].computed < 0.1


def with_separable_blocks():
    """Which only a whole program does in cache."""
    layers = (
        (nn.Conv2d(16, 96, 1), nn.Conv2d(96, 96, 3, padding=1, groups=96), nn.Conv2d(96, 16, 1))
        for _ in range(4)
    )
    return ready(nn.Sequential(encoder(3), *(each for block in layers for each in block)))


def test_a_stream_runs_whole_while_everything_changes_and_comes_back():
    model, x = encoder(), torch.rand(1, 3, 40, 48)
    video, modes = sc.Stream(model, 0), ""
    for kind in "ccssscssccccc" + "sss" + "c" * 22 + "uu":
        x = x + torch.rand_like(x) * {"c": 0.1, "s": torch.rand(40, 48) < 0.002, "u": 0}[kind]
        assert_same(video(x), model(x))
        modes += "W" if video._latest_mode is Mode.WHOLE else "."
    assert modes == "..........WWW" + "..." + ".." + "W" * 16 + "..WW" + ".."


@pytest.mark.parametrize(
    ("share", "mode"), [(0.01, Mode.MASKED), (0.9, Mode.WHOLE), (1, Mode.WHOLE)]
)
def test_a_mask_that_needs_nearly_all_gets_the_whole_program(share, mode):
    model, x = with_separable_blocks(), torch.randn(1, 3, 80, 96)
    part, out = sc.Masked(model), torch.ones(1, 16, 80, 96)
    mask = torch.arange(80 * 96).view(80, 96) < share * 80 * 96
    assert_same(part(x, mask=mask, out=out), torch.where(mask, model(x), 1))
    assert part._latest_mode is mode


def test_an_input_that_nothing_needs_stays_out_of_the_whole_program():
    model, x, mask = with_separable_blocks(), torch.randn(1, 3, 80, 96), torch.ones(80, 96)
    mask[20:39, 30:49] = 0
    part, expected = sc.Masked(model), model(x) * mask
    x[..., 29, 39] = torch.nan
    assert_same(part(x, mask=mask), expected)
    assert part._latest_mode is Mode.WHOLE


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("settings", [{"tolerance": 1e-7}, {"layer_thresholds": {"3": 0.0}}])
def test_a_hold_after_views_takes_only_what_was_computed(name, settings):
    *front, head = with_head(name, has_head=True)
    later = [type(head)(*sizes, 3) for sizes in ((8, 64), (64, 8))]
    model, x = ready(nn.Sequential(*front, nn.Sigmoid(), head, *later)), torch.randn(1, 3, 40, 48)
    video = sc.Stream(model, 0, **settings)
    for frame in x, x + (torch.rand(40, 48) < 0.002), x:
        assert_same(video(frame), model(frame), 1e-5)


def test_an_output_that_is_not_wanted_may_expand_a_result_of_pytorchs():
    def forward(x, deep, shallow):
        y = shallow(x)
        return deep(x), y + y.flip(2)[:, :, -1:].expand_as(y)

    model, x = ready(Lambda(forward, encoder(8), encoder(1))), torch.randn(1, 3, 64, 64)
    part, mask = sc.Masked(model), torch.rand(64, 64) < 0.001
    for masks in (mask, mask), (mask, ~mask & mask), (mask, mask):
        for result, whole, own in zip(part(x, mask=masks), model(x), masks, strict=True):
            torch.testing.assert_close(result, whole * own)


@pytest.mark.parametrize("kind", [sc.Masked, sc.Stream])
def test_an_interrupt_while_links_are_made_leaves_the_next_call_right(kind):
    model, x, mask = encoder(4), torch.randn(1, 3, 64, 64), torch.zeros(64, 64)
    mask[8:30, 8:30] = 1
    named, add = {"mask": mask} if kind is sc.Masked else {}, Recorder.add
    for survivors in range(0, 40, 3):
        countdown, wrapper = iter(range(survivors)), kind(model)

        def interrupted(*arguments, countdown=countdown, **more):
            if next(countdown, None) is None:
                raise KeyboardInterrupt
            add(*arguments, **more)

        with (
            mock.patch.object(Recorder, "add", interrupted),
            contextlib.suppress(KeyboardInterrupt),
        ):
            wrapper(x, **named)
        assert_same(wrapper(x, **named), model(x) * named.get("mask", 1))


@pytest.mark.parametrize("kind", [sc.Masked, functools.partial(sc.Stream, tolerance=0.1)])
def test_an_arena_that_is_left_is_freed_without_a_collection(kind):
    wrapper = kind(encoder())

    def arena_after(side):
        mask = torch.arange(side * side).view(side, side) < 9
        wrapper(x := torch.rand(1, 3, side, side), **{"mask": mask} if kind is sc.Masked else {})
        request = wrapper._request((x,), {})
        (arena,) = wrapper._latest_program(request)._arenas.values()
        return weakref.ref(arena.untyped_storage())

    with without_collections():
        first = arena_after(40)
        assert first() is not None
        arena_after(80)
        assert first() is None
