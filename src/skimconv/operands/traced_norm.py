"""Batch norm in a trace, where the number of rows is a symbol that PyTorch's own asks about."""

import torch.nn.functional as F
from torch import Tensor

from skimconv.core import private
from skimconv.core.memory import wide_dtype


def batch_norm(
    features: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training or running_mean is None or running_var is None:
        private.assume(features.shape[0] > 1)
        return F.batch_norm(
            features, running_mean, running_var, weight, bias, training, momentum, eps
        )
    wide = wide_dtype(features)
    scale = (running_var.to(wide) + eps).rsqrt()
    y = (features.to(wide) - running_mean) * (scale if weight is None else scale * weight)
    return (y if bias is None else y + bias).to(features.dtype)
