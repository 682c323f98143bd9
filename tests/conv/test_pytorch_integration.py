"""The operators among PyTorch's tools: opcheck, compile, export, meta, autocast and torch.func."""

import math
import shutil

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import skimconv as sc
from support.cases import case
from support.compare import assert_exact
from support.tensors import LAYOUTS, channels_last, integers, random_mask
from support.watch import aten_calls

PROBLEM = case((6, 7), (3, 3), groups=2, stride=(1, 2), padding="same", padding_mode="reflect")
TRANSPOSED = case((4, 3), (3, 2), transposed=True, stride=2, padding=(1, 0))
FOUR_AXES = case((3, 2, 3, 4), (2, 2, 1, 3), padding=1)
both_ways = pytest.mark.parametrize("problem", [PROBLEM, TRANSPOSED], ids=["conv", "transposed"])


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


class OperatorCalls(TorchDispatchMode):
    """Records the calls of skimconv's operators, so that no test spells out their schemas."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "skimconv":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def operator_calls(problem, layout, masked):
    x, weight, bias = problem.randoms()
    x, mask = LAYOUTS[layout](x), problem.mask() if masked else None
    with OperatorCalls() as recorded:
        problem.gradients(torch.randn(problem.output_shape), x, weight, bias, mask=mask)
        problem.run(x, weight, bias, mask=mask, out=torch.zeros(problem.output_shape))
    assert len({operator for operator, _ in recorded.calls}) == 3
    return recorded.calls


@pytest.mark.parametrize(
    ("problem", "layout", "masked"),
    [(PROBLEM, "channels_last", True), (TRANSPOSED, "contiguous", False)],
    ids=["conv", "transposed"],
)
def test_opcheck(problem, layout, masked, backend):
    for operator, arguments in operator_calls(problem, layout, masked):
        results = torch.library.opcheck(operator, arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", sorted(LAYOUTS))
@pytest.mark.parametrize(
    "problem",
    [PROBLEM, TRANSPOSED, FOUR_AXES, case((1, 1), (1, 1), 1, 4), case((3, 3), (3, 3), 4, 1)],
    ids=str,
)
@pytest.mark.interpreted(every=7)
def test_fake_results_have_the_real_strides(problem, layout, backend):
    def on_meta(tensor):
        return tensor.new_empty_strided(tensor.shape, tensor.stride(), device="meta")

    def described(results):
        found = (each for each in tree_leaves(results) if each is not None)
        return [(each.shape, each.stride(), each.dtype) for each in found]

    for operator, arguments in operator_calls(problem, layout, masked=True):
        fakes = tree_map_only(torch.Tensor, on_meta, arguments)
        with torch.no_grad():
            assert described(operator(*fakes)) == described(operator(*arguments))


def check_compiled(problem, compiled, x, weight, bias):
    leaves = [each.requires_grad_() for each in (x, weight, bias)]
    expected = problem.expected(*leaves)
    mask, grad = random_mask(len(x), *expected.shape[2:]), integers(*expected.shape)
    y = compiled(*leaves, mask=mask)
    assert_exact(y, problem.expected(*leaves, mask=mask))
    gradients = problem.expected_gradients(grad, x, weight, mask)
    for found, wanted in zip(torch.autograd.grad(y, leaves, grad), gradients, strict=True):
        assert_exact(found, wanted)


@both_ways
def test_one_full_graph_serves_all_sizes_forward_and_backward(problem, backend):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(problem.run, fullgraph=True, dynamic=True, backend=counter)
    _, weight, bias = problem.integers()
    for batch, *spatial in (4, 11, 13), (7, 17, 15), (9, 12, 21):
        x = integers(batch, problem.shapes[0][1], *spatial)
        check_compiled(problem, compiled, x, weight, bias)
    assert counter.frame_count == 1


@pytest.mark.interpreted
def test_compiled_call_with_out(backend):
    operands, mask = PROBLEM.integers(), PROBLEM.mask()
    eager, traced = (torch.full(PROBLEM.output_shape, math.nan) for _ in range(2))
    torch.compile(PROBLEM.run, fullgraph=True, backend="aot_eager")(
        *operands, mask=mask, out=traced
    )
    assert_exact(traced, PROBLEM.check(*operands, mask=mask, out=eager))


def test_compiled_forward_and_backward_each_use_the_backend_current_when_they_run():
    compiled = torch.compile(PROBLEM.run, fullgraph=True, backend="aot_eager")
    leaves = [each.requires_grad_() for each in PROBLEM.integers()]
    compiled(*leaves).sum().backward()
    for name in "torch", "llvm":
        with sc.backend(name), aten_calls("conv") as in_forward:
            loss = compiled(*leaves).sum()
        with sc.backend("llvm" if name == "torch" else "torch"), aten_calls("conv") as in_backward:
            loss.backward()
        assert (bool(in_forward), bool(in_backward)) == (name == "torch", name != "torch")


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor(llvm):
    x, weight, bias = PROBLEM.integers()
    compiled = torch.compile(PROBLEM.run, fullgraph=True)
    check_compiled(PROBLEM, compiled, channels_last(x), weight, bias)
    x, grad = x.detach(), integers(*PROBLEM.output_shape)  # now two of the gradients are None
    (found,) = torch.autograd.grad(compiled(x, weight), weight, grad)
    assert_exact(found, PROBLEM.expected_gradients(grad, x, weight)[1])


@both_ways
@pytest.mark.parametrize("strict", [False, True], ids=["traced", "strict"])
def test_export_with_dynamic_sizes(problem, strict, backend):
    class Layer(torch.nn.Module):
        def forward(self, x, weight, bias, mask):
            return problem.run(x, weight, bias, mask=mask)

    sizes = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    x, weight, bias = problem.integers()
    program = torch.export.export(
        Layer(),
        (x, weight, bias, problem.mask()[:, None]),
        dynamic_shapes=(sizes, None, None, sizes),
        strict=strict,
    )
    assert torch.ops.skimconv.conv.default in [node.target for node in program.graph.nodes]
    x = integers(3, x.shape[1], 9, x.shape[3])
    mask = random_mask(3, 1, *problem.expected(x, weight).shape[2:])
    assert_exact(program.module()(x, weight, bias, mask), problem.expected(x, weight, bias, mask))


@pytest.mark.parametrize("problem", [PROBLEM, TRANSPOSED, FOUR_AXES], ids=str)
def test_meta_tensors_give_shapes(problem, backend):
    operands, mask = [each.to("meta") for each in problem.integers()], problem.mask().to("meta")
    y = problem.run(*operands, mask=mask)
    assert (y.device.type, y.shape) == ("meta", problem.output_shape)
    assert problem.run(*operands, out=y) is y
    gradients = problem.gradients(y, *operands, mask=mask)
    assert tuple(each.shape for each in gradients) == problem.shapes


@both_ways
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.interpreted(every=3)
def test_autocast(problem, dtype, backend):
    x, weight, bias = (each.requires_grad_() for each in problem.integers(most=1))
    grad = integers(*problem.output_shape, dtype=dtype, most=1)
    with torch.autocast(torch.get_default_device().type, dtype):
        y = problem.run(x.to(dtype), weight, bias)
        assert problem.run(x.double(), weight.double()).dtype == torch.float64
    assert y.dtype == dtype
    assert_exact(y, problem.expected(x, weight, bias))
    y.backward(grad)
    assert weight.grad.dtype == torch.float32
    assert_exact(weight.grad, problem.expected_gradients(grad, x, weight)[1])


@both_ways
@pytest.mark.interpreted(every=3)
def test_inference_mode(problem, backend):
    x, weight, bias = problem.integers()
    with torch.inference_mode():
        y = problem.check(x.clone(), weight.requires_grad_(), bias, mask=problem.mask())
        assert y.is_inference()
        problem.check(mask=problem.mask(), out=y)


@pytest.mark.parametrize("name", ["auto", "torch"])
@pytest.mark.parametrize("problem", [PROBLEM, TRANSPOSED, FOUR_AXES], ids=str)
class TestTransforms:
    @pytest.fixture(autouse=True)
    def _chosen(self, name):
        with sc.backend(name):
            yield

    def test_vmap_over_inputs_and_over_masks(self, problem):
        (x, weight, bias), mask = problem.integers(), problem.mask()

        def one(x, mask):
            return problem.run(x, weight, bias, mask=mask)

        assert_exact(torch.func.vmap(one)(x, mask), problem.expected(x, weight, bias, mask))
        found = torch.func.vmap(one, in_dims=(None, 0))(x[0], mask)
        assert_exact(found, problem.expected(x[[0, 0]], weight, bias, mask))

    def test_gradients_of_each_sample(self, problem):
        (x, weight, _), grad = problem.integers(), integers(*problem.output_shape)
        of_weight = torch.func.grad(lambda weight, x, grad: (problem.run(x, weight) * grad).sum())
        found = torch.func.vmap(of_weight, in_dims=(None, 0, 0))(weight, x, grad)
        for n in range(len(x)):
            assert_exact(found[n], problem.expected_gradients(grad[[n]], x[[n]], weight)[1])

    def test_forward_mode(self, problem):
        (x, weight, _), mask = problem.integers(), problem.mask()
        tangent = integers(*x.shape)
        expected = problem.expected(tangent, weight, mask=mask)
        _, found = torch.func.jvp(lambda x: problem.run(x, weight, mask=mask), (x,), (tangent,))
        assert_exact(found, expected)
        with forward_ad.dual_level():
            y = problem.run(forward_ad.make_dual(x, tangent), weight, mask=mask)
            assert_exact(forward_ad.unpack_dual(y).tangent, expected)


def test_forced_llvm_refuses_transforms(llvm):
    x, weight, _ = PROBLEM.integers()
    with pytest.raises(ValueError, match=r'backend is "llvm", but torch\.func'):
        torch.func.vmap(lambda x: PROBLEM.run(x, weight))(x)
