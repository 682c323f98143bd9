"""One traced operation, as the rules that turn it into nodes see it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.node import map_aggregate

from skimconv.backends.torch.functions import ANY_STRIDES as ANY_STRIDES
from skimconv.compiler.graph import Value
from skimconv.core import private

Axes = tuple[int | None, ...]


class Seen:
    """A value as the model sees it: its own axis for each of the model's, or None for a new one.

    Axes of size 1 may be left out. So a map stays a map while the model permutes and squeezes it,
    and regions and fusion pass through.
    """

    def __init__(self, value: Value, axes: Axes | None = None) -> None:
        self.value, self.axes = value, tuple(range(len(value.shape))) if axes is None else axes

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if axis is None else self.value.shape[axis] for axis in self.axes)


class Operation(NamedTuple):
    """Among `positional` and `named`, what is `Seen` is computed, and the rest is constant."""

    target: Any
    positional: tuple[Any, ...]
    named: dict[str, Any]
    example: Any  # of the result
    traced: fx.Node

    @property
    def name(self) -> str:
        name = getattr(self.target, "overloadpacket", self.target).__name__
        space = getattr(self.target, "namespace", "aten")
        return str(name if space == "aten" else f"{space}::{name}")

    @property
    def arguments(self) -> dict[str, Any]:
        """All of them by their names in the schema, in its order."""
        return _by_name(self.target, self.positional, self.named)

    @property
    def computed(self) -> list[Seen]:
        found: list[Any] = []
        map_aggregate((self.positional, self.named), found.append)
        return [each for each in found if isinstance(each, Seen)]

    @property
    def result(self) -> Value:
        return Value.like(self.example)

    def only_float(self) -> Seen | None:
        """The first argument, if it has the result's floats and all the others are constant."""
        (x, *others), result = self.computed, self.result
        is_sole = not others and bool(self.positional) and self.positional[0] is x
        is_float = x.value.is_float and result.is_float and x.value.dtype == result.dtype
        return x if is_sole and is_float else None


def _by_name(target: Any, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in private.schema_of(target).arguments}
    return defaults | dict(zip(defaults, positional, strict=False)) | dict(named)


def is_random(node: fx.Node) -> bool:
    """Attention and recurrent layers are tagged so even where they drop nothing."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = _by_name(node.target, node.args, node.kwargs)
    return all(given.get(name, True) for name in ("dropout_p", "train", "training"))
