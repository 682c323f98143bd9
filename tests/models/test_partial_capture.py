"""Where a part of a model cannot be captured, the rest is."""

import copy
import warnings

import pytest
import torch
from torch import nn

import skimconv as sc
from models.networks import Lambda, assert_same, encoder, patches, ready
from support.kernels import kernels_launched

pytestmark = pytest.mark.filterwarnings("ignore:.* cannot be captured")

WRAPPERS = [sc.optimize, sc.Masked, sc.Stream]
calls = []


class Counted(nn.Module):
    def forward(self, x):
        calls.append(x.shape)
        return x


class Head(nn.Module):
    """Applies one tower to several maps, and keeps the cells that score well."""

    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Conv2d(16, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 5, 1))

    def forward(self, maps):
        cells = torch.cat([self.tower(each).view(5, -1) for each in maps], 1)
        return cells[1:, cells[0] > cells[0].min()].sum(1)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Sequential(*encoder(2), Counted()), Head()
        self.backbone.gain = 2

    def forward(self, x):
        y = self.backbone(x).mul_(self.backbone.gain)
        return {"map": y, "boxes": self.head([y, y[..., ::2, ::2]])}


def branching(function, *layers):
    """`function`, in code that cannot be captured."""
    return ready(Lambda(lambda x, *rest: x.isnan().any() or function(x, *rest), *layers))


def captured_layers(wrapper, *inputs):
    return [layer.name for layer in sc.profile(wrapper, *inputs, repeats=1).layers[:-1]]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_the_rest_is_captured_with_one_warning(wrap, llvm):
    model = ready(Detector())
    fast = wrap(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in 12, 9, 12:
            x = 9 * torch.randn(1, 3, size, size)
            with kernels_launched() as launched:
                found = fast(x)
            torch.testing.assert_close(found, model(x), rtol=1e-4, atol=1e-3)
            assert launched
    (warning,) = caught
    assert (warning.category, warning.filename) == (RuntimeWarning, __file__)
    assert "Captured: backbone, head.tower. Left to PyTorch: its own code, head (a" in str(
        warning.message
    )
    torch.testing.assert_close(copy.deepcopy(fast)(x), found)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_strict_raises_with_the_reason(wrap):
    fast = wrap(ready(Detector()), strict=True)
    for each in fast, copy.deepcopy(fast):
        with pytest.raises(RuntimeError, match=r"strict is True.*depends on the data.*in head"):
            each(torch.randn(1, 3, 8, 8))
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        fast(torch.randn(1, 4, 8, 8))
    with pytest.raises(TypeError, match="strict is 1"):
        wrap(encoder(), strict=1)


def test_a_new_size_traces_only_the_parts_and_a_known_one_nothing():
    fast = sc.optimize(ready(Detector()))
    fast(torch.randn(1, 3, 8, 8))
    calls.clear()
    for _ in range(2):
        fast(torch.randn(1, 3, 10, 10))
    assert len(calls) == 1


def test_a_mask_keeps_its_meaning():
    model, x, mask = ready(Detector()), torch.randn(1, 3, 12, 12), patches(1, 12, 12)
    found, expected = sc.Masked(model)(x, mask={"map": mask}), model(x)
    assert_same(found["map"], expected["map"] * mask)
    assert_same(found["boxes"], expected["boxes"])


def test_the_parts_of_a_stream_follow_its_held_frame():
    model, x = ready(Detector()), torch.rand(1, 3, 40, 40)
    video, held = sc.Stream(model, 0.1), x.clone()
    video(x)
    held[..., 20, 20] += 1
    frame = torch.where(held == x, x + 0.05, held)
    *layers, left = sc.profile(video, frame, repeats=1).layers
    assert [layer.name for layer in layers] == [
        *("backbone.0", "backbone.2"),
        *("head.tower.0", "head.tower.2") * 2,
    ]
    assert all(0 < layer.computed < 0.1 and layer.dense_seconds > 0 for layer in layers)
    assert (left.name, left.route) == ("Detector", "torch")
    assert "depends on the data" in left.reason
    assert_same(video(frame)["map"], model(held)["map"])


def test_sizes_that_follow_the_data_are_not_captured_without_end():
    net = nn.Sequential(nn.Linear(4, 4), Counted())
    model = ready(Lambda(lambda x, net: net(x[x[:, 0] > 0]), net))
    fast = sc.optimize(model)
    for count in range(1, 12):
        x = (torch.arange(12) < count)[:, None] * (1 + torch.rand(12, 4))
        assert_same(fast(x), model(x))
    assert len(list(fast._parts.wrappers["layers.0", 0]._captures)) == 4


def _small():
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh())


def _changed_input(x, part):
    y = x * 2
    return part(y) + y


def _written_result(x, part):
    y = x * 2
    first, second = part(y)
    first.relu_()
    return y + second


def _changed_list(x, part):
    maps = [x]
    part(maps)
    return maps[-1]


def _set_attribute(x, part):
    part.layers[0][1] = nn.Tanh() if x.mean() > 0 else nn.Sigmoid()
    return part(x)


def _set_weight(x, part):
    part.layers[0][0].weight.data.fill_(x.mean())
    return part(x)


def _replaced_weight(x, part):
    part.layers[0][0].bias.data = x.mean((0, 2, 3))
    return part(x)


def _gradient(x, part):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        return torch.autograd.grad(part(x).sum(), x)[0]


def _from_outside(x, part):
    part(x)
    return calls.pop()


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (_changed_input, lambda x, net: net(x.relu_())),
        (_written_result, lambda x, net: (x[:, :2], net(x))),
        (_written_result, lambda x, net: (y := net(x), y.mT)),
        (_changed_list, lambda maps, net: maps.append(net(maps[0]))),
        (_set_attribute, lambda x, net: net(x)),
        (_set_weight, lambda x, net: net(x)),
        (_replaced_weight, lambda x, net: net(x)),
        (_gradient, lambda x, net: net(x)),
        (_from_outside, lambda x, net: calls.append(net(x))),
        (lambda x, part: part(x).mT.view(-1), lambda x, net: net(x).mT.contiguous().mT),
    ],
)
def test_the_code_around_a_part_cannot_tell(outer, inner):
    model = branching(outer, Lambda(inner, _small()))
    fast = sc.optimize(model)
    for shift in 1, -1, 2, -2:
        x = torch.randn(1, 3, 6, 6) + shift
        assert_same(fast(x), model(x))


def _chosen(x, net):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (net(x),))


@pytest.mark.parametrize("is_branching", [False, True])
def test_a_model_may_use_the_compiler_itself(is_branching):
    layers = _small(), torch.compile(_small(), backend="eager")
    model = ready(Lambda(lambda x, a, b: b(_chosen(x, a) if is_branching else a(x)), *layers))
    fast = sc.optimize(model, strict=not is_branching)
    for x in torch.rand(1, 3, 6, 6), -torch.rand(1, 3, 6, 6):
        assert_same(fast(x), model(x))


def test_hooks_run_in_every_call():
    net, seen, x = nn.Sequential(_small(), _small()), [], torch.randn(1, 3, 6, 6)
    net[0].register_forward_hook(lambda _, __, y: seen.append(y))
    fast = sc.optimize(branching(lambda x, net: net(x), net))
    assert captured_layers(fast, x) == ["layers.0.1.0"]
    seen.clear()
    fast(x)
    torch.testing.assert_close(seen, [net[0].forward(x)])


def test_a_single_layer_is_captured_only_if_it_is_large():
    fast = sc.optimize(branching(lambda x, conv: conv(x), nn.Conv2d(32, 32, 3)))
    assert not captured_layers(fast, torch.randn(1, 32, 5, 5))
    assert len(captured_layers(fast, torch.randn(1, 32, 40, 40))) == 1


def test_a_new_part_shares_no_weights_that_have_since_changed():
    def function(x, net):
        if x.sum() < 0:
            return net(x)
        net[0][0].weight.mul_(2)
        return net[0](x)

    first = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    model = ready(Lambda(function, nn.Sequential(first, nn.Conv2d(4, 4, 1))))
    fast, x = sc.optimize(model), torch.rand(1, 3, 8, 8)
    with pytest.warns(RuntimeWarning, match="Captured: layers.0"):
        fast(-x)
    for _ in range(2):
        assert_same(fast(x), model(x))
