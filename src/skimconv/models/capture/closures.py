"""Wrappers that release 406f1d4 stored with cloudpickle or dill name this class."""

from types import CellType, FunctionType
from typing import Any


class _Rebound:
    """A function with other objects in some cells of its closure, which further copies follow."""

    __wrapped__: Any
    _contents: dict[int, object]

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        old = self.__wrapped__
        cells = tuple(
            CellType(self._contents[number]) if number in self._contents else cell
            for number, cell in enumerate(old.__closure__ or ())
        )
        new = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, cells)
        new.__kwdefaults__ = old.__kwdefaults__
        return new(*positional, **named)
