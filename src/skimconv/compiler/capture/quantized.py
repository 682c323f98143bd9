"""Rules for the two ends of quantized values. Each gives None if it cannot."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.capture.aliasing import varies
from skimconv.compiler.capture.building import GraphBuilder
from skimconv.compiler.capture.operation import Operation, Seen
from skimconv.compiler.capture.operators import name_of
from skimconv.compiler.graph import Value
from skimconv.core import private
from skimconv.core.operations import Dequantize, Operator, Quantize, Slot
from skimconv.core.quantization import IntegerWeight, Steps

_OFFSETS = {torch.uint8: 0, torch.int8: 128}  # that make them unsigned
_TO_SIGNED = (
    Operator("aten.bitwise_xor.Scalar", (Slot(0), 128), {}),
    Operator("aten._to_copy.default", (Slot(0),), {"dtype": torch.int8}),
)
_OUTPUT_AXES = {"linear": 0} | {
    f"{name}{rank}d": axis
    for axis, name in enumerate(["conv", "conv_transpose"])
    for rank in (1, 2, 3)
}
_LEAST_SCALE = 2.0**-60  # so that products and quotients of two stay finite


def _steps(operation: Operation) -> Steps | None:
    given = operation.arguments
    scale, zero = given["scale"], given["zero"]
    if operation.computed != [given["x"]] or scale.numel() != 1 or scale.is_meta:
        return None
    if scale.dtype != torch.float32 or (offset := _OFFSETS.get(zero.dtype)) is None:
        return None
    bounds = (given[each] + offset for each in ("low", "high") if each in given)
    steps = Steps(float(scale), int(zero) + offset, *bounds)
    return steps if _LEAST_SCALE < steps.scale < 1 / _LEAST_SCALE else None


def _quantize(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    if x.value.dtype != torch.float32 or (steps := _steps(operation)) is None:
        return None
    quantize = Quantize(steps, operation.arguments["divides"])
    y = g.add(quantize, [x.value], replace(x.value, dtype=torch.uint8))
    if operation.result.dtype == torch.int8:  # which is dropped if nothing needs it
        flipped = g.add(_TO_SIGNED[0], [y], replace(y))
        y = g.add(_TO_SIGNED[1], [flipped], replace(y, dtype=torch.int8))
    return Seen(y, x.axes)


def _unsigned(g: GraphBuilder, value: Value) -> Value | None:
    if value.dtype == torch.uint8:
        return value
    node = g.producers.get(value)
    is_ours = node is not None and node.operation is _TO_SIGNED[1]
    return g.producers[node.inputs[0]].inputs[0] if node and is_ours else None


def _dequantize(g: GraphBuilder, operation: Operation, x: Seen) -> Seen | None:
    if (steps := _steps(operation)) is None or (source := _unsigned(g, x.value)) is None:
        return None
    y = Value(source.shape, torch.float32, source.device)
    return Seen(g.add(Dequantize(steps), [source], y), x.axes)


def as_weight(g: GraphBuilder, operation: Operation) -> IntegerWeight | None:
    """For a `dequantize` of constants that only layers read, and only as their weight."""
    axes = set()
    for user in operation.traced.users:
        is_layer = private.has_schema(user.target) and name_of(user.target) in _OUTPUT_AXES
        if not (is_layer and varies(user.all_input_nodes[0])) or operation.traced in user.args[2:]:
            return None
        axes.add(_OUTPUT_AXES[name_of(user.target)])
    return g.derived(_weight, *operation.arguments.values(), *axes) if len(axes) == 1 else None


def _weight(
    integers: Tensor, scale: Tensor, zero: Tensor, axis: int, outputs: int
) -> IntegerWeight | None:
    if integers.is_meta or integers.ndim < 2 or scale.dtype != torch.float32:
        return None
    if (scale.numel() > 1 and axis % integers.ndim != outputs) or not math.prod(integers.shape):
        return None
    if integers.dtype != torch.int8 or zero.any():
        centred = integers.long() - zero.view(-1, *[1] * (integers.ndim - 1 - outputs))
        if not torch.equal(integers := centred.to(torch.int8), centred):
            return None
    scales = scale.flatten().expand(integers.shape[outputs]).contiguous()
    return (
        IntegerWeight(integers.contiguous(), scales, outputs) if scales.isfinite().all() else None
    )


RULES: dict[str, Any] = {"skimconv::quantize": _quantize, "skimconv::dequantize": _dequantize}
