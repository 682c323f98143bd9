"""Which route runs, what is prepared once, and what is read on every call."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import skimconv as sc
from llvm.steering import forcing
from pruned.cases import LAYER, pruned_case
from skimconv.jit.kernel import Launch, statistics
from skimconv.operands.pattern import Pattern
from support import reference
from support.algorithms import chosen, parts_of
from support.compare import assert_exact
from support.tensors import channels_last, integers, random_mask
from support.watch import aten_calls


@pytest.mark.parametrize(
    ("name", "side", "share", "density", "goes_dense"),
    [
        ("auto", 28, 1, 0.02, False),
        ("auto", 28, 1, 1, True),
        ("auto", 2, 1, 0.02, False),
        ("auto", 56, 0.03, 0.6, True),  # the dense kernel skips pixels, and tiles cannot
        ("llvm", 28, 1, 1, False),
    ],
)
def test_auto_densifies_where_that_is_clearly_faster(name, side, share, density, goes_dense):
    problem = pruned_case((side, side), (3, 3), 128, 128, padding=1, density=density)
    x, values, bias = problem.integers()
    mask = None if share == 1 else problem.mask(share)
    with sc.backend(name), chosen() as names:
        problem.check(channels_last(x) if goes_dense else x, values, bias, mask=mask)
    assert ["densified" in parts_of(each) for each in names] == [goes_dense]


@pytest.mark.parametrize(
    ("side", "share", "density", "goes_dense"), [(28, 1, 0.02, False), (56, 0.01, 1, True)]
)
def test_so_does_its_backward_pass(side, share, density, goes_dense):
    problem = pruned_case((side, side), (3, 3), 64, 64, padding=1, density=density)
    with chosen() as names:
        problem.check_gradients(mask=None if share == 1 else problem.mask(share))
    assert ["densified" in parts_of(each) for each in names[:2]] == [goes_dense] * 2


def test_forced_llvm_never_calls_pytorchs_convolution(problem, llvm):
    with aten_calls("conv") as names:
        problem.check_gradients()
    assert not names


def test_forced_torch_never_calls_a_kernel(problem):
    with sc.backend("torch"), mock.patch.object(Launch, "__call__") as launch:
        problem.check()
        problem.check_gradients()
    assert not launch.called


@pytest.mark.parametrize("name", ["auto", "llvm", "torch"])
class TestHugeKernels:
    @pytest.fixture(autouse=True)
    def _chosen(self, name):
        with sc.backend(name):
            yield

    @pytest.mark.parametrize("share", [0.01, 1])
    def test_swapped_operands(self, share):
        x, dense = integers(1, 1, 3, 3), integers(1, 1, 300, 300)
        dense *= random_mask(300, 300, share=share)
        grad = integers(1, 1, 302, 302)
        with aten_calls("conv") as names:
            weight = sc.PrunedWeight.from_dense(dense.requires_grad_())
            y = sc.conv(x.requires_grad_(), weight, padding="full")
            y.backward(grad)
        assert not names
        assert_exact(y.flip(2, 3), reference.conv(dense, x, padding="full"))
        of_dense, of_x, _ = reference.conv_gradients(grad.flip(2, 3), dense, x, padding="full")
        assert_exact(x.grad, of_x)
        assert_exact(dense.grad, of_dense * (dense != 0).numpy())

    @pytest.mark.parametrize("function", [sc.conv, sc.conv_transpose])
    def test_a_kernel_that_no_memory_could_hold(self, function):
        """Only its 3 x 3 centre meets the input."""
        half, x, centre = 10**6, integers(2, 2, 5, 6), integers(2, 2, 3, 3)
        near = centre.nonzero().T + torch.tensor([[0], [0], [half - 1], [half - 1]])
        far = torch.tensor([[0, 1], [1, 0], [0, 2 * half], [half, 2 * half]])
        values = torch.cat([centre.flatten(), torch.ones(2)]).requires_grad_()
        shape = (2, 2, 2 * half + 1, 2 * half + 1)
        weight = sc.PrunedWeight.from_coo(torch.cat([near, far], 1), values, shape)
        found, expected = function(x, weight, padding=half), centre.requires_grad_()
        wanted = function(x, expected, padding=1)
        assert_exact(found, wanted)
        (found.square().sum() + wanted.square().sum()).backward()
        assert_exact(values.grad, torch.cat([centre.grad.flatten(), torch.zeros(2)]))


def test_values_are_read_on_every_call(route):
    x, values, bias = LAYER.integers()
    weight = LAYER.weight.with_values(values)
    first, expected = sc.conv(x, weight, bias, padding=1), LAYER.expected(x, values, bias)
    values.data.neg_()
    assert_exact(sc.conv(x, weight, bias, padding=1), LAYER.expected(x, values, bias))
    values.data = integers(len(values))
    assert_exact(sc.conv(x, weight, bias, padding=1), LAYER.expected(x, values, bias))
    assert_exact(first, expected)


def test_later_edits_of_indices_reach_nothing(route):
    (x, values, _), indices = LAYER.integers(), torch.tensor(LAYER.indices)
    weight = sc.PrunedWeight.from_coo(indices, values, LAYER.weight_shape)
    for edited in indices, weight.indices, weight.to_sparse().indices():
        edited.fill_(10**9)
    assert_exact(sc.conv(x, weight, padding=1), LAYER.expected(x, values))


def test_new_patterns_build_nothing_after_warm_up(llvm):
    def step(seed):
        layer = pruned_case((14, 14), (3, 3), 16, 24, padding=1, density=0.2, seed=seed)
        signal = pruned_case((3, 3), (40, 40), 1, 1, padding="full", density=0.01 * seed, seed=seed)
        for name, problem in ("pruned_tiles", layer), ("scatter", signal):
            with forcing(name):
                grad = torch.ones(problem.run(*problem.randoms()).shape)
                problem.gradients(grad, *problem.randoms())

    step(1)
    built = statistics["built"]
    assert built > 0
    for seed in range(2, 20):
        step(seed)
    assert statistics["built"] == built


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_backward_reuses_the_pattern_and_then_frees_it(is_checkpointed, llvm):
    x, values, _ = LAYER.integers()
    weight = sc.PrunedWeight.from_dense(torch.tensor(LAYER.dense(values)).float())
    pattern = weakref.ref(weight.pattern)
    gc.disable()
    try:
        if is_checkpointed:
            y = checkpoint(sc.conv, x.requires_grad_(), weight, use_reentrant=False)
        else:
            y = sc.conv(x.requires_grad_(), weight)
        del weight
        with mock.patch.object(Pattern, "__init__", side_effect=AssertionError("validated again")):
            y.sum().backward()
        del y
        if is_checkpointed:
            gc.collect()
        assert pattern() is None
    finally:
        gc.enable()


def test_fine_tuning_learns_the_values_of_a_teacher(backend):
    x, teacher, _ = LAYER.randoms()
    target, student = LAYER.run(x, teacher), torch.zeros_like(teacher, requires_grad=True)
    weight, optimiser = LAYER.weight.with_values(student), torch.optim.SGD([student], lr=2)
    for _ in range(60):
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(sc.conv(x, weight, padding=1), target).backward()
        optimiser.step()
    torch.testing.assert_close(student, teacher, atol=1e-3, rtol=0)
