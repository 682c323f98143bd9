"""Gives each buffer its strides, so that views and concatenations cost nothing where they can.

Where they cannot, a copy joins the graph. Layouts are worked out on tensors without memory.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from skimconv.compiler.graph import Graph, Node, Rearrange, Reshape, Slice, Value, View, viewed
from skimconv.compiler.instruction import Context
from skimconv.core.layout import spec_of
from skimconv.core.operations import (
    COPY,
    Concatenation,
    Formula,
    Hold,
    Normalisation,
    Operator,
    Reduction,
)
from skimconv.core.problem import Mode

_FOLLOWERS = Formula, Concatenation, Normalisation, Reduction, Operator  # of their input's layout


class Place(NamedTuple):
    owner: Value  # of the memory, which it fills
    like: Tensor  # with the strides, and the offset in that memory


class Layouts:
    """Values without a place are loose: the caller's, constants, and what PyTorch returns."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self._context = context
        self.places: dict[Value, Place] = {}
        self.filling: set[Node] = set()
        self.free: set[Node] = set()  # whose results are there without any work
        graph = self._with_output_copies(graph)
        self._uses, self._outputs = graph.uses(), {*graph.outputs}
        self._wanted = self._wanted_axes(graph.nodes)
        self._views: dict[Value, list[Node]] = defaultdict(list)
        self._producers: dict[Value, Node] = {}
        self._embedded: set[Value] = set()
        # A convolution and its residual must have the same strides.
        self._tied = {x for n in graph.nodes if n.has_residual for x in (n.inputs[-1], n.output)}
        # The outputs that a kernel can write straight into the caller's tensor.
        self.direct: set[Value] = set()
        nodes = [each for node in graph.nodes for each in self._placed(node)]
        nodes = [each for node in nodes[::-1] for each in self._joined(node)[::-1]][::-1]
        self.graph = replace(graph, nodes=self._loose_views_first(nodes, graph.inputs))

    def _copies(self, value: Value) -> bool:
        """Whether a kernel can, inside a chain."""
        return value.is_loadable and value.is_on_cpu and self._context.selector.has_kernels

    def _with_output_copies(self, graph: Graph) -> Graph:
        """For the outputs that cannot be written where the caller wants them."""
        if self._context.mode is not Mode.WHOLE:
            return graph
        uses, inner, nodes = graph.uses(), dict[Value, Value](), []
        for node in graph.nodes:
            y, node = node.output, replace(node, inputs=[inner.get(x, x) for x in node.inputs])  # noqa: PLW2901
            is_shared = uses[y] > 1 or isinstance(node.operation, View | Concatenation)
            if is_shared and graph.outputs.count(y) == 1 and self._copies(y):
                node.output = inner[y] = replace(y)
                nodes += [node, Node(COPY, [node.output], y, node.name)]
            else:
                nodes.append(node)
        return replace(graph, nodes=nodes)

    def _prefers_planar(self, node: Node) -> bool | None:
        has_plan = self._context.fills(node) and not isinstance(node.operation, Hold)
        return self._context.choice(node).whole.prefers_planar if has_plan else None

    def _wanted_axes(self, nodes: Sequence[Node]) -> dict[Value, int]:
        """The axis of a value whose elements a later node likes to have adjacent."""
        wanted: dict[Value, int] = {}
        for node in nodes[::-1]:
            operation, axis = node.operation, wanted.get(node.output)
            if isinstance(operation, Rearrange):
                axis = None if axis is None else operation.axes[axis]
            elif isinstance(operation, Normalisation):
                axis = operation.dim
            elif isinstance(operation, Reshape | Operator):
                axis = None
            elif not isinstance(operation, (*_FOLLOWERS, Slice)):
                axis = 1 if self._prefers_planar(node) is False else None
            for x in node.inputs[: -1 if node.has_residual else None]:
                if axis is not None and axis < len(x.shape) and x.shape[axis] > 1:
                    wanted.setdefault(x, axis)
        return wanted

    def _order(self, node: Node) -> list[int]:
        """The axes of its result, from the outermost to the innermost."""
        y, operation, is_whole = node.output, node.operation, self._context.mode is Mode.WHOLE
        first, last = [*range(len(y.shape))], [0, *range(2, len(y.shape)), 1]
        if y.strips is not None:
            return last
        if node.is_convolution and is_whole:
            return first if self._is_planar(node) else last
        if not isinstance(operation, _FOLLOWERS):
            return last
        joined = operation.dim if isinstance(operation, Concatenation) else None
        long = [dim for dim in first if y.shape[dim] > 1 and dim != joined]
        for x in node.inputs:
            if x in self.places and len(x.shape) == len(first):
                strides = self.places[x].like.stride()
                if all(strides[dim] and x.shape[dim] > 1 for dim in long):
                    steps: list[float] = [*strides]
                    if joined is not None and x.shape[joined] == 1:
                        steps[joined] = math.inf  # a stack
                    return self._as_wanted(y, sorted(first, key=lambda dim: -steps[dim]))
        return self._as_wanted(y, last if len(first) > 3 or (y.is_map and not is_whole) else first)

    def _is_planar(self, conv: Node) -> bool:
        if not conv.has_residual:
            return bool(self._prefers_planar(conv)) and conv.output not in self._wanted
        residual = self.places.get(conv.inputs[-1])
        return residual is not None and residual.like.stride(1) > 1 == residual.like.stride(-1)

    def _as_wanted(self, value: Value, order: list[int]) -> list[int]:
        return sorted(order, key=lambda dim: dim == self._wanted.get(value))

    def _own(self, node: Node, like: Tensor) -> None:
        self.places[node.output], self._producers[node.output] = Place(node.output, like), node

    def _placed(self, node: Node) -> list[Node]:
        """The node, after the copy that it may need."""
        y, operation, mode = node.output, node.operation, self._context.mode
        if self._gains_from_a_copy(node):
            x, *others = node.inputs
            copy = Node(COPY, [x], x := replace(x), node.name)
            self._own(copy, _dense(x, [0, *range(2, len(x.shape)), 1]))
            self.filling.add(copy)
            return [copy, *self._placed(replace(node, inputs=[x, *others]))]
        if isinstance(operation, View):
            return self._placed_view(node) if node.inputs[0] in self.places else [node]
        if isinstance(operation, Concatenation) and self._copies(y):
            self.free.add(node)
        elif self._context.fills(node):
            self.filling.add(node)
            is_last = y in self._outputs and self._uses[y] == 1
            if is_last and (
                mode is Mode.WHOLE or (mode is Mode.MASKED and self._keeps_the_rest(node))
            ):
                self.direct.add(y)
                return [node]
        else:
            return [node]
        self._own(node, _dense(y, self._order(node)))
        return [node]

    def _gains_from_a_copy(self, node: Node) -> bool:
        """Of its input. Joined convolutions need adjacent channels, which a shuffle parts."""
        (x, *others), context = node.inputs or [node.output], self._context
        if len(node.parts) == 1 or x not in self.places or not self._copies(x):
            return False
        if not (given := spec_of(self.places[x].like)).is_planar:
            return False
        rest, y = [each.spec(True) for each in others], node.output.spec(True)
        copying = context.choice(Node(COPY, [x], x), [given], x.spec(True)).seconds
        apart = context.choice(node, [given, *rest], y).seconds
        return copying + context.choice(node).seconds < apart

    def _keeps_the_rest(self, node: Node) -> bool:
        """Whether its best plan writes nothing beyond a region."""
        is_exact = node.is_convolution or isinstance(node.operation, Formula)
        return is_exact and not self._context.choice(node).whole.spills

    def _placed_view(self, node: Node) -> list[Node]:
        (x,), y, nodes = node.inputs, node.output, []
        if _view(node, self.places[x].like) is None:
            if not self._copies(x):
                return [node]
            wanted = _dense(y, self._as_wanted(y, [*range(len(y.shape))]))
            like = _reshaped(wanted, x.shape)
            copy = Node(COPY, [x], x := replace(x), node.name, node.origins)
            self._own(copy, _dense(x, range(len(x.shape))) if like is None else like)
            self.filling.add(copy)
            nodes, node = [copy], replace(node, inputs=[x])
        self._views[x].append(node)
        self._producers[y] = node
        self.free.add(node)
        self.places |= self._with_views(x, self.places[x]) or {}
        return [*nodes, node]

    def _with_views(self, value: Value, place: Place) -> dict[Value, Place] | None:
        """If `value` lay there; None if a view would then need a copy."""
        places = {value: place}
        for node in self._views[value]:
            like = _view(node, place.like)
            further = (
                None if like is None else self._with_views(node.output, Place(place.owner, like))
            )
            if further is None:
                return None
            places |= further
        return places

    def _joined(self, node: Node) -> list[Node]:
        """A concatenation whose parts are written in place, after copies of those that are not.

        Later ones go first, so that a longer list of the same parts holds the shorter ones.
        """
        if node not in self.free or not isinstance(node.operation, Concatenation):
            return [node]
        dim, y, copies, start = node.operation.dim, node.output, [], 0
        if self._is_there(node, dim):
            return [node]
        (owner, whole), parts = self.places[y], []
        for x in node.inputs:
            place = Place(owner, whole.narrow(dim, start, x.shape[dim]))
            start = start + x.shape[dim]
            if not self._embed(x, place):
                copies.append(Node(COPY, [x], replace(x, constant=None), node.name, node.origins))
                self.places[x := copies[-1].output] = place
            parts.append(x)
        self.filling.update(copies)
        self.free.add(node := replace(node, inputs=parts))
        return [*copies, node]

    def _is_there(self, node: Node, dim: int) -> bool:
        """Whether its parts already lie side by side in another, where it then lies too."""
        y = node.output
        if y in self._embedded or y in self._tied or not self._embedded.issuperset(node.inputs):
            return False
        owner, first = self.places[node.inputs[0]]
        start = first.storage_offset()
        for x in node.inputs:
            other, like = self.places[x]
            if (other, like.stride(), like.storage_offset()) != (owner, first.stride(), start):
                return False
            start += x.shape[dim] * like.stride(dim)
        places = self._with_views(y, Place(owner, first.as_strided(y.shape, first.stride())))
        self.places |= places or {}
        return places is not None

    def _embed(self, value: Value, place: Place) -> bool:
        """Move it there, with the value that it is a whole view of."""
        node, like = self._producers.get(value), place.like
        if node is None or value in self._tied:
            return False
        if isinstance(node.operation, View):
            source = _unviewed(node, like)
            return source is not None and self._embed(node.inputs[0], Place(place.owner, source))
        if value in self._embedded or _innermost(like) != _innermost(self.places[value].like):
            return False
        if (places := self._with_views(value, place)) is None:
            return False
        self.places |= places
        self._embedded.add(value)
        return True

    def _loose_views_first(self, nodes: list[Node], inputs: list[Value]) -> list[Node]:
        """Right after their sources, where they break no chain."""
        times: dict[Value, int] = dict.fromkeys(inputs, -1)
        for time, node in enumerate(nodes):
            is_early = isinstance(node.operation, View) and node.inputs[0] not in self.places
            times[node.output] = times[node.inputs[0]] if is_early else time
        return sorted(nodes, key=lambda node: times[node.output])


def _dense(value: Value, order: Sequence[int]) -> Tensor:
    return torch.empty_permuted(value.shape, [*order], dtype=value.dtype, device="meta")


def _innermost(like: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(like.shape) if size > 1 and like.stride(dim) == 1]


def _reshaped(like: Tensor, shape: Sequence[int]) -> Tensor | None:
    try:
        return like.view(shape)
    except RuntimeError:
        return None


def _view(node: Node, like: Tensor) -> Tensor | None:
    is_reshape = isinstance(node.operation, Reshape)
    return _reshaped(like, node.output.shape) if is_reshape else viewed(node, like)


def _unviewed(node: Node, like: Tensor) -> Tensor | None:
    """The input of a view whose result is `like`, if it shows each element once."""
    view, shape = node.operation, node.inputs[0].shape
    if torch.Size(shape).numel() != like.numel():
        return None
    if isinstance(view, Rearrange):
        strides = dict(zip(view.axes, like.stride(), strict=True))
        return like.as_strided(shape, [strides.get(axis, 1) for axis in range(len(shape))])
    return _reshaped(like, shape)
