"""The PyTorch functions that mean the same on a matrix of features as on the grid it stands for."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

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
ROW_WISE: frozenset[Callable[..., Any]] = frozenset(
    getattr(module, name)
    for module in (torch, F)
    for name in (_LAYERS + _ELEMENTWISE).split()
    if hasattr(module, name)
)
ARITHMETIC: frozenset[Callable[..., Any]] = frozenset({torch.add, torch.sub, torch.mul, torch.div})
CONCATENATION: frozenset[Callable[..., Any]] = frozenset({torch.cat, torch.concat})
