"""One traced operation, as the rules that turn it into a node see it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from skimconv.compiler.graph import Value
from skimconv.core import private

# The only number of axes, if any, at which each of these takes a channels-last tensor.
_CHANNELS_LAST_RANKS = {"pixel_shuffle": 4, "pixel_unshuffle": 4, "native_group_norm": None}
_CHANNELS_LAST_RANKS |= {"max_pool3d": 5, "max_pool3d_with_indices": 5}


class View:
    """A value as the model sees it: if `moved`, with the channel axis last.

    So a permutation to channels-last and back costs nothing, and regions pass through it.
    """

    def __init__(self, value: Value, moved: bool = False) -> None:
        self.value, self.moved = value, moved

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.value.shape
        return (shape[0], *shape[2:], shape[1]) if self.moved else shape

    @property
    def channel_axis(self) -> int:
        return len(self.value.shape) - 1 if self.moved else 1


class Operation(NamedTuple):
    """Among `positional` and `named`, a `View` is computed at run time and the rest is constant."""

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
    def views(self) -> list[View]:
        found: list[Any] = []
        map_aggregate((self.positional, self.named), found.append)
        return [each for each in found if isinstance(each, View)]

    def only_map(self) -> View | None:
        """The first argument, if it is a map of floats and all the others are constant."""
        views = self.views
        is_sole = len(views) == 1 and self.positional[0] is views[0]
        is_float = is_sole and views[0].value.suits_kernels
        return views[0] if is_float and Value.like(self.example).is_map else None

    def output(self, moved: bool = False) -> Value:
        value = Value.like(self.example)
        if moved:
            value.shape = (value.shape[0], value.shape[-1], *value.shape[1:-1])
        return value

    def function(self, moved: bool = False) -> Callable[..., Any]:
        """Takes the tensors of `views`. With `moved` the result's last axis becomes its second."""
        target, template = ANY_STRIDES.get(self.target, self.target), (self.positional, self.named)
        flags, is_fussy = [view.moved for view in self.views], self._needs_contiguous()
        if not (moved or is_fussy or any(flags)) and self._views_lead():
            rest, named = self.positional[len(flags) :], self.named
            return lambda *tensors: target(*tensors, *rest, **named)

        def call(*tensors: Any) -> Any:
            seen = (t.movedim(1, -1) if flag else t for t, flag in zip(tensors, flags, strict=True))
            if is_fussy:
                seen = (t.contiguous() if isinstance(t, Tensor) else t for t in seen)
            positional, named = map_aggregate(
                template, lambda each: next(seen) if isinstance(each, View) else each
            )
            result = target(*positional, **named)
            return result.movedim(-1, 1) if moved else result

        return call

    def _needs_contiguous(self) -> bool:
        if self.name in _CHANNELS_LAST_RANKS:
            return any(len(x.shape) != _CHANNELS_LAST_RANKS[self.name] for x in self.views)
        # An operator from elsewhere may rely on the contiguous inputs that it has always had.
        return "::" in self.name and not self.name.startswith("skimconv")

    def _views_lead(self) -> bool:
        views = self.views
        leading = [each for each in self.positional[: len(views)] if isinstance(each, View)]
        return len(leading) == len(views)


def _by_name(target: Any, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in private.schema_of(target).arguments}
    return defaults | dict(zip(defaults, positional, strict=False)) | dict(named)


def is_random(node: fx.Node) -> bool:
    """Attention and recurrent layers are tagged so even where they drop nothing."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = _by_name(node.target, node.args, node.kwargs)
    return all(given.get(name, True) for name in ("dropout_p", "train", "training"))


# Tensors arrive in the layout that suits the kernels, which a view may not be able to keep.
ANY_STRIDES: dict[Any, Any] = dict.fromkeys(
    [torch.ops.aten.view.default, private.unsafe_view],
    torch.ops.aten.reshape.default,
) | {
    torch.ops.aten.view_as.default: torch.ops.aten.reshape_as.default,
    torch.ops.aten.view.dtype: lambda x, dtype: x.contiguous().view(dtype),
}
