"""Merges nodes that one kernel can do together: padding, batch norm, residuals and activations."""

from dataclasses import replace

from torch import Tensor

from skimconv.models.graph import Affine, Conv, Fusable, Graph, Node, Pad, Value
from skimconv.operands.activation import IDENTITY


def fuse(graph: Graph) -> Graph:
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
                if (merged := _merged(first, replace(node, inputs=inputs))) is not None:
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


def _merged(first: Fusable, second: Affine) -> Node | None:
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
        merged.slopes = second.slopes
        if merged.scaling and second.scaling:
            (scale, shift), (factor, offset) = merged.scaling, second.scaling
            merged.scaling = scale * factor, shift * factor + offset
        merged.scaling = merged.scaling or second.scaling
        return merged
    assert isinstance(merged, Conv)
    if second.slopes is not None or (merged.is_depthwise and second.has_residual):
        return None  # beyond its kernel
    if second.scaling:
        _fold(merged, *second.scaling)
    return merged


def _fold(conv: Conv, scale: Tensor, shift: Tensor) -> None:
    weight, groups, ones = conv.weight, conv.geometry.groups, [1] * conv.geometry.rank
    factors = (groups, 1, -1) if conv.geometry.transposed else (groups, -1, 1)
    scaled = weight.unflatten(0, (groups, -1)) * scale.view(*factors, *ones)
    conv.weight = scaled.flatten(0, 1).to(weight.dtype)
    conv.bias = (shift if conv.bias is None else conv.bias * scale + shift).to(weight.dtype)
