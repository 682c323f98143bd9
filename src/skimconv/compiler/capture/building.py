"""A graph while the rules add to it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from skimconv.compiler.capture.operation import Axes, Seen
from skimconv.compiler.graph import Graph, Node, Rearrange, Value, viewed
from skimconv.compiler.store import Store

R = TypeVar("R")


class Space(NamedTuple):
    """An arrangement of axes in which to compute: for each of the model's, one of `rank`."""

    axes: Axes
    rank: int

    @classmethod
    def of(cls, x: Seen, *dims: int) -> "Space":
        """That of `x` itself, if it has an axis for each of the model's `dims`."""
        has_all = all(x.axes[dim] is not None for dim in dims)
        return cls(x.axes, len(x.value.shape)) if has_all else cls.plain(len(x.axes))

    @classmethod
    def plain(cls, rank: int) -> "Space":
        return cls(tuple(range(rank)), rank)

    def axis(self, dim: int) -> int:
        found = self.axes[dim]
        assert found is not None
        return found

    def arranged(self, entries: Sequence[Any], missing: Any = 1) -> tuple[Any, ...]:
        """From entries for the model's last axes."""
        own = dict(zip(self.axes[::-1], entries[::-1], strict=False))
        return tuple(own.get(axis, missing) for axis in range(self.rank))


class GraphBuilder:
    def __init__(self, store: Store) -> None:
        self.graph, self._store = Graph([], [], []), store
        self.producers: dict[Value, Node] = {}
        self.name = ""  # of the layer whose nodes are being added

    def derived(self, function: Callable[..., R], *positional: Any, **named: Any) -> R:
        """A function of constants, computed once for all sizes."""
        return self._store.derived(self.graph, function, *positional, **named)

    def number(self, number: float, like: Value) -> Value:
        """As wide as the arithmetic on `like`."""
        assert like.dtype is not None
        wide = torch.promote_types(like.dtype, torch.float32)
        return Value.holding(self.derived(torch.tensor, number, dtype=wide, device=like.device))

    def add(self, operation: Any, inputs: Sequence[Value], output: Value) -> Value:
        self.graph.nodes.append(Node(operation, [*inputs], output, self.name))
        self.producers[output] = self.graph.nodes[-1]
        return output

    def add_in(self, space: Space, operation: Any, inputs: Sequence[Value], result: Value) -> Seen:
        """For a `result` that has the shape which the model sees."""
        output = replace(result, shape=space.arranged(result.shape))
        return Seen(self.add(operation, inputs, output), space.axes)

    def value(self, x: Seen | Tensor, space: Space | None = None) -> Value:
        """`x` in that space, broadcasting; by default as the model sees it."""
        seen = Seen(Value.holding(x)) if isinstance(x, Tensor) else x
        if seen.value.dtype is None:
            return seen.value
        space = space or Space.plain(len(seen.axes))
        shape, axes = space.arranged(seen.shape), space.arranged(seen.axes, None)
        is_same = all(size == 1 or axes[dim] == dim for dim, size in enumerate(shape))
        if is_same and shape == seen.value.shape:
            return seen.value
        if isinstance(x, Tensor):
            return Value.holding(self.derived(_rearranged, x, axes, shape))
        return self.add(Rearrange(axes), [seen.value], replace(seen.value, shape=shape))


def _rearranged(constant: Tensor, axes: Axes, shape: tuple[int, ...]) -> Tensor:
    node = Node(Rearrange(axes), [Value.holding(constant)], Value(shape))
    return viewed(node, constant)
