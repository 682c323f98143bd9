"""A residual and an activation, in PyTorch."""

import torch
from torch import Tensor

from skimconv.core.activation import IDENTITY, Activation


def finished(
    y: Tensor, residual: Tensor | None, activation: Activation, in_place: bool = True
) -> Tensor:
    if residual is not None:
        y, in_place = y.add_(residual) if in_place else y + residual, True
    if activation == IDENTITY:
        return y
    name, named = str(activation.kind), {}
    if name == "gelu_tanh":
        name, named = "gelu", {"approximate": "tanh"}
    name += "_" * in_place
    function = getattr(torch if hasattr(torch, name) else torch.ops.aten, name)
    result: Tensor = function(y, *activation.numbers, **named)
    return result
