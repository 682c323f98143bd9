"""A result that is yet to be computed, and that then becomes an ordinary tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.core import private


class Promise(Tensor):
    """It has no memory. TorchScript and other threads, which no function mode sees, end up here."""

    _demand: Callable[[Tensor], None]  # which leads to `keep`
    _result: Tensor

    __torch_function__ = private.no_torch_function

    @staticmethod
    def of(shape: Sequence[int], dtype: torch.dtype, demand: Callable[[Tensor], None]) -> Promise:
        y: Promise = private.tensor_without_memory(Promise, shape, dtype=dtype, device="cpu")
        y._demand = demand
        return y

    def keep(self, result: Tensor) -> None:
        """One that C++ or a weak reference holds cannot change its class, and passes calls on."""
        own = {name: each for name, each in vars(self).items() if name not in _MEMBERS}
        self._result = result
        with contextlib.suppress(RuntimeError):
            torch.utils.swap_tensors(self, result.detach())
            vars(self).update(own)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, target: Any, types: Any, positional: Sequence[Any] = (), named: Any = None
    ) -> Any:
        positional, named = private.tree_map_only(cls, plain, (positional, named or {}))
        return target(*positional, **named)


_MEMBERS = "_demand", "_result"


def is_owed(x: Tensor) -> bool:
    return type(x) is Promise and "_result" not in vars(x)


def plain(x: Tensor) -> Tensor:
    if type(x) is Promise and is_owed(x):
        with private.without_function_modes():
            x._demand(x)
    return x._result if type(x) is Promise else x
