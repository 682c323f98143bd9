"""`deepcopy` shares functions, so a copy's hooks would still read and write the original model."""

import contextlib
from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any

from torch import nn


class _Rebound:
    """A function with other objects in some cells of its closure, which further copies follow."""

    def __init__(self, function: FunctionType, contents: dict[int, object]) -> None:
        self.__wrapped__, self._contents = function, contents

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        old = self.__wrapped__
        cells = tuple(
            CellType(self._contents[number]) if number in self._contents else cell
            for number, cell in enumerate(old.__closure__ or ())
        )
        new = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, cells)
        new.__kwdefaults__ = old.__kwdefaults__
        return new(*positional, **named)


def rebind_closures(original: nn.Module, copy: nn.Module) -> None:
    """Point the copy's forward hooks and function attributes at its own modules and containers."""
    copies: dict[int, object] = {}
    for old, new in zip(original.modules(), copy.modules(), strict=True):
        copies[id(old)] = new
        for name, held in vars(old).items():
            if isinstance(held, (list, dict)) and name in vars(new):
                copies[id(held)] = vars(new)[name]
    for module in copy.modules():
        places: list[dict[Any, Any]] = [
            vars(module),
            module._forward_pre_hooks,
            module._forward_hooks,
        ]
        for place in places:
            for key, held in list(place.items()):
                if isinstance(held, FunctionType) and (contents := _copied_cells(held, copies)):
                    place[key] = _Rebound(held, contents)


def _copied_cells(function: FunctionType, copies: Mapping[int, object]) -> dict[int, object]:
    found = {}
    for number, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError, KeyError):  # an empty cell, or no part of the model
            found[number] = copies[id(cell.cell_contents)]
    return found
