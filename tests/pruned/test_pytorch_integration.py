"""The pruned operators among PyTorch's tools: opcheck, compile, export, autocast and torch.func."""

import io
import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import skimconv as sc
from pruned.cases import HUGE, LAYER, REFLECTED, TRANSPOSED, pruned_case
from support.compare import assert_exact
from support.tensors import channels_last, integers, random_mask


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "skimconv":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def operator_calls(problem, lay_out):
    x, values, bias = problem.randoms()
    x, mask = lay_out(x), problem.mask()
    with OperatorCalls() as recorded:
        problem.run(x, values, bias)
        problem.gradients(torch.randn(problem.output_shape), x, values, bias, mask=mask)
        problem.run(x, values, bias, mask=mask, out=torch.zeros(problem.output_shape))
    assert len(recorded.calls) == 4
    return recorded.calls[1:]


def test_opcheck(llvm):
    for operator, arguments in operator_calls(REFLECTED, channels_last):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("lay_out", [channels_last, torch.Tensor.contiguous])
def test_fake_results_have_the_real_strides(problem, lay_out, route):
    def on_meta(tensor):
        return tensor.new_empty_strided(tensor.shape, tensor.stride(), device="meta")

    def described(results):
        found = (each for each in tree_leaves(results) if each is not None)
        return [(each.shape, each.stride(), each.dtype) for each in found]

    for operator, arguments in operator_calls(problem, lay_out):
        fakes = tree_map_only(torch.Tensor, on_meta, arguments)
        with torch.no_grad():
            assert described(operator(*fakes)) == described(operator(*arguments))


def test_one_full_graph_serves_all_sizes_and_patterns(backend):
    def layer(x, weight, bias, mask):
        return sc.conv(x, weight, bias, padding=1, mask=mask)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for seed, (batch, *spatial) in enumerate([(5, 11, 13), (7, 17, 15), (9, 12, 21)]):
        problem = pruned_case(
            spatial, (3, 3), 4, 6, batch=batch, padding=1, density=0.3 + seed / 10, seed=seed
        )
        x, values, bias = (each.requires_grad_() for each in problem.integers())
        mask, grad = problem.mask(), integers(*problem.output_shape)
        y = compiled(x, problem.weight.with_values(values), bias, mask)
        assert_exact(y, problem.expected(x, values, bias, mask))
        expected = problem.expected_gradients(grad, x, values, mask)
        for found, wanted in zip(
            torch.autograd.grad(y, (x, values, bias), grad), expected, strict=True
        ):
            assert_exact(found, wanted)
    assert counter.frame_count == 1


def test_compiled_call_with_new_values_and_out(llvm):
    operands, mask = TRANSPOSED.integers(), TRANSPOSED.mask()
    eager, traced = (torch.full(TRANSPOSED.output_shape, math.nan) for _ in range(2))
    TRANSPOSED.check(*operands, mask=mask, out=eager)
    weight = TRANSPOSED.weight

    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(x, values, bias):
        own = weight.with_values(values)
        sc.conv_transpose(x, own, bias, mask=mask, out=traced, **TRANSPOSED.options)

    layer(*operands)
    assert_exact(traced, eager)


def test_from_dense_in_a_compiled_function_runs_eagerly():
    @torch.compile(backend="aot_eager")
    def layer(x, dense):
        return sc.conv(x, sc.PrunedWeight.from_dense(dense), padding=1)

    for seed in range(2):
        problem = pruned_case((9, 10), (3, 3), 4, 6, padding=1, seed=seed)
        x, values, _ = problem.integers()
        dense = torch.tensor(problem.dense(values)).float()
        assert_exact(layer(x, dense), problem.expected(x, values))


@pytest.mark.parametrize("strict", [False, True], ids=["traced", "strict"])
def test_an_exported_layer_can_be_saved(strict, llvm):
    class Layer(torch.nn.Module):
        def __init__(self, values):
            super().__init__()
            self.values, self.pruned = torch.nn.Parameter(values), LAYER.weight

        def forward(self, x):
            return sc.conv(x, self.pruned.with_values(self.values), padding=1)

    x, values, _ = LAYER.integers()
    sizes = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Layer(values), (x,), dynamic_shapes=(sizes,), strict=strict)
    assert torch.ops.skimconv.pruned_conv.default in [node.target for node in program.graph.nodes]
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    x = integers(3, 4, 7, 10)
    assert_exact(torch.export.load(file).module()(x), LAYER.expected(x, values))


def test_meta_tensors_give_shapes(problem):
    operands, mask = [each.to("meta") for each in problem.integers()], problem.mask().to("meta")
    y = problem.run(*operands, mask=mask)
    assert (y.device.type, y.shape) == ("meta", problem.output_shape)
    assert problem.run(*operands, out=y) is y
    assert tuple(each.shape for each in problem.gradients(y, *operands)) == problem.shapes


def test_autocast(backend):
    x, values, bias = (each.requires_grad_() for each in LAYER.integers(most=1))
    grad = integers(*LAYER.output_shape, dtype=torch.bfloat16, most=1)
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        y = LAYER.run(x, values, bias)
    assert y.dtype == torch.bfloat16
    assert_exact(y, LAYER.expected(x, values, bias))
    y.backward(grad)
    assert values.grad.dtype == torch.float32
    assert_exact(values.grad, LAYER.expected_gradients(grad, x, values)[1])


def test_a_pattern_made_in_inference_mode_can_be_trained(backend):
    problem = pruned_case((9, 10), (3, 3), 4, 6, padding=1)
    with torch.inference_mode():
        assert problem.check().is_inference()
    problem.check_gradients()


@pytest.mark.parametrize("problem", [REFLECTED, HUGE], ids=["densified", "products"])
def test_function_transforms(problem):
    (x, values, bias), grad = problem.integers(), integers(*problem.output_shape)
    mask = random_mask(*problem.output_shape[2:])
    problem.check()  # makes its weight outside the transforms

    def loss(values, x, grad):
        return (problem.run(x, values, bias, mask=mask) * grad).sum()

    found = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))(values, x, grad)
    for n in range(len(x)):
        assert_exact(found[n], problem.expected_gradients(grad[[n]], x[[n]], values, mask)[1])
    tangent = integers(len(values))
    _, found = torch.func.jvp(lambda values: problem.run(x, values), (values,), (tangent,))
    assert_exact(found, problem.expected(x, tangent))
