"""The PyTorch functions that mean the same on a matrix of features as on the grid it stands for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# A list, because any other function would quietly take the row axis for a spatial one.
_LAYERS = """
    alpha_dropout batch_norm celu dropout elu gelu glu hardshrink hardsigmoid hardswish hardtanh
    layer_norm leaky_relu linear log_softmax logsigmoid mish normalize prelu relu relu6 rms_norm
    rrelu selu sigmoid silu softmax softmin softplus softshrink softsign tanh tanhshrink threshold
"""
_ELEMENTWISE = """
    abs clamp clip clone cos detach erf exp log log1p nan_to_num neg pow reciprocal relu_ rsqrt
    sign sin sqrt square
"""
ROW_WISE: tuple[Callable[..., Any], ...] = tuple(
    getattr(module, name)
    for module in (torch, F)
    for name in (_LAYERS + _ELEMENTWISE).split()
    if hasattr(module, name)
)
# `torch.compile` turns an operator with a plain tensor on either side into a method of that one.
ARITHMETIC: tuple[Callable[..., Any], ...] = (  # PyTorch 2.8 cannot compile a look-up in a set
    *(torch.add, torch.sub, torch.mul, torch.div),
    *(Tensor.add, Tensor.sub, Tensor.mul),
)
# By name, since it does not find these wrapped methods in a set.
REFLECTED: dict[str, Callable[..., Tensor]] = {"__rsub__": torch.sub, "__rdiv__": torch.div}
CONCATENATION: frozenset[Callable[..., Any]] = frozenset({torch.cat, torch.concat})

# These work along an axis of the caller's choice. Second in place or by name, it is their `dim`.
_ALONG_DIM = (
    *(torch.softmax, torch.log_softmax),
    *(F.softmax, F.log_softmax, F.softmin, F.normalize, F.glu),
)

# By a part of the name of PyTorch's function. The first that matches counts.
_REPLACEMENTS = {
    "adaptive": "skimconv.global_pool for whole samples",
    "max_pool": "skimconv.nn.MaxPool or skimconv.max_pool",
    "avg_pool": "skimconv.nn.AvgPool or skimconv.avg_pool",
    "conv_transpose": "skimconv.nn.ConvTranspose or skimconv.conv_transpose",
    "conv": "skimconv.nn.Conv, skimconv.nn.SubmanifoldConv or skimconv.conv",
}


def refusal(function: Callable[..., Any]) -> TypeError:
    """For a function that is in none of these sets."""
    name = str(getattr(function, "__name__", function))
    ours = [f"use {each}" for part, each in _REPLACEMENTS.items() if part in name]
    advice = ours[0] if ours else "give it x.features or x.to_dense()"
    return TypeError(
        f"{name} is not known to work row by row, so it takes no SparseTensor: {advice}"
    )


def missing_attribute(name: str) -> AttributeError:
    advice = "see its features, coords, dense_shape, with_features(), to() and to_dense()"
    if name == "size":  # the first that PyTorch's instance norms ask for
        advice = "use its shape or features.shape, and skimconv.nn.InstanceNorm for instance norm"
    return AttributeError(f"SparseTensor has no attribute {name!r}: {advice}")


def check_dim(function: Callable[..., Any], rest: Sequence[Any], named: Mapping[str, Any]) -> None:
    """`rest` follows the input. PyTorch's Python functions pass all of that on by name."""
    if function not in _ALONG_DIM:
        return
    dim = rest[0] if rest else named.get("dim", named.get("axis"))
    if dim is None and function is not F.normalize:  # softmax then takes a matrix's channels
        return
    if (list(dim) if isinstance(dim, (tuple, list)) else [dim]) not in ([1], [-1]):
        raise ValueError(
            f"dim is {dim}, but {function.__name__} of a SparseTensor must be along the channels, "
            "1 or -1: for another axis give it x.features or x.to_dense()"
        )
