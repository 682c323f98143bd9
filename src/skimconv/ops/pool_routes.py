"""Sends a valid pooling to a backend."""

from types import ModuleType

import torch
from torch import Tensor

from skimconv.backends.engines import engine
from skimconv.backends.torch import pool as torch_pool
from skimconv.core import memory
from skimconv.core.layout import is_channels_last
from skimconv.geometry import Pooling
from skimconv.ops import pool_costs, races
from skimconv.ops.pool.rules import output_shape
from skimconv.ops.pool_pieces import InPieces, tables_outweigh


def kernels_for(
    pooling: Pooling,
    like: Tensor,
    channels_last: bool,
    backend: str,
    *,
    average: bool,
    training: bool,
) -> ModuleType | InPieces:
    """The `pool` module of the backend that is to run it, or what stands for that."""
    if tables_outweigh(pooling, like, spreads=average and training):
        if backend in ("auto", "timed", "torch") and not _needs_tables(pooling, average, training):
            return torch_pool
        return InPieces(engine(backend).pool)
    takes_own = True
    if backend == "timed":
        takes_own = _needs_tables(pooling, average, training) or races.is_pooling_faster(
            pooling, like, channels_last, average, training
        )
    # To train 16-bit types, PyTorch would need float32 copies to add up in.
    elif backend == "auto" and not (training and like.itemsize < 4):
        sizes = like.shape[:2]
        takes_own = pool_costs.llvm_is_faster(pooling, *sizes, channels_last, average, training)
    return engine(backend).pool if takes_own else torch_pool


def _needs_tables(pooling: Pooling, average: bool, training: bool) -> bool:
    """Whether PyTorch's route does. On a GPU it copies them on each call, and waits for that."""
    is_plain = pooling.divisor in (None, 1) if average else not training
    is_reduction = is_plain and torch_pool.is_global(pooling)
    return not (is_reduction or torch_pool.is_native(pooling, average))


def max_pool(
    x: Tensor, pooling: Pooling, with_indices: bool, backend: str
) -> tuple[Tensor, Tensor | None]:
    last = is_channels_last(x)
    if not x.numel():
        y = memory.empty(x, output_shape(x.shape, pooling), last)
        return y, memory.empty(x, y.shape, last, torch.int64) if with_indices else None
    kernels = kernels_for(pooling, x, last, backend, average=False, training=with_indices)
    found: tuple[Tensor, Tensor | None] = kernels.max_pool(x, pooling, last, with_indices)
    return found


def max_pool_gradient(
    grad: Tensor, indices: Tensor, pooling: Pooling, channels_last: bool, backend: str
) -> Tensor:
    if not grad.numel():
        return memory.empty(grad, (*grad.shape[:2], *pooling.input_shape), channels_last)
    kernels = kernels_for(pooling, grad, channels_last, backend, average=False, training=True)
    found: Tensor = kernels.max_pool_gradient(grad, indices, pooling, channels_last)
    return found


def avg_pool(x: Tensor, pooling: Pooling, backend: str) -> Tensor:
    last = is_channels_last(x)
    if not x.numel():
        return memory.empty(x, output_shape(x.shape, pooling), last)
    kernels = kernels_for(pooling, x, last, backend, average=True, training=False)
    found: Tensor = kernels.avg_pool(x, pooling, last)
    return found


def avg_pool_gradient(grad: Tensor, pooling: Pooling, channels_last: bool, backend: str) -> Tensor:
    if not grad.numel():
        return memory.empty(grad, (*grad.shape[:2], *pooling.input_shape), channels_last)
    kernels = kernels_for(pooling, grad, channels_last, backend, average=True, training=True)
    found: Tensor = kernels.avg_pool_gradient(grad, pooling, channels_last)
    return found
