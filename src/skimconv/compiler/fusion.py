"""Merges nodes that one kernel can do together: padding, batch norm, residuals and activations."""

from dataclasses import replace

import torch
from torch import Tensor

from skimconv.compiler.graph import Affine, Conv, Fusable, Graph, Node, Pad, Value
from skimconv.compiler.instruction import Context
from skimconv.core.activation import IDENTITY

# In sums of a channel's absolute weights. Sums start from the bias, so each rounds at its size.
_MOST_SHIFT = 256


def fuse(graph: Graph, context: Context) -> Graph:
    """A merged node takes the place of its last part, where all that it reads is ready."""
    uses, producers = graph.uses(), dict[Value, Node]()
    for node in graph.nodes:
        producers[node.output] = node
        if isinstance(node, Conv) and isinstance(pad := producers.get(node.inputs[0]), Pad):
            producers[node.output] = _with_padding(node, pad)
        elif isinstance(node, Affine):
            # A plain sum has its operands in either order.
            for inputs in [node.inputs] if node.scaling else [node.inputs, node.inputs[::-1]]:
                first = producers.get(inputs[0])
                if not isinstance(first, Fusable) or uses[first.output] > 1:
                    continue
                if (merged := _merged(first, replace(node, inputs=inputs), context)) is not None:
                    producers[node.output] = merged
                    break
    return Graph(graph.inputs, list(producers.values()), graph.outputs).without_unused()


def _with_padding(conv: Conv, pad: Pad) -> Conv:
    geometry = conv.geometry
    pads_itself = any(axis.before or axis.after > 0 for axis in geometry.axes)
    if pad.mode is None or geometry.transposed:
        return conv
    if pads_itself and not (pad.mode == geometry.padding_mode == "zeros"):
        return conv
    axes = tuple(
        axis._replace(input=size, before=axis.before + before)
        for axis, size, before in zip(
            geometry.axes, pad.inputs[0].shape[2:], pad.before, strict=True
        )
    )
    geometry = geometry._replace(axes=axes, padding_mode=pad.mode)
    return replace(conv, inputs=pad.inputs, geometry=geometry, origins=pad.origins + conv.origins)


def _merged(first: Fusable, second: Affine, context: Context) -> Node | None:
    if first.activation != IDENTITY or (isinstance(first, Affine) and first.slopes is not None):
        return None
    if first.has_residual and (second.scaling or second.has_residual):
        return None
    merged = replace(
        first,
        inputs=first.inputs + second.inputs[1:],
        output=second.output,
        activation=second.activation,
        origins=first.origins + second.origins,
    )
    if isinstance(merged, Affine):
        if merged.scaling and second.scaling:
            return None  # one multiply-add would round otherwise, and cancel: `(x - 101325) * 0.3`
        return replace(merged, scaling=merged.scaling or second.scaling, slopes=second.slopes)
    assert isinstance(merged, Conv)
    if second.slopes is not None or (second.scaling and context.exact):
        return None
    together, apart = context.choice(merged), map(context.choice, (first, second))
    if not together.costs or together.seconds > sum(each.seconds for each in apart):
        return None
    return _folded(merged, *second.scaling) if second.scaling else merged


def _folded(conv: Conv, scale: Tensor, shift: Tensor) -> Conv | None:
    """None unless that is like rounding the weights once more."""
    geometry, dtype = conv.geometry, conv.weight.dtype
    grouped = conv.weight.reshape(geometry.groups, -1, conv.weight.shape[1], geometry.taps)
    outputs, inputs = (2, 1) if geometry.transposed else (1, 2)
    scaled = grouped * scale.view(geometry.groups, -1, 1, 1).movedim(1, outputs)
    bias = shift if conv.bias is None else conv.bias * scale + shift
    weight, bias = scaled.to(dtype), bias.to(dtype)
    if not weight.is_meta:
        sizes, errors = scaled.abs(), (weight - scaled).abs()
        # Each channel by itself, since its values may be as large as its weights are small.
        is_in_range = bias.isfinite().all() and all(
            (errors.sum(dims) <= torch.finfo(dtype).eps * sizes.sum(dims)).all()
            for dims in [(inputs, 3), (outputs, 3)]
        )
        sums = sizes.sum((inputs, 3)).flatten()
        sums = sums.maximum(sums.max().clamp(max=1))  # batch norm switches some channels off
        if not is_in_range or (shift.abs() > _MOST_SHIFT * sums).any():
            return None
    return replace(conv, weight=weight.reshape(conv.weight.shape), bias=bias)
