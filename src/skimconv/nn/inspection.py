"""Finds what Python code has put into a model: patched members, and references to objects."""

import gc
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CellType, FrameType, FunctionType, ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

_HOMES = {"torch.nn.modules.conv", "torch.nn.modules.linear"}
_HOMES |= {"skimconv.nn.conv", "skimconv.nn.submanifold"}
_NOT_PART_OF_A_CALL = {"__init__", "reset_parameters", "extra_repr", "__repr__"}
_FUNCTIONS = {
    nn.Linear: "linear",
    nn.Conv1d: "conv1d",
    nn.Conv2d: "conv2d",
    nn.Conv3d: "conv3d",
    nn.ConvTranspose1d: "conv_transpose1d",
    nn.ConvTranspose2d: "conv_transpose2d",
    nn.ConvTranspose3d: "conv_transpose3d",
}


def patched_on_class(layer: nn.Module) -> set[str]:
    """The members that are not as PyTorch or skimconv wrote them, and a patched `F.conv2d`'s name.

    They are told by where they were defined, since a patch may be older than our import.
    `nn.Module` is left out: a swapped layer still is one.
    """
    owners = [kind for kind in type(layer).__mro__ if kind not in nn.Module.__mro__]
    members = {name: (kind, each) for kind in owners[::-1] for name, each in vars(kind).items()}
    found = {name for name, member in members.items() if _is_patch(name, *member)}
    function = _FUNCTIONS.get(parametrize.type_before_parametrizations(layer))
    if function and not isinstance(getattr(F, function), BuiltinFunctionType):
        found.add("functional")
    return found - _NOT_PART_OF_A_CALL


def patched_on_instance(layer: nn.Module, *kinds: type) -> set[str]:
    """The layer's attributes that hide a method of one of `kinds`."""
    names = {name for name in vars(layer) for kind in kinds if callable(getattr(kind, name, None))}
    return names - _NOT_PART_OF_A_CALL


def is_parametrized_member(member: object) -> bool:
    """One that `register_parametrization` put on the class that it made."""
    function = member.fget if isinstance(member, property) else member
    return type(function) is FunctionType and function.__globals__ is vars(parametrize)


def _is_patch(name: str, owner: type, member: object) -> bool:
    if is_parametrized_member(member):
        return False
    if type(member) is FunctionType and owner.__module__ in _HOMES:
        # `functools.wraps` copies a function's names, but not its globals.
        at_home = member.__globals__ is vars(sys.modules[owner.__module__])
        return not (at_home and member.__qualname__.startswith(f"{owner.__qualname__}."))
    return name in ("weight", "bias") or callable(member) or hasattr(member, "__get__")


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
