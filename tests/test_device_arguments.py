"""Whatever skimconv makes is on a device that it names. On the CPU, forgetting that never shows."""

import ast
import re
from pathlib import Path

import pytest
import torch

import skimconv as sc
from skimconv.core import private
from support.placing import FACTORIES, placing

PACKAGE = Path(sc.__file__).parent
NEEDING_A_DEVICE = set(FACTORIES) - {"as_tensor", "asarray", "sparse_coo_tensor"}
ONLY_ON_THE_CPU = "backends/llvm/", "jit/", "cli/"
# These read a file, inside `with torch.device("cpu")`.
LOADING = [
    f"compiler/onnx/{name}.py" for name in ("reading", "matching", "folding", "integer_forms")
]
CONSTRUCTORS = "__init__", "_make_parameters"  # whose parameters follow the user's default device


def forgetful_calls(node):
    is_constructor = isinstance(node, ast.FunctionDef) and node.name in CONSTRUCTORS
    if is_constructor and re.search(r"Parameter\(|register_buffer\(", ast.unparse(node)):
        return
    if (
        isinstance(node, ast.Call)
        and (name := getattr(node.func, "attr", None)) in NEEDING_A_DEVICE
    ):
        is_factory = ast.unparse(node.func.value) == "torch"
        is_marker = name == "empty" and [*map(ast.unparse, node.args)] == ["0"]
        if is_factory and not is_marker and not {"device", None} & {k.arg for k in node.keywords}:
            yield node
    for child in ast.iter_child_nodes(node):
        yield from forgetful_calls(child)


def test_every_factory_gets_a_device():
    sources = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    found = [
        f"{name}:{call.lineno}: {ast.unparse(call)}"
        for name, path in sources.items()
        if not name.startswith((*ONLY_ON_THE_CPU, *LOADING))
        for call in forgetful_calls(ast.parse(path.read_text(encoding="utf-8")))
    ]
    assert not found, "\n".join(found)


def test_the_search_finds_a_forgotten_device():
    code = "def __init__(x): return x[torch.arange(2)] + torch.ones(2, device=x.device)"
    assert [*map(ast.unparse, forgetful_calls(ast.parse(code)))] == ["torch.arange(2)"]


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_no_call_depends_on_the_default_device(name, request):
    if name == "triton":
        request.getfixturevalue("triton_installed")
    with placing("cpu", forgotten="meta"), sc.backend(name):
        x, weight = torch.randn(1, 2, 6).requires_grad_(), torch.randn(2, 2, 3).requires_grad_()
        mask, sparse = torch.arange(4) > 1, sc.SparseTensor.from_dense(x)
        blocks = sc.Blocks(mask, 2, 0)
        results = [
            sc.conv(x, weight, mask=mask),
            sc.conv(x, sc.PrunedWeight.from_dense(weight)),
            sc.conv_transpose(x, weight, stride=2),
            sc.avg_pool(x, 2),
            blocks.gather(x[..., :4]),
            sc.max_pool(sc.conv(sparse, weight, stride=2), 2).to_dense(),
        ]
        sum(each.sum() for each in results).backward()
    assert all(each.is_cpu for each in (*results, x.grad, weight.grad))


def test_the_tests_are_placed_without_a_mode_and_skimconv_is_not():
    inside = compile("made = torch.zeros(1)", str(PACKAGE / "forgetful.py"), "exec")
    with placing("meta"):
        exec(inside, names := {"torch": torch})
        assert names["made"].is_cpu
        assert not private.has_function_mode()
        layers = torch.nn.Conv1d(1, 1, 1), sc.nn.Conv(1, 1, 1, ndim=1)
        assert all(each.is_meta for each in (torch.ones(1), *(layer.weight for layer in layers)))
        assert torch.ones(1, device="cpu").is_cpu
        with torch.device("cpu"):
            assert torch.ones(1).is_cpu
    assert torch.ones(1).is_cpu
