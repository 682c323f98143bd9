"""Exports a model for as many sizes as it can, as a graph that writes to nothing in place.

An observer between a view and a write to it would take the write for itself.
"""

import contextlib
import operator
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from skimconv.compiler.capture.operators import pure_form
from skimconv.compiler.capture.tracing import Manner, trace
from skimconv.compiler.structure import split_arguments
from skimconv.core import private

Arguments = tuple[Any, ...]


def exported(model: nn.Module, arguments: Arguments) -> fx.GraphModule:
    """It refuses the sizes for which it does not hold."""
    expected = model(*_copied(arguments))
    attempts: list[Callable[[], fx.GraphModule]] = [
        lambda: _with_symbolic_sizes(model, _copied(arguments, _doubled)),
        lambda: _with_symbolic_sizes(model, _copied(arguments)),
    ]
    if _is_general(model, arguments):  # which spares the seconds that symbolic sizes cost
        attempts = [lambda: _unguarded(_module(torch.export.export(model, _copied(arguments))))]
    for attempt in attempts:
        with contextlib.suppress(Exception):  # the last attempt gives the reason
            if _agree((found := attempt())(*_copied(arguments)), expected):
                return found
    try:
        found = _module(torch.export.export(model, _copied(arguments)))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"model cannot be quantized, because torch.export fails on it: {reason}. Quantize "
            "those of its submodules that can be exported"
        ) from error
    message = f"{type(model).__name__} could be exported only for the sizes of the first sample"
    warnings.warn(message, RuntimeWarning, stacklevel=3)
    return found


def _copied(arguments: Arguments, copy: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    return private.tree_map_only(Tensor, copy, arguments)


def _doubled(x: Tensor) -> Tensor:
    """An export takes a size of 1 to be fixed."""
    return torch.cat([x, x]) if x.shape[:1] == (1,) else x.clone()


def _is_general(model: nn.Module, arguments: Arguments) -> bool:
    """Whether it never learns a size, and has no other arguments that would need a guard."""
    if not all(isinstance(each, Tensor) for each in private.tree_leaves(arguments)):
        return False
    try:
        return trace(model, *split_arguments(arguments, {}), Manner()).is_general
    except Exception:  # noqa: BLE001  (an export may still succeed)
        return False


def _with_symbolic_sizes(model: nn.Module, arguments: Arguments) -> fx.GraphModule:
    shapes: Any = torch.export.ShapesCollection()
    for x in private.tree_leaves(arguments):
        if isinstance(x, Tensor):
            shapes[x] = [Dim.AUTO if size > 1 else Dim.STATIC for size in x.shape]
    return _module(torch.export.export(model, arguments, dynamic_shapes=shapes))


def _module(program: ExportedProgram) -> fx.GraphModule:
    module = program.module()
    writes = [node for node in module.graph.nodes if _writes(node)]
    if not all(map(_changes_only_itself, writes)):
        return cast("fx.GraphModule", program.run_decompositions({}).module())
    for node in writes:
        node.target = pure_form(node.target)
    module.recompile()
    return module


def _writes(node: fx.Node) -> bool:
    return private.has_schema(node.target) and private.schema_of(node.target).is_mutable


def _changes_only_itself(write: fx.Node) -> bool:
    """Whoever reads the tensor afterwards reads this node, so then its pure form does the same."""
    x = write.args[0]
    if not isinstance(x, fx.Node) or x.op != "call_function" or pure_form(write.target) is None:
        return False
    aliases = (each.target for each in (x, *x.users))
    return not any(each is operator.getitem or getattr(each, "is_view", False) for each in aliases)


def _unguarded(module: fx.GraphModule) -> fx.GraphModule:
    for node in module.graph.find_nodes(op="call_module", target=private.GUARDS):
        module.graph.erase_node(node)
    return fx.GraphModule(module, module.graph)


def _agree(found: Any, expected: Any) -> bool:
    pairs = zip(private.tree_leaves(found), private.tree_leaves(expected), strict=True)
    return all(
        (x.shape, x.dtype) == (y.shape, y.dtype) and torch.allclose(x, y, 1e-3, 1e-4, True)
        for x, y in pairs
        if isinstance(y, Tensor)
    )
