"""Which route runs, what is prepared once, and what is read on every call."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import skimconv as sc
from pruned.cases import LAYER, pruned_case
from skimconv.backends.llvm import pruned as llvm_pruned
from skimconv.jit.kernel import Launch, statistics
from skimconv.operands.pattern import Pattern
from support import reference
from support.compare import assert_exact
from support.tensors import integers, random_mask
from support.watch import aten_calls


@pytest.fixture
def densify():
    with mock.patch.object(llvm_pruned, "densify", wraps=llvm_pruned.densify) as spy:
        yield spy


@pytest.mark.parametrize(
    ("name", "side", "share", "cost", "goes_dense"),
    [
        ("auto", 56, 1, 0.9, False),
        ("auto", 56, 1, 1.1, True),
        ("auto", 3, 1, 1.1, False),  # densifying is not repaid by so few positions
        ("auto", 56, 0.05, 0.3, True),  # the dense kernel skips the inactive positions too
        ("auto", 56, 0.05, 0.03, False),
        ("llvm", 56, 1, 100, False),
    ],
)
def test_auto_densifies_where_that_is_estimated_faster(
    name, side, share, cost, goes_dense, densify, monkeypatch
):
    monkeypatch.setattr(llvm_pruned, "relative_cost", lambda *_: cost)
    problem = pruned_case((side, side), (3, 3), 32, 32, padding=1)
    with sc.backend(name):
        problem.check_gradients(mask=None if share == 1 else problem.mask(share))
    assert densify.call_count == 2 * goes_dense


@pytest.mark.parametrize(("density", "goes_dense"), [(1, True), (0.05, False)])
def test_the_estimates_tell_a_full_weight_from_a_thin_one(density, goes_dense, densify):
    pruned_case((28, 28), (3, 3), 128, 128, padding=1, density=density).check()
    assert densify.called == goes_dense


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
        for problem in (
            pruned_case((14, 14), (3, 3), 16, 24, padding=1, density=0.2, seed=seed),
            pruned_case((3, 3), (40, 40), 1, 1, padding="full", density=0.01 * seed, seed=seed),
        ):
            problem.gradients(torch.ones(problem.run(*problem.randoms()).shape), *problem.randoms())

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
