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

from skimconv.models.capture.state import Snapshot
from skimconv.models.structure import Structure, split

_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
_EXPORTING = threading.RLock()  # export patches PyTorch for the whole process while it runs


class CaptureError(Exception):
    """The model does something that a graph cannot hold."""


class Trace(NamedTuple):
    graph: fx.Graph
    constants: dict[str, Any]  # by the names of their placeholders; the others are the inputs
    results: Structure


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
        outputs, structure = split(self.model(*positional, **named))
        if (name := snapshot.changed()) is not None:
            raise CaptureError(f"a call changes its attribute {name}")
        if structure.foreign is not None:
            raise CaptureError(f"it returns a {structure.foreign}")
        self.note(structure)
        return outputs


def _disposable(model: nn.Module) -> nn.Module:
    """A copy for tracing to spoil. It shares only the tensors for which export has stand-ins."""
    tensors = [*model.parameters(), *model.buffers()]
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})


def trace(model: nn.Module, tensors: Sequence[Tensor], arguments: Structure) -> Trace:
    if arguments.foreign is not None:
        raise CaptureError(f"it is given a {arguments.foreign}")
    examples = tuple(each.new_empty(each.shape) for each in tensors)
    with _EXPORTING, _quiet():
        flat = _Flat(_disposable(model), arguments)
        program = torch.export.export(flat, examples, strict=False)
        _dropouts_to_aliases(program.graph)
        if not _remove_mutations(program.graph):
            program.graph_module.recompile()
            program = program.run_decompositions({})
    signature = program.graph_signature
    if any(spec.kind.name != "USER_OUTPUT" for spec in signature.output_specs):
        raise CaptureError("it changes its inputs or its own state")
    held = {**program.state_dict, **program.constants}
    constants = {
        spec.arg.name: held[spec.target] for spec in signature.input_specs if spec.target in held
    }
    if isinstance(model, fx.GraphModule):
        _copy_layer_names(model.graph, program.graph)
    return Trace(program.graph, constants, flat.results())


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
def _quiet() -> Iterator[None]:
    """Export warns of pruning hooks, and prints half a graph when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _dropouts_to_aliases(graph: fx.Graph) -> None:
    """In evaluation a dropout returns its very input, but export takes the result for a copy."""
    for node in graph.nodes:
        is_dropout = getattr(node.target, "_opname", "").removesuffix("_") in _DROPOUTS
        if is_dropout and node.target.namespace == "aten" and not node.args[2]:
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]


def _remove_mutations(graph: fx.Graph) -> bool:
    """Replace in-place operations if nothing can tell: export's own way takes many seconds."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    last_read: dict[int, int] = {}  # of each storage, through the nodes seen so far
    origins: dict[int, int] = {}  # of the storages that only export took for copies
    replacements = {}

    def storage(node: Any) -> int:
        return origins.get(_storage(node), _storage(node))

    for node in graph.nodes:
        if node.target is torch.ops.aten.alias.default:
            origins[_storage(node)] = storage(node.args[0])
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            pure = replacements[node] = _pure_form(node)
            if pure is None or last_read.get(storage(node.args[0]), 0) > order[node]:
                return False
        if isinstance(node.meta.get("val"), Tensor):
            reads = [len(order)] if node.op == "placeholder" else map(order.__getitem__, node.users)
            last_read[storage(node)] = max([last_read.get(storage(node), 0), *reads])
    for node, pure in replacements.items():
        node.target = pure
    return True


def _storage(node: Any) -> int:
    return int(node.meta["val"].untyped_storage()._cdata)


def _pure_form(node: Any) -> Any:
    name, example = node.target._opname, node.meta.get("val")
    if node.target.namespace != "aten" or not name.endswith("_") or not isinstance(example, Tensor):
        return None
    pure = getattr(getattr(torch.ops.aten, name[:-1], None), node.target._overloadname, None)
    if pure is None or torch.Tag.inplace_view in node.target.tags:
        return None
    positional, named = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    # In place the dtype stays, whatever the operands promote to: `gt_` leaves floats.
    return pure if pure(*positional, **named).dtype == example.dtype else None
