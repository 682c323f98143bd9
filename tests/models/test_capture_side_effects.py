"""Models that write in place, keep state or refer to themselves from closures."""

import copy
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import skimconv as sc
from models.networks import Lambda, assert_same, encoder, patches, ready

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def _through_dropout(y, dropout):
    dropout(y).relu_()
    return y


def _through_a_view_of_dropout(y, dropout):
    dropout(y)[:, :3].relu_()
    return y


@pytest.mark.parametrize(
    "end",
    [
        _through_dropout,
        _through_a_view_of_dropout,
        lambda y, _: y.gt_(0) * -2.0,
        lambda y, _: y.sign().view(torch.uint8).float(),
        lambda y, _: (7 % y.clamp(min=2).long()).float(),
    ],
    ids=["dropout", "view of dropout", "comparison", "bytes", "remainder"],
)
def test_aliases_and_dtypes_are_those_of_eager_pytorch(end):
    model = ready(Lambda(lambda x, a, b: end(a(x), b), nn.Conv2d(3, 8, 1), nn.Dropout()))
    x, mask = torch.randn(2, 3, 9, 9), torch.rand(model(torch.ones(1, 3, 9, 9)).shape[2:]) < 0.6
    assert_same(sc.optimize(model)(x), model(x))
    assert_same(sc.Masked(model)(x, mask=mask), model(x) * mask)


class Remembering(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.place, self.number, self.tensor = place, 0, torch.zeros(1)
        self.list, self.dict, self.deque = [0], {"deep": [0]}, deque([0], maxlen=1)
        self.object = SimpleNamespace(total=0)
        self.register_buffer("buffer", torch.zeros(1, 2, 3))
        self.register_forward_pre_hook(lambda module, inputs: None)

    def forward(self, x):
        total = x + self.number + self.tensor + self.list[0] + self.dict["deep"][0] + self.deque[0]
        total = total + self.object.total + self.buffer
        match self.place:
            case "number" | "buffer":
                setattr(self, self.place, total)
            case "tensor":
                self.tensor.add_(1)
            case "list":
                self.list[0] = total
            case "dict":
                self.dict["deep"][0] = total
            case "deque":
                self.deque.append(total)
            case "object":
                self.object.total = total
            case "data":
                self.buffer.data = total
        return total


@pytest.mark.parametrize(
    "place", ["number", "buffer", "tensor", "list", "dict", "deque", "object", "data"]
)
def test_state_is_kept_wherever_a_model_puts_it(place):
    model, x = Remembering(place).eval(), torch.randn(1, 2, 3)
    fast = sc.optimize(model)
    with pytest.warns(RuntimeWarning, match="cannot be captured"):
        assert torch.equal(fast(x), model(x))
    assert torch.equal(fast(x), model(x))


class Extractor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.features = encoder(2), {"first": None}
        self.net[0].register_forward_hook(lambda _, __, y: self.features.update(first=y))

    def forward(self, x):
        self.net(x)
        return self.features["first"]


def test_a_hook_writes_to_the_copy_and_not_to_the_model():
    model, x = Extractor().eval(), torch.randn(1, 3, 8, 8)
    fast = sc.optimize(model)
    for wrapper in fast, copy.deepcopy(fast):
        with pytest.warns(RuntimeWarning, match="changes its attribute features"):
            assert_same(wrapper(x), model.net[0](x))
        model.features["first"] = None
        wrapper(x)
        assert model.features["first"] is None


def test_a_closure_over_a_layer_uses_the_copied_weights():
    layer, x = nn.Conv2d(3, 4, 1), torch.randn(1, 3, 8, 8)
    model = ready(Lambda(lambda x, _: layer(x), layer))
    fast, expected = sc.optimize(model), model(x)
    layer.weight.zero_()
    assert_same(fast(x), expected)


def test_a_function_attribute_is_traced_on_the_disposable_copy():
    model, x = ready(nn.Conv2d(3, 4, 1)), torch.randn(1, 3, 8, 8)
    model.outputs = outputs = []
    model.forward = lambda x: outputs.append(nn.Conv2d.forward(model, x)) or outputs[-1]
    fast = sc.optimize(model)
    with pytest.warns(RuntimeWarning, match="changes its attribute outputs"):
        y = fast(x)
    assert not outputs
    assert_same(y, model(x))


def test_a_stream_draws_random_numbers_for_every_frame():
    video, x = sc.Stream(Lambda(lambda x: x + torch.randn(x.shape)).eval()), torch.zeros(1, 2, 9)
    assert not torch.equal(video(x), video(x))


def test_tuning_sees_every_frame_of_a_reused_buffer():
    first, buffer = torch.rand(1, 3, 20, 20), torch.empty(1, 3, 20, 20)
    frames = [first + 0.05 * patches(1, 20, 20) for _ in range(3)]
    video = sc.Stream(encoder(2), 0)
    assert video.tune(map(buffer.copy_, frames), 1e-3) == video.tune(frames, 1e-3)
