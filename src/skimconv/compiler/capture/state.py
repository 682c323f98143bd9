"""Notices what a call keeps in a model for the next one, which export would silently drop."""

import itertools
import logging
import pickle
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from skimconv.core import private

_DEPTH = 3  # of containers and objects below an attribute; beyond it lie whole libraries
_OPAQUE = np.ndarray, np.random.Generator, np.random.RandomState, random.Random, bytearray


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._before = model, _attributes(model)

    def changed(self) -> str | None:
        """The path of an attribute that, or a part of which, has been replaced since."""
        before, now = self._before, _attributes(self._model)
        for path in before | now:
            if [*map(_identity, before.get(path, []))] != [*map(_identity, now.get(path, []))]:
                return path
        return None


def _identity(part: object) -> object:
    return part if isinstance(part, (bytes, str)) else id(part)


def _attributes(model: nn.Module) -> dict[str, list[object]]:
    return {
        f"{path}.{name}".lstrip("."): list(_parts(held, _DEPTH))
        for path, module in model.named_modules()
        for name, held in _held(module).items()
        if not _is_recomputed(module, name)
    }


def _held(module: nn.Module) -> dict[str, object]:
    """Parameters and buffers stand under their own names, in place of the dicts that hold them."""
    parameters, buffers = private.parameters_of(module), private.buffers_of(module)
    held = {**parameters, **buffers, **vars(module)}
    return {name: x for name, x in held.items() if x is not parameters and x is not buffers}


def _is_recomputed(module: nn.Module, name: str) -> bool:
    """In every call, as a pruning hook makes `weight` from `weight_orig`."""
    sources = module.named_parameters(recurse=False) if private.forward_pre_hooks_of(module) else ()
    return isinstance(module, nn.RNNBase) or any(key.startswith(f"{name}_") for key, _ in sources)


def _parts(held: object, depth: int) -> Iterator[object]:
    yield held
    if isinstance(held, Tensor):
        if held.layout == torch.strided and not held.is_nested:
            yield held.untyped_storage()  # which an assignment to `data` replaces
    elif isinstance(held, _OPAQUE):  # these change inside
        yield held.tobytes() if isinstance(held, np.ndarray) else pickle.dumps(held)
    elif isinstance(held, itertools.count):
        yield repr(held)
    elif depth:
        for member in _members(held):
            yield from _parts(member, depth - 1)


def _members(held: object) -> Iterable[object]:
    if isinstance(held, dict):
        return dict.values(held)
    if isinstance(held, (list, tuple, set, deque)):
        return held
    if callable(held) or isinstance(held, (ModuleType, logging.Logger)):
        return ()
    attributes: Mapping[str, object] = getattr(held, "__dict__", {})
    return attributes.values()
