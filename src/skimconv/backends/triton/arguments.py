"""From tensors and geometry to the tuples that kernels take."""

import functools
import math
from typing import Any

import triton.language as tl
from torch import Tensor

from skimconv import geometry
from skimconv.backends.triton.epilogue import Epilogue
from skimconv.backends.triton.launch import known_if_one
from skimconv.backends.triton.maps import Map, PhaseArgument
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.layout import span
from skimconv.core.region import Region

_WIDEST_LOAD_BYTES = 16
_MOST_NARROW = 2**31 - 2**20  # with room for the tiles that pass an end

constant = functools.lru_cache(maxsize=1024, typed=True)(tl.constexpr)


def vector(tensor: Tensor, *counts: int) -> int:
    """The most elements in one load that divide all of `counts`."""
    return math.gcd(_WIDEST_LOAD_BYTES // tensor.itemsize, *counts)


def is_planar(tensor: Tensor) -> bool:
    return tensor.stride(1) != 1 or tensor.shape[1] == 1


def has_full_vectors(of: Map) -> bool:
    """Whether one address serves as many bytes as a thread can load at once."""
    return bool(of.VECTOR.value * of.start.itemsize == _WIDEST_LOAD_BYTES)


def as_map(tensor: Tensor, group_channels: int) -> Map:
    """Loads never straddle two groups, so with `group_channels` = 1 they are of single elements."""
    sample, channel, *strides = tensor.stride()
    planar = is_planar(tensor)
    width = 1 if planar else vector(tensor, group_channels, sample, *strides)
    if planar:
        strides[-1] = known_if_one(strides[-1])
    else:
        channel = known_if_one(channel)
    return Map(tensor, channel, (sample, *strides), constant(width), constant(planar))


@functools.lru_cache(maxsize=1024)
def as_phase(phase: geometry.Phase) -> PhaseArgument:
    """The compiler knows where a layer's own numbers are 1, but nothing of the map's sizes."""
    rows, taps, sizes, origins, steps, reaches = zip(*phase.legs, strict=True)
    taps, steps, reaches = (
        tuple(map(known_if_one, each)) for each in (tuple(map(len, taps)), steps, reaches)
    )
    padding = constant(phase.padding_mode)
    return PhaseArgument(tuple(map(len, rows)), taps, sizes, origins, steps, reaches, padding)


@functools.lru_cache(maxsize=1024)
def farthest(phase: geometry.Phase) -> int:
    """A bound on the coordinates that it computes, padding included."""
    return max(
        abs(leg.origin) + (len(leg.rows) + 8) * leg.step + len(leg.taps) * abs(leg.reach) + leg.size
        for leg in phase.legs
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


def by_output(weight: Tensor, groups: int, inputs_first: bool) -> Tensor:
    """A view [groups, outputs, inputs, *kernel], whether the weight is a transposed one or not."""
    grouped = weight.unflatten(0, (groups, -1))
    return grouped.transpose(1, 2) if inputs_first else grouped


def taps_of(weight: Tensor, phase: geometry.Phase) -> Tensor:
    """A view of the taps that `phase` uses, on the last axes."""
    taps = phase.kernel_coordinates
    if tuple(map(len, taps)) == weight.shape[-len(taps) :]:
        return weight
    whole = [slice(None)] * (weight.ndim - len(taps))
    return weight[(*whole, *(slice(each.start, None, each.step) for each in taps))]


def packed(grouped: Tensor) -> Tensor:
    """[groups, outputs, *kernel, inputs], copied on every call unless it is channels-last."""
    return grouped.movedim(2, -1).contiguous()


def row_arguments(region: Region | None, total: int) -> dict[str, Any]:
    """For a kernel that takes the region's rows, or all `total`."""
    listed, counted = (None, None) if region is None else (region.listed(), region.counted())
    return {"listed": listed, "counted": counted, "total": total}
