"""Notices changes to what a model keeps from one call to the next."""

import itertools
import logging
import operator
import pickle
import random
from collections import deque
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from skimconv.compiler.capture.aliasing import has_plain_memory
from skimconv.core import private

_DEPTH = 3  # of containers and objects below an attribute; beyond it lie whole libraries
_OPAQUE = np.ndarray, np.random.Generator, np.random.RandomState, random.Random, bytearray
_PLAIN = type(None), bool, int, float, str, bytes, torch.dtype, torch.device
_MACHINERY = {*vars(nn.Module()), private.CALL_OVERRIDE} - {"training"}


class _Marked(NamedTuple):
    """Something that changes inside, with what tells that it has."""

    held: Any
    mark: object


class State:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._own = model, set(model.modules())
        self._containers: list[Collection[object]] = []
        self._marked: list[_Marked] = []
        self._attributes = {
            f"{path}.{name}".lstrip("."): list(self._parts(held, _DEPTH))
            for path, module in model.named_modules()
            for name, held in self._held(module).items()
        }
        self._members = [*itertools.chain.from_iterable(self._containers)]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """With the paths of the attributes that hold them."""
        for path, parts in self._attributes.items():
            marked = (each.held for each in parts if isinstance(each, _Marked))
            yield from ((path, each) for each in marked if isinstance(each, Tensor))

    def storages(self) -> Iterator[tuple[str, torch.UntypedStorage]]:
        return ((path, x.untyped_storage()) for path, x in self.tensors() if has_plain_memory(x))

    def is_untouched(self) -> bool:
        """Quick enough for every call. What has been touched may still be equal."""
        members = [*itertools.chain.from_iterable(self._containers)]
        return (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and all(_mark(held) == mark for held, mark in self._marked)
        )

    def difference(self, later: "State") -> str | None:
        """The path of an attribute that has another value."""
        for path in self._attributes | later._attributes:
            old, new = self._attributes.get(path, []), later._attributes.get(path, [])
            if len(old) != len(new) or not all(map(_is_same, old, new)):
                return path
        return None

    def _held(self, module: nn.Module) -> dict[str, object]:
        parameters = private.parameters_of(module)
        places = parameters, private.buffers_of(module), private.children_of(module), vars(module)
        self._containers += [place.values() for place in places]
        held = {name: x for place in places for name, x in place.items() if name not in _MACHINERY}
        if isinstance(module, nn.RNNBase):  # which lists its weights anew
            return dict(parameters)
        if private.forward_pre_hooks_of(module):  # pruning makes `weight` from `weight_orig`
            for name in parameters:
                held.pop(name.rpartition("_")[0], None)
        return held

    def _parts(self, held: object, depth: int) -> Iterator[object]:
        if isinstance(held, (Tensor, itertools.count, *_OPAQUE)):
            self._marked.append(_Marked(held, _mark(held)))
            yield self._marked[-1]
        elif depth and (members := self._members_of(held)) is not None:
            yield type(held), len(members)
            self._containers += [] if isinstance(held, tuple) else [members]
            for member in (*(held if isinstance(held, dict) else ()), *members):
                yield from self._parts(member, depth - 1)
        else:
            yield held

    def _members_of(self, held: object) -> Collection[object] | None:
        if isinstance(held, dict):
            return dict.values(held)
        if isinstance(held, (list, tuple, set, deque)):
            return held
        if isinstance(held, nn.Module):
            return None if held in self._own else vars(held).values()
        is_code = callable(held) or isinstance(held, (ModuleType, logging.Logger))
        return None if is_code or not hasattr(held, "__dict__") else vars(held).values()


def _mark(held: Any) -> object:
    if isinstance(held, Tensor):
        version = None if held.is_inference() else private.version_of(held)
        return version, held.data_ptr() if has_plain_memory(held) else None
    if isinstance(held, itertools.count):
        return repr(held)
    return held.tobytes() if isinstance(held, np.ndarray) else pickle.dumps(held)


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if not isinstance(old, _Marked):
        return old is new or (isinstance(old, (tuple, *_PLAIN)) and _is_equal(old, new))
    if old.held is new.held or not isinstance(old.held, Tensor):
        return bool(old.mark == new.mark)
    return _mark(old.held) == old.mark and are_equal(old.held, new.held)


def _is_equal(old: Any, new: Any) -> bool:
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return bool(old == new)


def are_equal(one: Tensor, other: object) -> bool:
    if one is other or not isinstance(other, Tensor):
        return one is other
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    is_plain = has_plain_memory(one) and has_plain_memory(other)
    return is_plain and (one.is_meta or torch.equal(one, other))
