"""Cuts a batch into pieces, each of which goes through all layers while its maps are in cache."""

import math
from dataclasses import replace

from skimconv.compiler.graph import Convolution, Graph, Node, Rearrange, Reshape, Slice, Value
from skimconv.compiler.instruction import Context
from skimconv.compiler.integers import is_quantized
from skimconv.core import operations

_LARGEST_MAP = 2  # of a piece, in the threads' L2 caches together
_LEAST_TRAFFIC = 2  # of a piece's maps over the weights, which every piece reads again
_INDEX_BYTES = 2  # of a pruned weight's non-zero
_BY_SAMPLE = (
    Convolution
    | Reshape
    | operations.Pooled
    | operations.Interpolation
    | operations.Padding
    | operations.PixelShuffle
    | operations.GroupScaling
    | operations.Quantize
    | operations.Dequantize
)


def in_pieces(graph: Graph, context: Context) -> tuple[Graph, Context]:
    """The graph of one piece, where that is better; the context then says how many there are."""
    values, batch = [*graph.inputs, *(node.output for node in graph.nodes)], graph.batch
    if batch < 2 or not context.selector.chains_regions:
        return graph, context
    is_batched = all(x.shape[:1] == (batch,) for x in values)
    if not (is_batched and all(map(_keeps_samples_apart, graph.nodes))):
        return graph, context
    size = _piece_size(graph, batch, context)
    own = {x: replace(x, shape=(size, *x.shape[1:])) for x in values}
    if size == batch or not own.keys() >= {*graph.outputs}:
        return graph, context
    nodes = [
        replace(node, inputs=[own.get(x, x) for x in node.inputs], output=own[node.output])
        for node in graph.nodes
    ]
    inputs, outputs = ([own[x] for x in each] for each in (graph.inputs, graph.outputs))
    piece = replace(graph, inputs=inputs, nodes=nodes, outputs=outputs)
    return piece, context._replace(given=inputs, pieces=batch // size)


def _keeps_samples_apart(node: Node) -> bool:
    """Given that the batch is the first axis of all that is computed."""
    operation, rank = node.operation, len(node.output.shape)
    match operation:
        case operations.Formula() | operations.Operator(is_per_pixel=True):
            return all(_broadcasts_by_sample(x, rank) for x in node.inputs)
        case operations.Concatenation(dim):
            return dim > 0 and all(x.constant is None for x in node.inputs)
        case operations.Normalisation(dim=dim) | Slice(dim=dim):
            return dim > 0
        case operations.Reduction(dims=dims):
            return 0 not in dims
        case Rearrange(axes):
            return axes[0] == 0
    return isinstance(operation, _BY_SAMPLE)


def _broadcasts_by_sample(x: Value, rank: int) -> bool:
    if x.constant is None:
        return len(x.shape) == rank
    return len(x.shape) < rank or x.shape[0] == 1


def _piece_size(graph: Graph, batch: int, context: Context) -> int:
    """A divisor of the batch."""
    machine, convolutions = context.selector.machine(), graph.convolutions()
    if not convolutions:
        return batch
    dtype = convolutions[0][0].output.dtype
    element = 1 if dtype is None or is_quantized(graph) else dtype.itemsize
    maps = [math.prod(node.output.shape[1:]) * element for node, _ in convolutions]
    weights = sum(
        conv.weights.nonzeros * (4 + _INDEX_BYTES)
        if context.is_pruned(conv)
        else math.prod(conv.weights.weight.shape) * element
        for _, conv in convolutions
    )
    most = max(_LARGEST_MAP * machine.threads * machine.l2_bytes // max(maps), 1)
    size = next(each for each in range(min(most, batch), 0, -1) if batch % each == 0)
    return size if 2 * size > most and size * sum(maps) >= _LEAST_TRAFFIC * weights else batch
