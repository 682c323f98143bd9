"""Sends a valid pooling to a backend."""

import torch
from torch import Tensor

from skimconv.backends.llvm import pool as llvm_pool
from skimconv.backends.torch import pool as torch_pool
from skimconv.geometry import Pooling
from skimconv.operands import allocate
from skimconv.operands.layout import is_channels_last
from skimconv.ops import pool_costs
from skimconv.ops.pool_rules import output_shape


def takes_llvm(
    pooling: Pooling,
    like: Tensor,
    channels_last: bool,
    backend: str,
    *,
    average: bool,
    training: bool,
) -> bool:
    if backend != "auto":
        return backend == "llvm"
    if training and like.itemsize < 4:  # PyTorch would need float32 copies to add up in
        return True
    return pool_costs.llvm_is_faster(pooling, *like.shape[:2], channels_last, average, training)


def max_pool(
    x: Tensor, pooling: Pooling, with_indices: bool, backend: str
) -> tuple[Tensor, Tensor | None]:
    last = is_channels_last(x)
    if not x.numel():
        y = allocate.empty(x, output_shape(x.shape, pooling), last)
        return y, allocate.empty(x, y.shape, last, torch.int64) if with_indices else None
    if takes_llvm(pooling, x, last, backend, average=False, training=with_indices):
        return llvm_pool.max_pool(x, pooling, last, with_indices)
    return torch_pool.max_pool(x, pooling, last, with_indices)


def max_pool_gradient(
    grad: Tensor, indices: Tensor, pooling: Pooling, channels_last: bool, backend: str
) -> Tensor:
    if not grad.numel():
        return allocate.empty(grad, (*grad.shape[:2], *pooling.input_shape), channels_last)
    if takes_llvm(pooling, grad, channels_last, backend, average=False, training=True):
        return llvm_pool.max_pool_gradient(grad, indices, pooling, channels_last)
    return torch_pool.max_pool_gradient(grad, indices, pooling, channels_last)


def avg_pool(x: Tensor, pooling: Pooling, backend: str) -> Tensor:
    last = is_channels_last(x)
    if not x.numel():
        return allocate.empty(x, output_shape(x.shape, pooling), last)
    if takes_llvm(pooling, x, last, backend, average=True, training=False):
        return llvm_pool.avg_pool(x, pooling, last)
    return torch_pool.avg_pool(x, pooling, last)


def avg_pool_gradient(grad: Tensor, pooling: Pooling, channels_last: bool, backend: str) -> Tensor:
    if not grad.numel():
        return allocate.empty(grad, (*grad.shape[:2], *pooling.input_shape), channels_last)
    if takes_llvm(pooling, grad, channels_last, backend, average=True, training=True):
        return llvm_pool.avg_pool_gradient(grad, pooling, channels_last)
    return torch_pool.avg_pool_gradient(grad, pooling, channels_last)
