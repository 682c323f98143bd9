"""Records a call of a model with `torch.export`, as operations that change nothing in place."""

import contextlib
import copy
import io
import itertools
import logging
import pickle
import random
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from skimconv.compiler.capture import CaptureError, aliasing
from skimconv.compiler.capture.operation import ANY_STRIDES, is_random
from skimconv.compiler.structure import Structure, split
from skimconv.core import private
from skimconv.nn.copying import rebind_closures

_EXPORTING = threading.RLock()  # export patches PyTorch for the whole process while it runs

_DEPTH = 3  # of containers and objects below an attribute; beyond it lie whole libraries
_OPAQUE = np.ndarray, np.random.Generator, np.random.RandomState, random.Random, bytearray


def _called(name: str, function: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
    return function(*positional, **named)


class Trace(NamedTuple):
    graph: fx.Graph
    constants: dict[str, Any]  # by the names of their placeholders; the others are the inputs
    results: Structure
    # With the writes in place, and the `aliasing.layout_bets` on which their removal rests.
    as_written: "tuple[Trace, dict[str, bool]] | None" = None

    def run(self, inputs: Sequence[Tensor], call: Callable[..., Any] = _called) -> list[Tensor]:
        """In PyTorch. `call` gets each node's name, its operation and the arguments."""
        remaining, known = iter(inputs), dict[fx.Node, Any]()
        last_users = {each: node for node in self.graph.nodes for each in node.all_input_nodes}
        *nodes, output = self.graph.nodes
        for node in nodes:
            if node.op == "placeholder":
                is_constant = node.name in self.constants
                known[node] = self.constants[node.name] if is_constant else next(remaining)
                continue
            positional, named = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            target = ANY_STRIDES.get(node.target, node.target)
            known[node] = call(node.name, target, *positional, **named)
            for each in node.all_input_nodes:
                if last_users[each] is node:
                    del known[each]
        return [known[each] for each in output.args[0]]

    def random_devices(self) -> set[torch.device]:
        drawn = [node.meta.get("val") for node in self.graph.nodes if is_random(node)]
        return {each.device for each in private.tree_leaves(drawn) if isinstance(each, Tensor)}


class _Flat(nn.Module):
    """Takes and returns only tensors, so that export need not know the model's containers."""

    def __init__(self, model: nn.Module, arguments: Structure) -> None:
        super().__init__()
        self.model = model
        # Behind functions, because export rebuilds attributes and undoes assignments to them.
        found: list[Structure] = []
        self.arguments: Callable[[], Structure] = lambda: arguments
        self.note, self.results = found.append, found.pop

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        positional, named = self.arguments().filled(tensors)
        snapshot = _Snapshot(self.model)
        with aliasing.VisibleAliases():
            result = self.model(*positional, **named)
        outputs, structure = split(result)
        if (name := snapshot.changed()) is not None:
            raise CaptureError(f"a call changes its attribute {name}")
        if structure.foreign is not None:
            raise CaptureError(f"it returns a {structure.foreign}")
        self.note(structure)
        return outputs


def _disposable(model: nn.Module) -> nn.Module:
    """A copy for tracing to spoil. It shares only the tensors for which export has stand-ins."""
    memo: dict[int, Any] = {id(each): each for each in (*model.parameters(), *model.buffers())}
    result = copy.deepcopy(model, memo)
    rebind_closures(model, memo, with_hooks=True)
    return result


def trace(model: nn.Module, tensors: Sequence[Tensor], arguments: Structure) -> Trace:
    if arguments.foreign is not None:
        raise CaptureError(f"it is given a {arguments.foreign}")
    examples = tuple(each.new_empty(each.shape) for each in tensors)
    with _EXPORTING, quiet():
        flat = _Flat(_disposable(model), arguments)
        program = torch.export.export(flat, examples, strict=False)
        aliasing.idle_dropouts_to_aliases(program.graph)
        results, as_written = flat.results(), None
        if bets := aliasing.layout_bets(program.graph):
            as_written = Trace(copy.deepcopy(program.graph), _constants(program), results), bets
        if not aliasing.remove_mutations(program.graph):
            program.graph_module.recompile()
            program = program.run_decompositions({})
    if any(spec.kind.name != "USER_OUTPUT" for spec in program.graph_signature.output_specs):
        raise CaptureError("it changes its inputs or its own state")
    if isinstance(model, fx.GraphModule):
        _copy_layer_names(model.graph, program.graph)
    return Trace(program.graph, _constants(program), results, as_written)


def _constants(program: "torch.export.ExportedProgram") -> dict[str, Any]:
    held, specs = {**program.state_dict, **program.constants}, program.graph_signature.input_specs
    return {spec.arg.name: held[spec.target] for spec in specs if spec.target in held}


def layer_name(node: fx.Node) -> str:
    """The path of the user's innermost module that ran `node`."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].partition(".")[2].partition("@")[0] if paths else ""


def _copy_layer_names(exported: fx.Graph, traced: fx.Graph) -> None:
    """An exported program calls no modules, but remembers which of them each operation was in."""
    stacks = {(node.name, node.target): node.meta.get("nn_module_stack") for node in exported.nodes}
    for node in traced.nodes:
        if stack := stacks.get((node.name, node.target)):
            named = {key: (f"model.{path}", kind) for key, (path, kind) in stack.items()}
            node.meta["nn_module_stack"] = named


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Export warns of pruning hooks, and prints half a graph when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


class _Snapshot:
    """Notices what a call keeps in a model for the next one, which export would silently drop."""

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
