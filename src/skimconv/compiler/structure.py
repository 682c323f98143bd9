"""Separates the tensors in nested arguments or results from the containers around them."""

import enum
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from skimconv.core import private
from skimconv.operands.container import Container

_PLAIN = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)

# The default dtype; and under autocast, for each device, its dtype or False.
Precision: TypeAlias = tuple[torch.dtype, tuple[torch.dtype | bool, ...]]


class Structure(NamedTuple):
    """Hashable, unless `foreign` names the type of a leaf that a graph cannot stand for."""

    spec: Hashable  # of the pytree, or one of the two commonest, which are spared its slowness
    leaves: tuple[tuple[type, Any], ...]  # with their types, since 1 == 1.0 == True
    foreign: str | None

    def __hash__(self) -> int:
        return hash(self.leaves)  # PyTorch 2.5 cannot hash a spec

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        if type(self.spec) is str:
            return tensors[0] if self.spec == "tensor" else (tuple(tensors), {})
        remaining = iter(tensors)
        leaves = [next(remaining) if kind is Tensor else leaf for kind, leaf in self.leaves]
        return private.tree_unflatten(leaves, self.spec)

    def is_same(self, other: "Structure") -> bool:
        """Even if it holds a NaN."""
        return (self.spec, repr(self.leaves)) == (other.spec, repr(other.leaves))

    def matched(self, name: str, given: object) -> list[Any]:
        """The entry of `given` for each tensor. None, or a missing key, stands for all below it."""
        count = sum(kind is Tensor for kind, _ in self.leaves)
        if given is None or (count == 1 and isinstance(given, Tensor)):
            return [given] * count
        marks, found = [torch.empty(0) for _ in range(count)], dict[int, Any]()
        _match(name, self.filled(marks), given, found)
        return [found.get(id(mark)) for mark in marks]


def split_arguments(positional: Any, named: dict[str, Any]) -> tuple[list[Tensor], Structure]:
    if named or not all(isinstance(each, Tensor) for each in positional):
        return split((positional, named))
    return list(positional), Structure("tensors", ((Tensor, None),) * len(positional), None)


def split(nested: object) -> tuple[list[Tensor], Structure]:
    if isinstance(nested, Tensor):
        return [nested], Structure("tensor", ((Tensor, None),), None)
    found, spec = private.tree_flatten(nested, lambda each: isinstance(each, Container))
    tensors, foreign = [], None
    leaves: list[tuple[type, Any]] = []
    for leaf in found:
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            leaves.append((Tensor, None))
        else:
            leaves.append((type(leaf), leaf))
            foreign = foreign if isinstance(leaf, _PLAIN) else type(leaf).__name__
    return tensors, Structure(spec, tuple(leaves), foreign)


def precision_of(inputs: Sequence[Tensor]) -> Precision:
    """The caller's settings that decide dtypes."""
    if not private.is_autocasting():
        return torch.get_default_dtype(), ()
    kinds = filter(torch.amp.is_autocast_available, ["cpu", *(x.device.type for x in inputs)])
    casts = (torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds)
    return torch.get_default_dtype(), (*casts,)


def is_ordinary(tensor: Tensor) -> bool:
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    return is_strided and type(tensor) in (Tensor, nn.Parameter)


def _match(name: str, result: object, given: object, found: dict[int, Any]) -> None:
    if given is None or given is result:  # such as a number among the results
        return
    if isinstance(result, Tensor):
        found[id(result)] = given
        return
    if isinstance(result, Mapping) and isinstance(given, Mapping):
        for key in given:
            if key not in result:
                raise ValueError(f"{name} has the key {key!r}, but the outputs are {list(result)}")
            _match(f"{name}[{key!r}]", result[key], given[key], found)
        return
    parts = private.tree_leaves(result, lambda part: part is not result)
    is_listed = isinstance(given, (tuple, list)) or type(given) is type(result)
    entries = private.tree_leaves(given, lambda entry: entry is not given)
    if not is_listed or len(entries) != len(parts) or any(part is result for part in parts):
        raise ValueError(
            f"{name} is a {type(given).__name__} with {len(entries)} entries, but must mirror the "
            f"model's output there, a {type(result).__name__} with {len(parts)}"
        )
    for number, (part, entry) in enumerate(zip(parts, entries, strict=True)):
        _match(f"{name}[{number}]", part, entry, found)
