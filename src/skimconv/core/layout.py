"""Channels-first and channels-last, at any rank."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from skimconv.geometry import Phase


class TensorSpec(NamedTuple):
    """All of a tensor but its memory: what a plan depends on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def byte_strides(self) -> list[int]:
        return [stride * self.dtype.itemsize for stride in self.strides]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def mask_shape(self) -> tuple[int, ...]:
        return self.shape[0], 1, *self.shape[2:]

    @property
    def is_channels_last(self) -> bool:
        return _is_channels_last(self.shape, self.strides)

    @property
    def is_planar(self) -> bool:
        """Whether the channels of a pixel are not adjacent."""
        return self.strides[1] != 1 and self.shape[1] > 1


def spec_of(tensor: Tensor) -> TensorSpec:
    return tuple.__new__(TensorSpec, (tensor.shape, tensor.stride(), tensor.dtype))


def dense_spec(shape: Sequence[int], channels_last: bool, dtype: torch.dtype) -> TensorSpec:
    return TensorSpec(tuple(shape), tuple(strides_of(shape, channels_last)), dtype)


def is_channels_last(x: Tensor) -> bool:
    """Whether the channels of `x`, shaped [N, C, *spatial], lie closer together than its pixels."""
    return _is_channels_last(x.shape, x.stride())


def _is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    channel = strides[1]
    for axis in range(len(shape) - 1, 1, -1):
        if shape[axis] != 1:
            # With one channel only its unused stride tells, as in PyTorch.
            return bool(0 < channel < strides[axis] or (shape[1] == 1 and channel == strides[axis]))
    return bool(0 < channel < strides[-1])


def strides_of(shape: Sequence[int], channels_last: bool) -> list[int]:
    """The strides of a dense [N, C, *spatial] tensor."""
    rank = len(shape)
    inner_to_outer = [1, *range(rank - 1, 1, -1), 0] if channels_last else range(rank - 1, -1, -1)
    strides, step = [0] * rank, 1
    for axis in inner_to_outer:
        strides[axis] = step
        step = step * (shape[axis] or 1)
    return strides


def in_layout(x: Tensor, channels_last: bool) -> Tensor:
    """`x` with exactly the strides of that layout, copied only if it must be."""
    strides = strides_of(x.shape, channels_last)
    if list(x.stride()) == strides:
        return x
    dense = x.movedim(1, -1).contiguous() if channels_last else x.contiguous()
    return dense.as_strided(x.shape, strides)


def rows_of(tensor: Tensor, phase: Phase) -> Tensor:
    """The positions of an output or a mask that `phase` covers: `tensor` itself if all."""
    is_whole = phase.rows == math.prod(tensor.shape[2:])
    return tensor if is_whole else tensor[(slice(None), slice(None), *phase.slices)]


@functools.lru_cache(maxsize=4096)
def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from a tensor's first to its last, gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def byte_range(tensor: Tensor) -> tuple[int, int]:
    """The addresses from its first byte to past its last."""
    start = tensor.data_ptr()
    return start, start + span(tensor.shape, tensor.stride()) * tensor.itemsize
