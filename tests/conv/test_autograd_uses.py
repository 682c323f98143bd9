"""What autograd and tracing may do with the result of any convolution or pooling."""

import contextlib

import pytest
import torch
from torch.autograd.functional import hessian, jacobian
from torch.overrides import BaseTorchFunctionMode

import skimconv as sc
from skimconv.ops.library import standalone
from support.compare import assert_exact
from support.tensors import channels_last, integers


def pruned(weight):
    everywhere = torch.ones(weight.shape).nonzero().T
    return sc.PrunedWeight.from_coo(everywhere, weight.flatten(), weight.shape)


# Of x [2, 2, 6] and a weight [2, 2, 3]. In 1-D, PyTorch's own results are views.
CALLS = {
    "conv": sc.conv,
    "masked": lambda x, w: sc.conv(x, w, mask=torch.tensor([1, 0, 1, 1])),
    "reflected": lambda x, w: sc.conv(x, w, padding=1, padding_mode="reflect"),
    "cropped": lambda x, w: sc.conv_transpose(x[:1], w[:, :1], padding=[(1, 2)]),
    "pruned": lambda x, w: sc.conv(x, pruned(w)),
    "max": lambda x, w: sc.max_pool(x, 2),
    "max with indices": lambda x, w: sc.max_pool(x, 2, return_indices=True)[0],
    "max of one": lambda x, w: sc.max_pool(x, 1),
    "average": lambda x, w: sc.avg_pool(x, 2),
    "average of one": lambda x, w: sc.avg_pool(x, 1),
    "adaptive max": lambda x, w: sc.adaptive_max_pool(x, 6),
    "adaptive average": lambda x, w: sc.adaptive_avg_pool(x, 6),
    "global": lambda x, w: sc.global_pool(x, "sum"),
}


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


@pytest.fixture(
    params=[contextlib.nullcontext, BaseTorchFunctionMode], ids=["direct", "dispatched"]
)
def path(request):
    with request.param():
        yield


def operands(layout=torch.Tensor.contiguous):
    return torch.nn.Parameter(layout(integers(2, 2, 6))), torch.nn.Parameter(integers(2, 2, 3))


def gradients(y, leaves, **options):
    return torch.autograd.grad(y.sum(), leaves, materialize_grads=True, **options)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_results_can_be_changed_in_place(call, layout, backend, path):
    leaves = operands(layout)
    before = leaves[0].detach().clone()
    expected = gradients(call(*leaves).relu(), leaves)
    for found, wanted in zip(gradients(call(*leaves).relu_(), leaves), expected, strict=True):
        assert_exact(found, wanted)
    assert_exact(leaves[0], before)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "global"])
def test_unrecorded_results_can_join_a_graph_in_place(name, backend, path):
    leaves, shift = operands(), torch.ones((), requires_grad=True)
    with torch.no_grad():
        y = CALLS[name](*leaves)
    assert y.storage_offset() == 0
    assert gradients(y.add_(shift), shift)[0] == y.numel()


def test_gradients_can_be_changed_in_place(call, backend, path):
    leaves = operands()

    def second(double):
        first, _ = gradients(call(*leaves).square(), leaves, create_graph=True)
        return gradients(double(first), leaves)[0]

    assert_exact(second(lambda first: first.mul_(2)), second(lambda first: first * 2))


def test_a_view_of_an_input_is_copied():
    x = integers(2, 3)
    y = standalone(x.view(6), (x, None, 1))
    assert_exact(y, x.view(6))
    assert y.data_ptr() != x.data_ptr()


def test_a_gradient_of_zeros_without_memory(call, backend):
    leaves = operands()
    for found, leaf in zip(gradients(call(*leaves).sgn(), leaves), leaves, strict=True):
        assert_exact(found, torch.zeros_like(leaf))


def test_batched_gradients(call, backend):
    x, weight = operands()
    y = call(x, weight)
    grads = integers(3, *y.shape)
    (found,) = torch.autograd.grad(y, x, grads, retain_graph=True, is_grads_batched=True)
    for each, grad in zip(found, grads, strict=True):
        assert_exact(each, torch.autograd.grad(y, x, grad, retain_graph=True)[0])


@pytest.mark.parametrize("derive", [jacobian, hessian])
def test_vectorized_derivatives(call, derive, backend):
    def loss(x, weight):
        return call(x, weight).square().sum()

    leaves = operands()
    found, expected = derive(loss, leaves, vectorize=True), derive(loss, leaves)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "make",
    [
        lambda: sc.nn.Conv2d(2, 2, 3, padding="same"),
        lambda: sc.nn.ConvTranspose2d(2, 2, 3),
        lambda: sc.nn.PrunedConv.from_dense(torch.nn.Conv2d(2, 2, 3)),
        lambda: sc.nn.MaxPool2d(2),
        lambda: lambda x: sc.adaptive_avg_pool(x, (None, 2)),
    ],
    ids=["conv", "transposed", "pruned", "max", "adaptive"],
)
def test_jit_trace_is_refused(make):
    layer, x = make(), integers(1, 2, 6, 6)
    expected = layer(x)
    with pytest.raises(
        RuntimeError, match=r"does not support torch\.jit\.trace: use torch\.export"
    ):
        torch.jit.trace(layer, x)
    assert_exact(layer(x), expected)
