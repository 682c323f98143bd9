"""Steps between buffers repeat their launches, which must see each call's data."""

import copy
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import skimconv as sc
from skimconv.backends.llvm.plan import KernelPlan
from skimconv.jit.chain import Chain
from skimconv.jit.kernel import Launch


def network(padding_mode):
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(16, 16, 3, padding=1, padding_mode=padding_mode, groups=g)
        for g in (1, 1, 16, 1, 1)
    ]
    with torch.no_grad():
        layers[3].weight.mul_(torch.rand_like(layers[3].weight) < 0.1)
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU()))).eval()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
def test_later_calls_follow_their_input(padding_mode, llvm):
    """Reflected padding is a copy by PyTorch before some kernels, which a replay would miss."""
    model = network(padding_mode)
    fast = sc.optimize(model)
    for x in torch.randn(3, 1, 16, 14, 14):
        assert_close(fast(x), model(x))


def test_warm_layers_do_not_pass_through_their_plans(llvm):
    fast, x = sc.optimize(network("zeros")), torch.randn(1, 16, 14, 14)
    first = fast(x)
    with mock.patch.object(KernelPlan, "run", autospec=True, side_effect=KernelPlan.run) as run:
        assert torch.equal(fast(x), first)
    assert run.call_count == 0


@pytest.fixture
def warm(llvm):
    """A wrapper whose inner layers are chained, some inputs, and the model's results for them."""
    model, inputs = network("zeros"), torch.randn(4, 1, 16, 14, 14)
    fast = sc.optimize(model)
    for _ in range(2):
        fast(torch.zeros_like(inputs[0]))
    with torch.no_grad():
        return fast, inputs, [model(x) for x in inputs]


def test_inner_layers_run_as_one_chain(warm):
    fast, inputs, expected = warm
    with mock.patch.object(Chain, "__call__", autospec=True, side_effect=Chain.__call__) as called:
        assert_close(fast(inputs[0]), expected[0])
    assert called.call_count == 1
    assert len(called.call_args.args[0].launches) >= 3


def test_a_chain_follows_the_number_of_threads(warm, set_threads):
    fast, inputs, expected = warm
    for count, x, y in zip([1, 5, 2, 1], inputs, expected, strict=True):
        set_threads(count)
        assert_close(fast(x), y)


def test_threads_share_a_wrapper_and_its_copy(warm):
    fast, inputs, expected = warm
    wrappers = fast, copy.deepcopy(fast)

    def call(number):
        with sc.backend("llvm"):
            return wrappers[number // 4 % 2](inputs[number % 4])

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(call, range(40))), expected * 10)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_forked_child_runs_its_parents_chain(warm):
    fast, inputs, expected = warm

    def check():
        torch.set_num_threads(1)  # as a DataLoader's worker does, for PyTorch's own operations
        assert_close(fast(inputs[0]), expected[0])

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert_close(fast(inputs[1]), expected[1])


def dense_network():
    """With a layer that suits Winograd, and one with a walk for each phase of its stride."""
    layers = nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 1)
    return nn.Sequential(*layers, nn.ConvTranspose2d(32, 16, 3, 2, 1, 1)).eval()


@pytest.mark.parametrize("wrapper", [sc.optimize, sc.Masked, sc.Stream])
def test_kept_panels_serve_every_region_and_are_packed_once(wrapper, llvm, set_threads):
    model, x = dense_network(), torch.randn(1, 32, 24, 24)
    wrapped, block = wrapper(model), torch.zeros(48, 48, dtype=torch.bool)
    block[8:40, 8:40] = True
    masks = [torch.ones_like(block), block, torch.rand(48, 48) < 0.01]
    launch, reads = Launch.__call__, []

    def watched(self, tasks, **arguments):
        reads[-1] += (self._fixed | arguments).get("weight") is not None
        launch(self, tasks, **arguments)

    for count in 2, 1, 2:
        set_threads(count)
        reads.append(0)
        for mask in masks:
            x = x + mask[::2, ::2]
            with mock.patch.object(Launch, "__call__", watched):
                y = wrapped(x, mask=mask) if wrapper is sc.Masked else wrapped(x)
            assert_close(y, model(x) * mask if wrapper is sc.Masked else model(x))
    # One for each phase but the 1 x 1 layer's. The first may be packed for both of Winograd's too.
    assert 5 <= reads[0] <= reads[0] + reads[1] <= 7
    assert reads[2] == 0
