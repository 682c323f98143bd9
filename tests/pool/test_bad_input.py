"""Bad input raises an error that names the argument, in the functions and in the operators."""

import pytest
import torch

import skimconv as sc
from support.compare import assert_exact

pytestmark = pytest.mark.usefixtures("backend")
X = torch.ones(2, 3, 4, 6)
OPERATORS = torch.ops.skimconv
WINDOWS = [2, 3], [2, 2], [2, 2], [1, 1], [0, 0], [0, 0]


@pytest.mark.parametrize("pool", [sc.max_pool, sc.avg_pool])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"x": X.long()}, TypeError, "x is torch.int64"),
        ({"x": X.to_sparse()}, TypeError, "x is a torch.sparse_coo"),
        ({"x": X[0, 0]}, ValueError, r"x has shape \[4, 6\]"),
        ({"x": X[..., :0], "padding": 1}, ValueError, "size 0 on spatial axis 1"),
        ({"x": torch.ones([1] * 19), "kernel_size": 1}, ValueError, "17 spatial axes"),
        ({"kernel_size": 0}, ValueError, "kernel_size is 0"),
        ({"kernel_size": 2.0}, TypeError, "kernel_size is 2.0"),
        ({"kernel_size": True}, TypeError, "kernel_size is True"),
        ({"kernel_size": ()}, ValueError, r"kernel_size is \(\)"),
        ({"kernel_size": (2, 7)}, ValueError, "on spatial axis 1 the kernel spans 7"),
        ({"kernel_size": (2, 2, 2, 2)}, ValueError, "4 spatial axes"),
        ({"kernel_size": (2, 2, 2), "ndim": 2}, ValueError, r"kernel_size is \(2, 2, 2\)"),
        ({"dilation": 4}, ValueError, "on spatial axis 0 the kernel spans 5"),
        ({"dilation": 0}, ValueError, "dilation is 0"),
        ({"stride": (1, -1)}, ValueError, r"stride is \(1, -1\)"),
        ({"stride": 2**40}, ValueError, "stride is 1099511627776"),
        ({"padding": -1}, ValueError, "padding is -1"),
        ({"padding": "causal"}, ValueError, "padding is 'causal'"),
        ({"ceil_mode": 2}, TypeError, "ceil_mode is 2"),
        ({"ndim": 0}, ValueError, "ndim is 0"),
        ({"ndim": 1}, ValueError, r"x has shape \[2, 3, 4, 6\]"),
    ],
)
def test_sliding_pools(pool, changes, error, message):
    with pytest.raises(error, match=message):
        pool(**{"x": X, "kernel_size": 2, **changes})


@pytest.mark.parametrize(("divisor", "error"), [(0, ValueError), (1.5, TypeError)])
def test_divisor(divisor, error):
    with pytest.raises(error, match=f"divisor_override is {divisor}"):
        sc.avg_pool(X, 2, divisor_override=divisor)


@pytest.mark.parametrize("pool", [sc.adaptive_max_pool, sc.adaptive_avg_pool])
@pytest.mark.parametrize(("size", "error"), [(0, ValueError), ((2, 1.5), TypeError)], ids=str)
def test_adaptive_pools(pool, size, error):
    with pytest.raises(error, match="output_size is"):
        pool(X, size)


def test_global_pool():
    with pytest.raises(ValueError, match="reduce is 'min'"):
        sc.global_pool(X, "min")
    with pytest.raises(ValueError, match=r"x has shape \[4, 6\]"):
        sc.global_pool(X[0, 0])


@pytest.mark.parametrize("pool", [sc.max_pool, sc.avg_pool])
def test_freed_storage(pool):
    x = X.clone()
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x needs 576 bytes"):
        pool(x, 2)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, [2], "one entry for each spatial axis"),
        (0, [2, 0], "output_size is 0 on spatial axis 1"),
        (1, [], "one entry for each spatial axis"),
        (2, [0, 1], "stride on spatial axis 0 is 0"),
        (4, [0, -1], "padding on spatial axis 1 is -1"),
    ],
)
def test_operators_check_their_windows(place, value, message, backend):
    with pytest.raises(ValueError, match=message):
        OPERATORS.max_pool(X, *WINDOWS[:place], value, *WINDOWS[place + 1 :], backend)


def test_gradient_operators_check_their_tensors(backend):
    grad, indices = sc.max_pool(X, 2, return_indices=True)
    with pytest.raises(ValueError, match="grad has shape"):
        OPERATORS.avg_pool_backward(X, X.shape, False, *WINDOWS, True, None, backend)
    with pytest.raises(ValueError, match="indices has shape"):
        OPERATORS.max_pool_backward(grad, indices[:1], X.shape, False, *WINDOWS, backend)
    with pytest.raises(TypeError, match=r"indices is torch\.int32"):
        OPERATORS.max_pool_backward(grad, indices.int(), X.shape, False, *WINDOWS, backend)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("index", [-1, -(2**40), 24, 2**32, 2**40])
@pytest.mark.interpreted(every=3)
def test_indices_out_of_range_are_ignored(index, channels_last, backend):
    indices = torch.full((2, 3, 2, 3), index)
    arguments = torch.ones(indices.shape), indices, X.shape, channels_last, *WINDOWS, backend
    assert_exact(OPERATORS.max_pool_backward(*arguments), torch.zeros_like(X))


def test_indices_edited_before_the_backward_pass():
    y, indices = sc.max_pool(X.clone().requires_grad_(), 2, return_indices=True)
    indices += 100
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
