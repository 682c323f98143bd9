"""Copies a model that is in the middle of its life: pruned, parametrized, tied or hooked.

`deepcopy` shares functions, so those of a copy would still read and write the original model.
"""

import copy
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from skimconv.core import private
from skimconv.nn.inspection import contents, is_parametrized_member

M = TypeVar("M", bound=nn.Module)


class _DetachResults(TorchFunctionMode):
    """`deepcopy` refuses results of autograd, such as the `weight` that a pruning hook leaves."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        named: dict[str, Any] | None = None,
    ) -> Any:
        if function is Tensor.__deepcopy__ and not arguments[0].is_leaf:
            return arguments[0].detach().clone()
        return function(*arguments, **named or {})


class _ShareTensors(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        named: dict[str, Any] | None = None,
    ) -> Any:
        is_copy = function is Tensor.__deepcopy__
        return arguments[0] if is_copy else function(*arguments, **named or {})


def copy_sharing_tensors(model: M) -> M:
    """A copy of all but the tensors, whose functions and hooks close over the copy."""
    memo: dict[int, Any] = {id(each): each for each in model.parameters()}
    for module in model.modules():  # most of them are empty, and most of `deepcopy`'s time
        tables = [each for each in vars(module).values() if type(each) is OrderedDict]
        memo |= {id(each): OrderedDict() for each in tables if not each}
    with _ShareTensors():
        result = copy.deepcopy(model, memo)
    rebind_closures(model, memo, with_hooks=True)
    return result


def independent_copy(
    model: M, with_hooks: bool = False, replaced: Mapping[nn.Module, nn.Module] | None = None
) -> M:
    """As `copy.deepcopy`, but parameters also keep their hooks, attributes and shared memory.

    A function that is a module's attribute closes over the copy, and so do forward hooks
    `with_hooks`. The copy has the values of `replaced` in place of its keys.
    """
    memo: dict[int, Any] = {id(old): new for old, new in (replaced or {}).items()}
    plain = [each for each in model.parameters() if type(each) is nn.Parameter]
    with torch.inference_mode(False), _DetachResults():
        for old in plain:
            memo[id(old)] = nn.Parameter(copy.deepcopy(old.data, memo), old.requires_grad)
        result = copy.deepcopy(model, memo)
        for old in plain:
            vars(memo[id(old)]).update(copy.deepcopy(vars(old), memo))
            _copy_hooks(old, memo[id(old)])
    rebind_closures(model, memo, with_hooks)
    for module in result.modules():
        # PyTorch edits a parametrized module's class, so a copy must not share it.
        if parametrize.is_parametrized(module):
            set_class(module, parametrize.type_before_parametrizations(module))
    return result


def _copy_hooks(old: Any, new: Any) -> None:
    new.requires_grad_(old.is_floating_point() or old.is_complex())  # a frozen one may have hooks
    for hook in (private.gradient_hooks_of(old) or {}).values():
        new.register_hook(hook)
    for hook in (private.accumulation_hooks_of(old) or {}).values():
        new.register_post_accumulate_grad_hook(hook)
    new.requires_grad_(old.requires_grad)


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Make `module` a `kind`. Its hooks, its parametrizations and all references to it stay."""
    members = dict(vars(type(module)))
    if not parametrize.is_parametrized(module):
        module.__class__ = kind
        return
    # PyTorch's properties are bound to one module, and are made anew. All else on its class stays.
    properties = [name for name, each in members.items() if isinstance(each, property)]
    renewed = [name for name in properties if is_parametrized_member(members[name])]
    kept = {name: each for name, each in members.items() if name not in renewed}
    module.__class__ = type(f"Parametrized{kind.__name__}", (kind,), kept)
    for name in renewed:
        if parametrize.is_parametrized(module, name):
            private.add_parametrized_property(module, name)


def rebind_closures(original: nn.Module, memo: dict[int, Any], with_hooks: bool) -> None:
    """Point the function attributes of the copy that `memo` describes at its own parts."""
    modules = list(original.modules())
    containers = (
        held for each in modules for held in vars(each).values() if isinstance(held, (list, dict))
    )
    parts = {
        id(each): memo.get(id(each), each)
        for each in (*modules, *original.parameters(), *original.buffers(), *containers)
    }
    for module in memo[id(original)].modules():
        hooks = private.forward_pre_hooks_of(module), private.forward_hooks_of(module)
        for place in vars(module), *(hooks if with_hooks else ()):
            functions = {key: each for key, each in place.items() if callable(each)}
            place.update({key: _rebound(each, parts) for key, each in functions.items()})


def _rebound(value: Any, parts: dict[int, Any]) -> Any:
    if isinstance(value, MethodType):
        function, owner = _rebound(value.__func__, parts), _rebound(value.__self__, parts)
        is_same = function is value.__func__ and owner is value.__self__
        return value if is_same else MethodType(function, owner)
    if not isinstance(value, FunctionType) or id(value) in parts:
        return parts.get(id(value), value)
    parts[id(value)] = value  # it may close over itself
    defaults, cells = value.__defaults__ or (), list(value.__closure__ or ())
    for index, cell in enumerate(cells):
        for old in contents(cell):
            cells[index] = cell if (new := _rebound(old, parts)) is old else CellType(new)
    new_defaults = tuple(_rebound(each, parts) for each in defaults)
    if any(map(operator.is_not, (*cells, *new_defaults), (*(value.__closure__ or ()), *defaults))):
        function = FunctionType(value.__code__, value.__globals__, None, new_defaults, tuple(cells))
        function.__kwdefaults__ = value.__kwdefaults__
        parts[id(value)] = functools.update_wrapper(function, value)
    return parts[id(value)]
