"""Tells torchao what to quantize, and how. Sums are exact here, so all 8 bits are used."""

import torch
from torch import fx
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)

from skimconv.compiler.capture.operators import by_name
from skimconv.models.quantizing.placement import name, placed

_KEY = "quantization_annotation"
_LEAST_SCALE = 2**-30  # torchao's own would round the weights of a faint channel to zero
_ACTIVATIONS = QuantizationSpec(
    torch.uint8, HistogramObserver.with_args(eps=_LEAST_SCALE), 0, 255, torch.per_tensor_affine
)


def _weights(layer: fx.Node) -> QuantizationSpec:
    """By output channel, unless no axis has those."""
    is_transposed = "transpose" in name(layer)
    if is_transposed and by_name(layer.target, layer.args, layer.kwargs).get("groups", 1) > 1:
        observer = MinMaxObserver.with_args(eps=_LEAST_SCALE)
        return QuantizationSpec(torch.int8, observer, -127, 127, torch.per_tensor_symmetric)
    observer, axis = PerChannelMinMaxObserver.with_args(eps=_LEAST_SCALE), int(is_transposed)
    return QuantizationSpec(torch.int8, observer, -127, 127, torch.per_channel_symmetric, axis)


class BetweenLayers(Quantizer):  # type: ignore[misc]
    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        """Drops the dropouts that do nothing, which would part a layer from its activation."""
        for node in model.graph.nodes:
            if name(node).endswith("dropout") and node.args[2:] == (False,):
                node.replace_all_uses_with(node.args[0])
                model.graph.erase_node(node)
        model.recompile()
        return model

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        layers, values, shared = placed(model.graph)
        if not layers:
            raise ValueError("model calls no convolution or linear layer that can be quantized")
        groups = {node: [node] for node in values}
        for nodes in shared:
            merged = [*{each: None for node in nodes for each in groups[node]}]
            groups.update(dict.fromkeys(merged, merged))
        for node, group in groups.items():
            first = min(group)  # in the graph's order
            spec = _ACTIVATIONS if node is first else SharedQuantizationSpec(first)
            node.meta[_KEY] = QuantizationAnnotation(output_qspec=spec, _annotated=True)
        for layer in layers:
            x, weight = layer.args[:2]
            annotation = layer.meta.setdefault(_KEY, QuantizationAnnotation(_annotated=True))
            annotation.input_qspec_map = {weight: _weights(layer)}
            if x not in groups:
                annotation.input_qspec_map[x] = _ACTIVATIONS
        return model

    def validate(self, model: fx.GraphModule) -> None:
        pass
