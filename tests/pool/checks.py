"""Compares a pooling, its indices, its gradient and their layouts with the reference."""

import numpy as np
import torch

import skimconv as sc
from pool import reference
from skimconv.backends import current_backend
from support.compare import assert_exact, assert_layout
from support.reference import as_array
from support.tensors import integers


def with_gradient(pool, x, arrange=torch.Tensor.contiguous):
    """The result, a gradient of it arranged in memory by `arrange`, and the gradient of `x`."""
    leaf = x.detach().requires_grad_()
    y = pool(leaf)
    grad = arrange(integers(*y.shape, dtype=y.dtype))
    return y, grad, torch.autograd.grad(y, leaf, grad)[0]


def assert_rounded(actual, expected, magnitude):
    """`magnitude` is the result for absolute values. Sums have at most 64 inexact terms."""
    stored = torch.finfo(actual.dtype).eps
    bound = stored * np.abs(expected) + 64 * min(stored, torch.finfo().eps) * np.abs(magnitude)
    assert actual.shape == expected.shape
    np.testing.assert_array_less(np.abs(as_array(actual) - expected), bound + 1e-300)


def _check_layouts(x, plain, y, grad_x, channels_last):
    assert plain.dtype == y.dtype == grad_x.dtype == x.dtype
    if channels_last is None:
        return
    assert_layout(plain, channels_last)
    assert_layout(y, channels_last)
    # "auto" leaves small derivatives to PyTorch, which lays them out by its own rules.
    if current_backend() != "auto" or "skimconv" in y.grad_fn.name():
        assert_layout(grad_x, channels_last)


def check_max(x, *, channels_last=None, arrange=torch.Tensor.contiguous, **options):
    is_adaptive = "output_size" in options
    pool = sc.adaptive_max_pool if is_adaptive else sc.max_pool
    axes = (reference.adaptive if is_adaptive else reference.sliding)(x.shape[2:], **options)
    values, indices = reference.maxima(x, axes)
    y, grad, grad_x = with_gradient(lambda x: pool(x, **options), x, arrange)
    plain = pool(x, **options)
    assert_exact(y, values)
    assert_exact(plain, values)
    assert_exact(grad_x, reference.maxima_gradient(grad, x, axes))
    _check_layouts(x, plain, y, grad_x, channels_last)
    if not is_adaptive:
        _, found = pool(x, **options, return_indices=True)
        assert (found.dtype, found.stride()) == (torch.int64, y.stride())
        assert_exact(found, indices)


def check_average(x, *, channels_last=None, arrange=torch.Tensor.contiguous, **options):
    is_adaptive = "output_size" in options
    pool = sc.adaptive_avg_pool if is_adaptive else sc.avg_pool
    y, grad, grad_x = with_gradient(lambda x: pool(x, **options), x, arrange)
    plain = pool(x, **options)
    divisor = options.pop("divisor_override", None)
    axes = (reference.adaptive if is_adaptive else reference.sliding)(x.shape[2:], **options)
    expected = [reference.averages(each, axes, divisor) for each in (x, x.abs())]
    assert_rounded(y, *expected)
    assert_rounded(plain, *expected)
    expected = [reference.averages_gradient(each, x, axes, divisor) for each in (grad, grad.abs())]
    assert_rounded(grad_x, *expected)
    _check_layouts(x, plain, y, grad_x, channels_last)


CHECKS = {"max": check_max, "average": check_average}
