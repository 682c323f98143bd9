"""Depthwise cases, and their exact comparison with the reference in a chosen layout."""

import contextlib
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from skimconv.jit.kernel import Launch
from support.cases import case
from support.compare import assert_exact, assert_layout, is_evidence
from support.tensors import channels_last, integers

contiguous = torch.Tensor.contiguous
each_layout = pytest.mark.parametrize("lay_out", [channels_last, contiguous])


def layer(spatial, kernel, channels=19, multiplier=1, **options):
    """19 channels are a whole vector and a tail at every vector width."""
    return case(spatial, kernel, 1, multiplier, groups=channels, **options)


class Launched(NamedTuple):
    kernel: str
    tasks: int
    places: int
    parts: int  # into which the places are cut, each with its own sums for the weight


@contextlib.contextmanager
def launches():
    """Yields a list that gathers each launch of a depthwise kernel."""
    found, original = [], Launch.__call__

    def record(self, tasks, **arguments):
        if (name := self._variant.title.partition("(")[0]).startswith("depthwise"):
            places, each = self._fixed["places"], self._fixed["task_places"]
            found.append(Launched(name, tasks, places, -(-places // each)))
        original(self, tasks, **arguments)

    with mock.patch.object(Launch, "__call__", record):
        yield found


def kernels_chosen(problem, lay_out):
    """Of "stencil" and "packed", those that the forward and the backward pass use."""
    return {"stencil" if "stencil" in each.kernel else "packed" for each in check(problem, lay_out)}


def check(problem, lay_out, *, dtype=torch.float32, mask=None, grad_layout=None, place=None):
    """The result and all gradients, on the depthwise kernels. Returns both launches.

    Sums are exact in the accumulator, so a 16-bit result is the reference's, rounded once.
    """
    x, weight, bias = problem.integers(dtype)
    grad = (grad_layout or lay_out)(integers(*problem.output_shape, dtype=dtype))
    grad, *leaves = map(place or torch.Tensor.detach, (grad, lay_out(x), weight, bias))
    with launches() as plans:
        y = problem.run(*(leaf.requires_grad_() for leaf in leaves), mask=mask)
        found = y, *torch.autograd.grad(y, leaves, grad)
    assert len(plans) == 2
    expected = (
        problem.expected(x, weight, bias, mask),
        *problem.expected_gradients(grad, x, weight, mask),
    )
    assert all(each.any() for each in expected)
    assert mask is not None or is_evidence(expected[0])
    for actual, wanted in zip(found, expected, strict=True):
        assert actual.dtype == dtype
        assert_exact(actual, torch.from_numpy(wanted.copy()).to(dtype))
    if lay_out in (channels_last, contiguous):
        assert_layout(y, lay_out is channels_last)
        assert_layout(found[1], lay_out is channels_last)
    return plans
