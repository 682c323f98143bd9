"""From tensors and geometry to the tuples that kernels take."""

import functools
import math

import triton.language as tl
from torch import Tensor

from skimconv import geometry
from skimconv.backends.triton.kernels.epilogue import Epilogue
from skimconv.backends.triton.kernels.maps import Map
from skimconv.backends.triton.kernels.walks import Walk
from skimconv.operands.activation import IDENTITY, Activation
from skimconv.operands.layout import span

_WIDEST_LOAD_BYTES = 16
_MOST_NARROW = 2**31 - 2**20  # with room for the tiles that pass an end

constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)


def vector(tensor: Tensor, *counts: int) -> int:
    """The most elements in one load that divide all of `counts`."""
    return math.gcd(_WIDEST_LOAD_BYTES // tensor.itemsize, *counts)


def is_planar(tensor: Tensor) -> bool:
    return tensor.stride(1) != 1 or tensor.shape[1] == 1


def as_map(tensor: Tensor, group_channels: int) -> Map:
    """Loads never straddle two groups, so with `group_channels` = 1 they are of single elements."""
    sample, channel, *strides = tensor.stride()
    planar = is_planar(tensor)
    width = 1 if planar else vector(tensor, group_channels, sample, *strides)
    return Map(tensor, channel, (sample, *strides), constant(width), constant(planar))


@functools.lru_cache(maxsize=1024)
def as_walk(walk: geometry.Walk) -> Walk:
    rows, taps, *rest = zip(*walk.legs, strict=True)
    sizes, origins, steps, reaches = rest
    counts = tuple(map(len, rows)), tuple(map(len, taps))
    return Walk(*counts, sizes, origins, steps, reaches, constant(walk.padding_mode))


@functools.lru_cache(maxsize=1024)
def farthest(walk: geometry.Walk) -> int:
    """A bound on the coordinates that it computes, padding included."""
    return max(
        abs(leg.origin) + (len(leg.rows) + 8) * leg.step + len(leg.taps) * abs(leg.reach) + leg.size
        for leg in walk.legs
    )


def as_epilogue(
    bias: Tensor | None, residual: Tensor | None = None, activation: Activation = IDENTITY
) -> Epilogue:
    first, second, *_ = *activation.numbers, 0.0, 0.0
    bias = None if bias is None else bias.contiguous()
    return Epilogue(bias, residual, constant(activation.kind), constant(first), constant(second))


def index_type(*extents: Tensor | int) -> tl.dtype:
    """32 bits where they reach every element of the tensors and every number: GPUs emulate 64."""
    largest = max(
        each if isinstance(each, int) else max(span(each.shape, each.stride()), each.numel())
        for each in extents
    )
    return tl.int32 if largest <= _MOST_NARROW else tl.int64
