"""Every private name of PyTorch and llvmlite that skimconv uses, so a new release touches one file.

A name that is gone cannot break importing skimconv. Where one answer is safe, only slower, it
stands in; otherwise the first use says which name is missing.
"""

import functools
import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


class _Missing:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"skimconv needs {self._name}, which PyTorch {torch.__version__} does not have: "
            "upgrade skimconv, or install an earlier PyTorch"
        )


def _find(module: str, name: str, otherwise: object = None) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return _Missing(f"{module}.{name}") if otherwise is None else otherwise


def _yes(*_: object) -> bool:
    return True


# What watches a call. In doubt it goes through the dispatcher, which is always right.
_Question = Callable[..., bool]
dispatch_modes: Callable[[], int] = _find("torch", "_C._len_torch_dispatch_stack", _yes)
has_function_mode: _Question = _find("torch", "_C._is_torch_function_mode_enabled", _yes)
is_profiling: _Question = _find("torch", "_C._autograd._profiler_enabled", _yes)
any_requires_grad: _Question = _find("torch", "_C._any_requires_grad", _yes)
is_zero_tensor: _Question = _find("torch", "Tensor._is_zerotensor", _yes)
is_view: _Question = _find("torch", "Tensor._is_view", _yes)
has_storage: _Question = _find("torch", "_C._has_storage")
has_transforms: _Question = _find("torch", "_C._are_functorch_transforms_active")
is_autocasting: _Question = _find("torch", "_C._is_any_autocast_enabled")
without_autocast: Callable[[], Any] = _find("torch", "_C._DisableAutocast")
tracing_state: Callable[[], object] = _find("torch", "_C._get_tracing_state", lambda: None)
select_conv_backend: Callable[..., Any] = _find("torch", "_C._select_conv_backend")
_dispatch_mode = _find("torch", "_C._get_dispatch_mode")
_FAKE = _find("torch", "_C._TorchDispatchModeKey.FAKE")
_storage_users = _find("torch", "_C._storage_Use_Count", False)
_disable_dynamo = _find("torch._compile", "_disable_dynamo", torch.compiler.disable)

tree_leaves = _find("torch.utils._pytree", "tree_leaves")
tree_map_only = _find("torch.utils._pytree", "tree_map_only")
register_pytree_node = _find("torch.utils._pytree", "register_pytree_node", lambda *_, **__: None)
GetAttrKey = _find("torch.utils._pytree", "GetAttrKey")


def has_dual_level() -> bool:
    """Whether forward-mode derivatives are being taken."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_faking() -> bool:
    """Whether new tensors have no values."""
    return _dispatch_mode(_FAKE) is not None


def version_of(tensor: Tensor) -> int:
    """Counts the edits in place."""
    return tensor._version


def storage_users(storage: torch.UntypedStorage) -> int | None:
    """How many hold it in C++; None if PyTorch does not tell."""
    return _storage_users(storage._cdata) if _storage_users else None


def llvmlite_locks() -> list[Any]:
    """The lock around its calls into LLVM, if it still has one."""
    lock = _find("llvmlite.binding", "ffi.lib._lock._lock", False)
    return [lock] if lock else []


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without importing the compiler, which takes a second."""
    disabled: Callable[P, R] = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> R:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments, **named)

    return call
