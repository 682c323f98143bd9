"""Sizes around the edges of vectors, tiles, lines, boxes and tasks."""

import functools

import pytest
import torch

from depthwise.checks import check, each_layout, launches, layer
from skimconv.backends.llvm import depthwise
from skimconv.jit.memory import Pointer
from skimconv.jit.target import TARGETS, use_target
from skimconv.jit.types import F32
from support.algorithms import preferring
from support.tensors import GUARDED_SIDES, channels_last, guarded


def check_guarded(problem, lay_out, **options):
    """A stray access beyond either end of an operand is a segmentation fault."""
    for side in GUARDED_SIDES:
        check(problem, lay_out, place=functools.partial(guarded, side=side), **options)


@each_layout
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.machine.name)
def test_channel_tails_at_every_vector_width(target, lay_out):
    lanes = target.lanes(F32)
    with use_target(target.on_host()):
        for channels in 2, lanes - 1, lanes, lanes + 1, 2 * lanes, 3 * lanes - 1, 8 * lanes + 1:
            check_guarded(layer((3, 19), (3, 3), channels, padding=1), lay_out)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.machine.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_that_bypass_the_cache(target, dtype, monkeypatch):
    """Such a store faults unless it is aligned, so only some numbers of channels may use it."""
    stores, stream = [], Pointer.stream
    monkeypatch.setattr(depthwise, "_STREAMED_BYTES", 0)
    monkeypatch.setattr(Pointer, "stream", lambda *given: stores.append(stream(*given)))
    lanes = target.lanes(F32)
    with use_target(target.on_host()), preferring("depthwise"):
        for channels in 2 * lanes + 4, 4 * lanes:
            assert not stores
            problem = layer((3, 11), (3, 3), channels, padding=1, stride=(1, 2))
            check(problem, channels_last, dtype=dtype)
        check(problem, channels_last, dtype=dtype, mask=problem.mask())
    assert bool(stores) == (2 * lanes * dtype.itemsize >= 64)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.machine.name)
def test_long_runs_of_taps_at_every_number_of_registers(target):
    with use_target(target.on_host()):
        check_guarded(layer((50,), (31,), padding=15), torch.Tensor.contiguous)


@each_layout
@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 2}, {"stride": 2, "transposed": True, "output_padding": 1}],
    ids=["plain", "strided", "transposed"],
)
def test_every_short_line(options, lay_out):
    for length in range(1, 20):
        check_guarded(layer((2, length), (3, 3), padding=1, **options), lay_out)


@each_layout
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_other_element_sizes_stay_in_bounds(dtype, lay_out):
    check_guarded(layer((3, 9), (3, 3), padding=1), lay_out, dtype=dtype)


@each_layout
def test_masks_and_multipliers_stay_in_bounds(lay_out):
    for multiplier in 1, 3:
        problem = layer((5, 11), (3, 3), multiplier=multiplier, padding=1)
        for side in GUARDED_SIDES:
            place = functools.partial(guarded, side=side)
            check(problem, lay_out, place=place, mask=place(problem.mask()))


LONG_LINES = [
    *(layer((length,), (3,), padding=1) for length in (255, 256, 257, 513, 1100)),
    layer((1100,), (31,), padding=[(30, 0)]),
    layer((3, 1101), (3, 3), stride=2, padding=1),
    layer((2, 300), (3, 3), transposed=True, stride=2, padding=1, output_padding=1),
    layer((700,), (3,), padding=[(300, 200)]),
    layer((900,), (3,), dilation=128, padding=[(256, 0)]),
]


@each_layout
@pytest.mark.parametrize("problem", LONG_LINES, ids=str)
def test_lines_cut_into_pieces(problem, lay_out):
    check_guarded(problem, lay_out)


LARGE = [
    layer((150, 130), (3, 3), 35, padding=1, batch=1),
    layer((151, 141), (3, 3), 35, stride=2, padding=1, batch=1),
    layer((70, 65), (3, 3), 35, transposed=True, stride=2, padding=1, output_padding=1, batch=1),
    layer((20, 22, 40), (3, 3, 3), padding=1, batch=1),
    layer((120, 60), (7, 7), padding=3, batch=1),
    layer((7, 7), (3, 3), 1030, padding=1, batch=12),
]


@pytest.mark.parametrize("channels", [35, 1030, 1200])
def test_maps_beyond_the_cache_go_in_longer_runs(channels, monkeypatch):
    problem = layer((6, 9), (3, 3), channels, padding=1, batch=10)
    monkeypatch.setattr(depthwise.blocking, "_FAR_SHARE", 0)
    with preferring("depthwise"):
        check_guarded(problem, channels_last)


@each_layout
@pytest.mark.parametrize("problem", LARGE, ids=str)
def test_several_boxes_and_tasks(problem, lay_out, set_threads):
    set_threads(3)
    for plan in check(problem, lay_out):
        assert plan.tasks > 1
        assert plan.places > 1


@each_layout
@pytest.mark.parametrize("threads", [1, 4])
def test_weight_gradients_are_repeatable(threads, lay_out, set_threads):
    set_threads(threads)
    problem = layer((60, 70), (3, 3), padding=1, batch=4)
    x, weight, bias = problem.randoms()
    operands = lay_out(torch.randn(problem.output_shape)), lay_out(x), weight, bias
    with launches() as plans:
        first = problem.gradients(*operands)
    assert threads == 1 or plans[-1].parts > 1
    for _ in range(5):
        assert all(map(torch.equal, first, problem.gradients(*operands)))
