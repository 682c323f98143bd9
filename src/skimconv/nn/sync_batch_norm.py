"""Batch norm with statistics from all processes, for sparse input and on any device."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn

from skimconv.core.checks import check_strided
from skimconv.core.memory import wide_dtype
from skimconv.operands.sample_norms import update_running
from skimconv.operands.sparse import Map, SparseTensor


class SyncBatchNorm(nn.BatchNorm1d):
    """`torch.nn.SyncBatchNorm` that also trains on the CPU, with dense or sparse input.

    It is no subclass of that, since `DistributedDataParallel` refuses those on the CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """As PyTorch's: `module`, with this layer in place of each batch norm."""
        if not isinstance(module, nn.Module):
            raise TypeError(f"module is a {type(module).__name__}, but must be a torch.nn.Module")
        converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        for layer in converted.modules():
            if isinstance(layer, nn.SyncBatchNorm):
                layer.__class__ = cls  # type: ignore[assignment]
        return converted

    def forward(self, input: Map) -> Map:  # noqa: A002
        if not isinstance(input, SparseTensor):
            check_strided("input", input)
        return _normalised(self, input)


def _let_pytorchs_layer_take_sparse_input() -> None:
    """Trainers call PyTorch's converter themselves, and its layer offers no `__torch_function__`.

    Its `forward` refuses the CPU, and hands its input to an autograd function, which would not
    find the features. Dense input goes on to it untouched.
    """
    dense_forward = nn.SyncBatchNorm.forward

    @functools.wraps(dense_forward)
    def forward(self: nn.SyncBatchNorm, input: Any) -> Any:  # noqa: A002
        if isinstance(input, SparseTensor):
            return _normalised(self, input)
        return dense_forward(self, input)

    nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]


_let_pytorchs_layer_take_sparse_input()


def _normalised(layer: Any, x: Map) -> Map:
    rows = x.features if isinstance(x, SparseTensor) else x
    if rows.ndim < 2 or rows.shape[1] != layer.num_features:
        raise ValueError(
            f"input has shape {list(rows.shape)}, but must have {layer.num_features} channels on "
            "axis 1"
        )
    running: tuple[Any, Any] = layer.running_mean, layer.running_var
    momentum = 0.0
    if layer.training and layer.track_running_stats:
        steps = layer.num_batches_tracked.add_(1)
        momentum = 1 / float(steps) if layer.momentum is None else layer.momentum
    elif layer.training:
        running = None, None
    if not layer.training or not _has_peers(layer.process_group):
        from_batch = layer.training or layer.running_mean is None
        whole: Any = x  # given the features alone, a trace would have to know their number of rows
        y: Any = F.batch_norm(
            whole, *running, layer.weight, layer.bias, from_batch, momentum, layer.eps
        )
        return y  # type: ignore[no-any-return]
    if isinstance(x, SparseTensor):
        return x.with_features(_synchronised(layer, x.features, running, momentum))
    return _synchronised(layer, x.movedim(1, -1), running, momentum).movedim(-1, 1)


def _has_peers(group: Any) -> bool:
    is_joined = distributed.is_available() and distributed.is_initialized()
    return is_joined and distributed.get_world_size(group) > 1


def _synchronised(layer: Any, x: Tensor, running: tuple[Any, Any], momentum: float) -> Tensor:
    """For [..., C]. A process without rows takes every step, so that none waits for it."""
    wide, axes, count = x.to(wide_dtype(x)), tuple(range(x.ndim - 1)), math.prod(x.shape[:-1])
    own_mean = wide.sum(axes) / max(count, 1)
    centred = wide - own_mean
    own = torch.stack([torch.full_like(own_mean, count), own_mean, centred.square().sum(axes)])
    counts, means, squares = _from_every_process(own, layer.process_group).unbind(1)
    total = counts.sum(0)
    mean = (counts * means).sum(0) / total.clamp(min=1)
    # Squares about each process's own mean do not cancel, as those about 0 would.
    squares = (squares + counts * (means - mean).square()).sum(0)
    if running[0] is not None:
        with torch.no_grad():
            update_running(running[0], mean, total > 0, momentum)
            update_running(running[1], squares / (total - 1), total > 1, momentum)
    scale = (squares / total.clamp(min=1) + layer.eps).rsqrt()
    scale = scale if layer.weight is None else scale * layer.weight
    shift = (own_mean - mean) * scale
    shift = shift if layer.bias is None else shift + layer.bias
    return torch.addcmul(shift, centred, scale).to(x.dtype)


def _from_every_process(own: Tensor, group: Any) -> Tensor:
    table = own.new_zeros(distributed.get_world_size(group), *own.shape)
    table[distributed.get_rank(group)] = own
    gathered: Tensor = _SumOverProcesses.apply(table, group)  # type: ignore[no-untyped-call]
    return gathered


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, own.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverProcesses.apply(grad, ctx.group), None  # type: ignore[no-untyped-call]
