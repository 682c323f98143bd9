"""What all the graphs of one wrapper share, whatever the sizes of their inputs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from skimconv.compiler.graph import Graph, Weights
from skimconv.core import memory, private
from skimconv.core.quantization import IntegerWeight
from skimconv.operands.pruned import PrunedWeight

R = TypeVar("R")

_MOST_SLACK = 2  # how many times larger an arena may stay than any tenant needs


@dataclass(eq=False)
class _Derived:
    arguments: object  # alive, so that nothing else gets their identities
    result: Any


class Tenant(Protocol):
    def leave_arena(self) -> None: ...


class Store:
    """Constants with their packed forms, and the arena. Its programs take turns."""

    def __init__(self, before_freeing: Callable[[], None] = lambda: None) -> None:
        self._before_freeing = before_freeing
        self._pinned: set[Tensor] = set()
        self._derived: WeakValueDictionary[Hashable, _Derived] = WeakValueDictionary()
        self._arenas: dict[torch.device, Tensor] = {}
        self._needs: WeakKeyDictionary[Tenant, dict[torch.device, int]] = WeakKeyDictionary()

    def derived(
        self, graph: Graph, function: Callable[..., R], *positional: Any, **named: Any
    ) -> R:
        """The very result of an earlier call with the very same tensors, while its graph lives."""
        key = function, _key(positional), _key([*named.items()]), torch.get_default_dtype()
        if (found := self._derived.get(key)) is None:
            found = self._derived[key] = _Derived(
                (positional, named), function(*positional, **named)
            )
        graph.derivations.append(found)
        result: R = found.result
        return result

    def arena(self, tenant: Tenant, device: torch.device, size: int) -> Tensor:
        """At least `size` bytes. All tenants leave one that does not fit, so that it is freed."""
        most = max([size, *(each.get(device, 0) for each in self._needs.values())])
        if (
            device not in self._arenas
            or not most <= len(self._arenas[device]) <= _MOST_SLACK * most
        ):
            self._before_freeing()
            for each in self._needs:
                each.leave_arena()
            self._arenas.pop(device, None)
            self._arenas[device] = new_arena(device, most)
        self._needs.setdefault(tenant, {})[device] = size  # only now, since memory may run out
        return self._arenas[device]

    def pin_arenas(self) -> None:
        """The present ones are not freed, since a CUDA graph has their addresses."""
        self._pinned.update(self._arenas.values())


def new_arena(device: torch.device, size: int) -> Tensor:
    # Zeros, because a kernel may compute beyond a region, and stray subnormals would slow it.
    # Written now, so that no later call pays for the pages when its region first moves there.
    like = torch.empty(0, dtype=torch.uint8, device=device)
    return memory.empty(like, (size,), False).zero_()


def _key(argument: object) -> Hashable:
    if isinstance(argument, Tensor) and not argument.is_inference():
        return id(argument), private.version_of(argument)  # code around a part may write to it
    if isinstance(argument, (Tensor, PrunedWeight, IntegerWeight, Weights)):
        return id(argument)
    if isinstance(argument, (list, tuple)):
        return tuple(map(_key, argument))
    return repr(argument)  # which tells 1 from 1.0, and 0.0 from -0.0
