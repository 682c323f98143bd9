"""Instance norm for a `SparseTensor`, which PyTorch's layers take for one unbatched sample."""

from typing import Any

import torch.nn.functional as F
from torch import nn

from skimconv.core.checks import check_strided
from skimconv.operands.sparse import Map, SparseTensor


class InstanceNorm(nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` over each sample's sites, or over a batch of any number of axes."""

    def forward(self, input: Map) -> Map:  # noqa: A002
        if not isinstance(input, SparseTensor):
            check_strided("input", input)
        if input.ndim < 3 or input.shape[1] != self.num_features:
            raise ValueError(
                f"input has shape {list(input.shape)}, but must be "
                f"[N, {self.num_features}, *spatial]"
            )
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        from_input = self.training or not self.track_running_stats
        x: Any = input  # PyTorch's annotations do not know of `__torch_function__`
        y: Any = F.instance_norm(x, *tensors, from_input, self.momentum or 0, self.eps)
        return y  # type: ignore[no-any-return]
