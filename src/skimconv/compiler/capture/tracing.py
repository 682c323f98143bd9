"""Records a call of a model, as operations that change nothing in place."""

import contextlib
import gc
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from skimconv.compiler.capture import CaptureError
from skimconv.compiler.capture.aliasing import Place, PureGraph, leaves, varies
from skimconv.compiler.capture.generality import is_blind_operator
from skimconv.compiler.capture.operation import ANY_STRIDES, is_random
from skimconv.compiler.capture.operators import name_of, pure_form
from skimconv.compiler.capture.recording import Recorder
from skimconv.compiler.capture.sketching import stand_in
from skimconv.compiler.capture.state import State, are_equal
from skimconv.compiler.structure import Structure, split
from skimconv.core import private
from skimconv.core.layout import span
from skimconv.nn.copying import copy_sharing_tensors
from skimconv.operands.pruned import PrunedWeight
from skimconv.ops.quantization import DEQUANTIZE, QUANTIZE


def _called(name: str, function: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
    return function(*positional, **named)


class Manner(NamedTuple):
    """Of recording."""

    is_part: bool = False  # of a model whose other code may rely on more than the results' values
    claims_to_export: bool = False
    may_sketch: bool = False  # which is faster, but may fail where a real call does not


class Trace(NamedTuple):
    graph: fx.Graph
    constants: dict[str, Any]  # by the names of their placeholders; the others are the inputs
    results: Structure
    strides: Sequence[tuple[int, ...]] = ()  # of the model's own results
    manner: Manner = Manner()
    fills_cache: bool = False
    is_general: bool = False  # whether it holds for inputs of all sizes
    examples: Mapping[fx.Node, Any] = {}  # of results, where they differ from those recorded

    def example(self, node: fx.Node) -> Any:
        return self.examples[node] if node in self.examples else node.meta.get("val")

    def resized(self, inputs: Sequence[Tensor]) -> "Trace":
        """A general trace for inputs of other sizes, without calling the model."""
        remaining, known, examples = iter(inputs), dict[fx.Node, Tensor](), {}
        *nodes, _ = self.graph.nodes
        last_users = {each: node for node in nodes for each in node.all_input_nodes}
        for node in nodes:
            if not varies(node):
                constant, like = self.constants.get(node.name), node.meta["val"]
                known[node] = like.new_empty(like.shape) if constant is None else constant
                continue
            if node.op == "placeholder":
                known[node] = node.meta["val"].new_zeros(next(remaining).shape)
            else:
                positional, named = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
                known[node] = stand_in(node.target, positional, named)
            examples[node] = Place.of(known[node]).example()
            for each in node.all_input_nodes:
                if last_users[each] is node:
                    del known[each]
        return self._replace(examples=examples)

    def run(self, inputs: Sequence[Tensor], call: Callable[..., Any] = _called) -> list[Tensor]:
        """In PyTorch. `call` gets each node's name, its operation and the arguments."""
        remaining, known = iter(inputs), dict[fx.Node, Any]()
        last_users = {each: node for node in self.graph.nodes for each in node.all_input_nodes}
        *nodes, output = self.graph.nodes
        for node in nodes:
            if node.op == "placeholder":
                given = (
                    self.constants[node.name] if node.name in self.constants else next(remaining)
                )
                known[node] = given.to_dense() if isinstance(given, PrunedWeight) else given
                continue
            positional, named = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            target = ANY_STRIDES.get(node.target, node.target)
            with private.without_autocast():  # its casts are among the nodes
                known[node] = call(node.name, target, *positional, **named)
            for each in node.all_input_nodes:
                if last_users[each] is node:
                    del known[each]
        return [known[each] for each in output.args[0]]

    def random_devices(self) -> set[torch.device]:
        drawn = [node.meta.get("val") for node in self.graph.nodes if is_random(node)]
        return {each.device for each in private.tree_leaves(drawn) if isinstance(each, Tensor)}

    def is_same(self, other: "Trace") -> bool:
        """Whether both do the same to their inputs, however they came by their constants."""
        pairs = itertools.zip_longest(self._terms(), other._terms(), fillvalue=object())
        return self.results.is_same(other.results) and all(
            are_equal(a, b) if isinstance(a, Tensor) else repr(a) == repr(b) for a, b in pairs
        )

    def _terms(self) -> Iterator[object]:
        known: dict[fx.Node, Any] = {}
        numbers = itertools.count()
        for node in self.graph.nodes:
            positional, named = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "output" or varies(node):
                known[node] = f"value {next(numbers)}"
                yield from (node.op if node.op == "placeholder" else node.target, *named)
                yield from leaves(positional, named)
            elif node.op == "placeholder":
                known[node] = self.constants[node.name]
            else:
                with private.without_autocast():
                    known[node] = ANY_STRIDES.get(node.target, node.target)(*positional, **named)


def layer_name(node: fx.Node) -> str:
    """The path of the user's innermost module that ran `node`."""
    return str(node.meta.get("layer", ""))


def trace(
    model: nn.Module, inputs: Sequence[Tensor], arguments: Structure, manner: Manner
) -> Trace:
    """Nothing given is changed."""
    model = copy_sharing_tensors(model)
    given, before = (model, inputs, arguments, manner), State(model)
    first, pure = _record(*given)
    if not before.is_untouched() and (name := before.difference(filled := State(model))):
        # It has only filled a cache if that holds no data, and the next call is no different.
        # But the code around a part may read its cache, and must find that of the latest call.
        kept = next((path for path, x in filled.tensors() if pure.varies(x)), None)
        if manner.is_part or kept is not None or not first.is_same(_record(*given)[0]):
            raise CaptureError(f"a call changes its attribute {kept or name}")
        if (name := filled.difference(State(model))) is not None:
            raise CaptureError(f"a call changes its attribute {name}")
        first = first._replace(fills_cache=True, is_general=False)
    if manner.is_part and _outlives_the_call(pure):
        raise CaptureError("it keeps a result outside itself")
    if isinstance(model, fx.GraphModule):
        _copy_layer_names(model.graph, first.graph)
    return first


def still_holds(earlier: Trace, arguments: Structure, model: nn.Module) -> bool:
    """Whether the call that `earlier` recorded would do the same now. Nothing given is changed."""
    placeholders = earlier.graph.find_nodes(op="placeholder")
    inputs = [_ones_for(node) for node in placeholders if node.name not in earlier.constants]
    for may_sketch in True, False:
        with contextlib.suppress(Exception):  # the model's code may raise anything
            manner = earlier.manner._replace(may_sketch=may_sketch)
            return earlier.is_same(
                _record(copy_sharing_tensors(model), inputs, arguments, manner)[0]
            )
    return False


def _ones_for(node: fx.Node) -> Tensor:
    example: Tensor = node.meta["val"]
    layout = example.shape, node.meta["strides"]
    return example.new_ones(span(*layout)).as_strided(*layout)


def strided_copy(x: Tensor) -> Tensor:
    """With the same strides, gaps included."""
    memory = x.detach().as_strided((span(x.shape, x.stride()),), (1,)).clone()
    return memory.as_strided(x.shape, x.stride())


def _record(
    model: nn.Module, inputs: Sequence[Tensor], arguments: Structure, manner: Manner
) -> tuple[Trace, PureGraph]:
    recorder, copies = Recorder(manner.may_sketch), [*map(strided_copy, inputs)]
    positional, named = arguments.filled(copies)
    contents = [*map(id, private.tree_leaves((positional, named)))]
    with (
        _naming_layers(model, recorder.layers),
        recorder.recording(copies, manner.claims_to_export),
    ):
        result = model(*positional, **named)
    outputs, structure = split(result)
    if structure.foreign is not None:
        raise CaptureError(f"it returns a {structure.foreign}")
    recorder.pure.finish(outputs)
    if manner.is_part:
        if contents != [*map(id, private.tree_leaves((positional, named)))]:
            raise CaptureError("it changes its arguments")
        _check_are_apart(recorder.pure, outputs)
    strides = [x.stride() for x in outputs]
    pure, is_general = recorder.pure, recorder.is_general and not manner.is_part
    # A write may have left further operators, with the sizes among their arguments.
    targets = [
        node.target for node in pure.graph.nodes if node.op == "call_function" and varies(node)
    ]
    is_general &= all(
        private.has_schema(each) and is_blind_operator(name_of(each)) for each in targets
    )
    return Trace(pure.graph, pure.constants, structure, strides, manner, False, is_general), pure


def _check_are_apart(pure: PureGraph, outputs: list[Tensor]) -> None:
    """Else a later write to one result would have to reach another tensor."""
    memories = {pure.view(x).memory for x in outputs}
    is_shared = len(memories) < len(outputs) or any(memory.owner for memory in memories)
    if is_shared or any(x.numel() > span(x.shape, x.stride()) for x in outputs):
        raise CaptureError("a result shares its memory")


def _outlives_the_call(pure: PureGraph) -> bool:
    def is_alive() -> bool:
        views = (view for memory in pure.memories.values() for view in memory.views.values())
        return any(varies(view.node) for view in views)

    if is_alive():
        gc.collect()
    return is_alive()


@contextlib.contextmanager
def _naming_layers(model: nn.Module, paths: list[str]) -> Iterator[None]:
    def named(path: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def named_call(*positional: Any, **named: Any) -> Any:
            paths.append(path)
            try:
                return call(*positional, **named)
            finally:
                paths.pop()

        return named_call

    modules = dict(model.named_modules())
    for path, module in modules.items():
        vars(module)[private.CALL_OVERRIDE] = named(path, private.own_call_of(module))
    try:
        yield
    finally:
        for module in modules.values():
            del vars(module)[private.CALL_OVERRIDE]


def _copy_layer_names(exported: fx.Graph, traced: fx.Graph) -> None:
    """An exported program calls no modules, but remembers which of them each operation was in."""
    paths: dict[object, deque[str]] = defaultdict(deque)
    for node in exported.nodes:
        if private.has_schema(node.target):
            stack = node.meta.get("nn_module_stack") or {"": [""]}
            target = pure_form(node.target) if private.schema_of(node.target).is_mutable else None
            paths[target or node.target].append([*stack.values()][-1][0].partition("@")[0])
    for node in traced.nodes:
        if paths[node.target]:
            node.meta["layer"] = paths[node.target].popleft()
        elif node.target in (QUANTIZE, DEQUANTIZE):
            node.meta["layer"] = layer_name(node.all_input_nodes[0])
