import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import skimconv as sc
from models.networks import Lambda, assert_same, encoder, patches, pruned, ready
from skimconv.jit.target import host_target

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WRAPPERS = [sc.optimize, sc.Masked, sc.Stream]
ACTIVATIONS = [
    *(nn.Identity(), nn.ReLU(), nn.ReLU6(), nn.Hardtanh(-0.5, 2), nn.LeakyReLU(0.2)),
    *(nn.Hardsigmoid(), nn.Hardswish(), nn.Sigmoid(), nn.SiLU(), nn.Tanh(), nn.GELU()),
    nn.GELU("tanh"),
]
ROUTES = {
    "gather": lambda: nn.Conv2d(19, 19, 3, padding=1),
    "pruned": lambda: pruned(nn.Conv2d(19, 19, 3, padding=1)),
    "depthwise": lambda: nn.Conv2d(19, 19, 3, padding=1, groups=19),
    "per-pixel": lambda: nn.BatchNorm2d(19),
}


def routes(wrapper, *inputs):
    return [layer.route for layer in sc.profile(wrapper, *inputs, repeats=1).layers]


@pytest.mark.parametrize("route", ROUTES)
def test_every_activation_is_fused_with_a_residual(route, llvm):
    def forward(x, skip, layer):
        return [act(layer(x) if route == "depthwise" else skip + layer(x)) for act in ACTIVATIONS]

    model = ready(Lambda(forward, ROUTES[route]()))
    x, skip = (4 * torch.randn(2, 7, 9, 19).movedim(-1, 1) for _ in range(2))
    skip[0, :4, 0, 0] = torch.tensor([torch.nan, 200, -200, 0])
    fast = sc.optimize(model)
    for actual, expected in zip(fast(x, skip), model(x, skip), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-5, equal_nan=True)
    assert routes(fast, x, skip) == [route] * len(ACTIVATIONS)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_pruned_bottleneck_is_three_steps_between_copies_in_the_layout_of_its_input(layout):
    sizes = (128, 64, 1), (64, 64, 3), (64, 128, 1)
    convs = [pruned(nn.Conv2d(*size, padding="same"), 0.95) for size in sizes]
    inner = nn.Sequential(convs[0], nn.BatchNorm2d(64), nn.ReLU(), convs[1], nn.ReLU(), convs[2])
    model = ready(Lambda(lambda x, inner: F.relu(inner(x) + x), inner))
    fast, x = sc.optimize(model), torch.randn(2, 128, 20, 20).contiguous(memory_format=layout)
    assert_same(fast(x), model(x))
    assert fast(x).is_contiguous(memory_format=layout)
    between_copies = ["per-pixel", *["pruned"] * 3, "per-pixel"]
    may_stay = host_target().machine.vector_bytes == 16  # with four lanes, copies may not pay
    assert routes(fast, x) in [between_copies] + [["pruned"] * 3] * may_stay


def test_a_pruned_linear_layer_takes_the_pruned_kernel(llvm):
    model, x = ready(nn.Sequential(pruned(nn.Linear(40, 24)), nn.ReLU())), torch.randn(3, 5, 40)
    fast = sc.optimize(model)
    assert_same(fast(x), model(x))
    assert "pruned" in routes(fast, x)


@pytest.mark.parametrize("rank", [1, 3, 4])
def test_our_own_layers_at_any_rank(rank, backend):
    model = nn.Sequential(
        sc.nn.Conv(3, 8, 3, padding=1, ndim=rank),
        nn.ReLU(),
        sc.nn.MaxPool(2, ndim=rank),
        sc.nn.PrunedConv.from_dense(pruned(sc.nn.Conv(8, 8, 2, ndim=rank))),
        sc.nn.ConvTranspose(8, 4, 2, stride=2, ndim=rank),
    )
    x = torch.randn(2, 3, *[10] * rank)
    expected = ready(model)(x)
    mask = patches(2, *expected.shape[2:], count=1, size=1)
    assert_same(sc.Masked(model)(x, mask=mask), expected * mask[:, None])
    steps = sc.profile(model, x, repeats=1).layers
    assert [step.density is not None for step in steps if step.operations != ("copy",)] == [
        True,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 3e-2), (torch.float16, 4e-3)]
)
def test_dtypes(dtype, tolerance):
    model = ready(nn.Sequential(nn.BatchNorm2d(3), encoder(2), nn.GELU())).to(dtype)
    x, mask = torch.randn(1, 3, 20, 20, dtype=dtype), patches(1, 20, 20)
    assert_same(sc.Masked(model)(x, mask=mask), model(x) * mask, tolerance)
    video = sc.Stream(model, 0)
    for frame in x, x + mask:
        assert_same(video(frame), model(frame), tolerance)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 4, 3)

    def forward(self, scales, *, gain=1.0, extra=None):
        maps = [self.head(x) * gain for x in scales]
        return {"maps": maps, "again": maps[0], "rest": (extra, None, 3, self.head.bias)}


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_nested_arguments_and_results_at_changing_sizes(wrap):
    model = ready(Nested())
    fast = wrap(model)
    for size, gain in (9, 1.0), (9, 2.0), (12, 2.0), (9, 1.0):
        scales = [torch.randn(1, 3, size, size), torch.randn(2, 3, 5, 6)]
        named = {"gain": gain, "extra": torch.randn(4)}
        actual, expected = fast(scales, **named), model(scales, **named)
        torch.testing.assert_close(actual, expected)
        actual["rest"][3].zero_()  # not the wrapper's own constant


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_later_calls_leave_results_alone(wrap):
    model = ready(Lambda(lambda x, net: ((y := net(x)), y[0], y.flatten(2)), encoder(2)))
    fast, x = wrap(model), torch.randn(1, 3, 8, 8)
    first = fast(x)
    fast(-x)
    torch.testing.assert_close(first, model(x))


def test_a_view_outlives_the_buffer_that_it_shows():
    model = ready(Lambda(lambda x, a, b: a(x).mT + b(x), encoder(1), encoder(4)))
    x = torch.randn(1, 3, 8, 8)
    assert_same(sc.optimize(model)(x), model(x))


def test_a_write_through_a_view_is_seen():
    def forward(x, conv, norm):
        y = norm(conv(x))
        rows = y[:, :, :2]
        y.relu_()
        y[:, 0] += 1
        return y, rows * 2

    model, x = (
        ready(Lambda(forward, nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))),
        torch.randn(1, 3, 8, 8),
    )
    torch.testing.assert_close(sc.optimize(model)(x), model(x))


def test_random_numbers_are_drawn_in_every_call():
    fast, x = sc.optimize(Lambda(lambda x: x + torch.randn(x.shape)).eval()), torch.zeros(1, 2, 9)
    assert not torch.equal(fast(x), fast(x))


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize(
    "forward", [lambda x, net: net(x) if x.sum() > 0 else -net(x), lambda x, net: net(x.relu_())]
)
def test_a_model_that_cannot_be_captured_runs_with_one_warning(wrap, forward):
    model = ready(Lambda(forward, encoder(1)))
    fast = wrap(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size, shift in (6, 1), (6, -1), (7, 1):
            x = torch.randn(1, 3, size, size) + shift
            assert_same(fast(x.clone()), model(x))
    (warning,) = caught
    assert "Lambda cannot be captured" in str(warning.message)
    assert warning.filename == __file__


def test_a_model_with_state_of_its_own_is_not_frozen():
    class Summing(nn.Module):
        total = 0

        def forward(self, x):
            self.total = self.total + x
            return self.total

    fast, x = sc.optimize(Summing().eval()), torch.randn(1, 2, 3)
    with pytest.warns(RuntimeWarning, match="changes its attribute total"):
        assert torch.equal(fast(x), x)
    assert torch.equal(fast(x), 2 * x)


def test_inputs_that_the_model_refuses_get_its_own_error():
    fast = sc.optimize(encoder(1))
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        fast(torch.randn(1, 4, 8, 8))
    assert fast(torch.randn(0, 3, 8, 8)).shape == (0, 16, 8, 8)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_the_model_is_neither_changed_nor_followed(wrap):
    model = nn.Sequential(pruned(nn.Conv2d(3, 8, 3)), nn.BatchNorm2d(8)).eval()
    x, before = torch.randn(1, 3, 8, 8), copy.deepcopy(model.state_dict())
    expected, weight, fast = model(x).detach(), model[0].weight, wrap(model)
    assert_same(fast(x), expected)
    assert model[0].weight is weight
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model[0].weight_orig.data.zero_()
    assert_same(fast(x[..., :6]), expected[..., :4])
    for duplicate in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        assert_same(duplicate(x), expected)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_bad_models_are_refused(wrap):
    model = encoder(1)
    model[1].train()
    with pytest.raises(ValueError, match=r"model\.1 is in training mode.*model\.eval\(\)"):
        wrap(model)
    with pytest.raises(TypeError, match="model is a function"):
        wrap(lambda x: x)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_inference_mode_comes_and_goes(wrap):
    model, x = ready(nn.Sequential(encoder(2), nn.Softmax(1))), torch.randn(1, 3, 8, 8)
    with torch.inference_mode():
        fast = wrap(model)
        assert_same(fast(x, out=torch.empty(1, 16, 8, 8)), model(x))
    assert_same(fast(-x), model(-x))


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_another_device_runs_in_pytorch(wrap):
    fast, x = wrap(encoder(2).to("meta")), torch.empty(1, 3, 8, 8, device="meta")
    for _ in range(2):
        assert (fast(x).device, fast(x).shape) == (x.device, (1, 16, 8, 8))
    with sc.backend("llvm"), pytest.raises(ValueError, match="CPU only"):
        fast(x)


def test_concurrent_calls_do_not_mix():
    model, inputs = encoder(), torch.randn(24, 1, 3, 32, 32)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(sc.optimize(model), inputs))
    assert_same(torch.cat(results), model(inputs[:, 0]))
