"""Many sizes, caches that a first call fills, and autocast."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import skimconv as sc
from models.networks import Lambda, assert_same, encoder, patches, pruned, ready
from skimconv.compiler import store
from skimconv.compiler.capture.tracing import Manner, trace
from skimconv.compiler.structure import split_arguments
from skimconv.models import captures

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WRAPPERS = [sc.optimize, sc.Masked, sc.Stream]


def test_64_sizes_stay_warm_however_many_came_before():
    calls = []
    fast = sc.optimize(Lambda(lambda x: calls.append(1) or x + 1).eval())
    for size in range(1, 82):
        fast(torch.rand(size))
    calls.clear()
    for size in range(18, 82):
        assert torch.equal(fast(torch.zeros(size)), torch.ones(size))
    assert not calls


def test_a_size_that_cannot_be_captured_does_not_spoil_the_others():
    fast = sc.optimize(Lambda(lambda x: x[x > 0] if len(x) == 3 else -x).eval())
    fast(torch.rand(2))
    with pytest.warns(RuntimeWarning, match="depends on the data"):
        fast(torch.rand(3))
    assert sc.profile(fast, torch.rand(4), repeats=1).capture_seconds > 0


def test_all_sizes_share_their_weights_and_keep_no_activation():
    def note(module, inputs, y):
        with torch._C.DisableTorchFunction():
            seen.append(weakref.ref(y.untyped_storage()))

    seen, layer = [], pruned(nn.Conv2d(3, 4, 1))
    layer.register_forward_hook(note)
    fast = sc.optimize(ready(nn.Sequential(layer, nn.BatchNorm2d(4))))
    traces = [fast._request((torch.rand(1, 3, n, 5),), {}).capture.trace for n in (4, 6)]
    first, second = ([*map(id, each.constants.values())] for each in traces)
    assert first == second
    assert len(first) == 7
    gc.collect()
    assert {each() for each in seen} == {None}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(1, 4, 9, 7), (17, 4, 5, 5), (2, 4, 3, 40), (1, 4, 70, 80)])
def test_a_sketch_has_the_layouts_of_a_real_call(shape, weights, layout):
    layers = [
        *(nn.Conv2d(4, 6, 3, padding=1), nn.Conv2d(4, 1, 1), nn.Conv2d(4, 4, 3, groups=4)),
        *(nn.Conv2d(4, 6, (2, 1), (1, 3), (2, 0), (3, 1), groups=2), nn.BatchNorm2d(4)),
        pruned(nn.Conv2d(4, 8, 1, stride=2)),
    ]
    model = Lambda(lambda x, *layers: [each(x).relu_() for each in layers], *layers)
    x = torch.randn(shape).contiguous(memory_format=layout)
    given = ready(model).to(memory_format=weights), *split_arguments((x,), {})
    real, sketched = (trace(*given, Manner(may_sketch=flag)) for flag in (False, True))
    assert real.is_same(sketched)
    assert real.strides == sketched.strides


def test_a_later_size_is_recorded_without_convolving():
    fast, counts = sc.optimize(encoder(2)), []
    for size in 8, 9:
        with torch.profiler.profile(acc_events=True) as recording:
            fast._request((torch.rand(1, 3, size, size),), {})
        counts.append(sum(each.name == "aten::_convolution" for each in recording.events()))
    assert counts[0] > counts[1] == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x, conv: conv(x) * conv.weight.sum().item(),
        lambda x, conv: 2 // conv(x).abs().ceil().long(),
    ],
    ids=["reads a weight", "refuses zeros"],
)
def test_later_sizes_use_real_values_where_they_matter(function):
    model = ready(Lambda(function, pruned(nn.Conv2d(3, 4, 3), 0.5)))
    fast = sc.optimize(model)
    for size in 5, 6, 7:
        x = torch.randn(1, 3, size, size)
        assert_same(fast(x), model(x))
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        fast(x[..., :2].contiguous())


class Anchored(nn.Module):
    """Keeps a grid for the latest size, or for all sizes, or makes it anew each time."""

    def __init__(self, policy):
        super().__init__()
        self.net, self.policy, self.shape, self.grids = encoder(1), policy, None, {}

    def forward(self, x):
        y = self.net(x)
        if self.shape != y.shape or self.policy == "anew":
            self.shape, self.grids = y.shape, self.grids if self.policy == "all" else {}
        if y.shape not in self.grids:
            self.grids[y.shape] = y.new_full(y.shape[-1:], 0.5).cumsum(0)
        return y + self.grids[y.shape]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("policy", ["latest", "all", "anew"])
def test_a_cache_needs_no_priming(policy, wrap):
    model = Anchored(policy).eval()
    fast, reference = wrap(model, strict=True), copy.deepcopy(model)
    for width in 8, 5, 8, 11, 5:
        x = torch.randn(1, 3, 6, width)
        assert_same(fast(x), reference(x))
    assert model.shape is None


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.kept = step, None

    def forward(self, x):
        self.kept, factor = self.step(self.kept, x)
        return x * factor


@pytest.mark.parametrize(
    "step",
    [
        lambda kept, x: (True, 2 if kept else 3),
        lambda kept, x: (True, torch.tensor(2.0 if kept else 3.0)),
        lambda kept, x: (x.mean() if kept is None else kept,) * 2,
        lambda kept, x: ((kept or 0) + 1, 1 + (kept or 0) // 3),
        lambda kept, x: (not kept, 1),
    ],
    ids=["first call", "first call's constant", "first input", "slow counter", "toggle"],
)
def test_state_that_is_no_cache_is_not_captured(step):
    model, inputs = Stateful(step).eval(), torch.randn(5, 1, 2, 3)
    fast = sc.optimize(model)
    with pytest.warns(RuntimeWarning, match="changes its attribute kept"):
        found = [fast(x) for x in inputs]
    torch.testing.assert_close(found, [model(x) for x in inputs])


def test_what_the_first_size_leaves_reaches_later_sizes():
    model = Stateful(lambda kept, x: (kept or len(x),) * 2).eval()
    fast = sc.optimize(model)
    for x in torch.randn(2, 3), torch.randn(5, 3):
        assert torch.equal(fast(x), model(x))


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_what_a_later_size_leaves_reaches_earlier_sizes(wrap):
    model = Stateful(lambda longest, x: (max(longest or 0, len(x)),) * 2).eval()
    fast = wrap(model, strict=True)
    for size in 2, 5, 2, 7, 5, 2:
        x = torch.randn(size, 3)
        assert torch.equal(fast(x), model(x))


def test_a_cache_that_each_size_refills_leaves_the_others_warm():
    fast = sc.optimize(Anchored("latest").eval())
    for width in 8, 5, 11, 8, 5, 11:
        fast(torch.randn(1, 3, 6, width))
    assert fast._captures.attempts == 3


def test_the_default_dtype_is_followed():
    model = Lambda(lambda x: x + torch.ones(3)).eval()
    fast, x = sc.optimize(model), torch.randn(2, 3)
    fast(x)
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(fast(x), model(x))
    finally:
        torch.set_default_dtype(torch.float32)


def _arena_bytes(wrapped):
    return len(wrapped._captures.store._arenas[torch.device("cpu")])


def test_the_arena_shrinks_once_a_large_size_is_forgotten():
    model = encoder(2)
    with mock.patch.object(captures, "KEPT_SIZES", 2):
        fast = sc.optimize(model)
    fast(torch.randn(1, 3, 64, 64))
    large = _arena_bytes(fast)
    for width in 4, 5, 6, 5:
        gc.collect()
        x = torch.randn(1, 3, 4, width)
        assert_same(fast(x), model(x))
    assert _arena_bytes(fast) < large / 20


def test_a_size_that_memory_does_not_hold_spoils_no_other():
    def limited(device, size):
        if size > 1 << 16:
            raise MemoryError
        return new_arena(device, size)

    model, x, new_arena = encoder(2), torch.randn(1, 3, 4, 4), store.new_arena
    fast = sc.optimize(model)
    fast(x)
    with mock.patch.object(store, "new_arena", limited):
        with pytest.raises(MemoryError):
            fast(torch.randn(1, 3, 64, 64))
        assert_same(fast(x), model(x))


def test_a_capture_follows_what_an_uncaptured_call_changes():
    class Calibrated(nn.Module):
        gain = 1.0

        def forward(self, x, learn=False):
            if learn:
                self.gain = float(x.max())
            return x * self.gain

    model, x = Calibrated().eval(), torch.randn(2, 3)
    fast = sc.optimize(model)
    assert torch.equal(fast(x), x)
    with pytest.warns(RuntimeWarning, match="depends on the data"):
        fast(x, learn=True)
    assert torch.equal(fast(x), x * x.max())


def test_a_stream_holds_its_frame_through_a_change_of_layout():
    model = ready(Lambda(lambda x, net: net(x).contiguous(), encoder(1)))
    video, x = sc.Stream(model, 0.5), torch.rand(1, 3, 8, 8)
    video(x)
    assert_same(video((x + 0.1).contiguous(memory_format=torch.channels_last)), model(x))


def _mixed(x, net):
    y = net(x)
    with torch.autocast("cpu", enabled=False):
        precise = y.float() @ y.float().mT
    of_two_dtypes = torch.einsum("nchw,dw->nchd", y, x[0, 0, :, : y.shape[-1]])
    return y, precise, torch.einsum("nchw,ncvw->nchv", x, x), of_two_dtypes


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_autocast_is_captured_for_each_of_its_settings(wrap):
    model, x = Lambda(_mixed, encoder(2)).eval().requires_grad_(), torch.randn(1, 3, 9, 9)
    fast = wrap(model, strict=True)
    for dtype in torch.bfloat16, None, torch.float16, torch.bfloat16:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            for actual, expected in zip(fast(x), model(x), strict=True):
                assert_same(actual, expected, 3e-2 if dtype else 1e-5)


def test_a_mask_and_autocast_inside_the_model():
    net, x, mask = encoder(2), torch.randn(1, 3, 12, 12), patches(1, 12, 12)
    model = Lambda(torch.autocast("cpu")(lambda x, net: net(x)), net).eval()
    assert_same(sc.Masked(model, strict=True)(x, mask=mask), model(x) * mask, 3e-2)
