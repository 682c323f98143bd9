"""A warm wrapper is one CUDA graph. The interpreter and `graphs.py` stand for the device."""

import contextvars
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import skimconv as sc
from models.networks import Lambda, assert_same, ready
from skimconv.backends import cuda_graphs
from skimconv.compiler import graphed
from triton_backend.graphs import cpu_with_graphs
from triton_backend.watching import launches, never_waiting

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error::RuntimeWarning")]

WRAPPERS = {
    "optimize": sc.optimize,
    "Masked": sc.Masked,
    "Stream": lambda model: sc.Stream(model, 0),
}
each_wrapper = pytest.mark.parametrize("kind", WRAPPERS)


@pytest.fixture(autouse=True)
def device(triton):
    with cpu_with_graphs() as found:
        yield found


def two_layers(last=torch.tanh):
    layers = nn.Conv1d(2, 3, 3, padding=1), nn.Conv1d(3, 2, 1)
    return ready(Lambda(lambda x, a, b: last(b(a(x).softmax(1))), *layers))


def check_calls(wrapped, model, count, length=8):
    """Each has other data and another mask. Earlier results must stay as they were."""
    x, pairs = torch.randn(1, 2, length), []
    for _ in range(count):
        mask = torch.rand(length) < 0.4
        x = x + mask
        if isinstance(wrapped, sc.Masked):
            pairs.append((wrapped(x, mask=mask), model(x) * mask))
        else:
            pairs.append((wrapped(x), model(x)))
    for found, expected in pairs:
        assert_same(found, expected)


@each_wrapper
def test_the_third_call_is_recorded_and_later_ones_only_copy(kind, device):
    model = two_layers()
    wrapped = WRAPPERS[kind](model)
    check_calls(wrapped, model, 4)
    assert (len(device.graphs), device.replays) == (1, 2)
    x, named = torch.randn(1, 2, 8), {"mask": torch.ones(8)} if kind == "Masked" else {}
    with launches() as seen, never_waiting():
        wrapped(x, **named)
    assert [each.name for each in seen] == ["affine"] * (kind == "Masked")
    assert device.graphs[0].names.count("direct") == 2


def test_masked_keeps_out_and_takes_a_mask_for_any_of_its_outputs(device):
    layers = nn.Conv1d(2, 2, 3, padding=1), nn.Conv1d(2, 2, 1)
    model = ready(Lambda(lambda x, a, b: (y := a(x), b(y).flip(1), x), *layers))
    part = sc.Masked(model)
    for unmasked in 0, 0, 0, 0, 1, 1, 1:
        x, outs = torch.randn(1, 2, 6), [torch.randn(1, 2, 12)[..., ::2] for _ in range(3)]
        masks = [torch.rand(6) < (2 if number == unmasked else 0.5) for number in range(3)]
        expected = [*map(torch.where, masks, model(x), outs)]
        masks[unmasked] = None
        part(x, mask=masks, out=outs)
        for out, wanted in zip(outs, expected, strict=True):
            assert_same(out, wanted)
    assert (len(device.graphs), device.replays) == (2, 4)
    assert device.graphs[1].pool() is device.graphs[0]


def test_a_stream_follows_its_threshold_and_a_reset(device):
    model, x = two_layers(), torch.randn(1, 2, 8)
    video = sc.Stream(model, 0)
    check_calls(video, model, 3)
    video(x)
    video.threshold = 1
    for _ in range(3):
        assert_same(video(x + 0.5), model(x))
    video.reset()
    for _ in range(3):
        assert_same(video(x + 0.5), model(x + 0.5))
    assert_same(video(x + 2), model(x + 2))
    assert [each.pool() for each in device.graphs] == device.graphs[:1] * 3


def test_a_tolerance_holds_the_same_pixels_as_plain_pytorch(device):
    model, x = two_layers(), torch.randn(1, 2, 8)
    video, plain = (sc.Stream(model, 0, tolerance=0.2) for _ in range(2))
    errors = []
    for at in range(6):
        x = x + 0.3 * (torch.arange(8) // 3 == at % 2)
        with sc.backend("torch"):
            expected = plain(x)
        assert_same(video(x), expected)
        errors.append(float((expected - model(x)).abs().max()))
    assert max(errors) > 1e-3
    assert "measure" in device.graphs[0].names


def test_a_profile_between_replays_leaves_a_stream_right(device):
    model = two_layers()
    video = sc.Stream(model, 0)
    check_calls(video, model, 3)
    with torch.profiler.profile():
        check_calls(video, model, 1)
    check_calls(video, model, 1)
    assert (len(device.graphs), device.replays) == (1, 2)


@each_wrapper
def test_a_graph_made_in_inference_mode_serves_outside_it(kind, device):
    model = two_layers()
    wrapped = WRAPPERS[kind](model)
    with torch.inference_mode():
        check_calls(wrapped, model, 3)
    check_calls(wrapped, model, 1)
    assert device.replays == 2


def test_a_larger_arena_ends_the_graphs_on_the_old_one(device):
    model = two_layers()
    fast = sc.optimize(model)
    for length in 4, 200, 4:
        check_calls(fast, model, 3, length)
    assert len(device.graphs) == 3


def test_a_few_sizes_have_graphs_until_they_are_idle(device, monkeypatch):
    monkeypatch.setattr(graphed, "_KEPT_PROGRAMS", 2)
    monkeypatch.setattr(graphed, "_IDLE_CALLS", 5)
    made, record = weakref.WeakSet(), cuda_graphs.Recording.__init__
    monkeypatch.setattr(
        cuda_graphs.Recording, "__init__", lambda own, *rest: (made.add(own), record(own, *rest))[1]
    )
    model = two_layers()
    fast = sc.optimize(model)
    for length in (5, 4, 3) * 4:
        check_calls(fast, model, 1, length)
    assert (len(device.graphs), device.replays) == (2, 4)
    for length in (5, 3) * 3:
        check_calls(fast, model, 1, length)
    gc.collect()
    assert (len(device.graphs), len(made)) == (3, 2)


def test_each_thread_rehearses_before_it_records(device):
    model = two_layers()
    fast = sc.optimize(model)
    check_calls(fast, model, 2)
    with ThreadPoolExecutor(1) as other:
        for graphs in 0, 1:
            other.submit(contextvars.copy_context().run, check_calls, fast, model, 1).result()
            assert len(device.graphs) == graphs


def test_another_precision_is_recorded_anew(device, monkeypatch):
    model = two_layers()
    fast = sc.optimize(model)
    for is_allowed in (True, False) * 3:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", is_allowed)
        fast(torch.ones(1, 2, 4))
    assert (len(device.graphs), device.replays) == (2, 3)


def test_nothing_is_recorded_until_the_device_has_rehearsed(device):
    model, device.is_behind = two_layers(), True
    fast = sc.optimize(model)
    check_calls(fast, model, 4)
    assert not device.graphs


@pytest.mark.parametrize(
    "last",
    [
        lambda y: y + 0 * torch.rand_like(y),
        lambda y: torch.linalg.inv(y[..., :2] + 9 * torch.eye(2)),
        lambda y: y.index_put((y > 0,), torch.zeros(())),
        lambda y: y.masked_fill(y > 0, y.mean()),
    ],
    ids=["random", "checked", "by a mask", "read"],
)
def test_operators_that_may_wait_are_never_recorded(last, device):
    model = two_layers(last)
    check_calls(sc.optimize(model), model, 3)
    assert not device.graphs


@pytest.mark.parametrize("cause", ["variable", "size"])
def test_no_graph_where_it_is_unwanted_or_copying_costs_more(cause, device, monkeypatch):
    if cause == "variable":
        monkeypatch.setenv("SKIMCONV_CUDA_GRAPHS", "0")
    else:
        monkeypatch.setattr(graphed, "_COPIED_BYTES_PER_LAUNCH", 16)
    model = two_layers()
    check_calls(sc.optimize(model), model, 3)
    assert not device.graphs


@each_wrapper
def test_a_failed_recording_warns_once_and_the_call_is_made(kind, device, monkeypatch):
    model, softmax = two_layers(), torch.softmax
    monkeypatch.setattr(torch, "softmax", lambda x, dim: (x.sum().item(), softmax(x, dim))[1])
    with pytest.warns(RuntimeWarning, match="layer by layer.*not permitted") as caught:
        check_calls(WRAPPERS[kind](model), model, 5)
    assert (len(caught), len(device.graphs), device.replays) == (1, 2, 0)  # one only resets


def test_the_users_own_capture_gets_the_launches(device):
    model, x = two_layers(), torch.randn(1, 2, 8)
    fast, graph = sc.optimize(model), torch.cuda.CUDAGraph()
    check_calls(fast, model, 3)
    graph.capture_begin()
    y = fast(x)
    graph.capture_end()
    x.normal_()
    graph.replay()
    assert_same(y, model(x))
    assert graph.names.count("direct") == 2
