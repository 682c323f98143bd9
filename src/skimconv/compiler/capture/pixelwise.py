"""Recognises the operations that treat each pixel by itself. A rule gives None if it cannot."""

import math
from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.capture.operation import Operation, View
from skimconv.compiler.capture.windowed import convolution
from skimconv.compiler.graph import Affine, Node, PerPixel, Value
from skimconv.core import private
from skimconv.core.activation import RELU, Activation

_FIXED_ACTIVATIONS = {
    "relu": RELU,
    "relu6": Activation("clamp", (0.0, 6.0)),
    "hardsigmoid": Activation("hardsigmoid"),
    "hardswish": Activation("hardswish"),
    "sigmoid": Activation("sigmoid"),
    "silu": Activation("silu"),
    "tanh": Activation("tanh"),
}
# Beside those that PyTorch tags as pointwise.
_POINTWISE = {*_FIXED_ACTIVATIONS, "to", "_to_copy", "where", "elu", "selu", "celu", "softplus"}
_POINTWISE |= {"mish", "gelu", "leaky_relu", "hardtanh", "log_sigmoid", "rsub", "square"}
_ALONG_DIM = {"softmax", "_softmax", "log_softmax", "_log_softmax", "cat", "concat", "concatenate"}
_ALONG_DIM |= {"slice", "narrow", "glu", "mean", "sum", "amax", "amin", "linalg_vector_norm"}
_ALONG_DIM |= {"var", "std", "logsumexp", "argmax", "argmin"}
_DIVISIONS = {"div", "divide", "floor_divide", "remainder", "fmod"}
_NO_SHIFT = -0.0  # which, unlike 0, keeps the sign of a zero


def recognise(operation: Operation) -> Node | None:
    """The node's output has its channels where the first view has them."""
    views = operation.views
    if not (Value.like(operation.example).is_map and all(view.value.is_map for view in views)):
        return None
    output = operation.output(views[0].moved)
    for view in views:
        if view.moved != views[0].moved or view.value.mask_shape != output.mask_shape:
            return None
    if output.suits_kernels and all(view.value.dtype == output.dtype for view in views):
        rule = _sum if len(views) > 1 else _linear if operation.name == "linear" else _affine
        if (node := rule(operation, output)) is not None:
            return node
    if not _is_per_pixel(operation, views[0]):
        return None
    function = operation.function(views[0].moved)
    return PerPixel(inputs=[view.value for view in views], output=output, function=function)


def _sum(operation: Operation, output: Value) -> Node | None:
    inputs = [view.value for view in operation.views]
    if operation.name != "add" or operation.arguments["alpha"] != 1:
        return None
    is_alike = all(value.shape == output.shape for value in inputs)
    return Affine(inputs=inputs, output=output) if is_alike else None


def _linear(operation: Operation, output: Value) -> Node | None:
    x, given = operation.only_map(), operation.arguments
    if x is None or not x.moved or given["weight"].ndim != 2:
        return None
    if given["bias"] is not None and given["bias"].shape != given["weight"].shape[:1]:
        return None
    weight = given["weight"][(..., *[None] * (len(output.shape) - 2))]
    return convolution(x.value, output, weight, given["bias"], {})


def _affine(operation: Operation, output: Value) -> Node | None:
    (x,) = operation.views
    if x.value.shape != output.shape or not private.has_schema(operation.target):
        return None
    assert output.dtype is not None
    node, wide = (
        Affine(inputs=[x.value], output=output),
        torch.promote_types(output.dtype, torch.float),
    )

    def per_channel(numbers: Any) -> Tensor:
        given = torch.as_tensor(numbers, dtype=wide, device=output.device)
        return given.flatten().expand(output.shape[1]).contiguous()

    if (activation := _activation(operation)) is not None:
        node.activation = activation
        return node if activation.is_exact or wide == torch.float32 else None
    if operation.name == "prelu" and operation.only_map() and not x.moved:
        node.slopes = per_channel(operation.positional[1])
    elif (scaling := _scaling(operation, x)) is not None:
        node.scaling = per_channel(scaling[0]), per_channel(scaling[1])
    else:
        return None
    return (
        node if all(each.is_meta or each.isfinite().all() for each in node.scaling or ()) else None
    )


def _activation(operation: Operation) -> Activation | None:
    if operation.only_map() is None:
        return None
    name, numbers = operation.name, list(operation.arguments.values())[1:]
    if name == "gelu":
        return Activation("gelu_tanh" if numbers == ["tanh"] else "gelu")
    if name == "prelu" and numbers[0].numel() == 1:
        name, numbers = "leaky_relu", [numbers[0].item()]
    if any(isinstance(number, Tensor) for number in numbers):
        return None
    if name == "leaky_relu":
        return Activation("leaky_relu", (float(numbers[0]),))
    if name in ("hardtanh", "clamp", "clip"):
        low, high = numbers
        bounds = -math.inf if low is None else low, math.inf if high is None else high
        return Activation("clamp", tuple(map(float, bounds)))
    return _FIXED_ACTIVATIONS.get(name)


def _scaling(operation: Operation, x: View) -> tuple[Any, Any] | None:
    """The scale and the shift, of batch norm or of arithmetic with a constant."""
    given = operation.arguments
    if operation.name in ("batch_norm", "_native_batch_norm_legit_no_training"):
        if given.get("training") or x.moved or operation.only_map() is None:
            return None
        variance = given["running_var"]  # Apple's GPUs have no float64
        variance = variance.float() if variance.is_mps else variance.double()
        scale = (variance + given["eps"]).rsqrt()
        scale = scale if given["weight"] is None else scale * given["weight"]
        return scale, (0 if given["bias"] is None else given["bias"]) - scale * given[
            "running_mean"
        ]
    if operation.name not in ("add", "sub", "mul", "div") or given.get("rounding_mode"):
        return None
    is_first = given["self"] is x
    other = given["other" if is_first else "self"]
    if given.get("alpha", 1) != 1 or not _is_same_for_all_pixels(other, x):
        return None
    other = torch.as_tensor(other, dtype=torch.float64, device="cpu")
    if operation.name == "mul":
        return other, _NO_SHIFT
    if operation.name == "div":  # only by a power of two is that the same as a product
        is_product = is_first and not other.frexp().mantissa.abs().ne(0.5).any()
        return (1 / other, _NO_SHIFT) if is_product else None
    if operation.example.is_cpu:  # where PyTorch first rounds a summand to the tensor's dtype
        other = other.to(operation.example.dtype)
    if operation.name == "sub":
        return (1, -other) if is_first else (-1, other)
    return 1, other


def _is_same_for_all_pixels(constant: object, x: View) -> bool:
    if not isinstance(constant, Tensor):
        return True
    axes = enumerate(constant.shape, len(x.value.shape) - constant.ndim)
    return all(size == 1 or axis == x.channel_axis for axis, size in axes)


def _is_per_pixel(operation: Operation, x: View) -> bool:
    # Pixels that nobody needs hold anything, and integers could then be divided by zero.
    if not operation.example.is_floating_point() and operation.name in _DIVISIONS:
        return False
    if not private.has_schema(operation.target):
        return False
    given, tags = operation.arguments, operation.target.tags
    if operation.name == "layer_norm":
        return x.moved and len(given["normalized_shape"]) == 1 and bool(operation.only_map())
    if operation.name in _ALONG_DIM:
        dims = [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim") or []
        is_computed = all(isinstance(each, View) for each in given.get("tensors", []))
        return is_computed and [dim % len(x.value.shape) for dim in dims] == [x.channel_axis]
    if operation.name not in _POINTWISE and torch.Tag.pointwise not in tags:
        return False
    is_on_one_device = all(v.value.device == operation.example.device for v in operation.views)
    return is_on_one_device and all(_is_same_for_all_pixels(each, x) for each in given.values())
