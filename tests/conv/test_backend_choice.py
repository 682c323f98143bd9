"""`sc.backend` decides who computes. PyTorch's profiler shows whether it was PyTorch."""

import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import skimconv as sc
from skimconv.backends import current_backend
from support.cases import case
from support.tensors import channels_last
from support.watch import aten_calls

PROBLEM = case((6, 7), (3, 3), padding=1)


def uses_pytorch(function, *arguments, **named):
    with aten_calls("conv") as names:
        function(*arguments, **named)
    return bool(names)


@pytest.mark.parametrize(
    "problem",
    [
        PROBLEM,
        case((6, 7), (3, 3), 1, 1, groups=4, stride=2),
        case((6, 7), (3, 3), transposed=True, stride=2),
        case((3, 3, 3, 3), (2, 2, 2, 2), padding=1, padding_mode="circular"),
    ],
    ids=str,
)
@pytest.mark.parametrize("share", [None, 0.3])
@pytest.mark.interpreted(every=8)
def test_a_forced_backend_runs_its_own_kernels(problem, share, backend):
    if backend == "auto":
        pytest.skip("either may be faster")
    mask = None if share is None else problem.mask(share)
    leaves = [each.requires_grad_() for each in problem.integers()]
    assert uses_pytorch(problem.run, *leaves, mask=mask) == (backend == "torch")
    loss = problem.run(*leaves, mask=mask).square().sum()
    assert uses_pytorch(torch.autograd.grad, loss, leaves, retain_graph=True) == (
        backend == "torch"
    )
    first = torch.autograd.grad(loss, leaves, create_graph=True)
    assert uses_pytorch(sum(each.sum() for each in first).backward) == (backend == "torch")


@pytest.mark.parametrize(("forward", "backward"), [("llvm", "torch"), ("torch", "llvm")])
def test_backward_uses_the_backend_of_its_forward(forward, backward):
    with sc.backend(forward):
        loss = PROBLEM.run(*[each.requires_grad_() for each in PROBLEM.integers()]).sum()
    with sc.backend(backward):
        assert uses_pytorch(loss.backward) == (forward == "torch")


def test_blocks_nest_and_unwind_after_an_error():
    with sc.backend("torch"):
        with pytest.raises(ZeroDivisionError), sc.backend("llvm"):
            1 / uses_pytorch(PROBLEM.check)
        assert uses_pytorch(PROBLEM.check)
    assert current_backend() == "auto"


def test_other_threads_and_tasks_keep_their_own_backend():
    elsewhere = contextvars.copy_context()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(current_backend).result()  # starts the thread before the block
        with sc.backend("torch"):
            assert current_backend() == "torch"
            assert pool.submit(current_backend).result() == "auto"
            assert elsewhere.run(current_backend) == "auto"


@pytest.mark.parametrize("name", ["LLVM", "", None])
def test_an_unknown_backend_is_refused(name):
    with pytest.raises(ValueError, match=f"backend is {name!r}.*llvm"), sc.backend(name):
        PROBLEM.check()


@pytest.mark.parametrize("share", [None, 0.01, 0.5, 1])
@pytest.mark.parametrize("lay_out", [torch.Tensor.contiguous, channels_last])
def test_auto_gives_the_same_result_at_any_density(lay_out, share):
    problem = case((24, 24), (3, 3), 16, 16, padding=1)
    x, weight, bias = problem.integers()
    mask = None if share is None else problem.mask(share)
    problem.check(lay_out(x), weight, bias, mask=mask)
    problem.check_gradients(lay_out(x), weight, bias, mask=mask)


def test_auto_skips_work_under_a_sparse_mask():
    problem = case((128, 128), (3, 3), 32, 32, batch=1, padding=1)
    x, weight, _ = problem.integers()
    assert not uses_pytorch(problem.run, channels_last(x), weight, mask=problem.mask(0.02))
