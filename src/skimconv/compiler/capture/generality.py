"""Tells whether a recording holds for all sizes, because the model never learnt any."""

from collections.abc import Sequence
from typing import Any

from skimconv.core import private

# Of functions and of operators. Each leaves the same operators, with the same other arguments,
# whatever the sizes, and each but a reshape always copies or never does.
ELEMENTWISE = {"relu", "relu6", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "mish"}
ELEMENTWISE |= {"sigmoid", "hardsigmoid", "hardswish", "tanh", "dropout"}
VIEWS = {"flatten", "reshape", "view", "permute", "transpose", "unsqueeze"}
_BLIND = {*ELEMENTWISE, *VIEWS, "linear", "matmul", "cat", "pad", "pixel_shuffle"}
_BLIND |= {"add", "iadd", "radd", "sub", "rsub", "mul", "imul", "rmul", "div", "truediv", "pow"}
_BLIND |= {"neg", "abs", "sqrt", "rsqrt", "exp", "log", "erf", "maximum", "minimum", "clamp"}
_BLIND |= {"clamp_min", "clamp_max", "prelu", "softplus", "mean", "sum", "amax", "amin"}
_BLIND |= {"softmax", "log_softmax", "batch_norm", "group_norm", "layer_norm"}
_BLIND |= {"interpolate", "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"}
_BLIND |= {
    f"{name}{rank}d"
    for name in (
        "conv",
        "conv_transpose",
        "max_pool",
        "avg_pool",
        "adaptive_avg_pool",
        "upsample_nearest",
    )
    for rank in (1, 2, 3)
}
_BLIND |= {
    f"{name}{how}"
    for name in ("quantize", "dequantize")
    for how in ("", "_per_tensor", "_per_channel")
}
_ABOUT_NO_SIZE = {"dim", "ndim", "dtype", "device", "is_floating_point"}


def is_blind_operator(name: str) -> bool:
    return name.rstrip("_") in _BLIND


def is_blind_call(function: Any, arguments: Sequence[Any], named: dict[str, Any]) -> bool:
    """Of a function, an operator or a property that the model's code uses."""
    function = function.overloadpacket if private.has_schema(function) else function
    name = getattr(function, "__name__", "")
    name = getattr(function.__self__, "__name__", "") if name == "__get__" else name.strip("_")
    if name == "interpolate":  # these would turn the input's sizes into arguments
        return not named.get("recompute_scale_factor") and named.get("mode") != "area"
    if name.startswith("adaptive"):
        sizes = arguments[1] if arguments[1:] else named.get("output_size")
        return name in _BLIND and (isinstance(sizes, int) or None not in (sizes or ()))
    return name in _BLIND or name in _ABOUT_NO_SIZE
