"""Pooling among PyTorch's tools: opcheck, gradcheck, compile, export, meta and torch.func."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import skimconv as sc
from pool.checks import with_gradient
from support.compare import assert_exact
from support.tensors import LAYOUTS, channels_last
from support.watch import aten_calls

POOLS = {
    "max": partial(sc.max_pool, kernel_size=3, stride=2, padding=1, ceil_mode=True),
    "average": partial(sc.avg_pool, kernel_size=2, padding="same", count_include_pad=False),
    "adaptive max": partial(sc.adaptive_max_pool, output_size=2),
    "adaptive average": partial(sc.adaptive_avg_pool, output_size=2),
    "global": sc.global_pool,
}
every_pool = pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
ranks = pytest.mark.parametrize("shape", [(2, 2, 4, 5), (1, 2, 2, 3, 2, 3)], ids=["2-D", "4-D"])


class AllPools(torch.nn.Module):
    def forward(self, x):
        return torch.cat([pool(x).flatten(1) for pool in POOLS.values()], 1)


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "skimconv":
            self.calls[operator] = args
        return operator(*args, **kwargs or {})


def operator_calls(x, backend):
    """Recorded under a forced backend, since "auto" leaves small derivatives to PyTorch."""
    with sc.backend("torch"), OperatorCalls() as recorded:
        POOLS["max"](x)
        with_gradient(POOLS["max"], x)
        with_gradient(POOLS["average"], x)
    assert len(recorded.calls) == 5
    return [(operator, (*args[:-1], backend)) for operator, args in recorded.calls.items()]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def test_opcheck(backend):
    x = channels_last(torch.randn(2, 3, 6, 7))
    for operator, (first, *rest) in operator_calls(x, backend):
        results = torch.library.opcheck(operator, (first.detach().requires_grad_(), *rest))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", sorted(LAYOUTS))
def test_fake_results_have_the_real_strides(layout, backend):
    def on_meta(tensor):
        return tensor.new_empty_strided(tensor.shape, tensor.stride(), device="meta")

    def described(results):
        return [(each.shape, each.stride(), each.dtype) for each in tree_leaves(results)]

    for shape in (2, 3, 7), (2, 1, 4, 4), (1, 4, 1, 1), (2, 3, 2, 2, 3), (2, 3, 2, 3, 4, 5):
        for operator, arguments in operator_calls(LAYOUTS[layout](torch.randn(shape)), backend):
            fakes = tree_map_only(torch.Tensor, on_meta, arguments)
            with torch.no_grad():
                assert described(operator(*fakes)) == described(operator(*arguments))


@ranks
@pytest.mark.parametrize("name", ["llvm", "torch", "auto"])
def test_first_and_second_derivatives(shape, name):
    def squared(x):
        return AllPools()(x).square()

    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    with sc.backend(name):
        assert torch.autograd.gradcheck(squared, x, fast_mode=True)
        assert torch.autograd.gradgradcheck(squared, x, fast_mode=True)


def test_second_derivative_skips_windows_in_padding(backend):
    def pool(x):
        return sc.max_pool(x, 2, 1, 2).clamp(min=-10)

    x = torch.randn(1, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(pool, x)
    grad = torch.ones(1, 2, 6, dtype=torch.float64, requires_grad=True)
    (first,) = torch.autograd.grad(sc.max_pool(x, 2, 1, 2), x, grad, create_graph=True)
    assert torch.autograd.grad(first.sum(), grad)[0][0, 0].tolist() == [0, 1, 1, 1, 1, 0]


def check_like_eager(captured, x):
    y, grad, grad_x = with_gradient(captured, x)
    expected = AllPools()(x.requires_grad_())
    torch.testing.assert_close((y, grad_x), (expected, *torch.autograd.grad(expected, x, grad)))


def test_one_full_graph_serves_all_sizes_forward_and_backward(backend):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(AllPools(), fullgraph=True, dynamic=True, backend=counter)
    for shape in (4, 5, 11, 13), (7, 5, 16, 15), (9, 5, 12, 22):
        check_like_eager(compiled, torch.randn(shape))
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True], ids=["traced", "strict"])
def test_an_export_without_gradients_takes_other_sizes_and_trains(strict, backend):
    sizes = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    x = torch.randn(2, 3, 7, 4, 3, 4)
    program = torch.export.export(AllPools(), (x,), dynamic_shapes=(sizes,), strict=strict)
    assert torch.ops.skimconv.max_pool.default in [node.target for node in program.graph.nodes]
    check_like_eager(program.module(), torch.randn(3, 3, 10, 4, 3, 4))


@ranks
@every_pool
def test_meta_autocast_and_inference_mode(pool, shape, backend):
    x = torch.randn(shape)
    expected = pool(x)
    y, _, grad_x = with_gradient(pool, x.to("meta"), lambda grad: grad.to("meta"))
    assert (y.is_meta, y.shape, grad_x.shape) == (True, expected.shape, shape)
    with torch.autocast(torch.get_default_device().type):
        assert_exact(pool(x), expected)
        assert pool(x.bfloat16()).dtype == torch.bfloat16
    with torch.inference_mode():
        assert_exact(pool(x.clone()), expected)


@ranks
@every_pool
def test_transforms(pool, shape):
    x, tangent = torch.randn(shape), torch.randn(shape)
    y, grad, grad_x = with_gradient(pool, x)
    torch.testing.assert_close(torch.func.vmap(pool)(x[:, None])[:, 0], y)
    of_sample = torch.func.grad(lambda x, grad: (pool(x[None]) * grad).sum())
    torch.testing.assert_close(torch.func.vmap(of_sample)(x, grad), grad_x)
    with forward_ad.dual_level():
        pushed = forward_ad.unpack_dual(pool(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close((pushed * grad).sum(), (tangent * grad_x).sum())
    torch.testing.assert_close(torch.func.jvp(pool, (x,), (tangent,))[1], pushed)


def test_forced_llvm_refuses_transforms(llvm):
    with pytest.raises(ValueError, match=r'backend is "llvm", but torch\.func'):
        torch.func.vmap(POOLS["max"])(torch.randn(2, 1, 1, 5))


@pytest.mark.parametrize("pool", [sc.max_pool, sc.avg_pool])
@pytest.mark.interpreted
def test_a_backward_pass_uses_the_backend_of_its_forward(pool, backend):
    if backend == "auto":
        pytest.skip("either may be faster")
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    with aten_calls("pool") as in_forward:
        loss = pool(x, 2).sum()
    with sc.backend("auto"), aten_calls("pool") as in_backward:
        loss.backward()
    assert bool(in_forward) == bool(in_backward) == (backend == "torch")


def test_indices_are_found_only_when_needed(llvm):
    x = torch.randn(1, 2, 8, requires_grad=True)
    with OperatorCalls() as recorded, torch.no_grad():
        sc.max_pool(x, 2)
    assert list(recorded.calls) == [torch.ops.skimconv.max_pool.default]


@pytest.mark.parametrize("pool", [sc.max_pool, sc.avg_pool])
@pytest.mark.parametrize(
    ("shape", "in_pytorch"),
    [((1, 2, 8, 8), True), ((1, 16, 32, 32, 32), False), ((1, 2, 2, 2, 2, 2), False)],
    ids=["small", "large", "4-D"],
)
def test_auto_leaves_small_poolings_to_pytorch(pool, shape, in_pytorch):
    x = torch.randn(shape, requires_grad=True)
    with aten_calls("pool") as called:
        pool(x, 2).sum().backward()
    assert bool(called) == in_pytorch


def test_a_symbolic_trace():
    x = torch.randn(2, 3, 6, 7)
    graph = make_fx(AllPools(), tracing_mode="symbolic")(x)
    check_like_eager(graph, x)
