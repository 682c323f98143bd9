"""The share of a model's multiply-adds that a mask of its output needs, found without skimconv.

The model runs with each operation replaced by a sum over the elements that it reads. No gradient
can then vanish or cancel, so a position is needed exactly where its gradient is not zero.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from benchmarks.zoo.outputs import tensors_of

_ELEMENTWISE = {"batch_norm", "relu", "sigmoid", "silu"}
_PAIRWISE = {"add", "add_", "sub", "mul", "div"}
# Sums with positive weights as they are. Bicubic interpolation is not, and is refused.
_UNCHANGED = {"cat", "chunk", "split", "transpose", "view", "__getitem__"}
_POSITIVE_MODES = {"nearest", "bilinear"}


def needed_shares(model: nn.Module, shape: Sequence[int], masks: Iterable[Tensor]) -> list[float]:
    """For each mask of the only output of `model`, on an input of `shape`."""
    x = torch.zeros(*shape, requires_grad=True)
    with torch.enable_grad(), _AsSums() as sums:
        (y,) = tensors_of(model(x))
    shares = []
    for mask in masks:
        sums.needed = 0
        torch.autograd.grad(y, x, mask.float().expand_as(y), retain_graph=True)
        shares.append(sums.needed / sums.total)
    return shares


class _AsSums(TorchFunctionMode):
    total = needed = 0  # multiply-adds

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if not any(each.requires_grad for each in tensors_of(args)):
            return func(*args, **kwargs)
        if name == "conv2d":
            return self._convolution(*args, **kwargs)
        if name == "max_pool2d":
            return _pooling(*args, **kwargs)
        if name == "softmax":
            return _softmax(*args, **kwargs)
        if name in _ELEMENTWISE:
            return args[0]
        if name in _PAIRWISE:
            return args[0] + args[1]
        result = func(*args, **kwargs)
        is_known = name in _UNCHANGED or (
            name == "interpolate" and kwargs["mode"] in _POSITIVE_MODES
        )
        if tensors_of(result) and not is_known:
            raise NotImplementedError(f"what {name} reads is not known")
        return result

    def _convolution(
        self, x: Tensor, weight: Tensor, _bias: Tensor | None, stride: Any, padding: Any, *rest: Any
    ) -> Tensor:
        """On one channel, which stands for all."""
        ones, dilation = torch.ones(1, 1, *weight.shape[2:]), rest[0]
        y = F.conv2d(x.sum(1, keepdim=True), ones, None, stride, padding, dilation)
        self.total += y.numel() * weight.numel()
        y.register_hook(partial(self._count, weight.numel()))
        return y.expand(-1, len(weight), -1, -1)

    def _count(self, per_position: int, gradient: Tensor) -> Tensor:
        self.needed += per_position * int(gradient.count_nonzero())
        return gradient.sign()  # or a deep model's would overflow


def _softmax(x: Tensor, dim: int, **_: Any) -> Tensor:
    return x.sum(dim, keepdim=True).expand_as(x)


def _pooling(
    x: Tensor, size: Any, *, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, **_: Any
) -> Tensor:
    if dilation != 1:
        raise NotImplementedError("what dilated pooling reads is not known")
    return F.avg_pool2d(x, size, stride, padding, ceil_mode)
