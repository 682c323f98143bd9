"""Hides from torchao the batch norms that must not be folded, by naming no overload in them.

It would fold any that follows a layer into that layer's weight, whoever else reads either; and it
spends a quarter of a minute on looking for patterns of training if it sees one that is left.
"""

from collections import Counter
from typing import Any

from torch import fx

from skimconv.compiler.capture.operators import by_name
from skimconv.models.quantizing.placement import HIDDEN, LAYERS, name


def with_norms_hidden(module: fx.GraphModule) -> fx.GraphModule:
    reads = Counter[object]()
    for node in module.graph.find_nodes(op="get_attr"):
        reads[node.target] += len(node.users)
    for node in module.graph.nodes:
        if "batch_norm" in name(node) and not _folds(node, reads):
            target: Any = node.target
            node.meta[HIDDEN], node.target = target, target.overloadpacket
    module.recompile()
    return module


def with_norms_shown(module: fx.GraphModule) -> fx.GraphModule:
    for node in module.graph.nodes:
        node.target = node.meta.pop(HIDDEN, node.target)
    module.recompile()
    return module


def _folds(norm: fx.Node, reads: Counter[object]) -> bool:
    layer, *statistics = norm.all_input_nodes
    if name(layer) not in LAYERS or len(layer.users) > 1:
        return False
    given, weights = by_name(layer.target, layer.args, layer.kwargs), layer.all_input_nodes[1:]
    if "transpose" in name(layer) and given.get("groups", 1) > 1:
        return False
    # By the axes of its weight, a linear layer's input is a matrix and a convolution's a batch.
    if layer.meta["val"].ndim != given["weight"].meta["val"].ndim:
        return False
    if by_name(norm.target, norm.args, norm.kwargs).get("training"):
        return False
    are_stored = all(each.op == "get_attr" for each in weights + statistics)
    return are_stored and all(reads[each.target] == 1 for each in weights)
