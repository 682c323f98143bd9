"""Lists of tensors, in which exporters collect the parts of a split or the turns of a loop."""

import numpy as np
import torch
from torch import Tensor

from skimconv.compiler.onnx.operators.table import operator
from skimconv.compiler.onnx.values import Array, Operand, number


@operator("SequenceEmpty")
def empty(*, dtype: int = 1) -> list[Tensor]:
    return []


@operator("SequenceConstruct")
def construct(*parts: Operand) -> list[Operand]:
    return [*parts]


@operator("SequenceAt")
def part_at(parts: list[Operand], position: Operand) -> Operand:
    return parts[int(number(position))]


@operator("SequenceLength")
def length(parts: list[Operand]) -> Array:
    return np.array(len(parts), np.int64)


@operator("SequenceInsert")
def insert(parts: list[Operand], part: Operand, position: Operand | None = None) -> list[Operand]:
    at = len(parts) if position is None else number(position)
    return [*parts[:at], part, *parts[at:]]


@operator("SplitToSequence")
def split_up(
    x: Tensor, split: list[int] | int | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if split is None and not keepdims:
        return [*x.unbind(axis)]
    return [*x.split(1 if split is None else split, axis)]


@operator("ConcatFromSequence")
def concat(parts: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(parts, axis) if new_axis else torch.cat(parts, axis)
