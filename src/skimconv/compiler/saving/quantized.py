"""A layer's weight as a file holds it in integers."""

import torch
from torch import Tensor

from skimconv.compiler.instruction import MOST_PRUNED_DENSITY
from skimconv.operands.pattern import Pattern
from skimconv.ops.quantization import check_dequantize


def compacted(integers: Tensor, zero: Tensor, axis: int) -> tuple[Tensor, Tensor] | None:
    """The integers that stand for other weights than 0, and their positions; if they are few."""
    if integers.is_meta or not integers.ndim:
        return None
    is_kept = integers != _along(zero, axis, integers.ndim)
    if not 0 < is_kept.count_nonzero() <= MOST_PRUNED_DENSITY * integers.numel():
        return None
    positions = Pattern.of_nonzeros(is_kept).positions
    return integers.take(positions), positions


def expanded(
    values: Tensor, positions: Tensor, shape: list[int], scale: Tensor, zero: Tensor, axis: int
) -> Tensor:
    """All the integers, from what `compacted` gave or a file says that it did."""
    if positions.dtype != torch.int64 or values.shape != positions.shape:
        raise ValueError("a quantized weight must have an int64 position for each of its values")
    pattern = Pattern(shape, positions)
    check_dequantize(values.new_empty(()).expand(shape), scale, zero, axis)
    integers = values.new_empty(shape).copy_(_along(zero, axis, len(shape)))
    integers.view(-1)[pattern.positions] = values
    return integers


def _along(zero: Tensor, axis: int, rank: int) -> Tensor:
    return zero.reshape(len(zero), *[1] * (rank - 1 - axis % rank)) if zero.ndim else zero
