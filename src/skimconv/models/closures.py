"""`deepcopy` shares functions, so those of a copy would still read and write the original model."""

import functools
import operator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from skimconv.nn.references import contents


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
        hooks = [module._forward_pre_hooks, module._forward_hooks] if with_hooks else []
        for place in vars(module), *hooks:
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
