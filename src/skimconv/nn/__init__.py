"""Layers in any number of dimensions, interchangeable with those of `torch.nn`."""

from skimconv.nn.block_pruning import prune_blocks
from skimconv.nn.conv import (
    Conv,
    Conv1d,
    Conv2d,
    Conv3d,
    Conv4d,
    ConvTranspose,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    ConvTranspose4d,
)
from skimconv.nn.instance_norm import InstanceNorm
from skimconv.nn.pool import (
    AvgPool,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    AvgPool4d,
    MaxPool,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    MaxPool4d,
)
from skimconv.nn.pruned import PrunedConv, PrunedConvTranspose, PrunedLinear, PrunedSubmanifoldConv
from skimconv.nn.submanifold import (
    SubmanifoldConv,
    SubmanifoldConv1d,
    SubmanifoldConv2d,
    SubmanifoldConv3d,
    SubmanifoldConv4d,
)
from skimconv.nn.sync_batch_norm import SyncBatchNorm

__all__ = [
    "AvgPool",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "AvgPool4d",
    "Conv",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "Conv4d",
    "ConvTranspose",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "ConvTranspose4d",
    "InstanceNorm",
    "MaxPool",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MaxPool4d",
    "PrunedConv",
    "PrunedConvTranspose",
    "PrunedLinear",
    "PrunedSubmanifoldConv",
    "SubmanifoldConv",
    "SubmanifoldConv1d",
    "SubmanifoldConv2d",
    "SubmanifoldConv3d",
    "SubmanifoldConv4d",
    "SyncBatchNorm",
    "prune_blocks",
]
