"""`torch.compile` with our backend."""

import copy

import pytest
import torch
from torch import nn

from models.networks import Lambda, assert_same, encoder, pruned, ready
from skimconv.models.compiling import backend
from support.kernels import kernels_launched

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Guards may run slower")


@pytest.fixture
def model(llvm):
    torch.compiler.reset()
    return ready(nn.Sequential(encoder(1), pruned(nn.Conv2d(16, 8, 3)), nn.BatchNorm2d(8)))


def runs_our_kernels(compiled, model, x):
    with kernels_launched() as launched:
        found = compiled(x)
    assert_same(found, model(x))
    return bool(launched)


@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_may_change(model, dynamic):
    compiled = torch.compile(model, backend=backend, dynamic=dynamic)
    for size in 8, 11, 14:
        assert runs_our_kernels(compiled, model, torch.randn(2, 3, size, size))


def test_weights_are_never_stale(model):
    compiled, x = torch.compile(model, backend=backend), torch.randn(1, 3, 8, 8)
    assert runs_our_kernels(compiled, model, x)
    for tensor in model[0][0].weight, model[2].running_mean:
        tensor.data.add_(0.5)
        assert [runs_our_kernels(compiled, model, x) for _ in range(2)] == [False, True]


def test_gradients_come_from_pytorch(model):
    x = torch.randn(1, 3, 8, 8, requires_grad=True)
    with pytest.warns(UserWarning, match="gradients are wanted"):
        y = torch.compile(model, backend=backend)(x)
    assert_same(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, model(x))))


def test_a_graph_that_changes_its_buffers_changes_the_models(model):
    model, x = model[2].train(), torch.randn(2, 8, 4, 4)
    reference = copy.deepcopy(model)
    with pytest.warns(RuntimeWarning, match="changes its own state"):
        assert_same(torch.compile(model, backend=backend)(x), reference(x))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_graphs_between_breaks_are_captured(model):
    def forward(x, first, second):
        y = first(x)
        return second(y[:, :3]) if y.sum() > -1e9 else y

    whole = ready(Lambda(forward, model, encoder(1)))
    assert runs_our_kernels(torch.compile(whole, backend=backend), whole, torch.randn(1, 3, 8, 8))
