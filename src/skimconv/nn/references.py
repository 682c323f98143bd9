"""Follows references from one Python object to the next."""

import gc
from collections.abc import Iterator
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor


def held_by(root: object) -> Iterator[object]:
    """Everything that `root` holds, once for each reference to it. Classes and globals aside."""
    pending, seen = [root], set()
    while pending:
        found = pending.pop()
        yield found
        if id(found) in seen or isinstance(found, (Tensor, type, ModuleType, FrameType)):
            continue
        seen.add(id(found))
        if isinstance(found, FunctionType):
            pending += found.__closure__, found.__defaults__, found.__kwdefaults__
        else:
            pending += gc.get_referents(found)


def contents(cell: CellType) -> list[Any]:
    """Empty until the variable has been assigned."""
    return gc.get_referents(cell)
