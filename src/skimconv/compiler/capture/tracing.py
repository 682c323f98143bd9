"""Records a call of a model with `torch.export`, as operations that change nothing in place."""

import contextlib
import copy
import io
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from skimconv.compiler.capture import CaptureError, aliasing
from skimconv.compiler.capture.operation import ANY_STRIDES, is_random
from skimconv.compiler.capture.state import Snapshot
from skimconv.compiler.structure import Structure, split
from skimconv.core import private
from skimconv.nn.copying import rebind_closures

_EXPORTING = threading.RLock()  # export patches PyTorch for the whole process while it runs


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
        snapshot = Snapshot(self.model)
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
