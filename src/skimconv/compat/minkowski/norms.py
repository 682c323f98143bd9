"""Batch and instance normalisation."""

# ruff: noqa: A002 - `input` is the name that callers know from MinkowskiEngine

from typing import Any

import torch
from torch import nn

from skimconv.compat.minkowski.layers import MinkowskiModuleBase
from skimconv.compat.minkowski.rows import R, check_is, on_features
from skimconv.compat.minkowski.tensors import SparseTensor, sites_of
from skimconv.core.private import eager
from skimconv.ops.arguments import integer

_INSTANCE_EPS = 1e-8


class MinkowskiBatchNorm(nn.Module):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn: nn.Module = nn.BatchNorm1d(
            num_features, eps, momentum, affine, track_running_stats
        )

    def forward(self, input: R) -> R:
        return on_features(self.bn, input)


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.bn = nn.SyncBatchNorm.convert_sync_batchnorm(self.bn, process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """PyTorch's own conversion, which reaches the `bn` of every `MinkowskiBatchNorm`."""
        converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        return converted


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """For each sample and channel. `dimension` is accepted because FCGF passes it."""

    def __init__(self, num_features: int, dimension: int | None = None) -> None:
        super().__init__()
        self.num_features = integer("num_features", num_features, 1)
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    @eager
    def forward(self, input: SparseTensor) -> SparseTensor:
        check_is("input", input, SparseTensor)
        x: Any = sites_of(input).tensor(input.F)
        weight, bias = self.weight.flatten(), self.bias.flatten()
        y: Any = nn.functional.instance_norm(x, weight=weight, bias=bias, eps=_INSTANCE_EPS)
        return input.with_features(y.features)

    def extra_repr(self) -> str:
        return str(self.num_features)
