"""Folds a scale and a shift for each output channel into a convolution's weights."""

from dataclasses import replace

import torch
from torch import Tensor

from skimconv.compiler.graph import Weights
from skimconv.core.quantization import IntegerWeight
from skimconv.operands.pruned import PrunedWeight

# In sums of a channel's absolute weights. Sums start from the bias, so each rounds at its size.
_MOST_SHIFT = 256


def folded(
    weights: Weights, scale: Tensor, shift: Tensor, groups: int, transposed: bool
) -> Weights | None:
    """None unless that is like rounding the weights once more."""
    old, dtype = weights.weight, weights.weight.dtype
    bias = (shift if weights.bias is None else weights.bias * scale + shift).to(dtype)
    if isinstance(old, IntegerWeight):
        if len(old.scales) != len(scale) or not (scale.isfinite() & bias.isfinite()).all():
            return None
        return Weights(replace(old, scales=old.scales * scale), bias, weights.nonzeros)
    values = old if isinstance(old, Tensor) else old.values
    channels = _Channels(old, groups, transposed)
    scaled = channels.values * channels.spread(scale)
    rounded = scaled.to(dtype)
    if not values.is_meta:
        sizes = scaled.abs()
        sums = channels.sums(sizes, of_outputs=True)
        if not (bias.isfinite().all() and sums.isfinite().all()):
            return None
        if rounded is not scaled:
            # Each channel by itself, since its values may be as large as its weights are small.
            excess = (rounded - scaled).abs() - torch.finfo(dtype).eps * sizes
            if not all((channels.sums(excess, each) <= 0).all() for each in (True, False)):
                return None
        sums = sums.maximum(sums.max().clamp(max=1))  # batch norm switches some channels off
        if (shift.abs() > _MOST_SHIFT * sums).any():
            return None
    new = rounded.reshape(values.shape)
    weight = new if isinstance(old, Tensor) else PrunedWeight(old.pattern, new)
    return Weights(weight, bias, weights.nonzeros)


class _Channels:
    """Which input and output channel each value of a dense or pruned weight belongs to."""

    def __init__(self, weight: Tensor | PrunedWeight, groups: int, transposed: bool) -> None:
        first, second = weight.shape[0] // groups, weight.shape[1]
        self._shape, self._output_dim = (groups, first, second), 2 if transposed else 1
        self._pairs: Tensor | None = None
        if isinstance(weight, Tensor):
            self.values = weight.reshape(*self._shape, -1)
        else:
            taps = torch.Size(weight.shape[2:]).numel()
            self.values, self._pairs = weight.values, weight.pattern.positions // taps

    def _numbers(self, dim: int) -> Tensor:
        assert self._pairs is not None
        (_, first, second), pairs = self._shape, self._pairs
        return pairs // second if dim == 1 else pairs // (first * second) * second + pairs % second

    def spread(self, of_outputs: Tensor) -> Tensor:
        if self._pairs is not None:
            return of_outputs[self._numbers(self._output_dim)]
        return of_outputs.view(self._shape[0], -1, 1, 1).movedim(1, self._output_dim)

    def sums(self, terms: Tensor, of_outputs: bool) -> Tensor:
        dim = self._output_dim if of_outputs else 3 - self._output_dim
        if self._pairs is None:
            return terms.sum((3 - dim, 3)).flatten()
        sums = terms.new_zeros(self._shape[0] * self._shape[dim])
        return sums.index_add_(0, self._numbers(dim), terms)
