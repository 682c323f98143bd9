"""Which tensors share memory, where export would see otherwise than eager PyTorch does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from skimconv.compiler.capture import CaptureError
from skimconv.core import private

_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
_VIEWS_OR_COPIES = {"contiguous", "reshape", "reshape_as", "flatten", "ravel", "to"}
_DATA: Any = Tensor.data


class VisibleAliases(TorchFunctionMode):
    """Makes what export leaves out of a trace appear in it, or else raises."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        named: dict[str, Any] | None = None,
    ) -> Any:
        if function == _DATA.__set__:
            raise CaptureError("it assigns to a tensor's data")
        if function == _DATA.__get__:
            return arguments[0].detach()
        if getattr(function, "__name__", "").partition(".")[0] == "contiguous":
            function = torch.ops.aten.contiguous.default  # which leaves a node even if it is idle
        if function is torch.ops.aten.contiguous.default or "memory_format" in (named or {}):
            # Where a call returns its very input, export would give that input the call's node.
            arguments = private.tree_map_only(Tensor, torch.ops.aten.alias.default, arguments)
        return function(*arguments, **named or {})


def idle_dropouts_to_aliases(graph: fx.Graph) -> None:
    """A dropout that drops nothing returns its very input, but export takes that for a copy."""
    for node in graph.nodes:
        if _name(node).removesuffix("_") in _DROPOUTS and not all(node.args[1:3]):
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]


def layout_bets(graph: fx.Graph) -> dict[str, bool]:
    """The nodes, by name, whose being a view or a copy decides what the model computes.

    That is so where one side is written in place and the other read afterwards. Each comes with
    whether it was traced as a view.
    """
    owners: dict[fx.Node, fx.Node] = {}  # the first of the nodes that surely share its memory
    kin: dict[fx.Node, list[fx.Node]] = {}  # of an owner: those that may share its memory
    doubtful: dict[fx.Node, list[fx.Node]] = {}  # and the links through which a write may come
    deciding: set[fx.Node] = set()
    for node in graph.nodes:
        for source in node.all_input_nodes:
            deciding.update(doubtful.get(owners[source], ()))
        viewed = _viewed(node)
        if _name(node) in _VIEWS_OR_COPIES or (viewed is not None and _hides_its_view(node)):
            owners[node], kin[node] = node, kin[owners[viewed or node.all_input_nodes[0]]]
            kin[node].append(node)
        elif viewed is not None:
            owners[node] = owners[viewed]
        else:
            owners[node], kin[node] = node, [node]
        for written in map(owners.__getitem__, _written(node)):
            doubtful |= {each: kin[written][1:] for each in kin[written] if each is not written}
    if hidden := sorted(map(_name, filter(_hides_its_view, deciding))):
        raise CaptureError(
            f"it writes in place beside {hidden[0]}, a view that is traced as a copy"
        )
    return {node.name: _viewed(node) is not None for node in deciding}


def remove_mutations(graph: fx.Graph) -> bool:
    """Replace in-place operations if nothing can tell: export's own way takes many seconds."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    owners: dict[fx.Node, fx.Node] = {}
    last_read: dict[fx.Node, int] = {}  # of each owner, through the nodes seen so far
    replacements = {}
    for node in graph.nodes:
        owner = owners[node] = node if (viewed := _viewed(node)) is None else owners[viewed]
        for written in _written(node):
            pure = replacements[node] = _pure_form(node)
            if pure is None or last_read[owners[written]] > order[node]:
                return False
        reads = [len(order)] if node.op == "placeholder" else map(order.__getitem__, node.users)
        last_read[owner] = max([last_read.get(owner, 0), *reads])
    for node, pure in replacements.items():
        node.target = pure
    return True


def _name(node: fx.Node) -> str:
    target: Any = node.target
    return str(target.overloadpacket.__name__) if getattr(target, "namespace", "") == "aten" else ""


def _viewed(node: fx.Node) -> fx.Node | None:
    """The input whose memory the result has, in the layouts that were traced."""
    is_declared = getattr(node.target, "is_view", False) and bool(node.all_input_nodes)
    if is_declared and _name(node) not in _VIEWS_OR_COPIES:
        return node.all_input_nodes[0]
    own = _storages(node)
    return next((each for each in node.all_input_nodes if own & _storages(each)), None)


def _hides_its_view(node: fx.Node) -> bool:
    """Its schema promises a fresh result, though `einsum`, for one, may only permute."""
    if not _name(node):
        return False
    return all(each.alias_info is None for each in private.schema_of(node.target).arguments)


def _storages(node: fx.Node) -> set[torch.UntypedStorage]:
    tensors = (
        each for each in private.tree_leaves(node.meta.get("val")) if isinstance(each, Tensor)
    )
    return {each.untyped_storage() for each in tensors if each.layout == torch.strided}


def _written(node: fx.Node) -> Iterator[fx.Node]:
    if private.has_schema(node.target) and (schema := private.schema_of(node.target)).is_mutable:
        for number, argument in enumerate(schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                given = node.args[number : number + 1] or node.kwargs.get(argument.name)
                yield from (each for each in private.tree_leaves(given) if each is not None)


def _pure_form(node: Any) -> Any:
    name, example = _name(node), node.meta.get("val")
    if not name.endswith("_") or not isinstance(example, Tensor):
        return None
    overload = node.target.__name__.partition(".")[2]
    pure = getattr(getattr(torch.ops.aten, name[:-1], None), overload, None)
    if pure is None or torch.Tag.inplace_view in node.target.tags:
        return None
    positional, named = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    # In place the dtype stays, whatever the operands promote to: `gt_` leaves floats.
    return pure if pure(*positional, **named).dtype == example.dtype else None
