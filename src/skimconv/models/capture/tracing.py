"""Records a call of a model with `torch.export`, as operations that change nothing in place."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from skimconv.models.structure import Structure, split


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
        found: list[Structure] = []
        self.arguments, self.note, self.results = lambda: arguments, found.append, found.pop

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        positional, named = self.arguments().filled(tensors)
        outputs, structure = split(self.model(*positional, **named))
        if structure.foreign is not None:
            raise CaptureError(f"it returns a {structure.foreign}")
        self.note(structure)
        return outputs


def trace(model: nn.Module, tensors: Sequence[Tensor], arguments: Structure) -> Trace:
    if arguments.foreign is not None:
        raise CaptureError(f"it is given a {arguments.foreign}")
    flat = _Flat(model, arguments)
    examples = tuple(each.new_empty(each.shape) for each in tensors)
    with _quiet():
        program = torch.export.export(flat, examples, strict=False)
        if not _remove_mutations(program.graph):
            program = program.run_decompositions({})
    signature = program.graph_signature
    if any(spec.kind.name != "USER_OUTPUT" for spec in signature.output_specs):
        raise CaptureError("it changes its inputs or its own state")
    held = {**program.state_dict, **program.constants}
    constants = {
        spec.arg.name: held[spec.target] for spec in signature.input_specs if spec.target in held
    }
    return Trace(program.graph, constants, flat.results())


def layer_name(node: fx.Node) -> str:
    """The path of the user's innermost module that ran `node`."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].partition(".")[2].partition("@")[0] if paths else ""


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


def _remove_mutations(graph: fx.Graph) -> bool:
    """Replace in-place operations if nothing can tell: export's own way takes many seconds."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    last_read: dict[int, int] = {}  # of each storage, through the nodes seen so far
    replacements = {}
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            pure = replacements[node] = _pure_form(node)
            if pure is None or last_read.get(_storage(node.args[0]), 0) > order[node]:
                return False
        if isinstance(node.meta.get("val"), Tensor):
            reads = [len(order)] if node.op == "placeholder" else map(order.__getitem__, node.users)
            last_read[_storage(node)] = max([last_read.get(_storage(node), 0), *reads])
    for node, pure in replacements.items():
        node.target = pure
    return True


def _storage(node: Any) -> int:
    return int(node.meta["val"].untyped_storage()._cdata)


def _pure_form(node: Any) -> Any:
    name, dtypes = node.target._opname, set()
    for each in node.all_input_nodes:
        dtypes.add(getattr(each.meta.get("val"), "dtype", None))
    if node.target.namespace != "aten" or not name.endswith("_") or len(dtypes) > 1:
        return None
    if torch.Tag.inplace_view in node.target.tags:
        return None
    return getattr(getattr(torch.ops.aten, name[:-1], None), node.target._overloadname, None)
