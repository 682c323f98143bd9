"""Exports a model for as many sizes as it can, as a graph that writes to nothing in place.

An observer between a view and a write to it would take the write for itself.
"""

import contextlib
import itertools
import operator
import warnings
from collections.abc import Collection
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from skimconv.compiler.capture.operators import pure_form
from skimconv.compiler.capture.tracing import Manner, trace
from skimconv.compiler.structure import split_arguments
from skimconv.core import private
from skimconv.models.quantizing.pickling import guarded

Arguments = tuple[Any, ...]
Axes = set[tuple[int, int]]  # the number of a tensor among the arguments, and an axis of it


def exported(model: nn.Module, arguments: Arguments) -> fx.GraphModule:
    """It refuses the sizes for which it does not hold."""
    expected = model(*_doubled(arguments))
    if _is_general(model, arguments):  # which spares the time that symbolic sizes cost
        found = _unguarded(_fixed(model, arguments))
        if _gives(found, arguments, expected):
            return found
    free = _free_axes(model, arguments)
    for doubles in (True, False) if free else ():
        with contextlib.suppress(Exception):  # with fixed sizes it may work, or else says why not
            found = _symbolic(model, arguments, set().union(*free), doubles)
            if _gives(found, arguments, expected):
                break
    else:
        found = _fixed(model, arguments)
        if not _gives(found, arguments, expected):
            warnings.warn(
                f"the export of {type(model).__name__} gives another result for the first sample "
                "than the model does, and so will the quantized one",
                RuntimeWarning,
                stacklevel=3,
            )
    if lost := [axes for axes in free if not _takes(found, _doubled(arguments, axes))]:
        warnings.warn(
            f"the quantized {type(model).__name__} refuses some sizes that the model takes, on the "
            f"axes {sorted({axis for axes in lost for _, axis in axes})}: its code depends on them "
            "in a way that torch.export fixes at those of the first sample",
            RuntimeWarning,
            stacklevel=3,
        )
    return found


def _tensors(arguments: Arguments) -> list[Tensor]:
    return [each for each in private.tree_leaves(arguments) if isinstance(each, Tensor)]


def _doubled(arguments: Arguments, axes: Collection[tuple[int, int]] = ()) -> Any:
    """Copies, since a model may write to its inputs."""
    numbers = itertools.count()

    def doubled(x: Tensor) -> Tensor:
        number = next(numbers)
        counts = [2 if (number, axis) in axes else 1 for axis in range(x.ndim)]
        return x.repeat(counts) if 2 in counts else x.clone()

    return private.tree_map_only(Tensor, doubled, arguments)


def _is_general(model: nn.Module, arguments: Arguments) -> bool:
    """Whether it never learns a size, and has no other arguments that would need a guard."""
    if len(_tensors(arguments)) < len(private.tree_leaves(arguments)):
        return False
    try:
        return trace(model, *split_arguments(arguments, {}), Manner()).is_general
    except Exception:  # noqa: BLE001  (an export may still succeed)
        return False


def _free_axes(model: nn.Module, arguments: Arguments) -> list[Axes]:
    """Those that may be twice as long. An export can take minutes to find that one may not."""
    ranks, found = [x.ndim for x in _tensors(arguments)], list[Axes]()
    for axis in range(max(ranks, default=0)):
        together = {(number, axis) for number, rank in enumerate(ranks) if axis < rank}
        if _takes(model, _doubled(arguments, together)):
            found.append(together)
        elif len(together) > 1:
            found += [{each} for each in together if _takes(model, _doubled(arguments, {each}))]
    return found


def _takes(model: nn.Module, arguments: Arguments) -> bool:
    try:
        model(*arguments)
    except Exception:  # noqa: BLE001  (the model's code may raise anything)
        return False
    return True


def _fixed(model: nn.Module, arguments: Arguments) -> fx.GraphModule:
    try:
        return _module(torch.export.export(model, _doubled(arguments)))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"model cannot be quantized, because torch.export fails on it: {reason}. Quantize "
            "those of its submodules that can be exported"
        ) from error


def _symbolic(model: nn.Module, arguments: Arguments, free: Axes, doubles: bool) -> fx.GraphModule:
    """An export takes a size of 1 to be fixed, unless this `doubles` it."""
    tensors = _tensors(arguments)
    ones = {(number, axis) for number, axis in free if tensors[number].shape[axis] == 1}
    arguments = _doubled(arguments, ones if doubles else ())
    shapes: Any = torch.export.ShapesCollection()
    for number, x in enumerate(_tensors(arguments)):
        shapes[x] = [Dim.AUTO if (number, axis) in free else Dim.STATIC for axis in range(x.ndim)]
    return _module(torch.export.export(model, arguments, dynamic_shapes=shapes))


def _module(program: ExportedProgram) -> fx.GraphModule:
    module = program.module()
    writes = [node for node in module.graph.nodes if _writes(node)]
    if not all(map(_changes_only_itself, writes)):
        return guarded(cast("fx.GraphModule", program.run_decompositions({}).module()))
    for node in writes:
        node.target = pure_form(node.target)
    module.recompile()
    return guarded(module)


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


def _gives(module: fx.GraphModule, arguments: Arguments, expected: Any) -> bool:
    found = private.tree_leaves(module(*_doubled(arguments)))
    return all(
        (x.shape, x.dtype) == (y.shape, y.dtype) and torch.allclose(x, y, 1e-3, 1e-4, True)
        for x, y in zip(found, private.tree_leaves(expected), strict=True)
        if isinstance(y, Tensor)
    )
