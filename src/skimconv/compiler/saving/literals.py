"""Nested arguments and results as JSON. All but a plain value is an object with one key."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from skimconv.compiler.saving import typed
from skimconv.core import private

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _NAMES.split()}
_NAMES = "strided contiguous_format preserve_format channels_last channels_last_3d"
_OF_TORCH = DTYPES | {name: getattr(torch, name) for name in _NAMES.split()}
_PLAIN = type(None), bool, int, float, str


class Record(dict[str, Any]):
    """Stands for a dataclass or an output of `transformers`: read by attribute, key or number."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has {[*self]}, but no {name!r}")
        return self[name]

    def __missing__(self, key: object) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return [*self.values()][key]


private.register_pytree_node(
    Record,
    lambda record: ([*record.values()], (*record,)),
    lambda values, names: Record(zip(names, values, strict=True)),
)


def encoded(nested: Any, other: Callable[[Any], Any]) -> Any:
    """`other` encodes tensors and devices, or gives None."""

    def pairs(items: Any) -> list[Any]:
        return [[encoded(key, other), encoded(each, other)] for key, each in items]

    if type(nested) in _PLAIN:
        return nested
    if (found := other(nested)) is not None:
        return found
    if isinstance(nested, (torch.dtype, torch.layout, torch.memory_format)):
        if (name := str(nested).removeprefix("torch.")) not in _OF_TORCH:
            raise ValueError(f"it uses {nested}, which a saved model cannot hold")
        return {"torch": name}
    if isinstance(nested, list):
        return [encoded(each, other) for each in nested]
    if isinstance(nested, tuple) and (names := getattr(nested, "__match_args__", None)):
        return {"namedtuple": pairs(zip(names, nested, strict=True))}
    if isinstance(nested, tuple):
        return {"tuple": encoded([*nested], other)}
    is_record = dataclasses.is_dataclass(nested) or isinstance(nested, Record)
    if isinstance(nested, Mapping):
        return {"record" if is_record else "dict": pairs(nested.items())}
    if is_record:
        names = [each.name for each in dataclasses.fields(nested)]
        return {"record": pairs((name, getattr(nested, name)) for name in names)}
    raise ValueError(f"it uses a {type(nested).__name__}, which a saved model cannot hold")


def decoded(found: Any, others: Mapping[str, Callable[[Any], Any]]) -> Any:
    """`others` decode the further keys."""
    if type(found) is list:
        return [decoded(each, others) for each in found]
    if type(found) is not dict:
        return found
    if len(found) != 1:
        raise ValueError(f"a value has {len(found)} keys, but must have one")
    ((key, inner),) = found.items()
    if key in others:
        return others[key](inner)
    if key == "torch" and typed(inner, str, "a name of PyTorch's") in _OF_TORCH:
        return _OF_TORCH[inner]
    if key == "tuple":
        return tuple(decoded(typed(inner, list, "a tuple"), others))
    if key not in ("dict", "record", "namedtuple"):
        raise ValueError(f"a value is marked {key[:40]!r}, which means nothing there")
    pairs = [typed(each, list, "an entry") for each in typed(inner, list, f"a {key}")]
    if any(len(each) != 2 or type(each[0]) not in _PLAIN for each in pairs):
        raise ValueError(f"an entry of a {key} is no pair with a plain key")
    entries = {name: decoded(each, others) for name, each in pairs}
    if key == "namedtuple":
        return _tuple_with((*entries,))(*entries.values())
    return Record(entries) if key == "record" else entries


@functools.lru_cache(maxsize=64)
def _tuple_with(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", names)
