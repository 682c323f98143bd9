"""Builds a graph that changes nothing in place, from operations on tensors that share memory.

A tensor is known by its storage and its place in it. A write gives the view that was written a new
node, and so each view that it was taken from. Any other view is taken again when it is next read.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from skimconv.compiler.capture import CaptureError
from skimconv.compiler.capture.operation import is_random

aten = torch.ops.aten

_RESHAPES = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "ravel"}
_RESHAPES |= {"squeeze", "unsqueeze"}
_PERMUTATIONS = {"permute", "transpose", "t", "movedim", "swapaxes", "mT", "numpy_T"}
_SLICES = {"slice", "narrow", "chunk", "split", "split_with_sizes", "tensor_split"}
_SCATTERS = {"select": aten.select_scatter.default, "diagonal": aten.diagonal_scatter.default}


class Place(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    signs: tuple[bool, bool]  # whether it is lazily conjugated, and negated

    @classmethod
    def of(cls, x: Tensor) -> "Place":
        signs = x.is_conj(), x.is_neg()
        return cls(tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype, x.device, signs)

    def example(self) -> Tensor:
        strides = (0,) * len(self.shape)
        return torch.empty_strided(self.shape, strides, dtype=self.dtype, device=self.device)


class Step(NamedTuple):
    """A call, with a `View` or a node for each tensor."""

    target: Any
    positional: tuple[Any, ...]
    named: dict[str, Any]
    results: Any  # a `Place`, or a list of them

    @property
    def views(self) -> list["View"]:
        return [each for each in leaves(self.positional, self.named) if isinstance(each, View)]


@dataclass(eq=False)
class Memory:
    owner: str = ""  # what a write would change, if that is not the call's own
    views: dict[Place, "View"] = field(default_factory=dict)
    writes: int = 0


@dataclass(eq=False)
class View:
    memory: Memory
    place: Place
    node: fx.Node
    writes: int = 0  # those to its memory that `node` reflects
    step: Step | None = None  # that took it from another view
    number: int | None = None  # among the step's several results


def mapped(nested: Any, function: Callable[[Any], Any]) -> Any:
    return fx.node.map_aggregate(nested, function)


def leaves(*nested: Any) -> list[Any]:
    found: list[Any] = []
    mapped(nested, found.append)
    return found


def varies(node: fx.Node) -> bool:
    """Whether it depends on the values of the inputs, or on random numbers."""
    return bool(node.meta["varies"])


def has_plain_memory(x: Tensor) -> bool:
    is_plain = type(x) is Tensor or issubclass(type(x), nn.Parameter)
    return is_plain and x.layout == torch.strided and not (x.is_nested or x.is_quantized)


class PureGraph:
    def __init__(self, layer: Callable[[], str]) -> None:
        self.graph, self._layer = fx.Graph(), layer
        self.constants: dict[str, Tensor] = {}
        self.memories = WeakKeyDictionary[torch.UntypedStorage, Memory]()

    def add_input(self, x: Tensor) -> None:
        self._add_root(x, self._placeholder("input", x), Memory("its inputs"))

    def add_literal(self, x: Tensor) -> None:
        """One that the call has made from Python's numbers, and may write to."""
        self._add_root(x, self._constant(x.clone()), Memory())

    def view(self, x: Tensor) -> View:
        """A tensor that no operation has made is a constant."""
        if not has_plain_memory(x):
            if type(x) not in (Tensor, nn.Parameter) or x.is_nested:
                raise CaptureError(f"it computes with a {type(x).__name__}")
            place = Place(tuple(x.shape), (), 0, x.dtype, x.device, (False, False))
            return View(Memory("its own state"), place, self._constant(x))
        memory = self.memories.get(x.untyped_storage()) or Memory("its own state")
        if (found := memory.views.get(Place.of(x))) is not None:
            return found
        if memory.owner != "its own state":
            raise CaptureError("it makes a view without PyTorch's operators")
        return self._add_root(x, self._constant(x), memory)

    def varies(self, x: Tensor) -> bool:
        memory = self.memories.get(x.untyped_storage()) if has_plain_memory(x) else None
        return memory is not None and any(varies(each.node) for each in memory.views.values())

    def read(self, view: View) -> fx.Node:
        if view.writes != view.memory.writes:
            assert view.step is not None
            view.node = self._part(self.emit(view.step), view.step, view.number)
            view.writes = view.memory.writes
        return view.node

    def emit(self, step: Step) -> fx.Node:
        positional, named = mapped(
            (step.positional, step.named), lambda a: self.read(a) if isinstance(a, View) else a
        )
        node = self.graph.call_function(step.target, tuple(positional), dict(named))
        is_varying = is_random(node) or any(map(varies, node.all_input_nodes))
        node.meta.update(layer=self._layer(), varies=is_varying)
        if isinstance(step.results, Place):
            node.meta.update(val=step.results.example(), strides=step.results.strides)
        else:
            node.meta["val"] = [each and each.example() for each in step.results]
        return node

    def call(self, target: Any, result: Place, *positional: Any, **named: Any) -> fx.Node:
        return self.emit(Step(target, positional, named, result))

    def add_results(self, step: Step, results: list[Tensor | None]) -> None:
        """Of a step that writes nothing. A result that is known already needs no node."""
        shared, whole = {view.memory for view in step.views}, None
        is_single = isinstance(step.results, Place)
        for count, x in enumerate(results):
            if x is None:
                continue
            number, place = (None, step.results) if is_single else (count, step.results[count])
            memory = self.memories.get(x.untyped_storage())
            if memory in shared and place in memory.views:
                continue
            whole = whole or self.emit(step)
            node = self._part(whole, step, number)
            if memory in shared:
                memory.views[place] = View(memory, place, node, memory.writes, step, number)
            elif memory and any(whole in v.node.all_input_nodes for v in memory.views.values()):
                memory.owner = "one of several results that share memory"
                self._add_root(x, node, memory)
            else:
                self._add_root(x, node, Memory())

    def write(self, view: View, node: fx.Node) -> None:
        changed = [(view, node)]
        while (step := view.step) is not None:
            view, node = step.views[0], self._written_back(view, step, node)
            changed.append((view, node))
        view.memory.writes += 1
        for each, value in changed:
            each.node, each.writes = value, view.memory.writes

    def finish(self, outputs: list[Tensor]) -> None:
        self.graph.output([self.read(self.view(x)) for x in outputs])
        for node in reversed(self.graph.nodes):
            is_input = node.op == "placeholder" and node.name not in self.constants
            if not (node.users or node.op == "output" or is_input or is_random(node)):
                self.constants.pop(node.name, None)
                self.graph.erase_node(node)
        first = next(node for node in self.graph.nodes if node.op != "placeholder")
        for node in [node for node in self.graph.nodes if node.op == "placeholder"]:
            first.prepend(node)

    def _placeholder(self, kind: str, x: Tensor) -> fx.Node:
        node = self.graph.placeholder(kind)
        node.target = node.name
        example = torch.empty_strided(x.shape, (0,) * x.ndim, dtype=x.dtype, device=x.device)
        strides = x.stride() if x.layout == torch.strided else ()
        node.meta.update(val=example, strides=strides, varies=kind == "input")
        return node

    def _constant(self, x: Tensor) -> fx.Node:
        node = self._placeholder("constant", x)
        self.constants[node.name] = x
        return node

    def _add_root(self, x: Tensor, node: fx.Node, memory: Memory) -> View:
        self.memories[x.untyped_storage()], place = memory, Place.of(x)
        memory.views[place] = View(memory, place, node)
        return memory.views[place]

    def _part(self, whole: fx.Node, step: Step, number: int | None) -> fx.Node:
        if number is None:
            return whole
        return self.call(operator.getitem, step.results[number], whole, number)

    def _written_back(self, view: View, step: Step, value: fx.Node) -> fx.Node:
        """The view that `view` was taken from, once `view` holds `value`."""
        source, name = step.views[0], step.target.overloadpacket.__name__
        part, whole = view.place, source.place
        if len(step.views) > 1 or part[3:] != whole[3:] or name == "as_strided":
            raise CaptureError(f"it writes in place through {name}")
        if 0 in part.shape:
            return self.read(source)
        if name in _RESHAPES:
            return self.call(aten.reshape.default, whole, value, list(whole.shape))
        if name in _SCATTERS:
            return self.call(_SCATTERS[name], whole, source, value, *step.positional[1:])
        if name in _PERMUTATIONS:
            axes = torch.empty(list(range(len(whole.shape))), device="meta")  # sized by number
            order = step.target(axes, *step.positional[1:]).shape
            back = sorted(range(len(order)), key=order.__getitem__)
            return self.call(aten.permute.default, whole, value, back)
        if name in _SLICES and all(whole.strides):
            dims = [dim for dim, size in enumerate(part.shape) if size != whole.shape[dim]]
            if not dims:
                return value
            stride = whole.strides[dims[0]]
            start, gap = (part.offset - whole.offset) // stride, part.strides[dims[0]] // stride
            bounds = dims[0], start, start + (part.shape[dims[0]] - 1) * gap + 1, gap
            return self.call(aten.slice_scatter.default, whole, source, value, *bounds)
        return self._put_back(view, step, value)

    def _put_back(self, view: View, step: Step, value: fx.Node) -> fx.Node:
        """For any view: the same step, taken of the elements' numbers, says where each belongs."""

        def of_numbers(place: Place) -> Place:
            return place._replace(dtype=torch.int64)

        source = step.views[0]
        whole, count = of_numbers(source.place), source.place.example().numel()
        line = whole._replace(shape=(count,), strides=(1,))
        numbers = self.call(aten.arange.default, line, count, device=whole.device)
        numbers = self.call(aten.reshape.default, whole, numbers, list(whole.shape))
        results = step.results
        step = step._replace(
            positional=mapped(step.positional, lambda a: numbers if a is source else a),
            results=of_numbers(results) if view.number is None else [*map(of_numbers, results)],
        )
        chosen = self._part(self.emit(step), step, view.number)
        return self.call(aten.put.default, source.place, source, chosen, value)
