"""Stands in for the costliest operators with zeros, since a recording needs only their layouts.

Each rule serves only operands that PyTorch accepts, and whose result's strides are beyond doubt.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skimconv.compiler.capture.aliasing import aten, has_plain_memory
from skimconv.compiler.capture.generality import ELEMENTWISE
from skimconv.compiler.capture.operators import name_of, tensors_in
from skimconv.core.layout import strides_of


def sketch(target: Any, positional: Sequence[Any], is_varying: bool) -> Tensor | None:
    """None where the operator must run. `is_varying` is said of the first operand."""
    rule = (_OF_DATA if is_varying else _OF_WEIGHTS).get(target)
    if rule is None or not all(map(_is_plain, tensors_in(positional))):
        return None
    return rule(*positional)


def stand_in(target: Any, positional: Sequence[Any], named: dict[str, Any]) -> Tensor:
    """Any tensor of the result's shape and dtype, for an operator that has run at other sizes."""
    x, *others = tensors_in(positional)
    name, is_alike = name_of(target), all((y.shape, y.dtype) == (x.shape, x.dtype) for y in others)
    if x.is_floating_point() and not named:
        if name in ELEMENTWISE or (name == "add" and is_alike):
            return x
        if (found := sketch(target, positional, is_varying=True)) is not None:
            return found
    result: Tensor = target(*positional, **named)
    return result


def _is_plain(x: Tensor) -> bool:
    return has_plain_memory(x) and x.is_cpu and x.dtype == torch.float32 and x.numel() > 0


def _zeros(shape: Sequence[int], is_last: bool) -> Tensor:
    """NumPy's cost nothing until they are touched."""
    memory = torch.from_numpy(np.zeros(math.prod(shape), np.float32))
    return memory.as_strided(shape, strides_of(shape, is_last))


def _is_last(x: Tensor) -> bool | None:
    if [*x.stride()] == strides_of(x.shape, False):
        return False
    is_clear = x.ndim == 4 and min(x.shape[1:]) > 1 and [*x.stride()] == strides_of(x.shape, True)
    return True if is_clear else None


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor | None:
    is_last, settings = _is_last(x), [[*each] * 2 for each in (stride, padding, dilation)]
    if is_last is None or (x.ndim, weight.ndim) != (4, 4) or x.shape[1] != weight.shape[1] * groups:
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    axes = zip(x.shape[2:], weight.shape[2:], *settings, strict=False)
    sizes = [(n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, taps, step, pad, gap in axes]
    shape = len(x), len(weight), *sizes
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_clear = has_onednn if is_last else _is_last(weight) is False
    return _zeros(shape, is_last) if is_clear and min(shape[1:]) > 1 else None


def _batch_norm(x: Tensor, *others: Any) -> Tensor | None:
    is_last, mean, is_training = _is_last(x), others[2], others[4]
    if is_last is None or is_training or mean is None or mean.shape != x.shape[1:2]:
        return None
    return _zeros(x.shape, is_last) if min(x.shape[1:]) > 1 else None


def _masked_weight(mask: Tensor, weight: object) -> Tensor | None:
    """As a pruning hook makes it in every call."""
    if not isinstance(weight, nn.Parameter):
        return None
    is_alike = (weight.shape, weight.stride()) == (mask.shape, mask.stride())
    return _zeros(weight.shape, False) if is_alike and _is_last(weight) is False else None


_OF_DATA: dict[Any, Callable[..., Tensor | None]] = {
    aten.conv2d.default: _conv,
    aten.batch_norm.default: _batch_norm,
    aten.relu_.default: lambda x: x,
    aten.add_.Tensor: lambda x, y: x if isinstance(y, Tensor) and x.shape == y.shape else None,
}
_OF_WEIGHTS: dict[Any, Callable[..., Tensor | None]] = {aten.mul.Tensor: _masked_weight}
