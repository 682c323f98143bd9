"""One module knows the private names of PyTorch and llvmlite, and survives the loss of any."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from skimconv.core import private

HOME = Path(private.__file__)
PACKAGE = HOME.parents[1]
LIBRARIES = "torch", "llvmlite"
# Attributes of PyTorch's objects, which no import gives away.
MEMBERS = {
    *re.findall(r'(?:_member\(|getattr\([\w.]+, )"(_\w+)"', HOME.read_text()),
    *("_opname", "_overloadname", "_register_state_dict_hook"),
    "_register_load_state_dict_pre_hook",
}
METHODS = set(re.findall(r'"Tensor\.(_\w+)"', HOME.read_text()))


def is_private(path):
    return any(part.startswith("_") and not part.endswith("__") for part in path.split("."))


def imported(node):
    """The name that each import binds, and the whole path that it spells."""
    for alias in node.names:
        path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        if path.partition(".")[0] in LIBRARIES:
            yield alias.asname or alias.name.partition(".")[0], path


def private_names(source):
    nodes, roots, found = list(ast.walk(ast.parse(source))), set(), set()
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for name, path in imported(node):
                roots.add(name)
                if is_private(path):
                    found.add((node.lineno, path))
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(_, name)) if name in METHODS:
                found.add((node.lineno, name))
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"),
                [owner, ast.Constant(str(name)), *_],
            ):
                is_theirs = ast.unparse(owner).partition(".")[0] in roots
                if name in MEMBERS or (is_theirs and is_private(name)):
                    found.add((node.lineno, name))
    return sorted(found)


def test_no_other_module_uses_a_private_name():
    found = [
        f"{path.relative_to(PACKAGE)}:{line}: {name}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if path != HOME
        for line, name in private_names(path.read_text(encoding="utf-8"))
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("source", "is_found"),
    [
        ("import torch._dynamo", True),
        ("from torch.utils import _pytree as pytree", True),
        ("from torch.utils._pytree import tree_leaves", True),
        ("import torch; torch._C.Graph", True),
        ("import torch; torch.ops.aten._unsafe_view.default", True),
        ("from torch.nn.utils import parametrize; parametrize._inject_property", True),
        ("import llvmlite.binding as llvm; llvm.ffi.lib._lock", True),
        ("import torch; getattr(torch, '_ops')", True),
        ("layer._parameters", True),
        ("coo._indices()", True),
        ("hasattr(target, '_schema')", True),
        ("import torch; torch.__version__", False),
        ("from torch import nn; nn.Module; geometry._replace", False),
    ],
)
def test_what_the_scan_finds(source, is_found):
    assert bool(private_names(source)) == is_found


# PyTorch needs these names itself, so they are hidden from our module alone.
WITHOUT_PRIVATE_NAMES = """
import importlib, sys, types
import pytest, torch

def import_module(name, package=None, real=importlib.import_module):
    if sys._getframe(1).f_globals["__name__"] != "skimconv.core.private":
        return real(name, package)
    if "._" in name:
        raise ModuleNotFoundError(name)
    return types.ModuleType(name)

importlib.import_module = import_module
import skimconv as sc
import skimconv.cli, skimconv.compat.sbnet, skimconv.compat.spconv
from skimconv.core import private

missing = [each for each in vars(private).values() if isinstance(each, private._Missing)]
assert len(missing) > 10
for use in (
    *missing,
    private.DispatchMode,
    private.is_faking,
    lambda: sc.conv(torch.ones(1, 1, 3), torch.ones(1, 1, 1)),
    lambda: sc.PrunedWeight.from_sparse(torch.eye(2).to_sparse()),
):
    with pytest.raises(RuntimeError, match=r"needs torch\\.\\S+, which PyTorch .* upgrade"):
        use()
assert private.dispatch_modes() and private.llvmlite_locks() == []
assert private.storage_users(torch.ones(1).untyped_storage()) is None
"""


def test_import_needs_no_private_name_and_first_use_says_which_is_missing():
    command = [sys.executable, "-c", WITHOUT_PRIVATE_NAMES]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_a_missing_attribute_is_named():
    with pytest.raises(RuntimeError, match=r"needs object\._parameters, which PyTorch"):
        private.parameters_of(object())
