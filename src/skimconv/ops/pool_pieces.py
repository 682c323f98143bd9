"""Pools a very long axis a piece at a time.

A backend's tables take up to 90 bytes for each position of an axis while they are made. Beside a
map that is nothing, but beside a single long line it is many times the job.
"""

import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skimconv.backends.torch.limits import check_pooled_axes
from skimconv.core import memory
from skimconv.geometry import Pooling

_LONGEST_WHOLE = 1 << 22
_FEWEST_LINES = 16  # along the axis, that together outweigh its tables
_MOST_PIECES = 64  # since each may read the whole input, where windows are dilated


def tables_outweigh(pooling: Pooling, like: Tensor, spreads: bool) -> bool:
    """Tables list the outputs, and the inputs too where an average `spreads` its gradient."""
    if pooling.longest_axis <= _LONGEST_WHOLE:
        return False
    longest = pooling.longest_axis if spreads else max(pooling.output_shape)
    cells = max(math.prod(pooling.input_shape), math.prod(pooling.output_shape))
    return longest > max(_LONGEST_WHOLE, math.prod(like.shape[:2]) * cells // _FEWEST_LINES)


class _Piece(NamedTuple):
    dim: int
    inputs: range
    outputs: range
    pooling: Pooling | None  # None if its windows lie wholly in the padding

    def of_input(self, x: Tensor) -> Tensor:
        return x.narrow(self.dim, self.inputs.start, len(self.inputs))

    def of_output(self, y: Tensor) -> Tensor:
        return y.narrow(self.dim, self.outputs.start, len(self.outputs))


def _pieces(pooling: Pooling) -> Iterator[_Piece]:
    lengths = [max(axis.input, axis.output) for axis in pooling.axes]
    number = lengths.index(pooling.longest_axis)
    axis = pooling.axes[number]
    axes: list[Any] = list(pooling.axes)  # a piece has all that the backends' tables need
    size = -(-axis.output // _MOST_PIECES)
    for start in range(0, axis.output, size):
        outputs = range(start, min(start + size, axis.output))
        if inputs := axis.inputs_of(outputs):
            axes[number] = axis.piece(outputs)
        yield _Piece(
            2 + number, inputs, outputs, pooling._replace(axes=tuple(axes)) if inputs else None
        )


class InPieces(NamedTuple):
    """Stands for `kernels`, a backend's `pool` module."""

    kernels: ModuleType

    def max_pool(
        self, x: Tensor, pooling: Pooling, channels_last: bool, with_indices: bool
    ) -> tuple[Tensor, Tensor | None]:
        y = _blank_output(x, pooling, channels_last, x.dtype)
        indices = _blank_output(x, pooling, channels_last, torch.int64) if with_indices else None
        for piece in _pieces(pooling):
            if piece.pooling is None:
                piece.of_output(y).fill_(-math.inf)
                if indices is not None:
                    piece.of_output(indices).fill_(-1)
                continue
            part = piece.of_input(x)
            maxima, found = self.kernels.max_pool(part, piece.pooling, channels_last, with_indices)
            piece.of_output(y).copy_(maxima)
            if indices is not None:
                _write_indices(indices, found, piece, x.shape)
        return y, indices

    def max_pool_gradient(
        self, grad: Tensor, indices: Tensor, pooling: Pooling, channels_last: bool
    ) -> Tensor:
        """At once, since the indices stand in for the tables."""
        found: Tensor = self.kernels.max_pool_gradient(grad, indices, pooling, channels_last)
        return found

    def avg_pool(self, x: Tensor, pooling: Pooling, channels_last: bool) -> Tensor:
        y = _blank_output(x, pooling, channels_last, x.dtype)
        for piece in _pieces(pooling):
            if piece.pooling is None:
                piece.of_output(y).zero_()
            else:
                averages = self.kernels.avg_pool(piece.of_input(x), piece.pooling, channels_last)
                piece.of_output(y).copy_(averages)
        return y

    def avg_pool_gradient(self, grad: Tensor, pooling: Pooling, channels_last: bool) -> Tensor:
        shape, wide = (*grad.shape[:2], *pooling.input_shape), memory.wide_dtype(grad)
        total = memory.zeros(grad, shape, channels_last, wide)
        for piece in _pieces(pooling):
            if piece.pooling is not None:
                part = piece.of_output(grad).to(wide)
                share = self.kernels.avg_pool_gradient(part, piece.pooling, channels_last)
                piece.of_input(total).add_(share)
        return total.to(grad.dtype)


def _blank_output(x: Tensor, pooling: Pooling, channels_last: bool, dtype: torch.dtype) -> Tensor:
    check_pooled_axes(pooling)
    return memory.empty(x, (*x.shape[:2], *pooling.output_shape), channels_last, dtype)


def _write_indices(indices: Tensor, found: Tensor, piece: _Piece, shape: torch.Size) -> None:
    """Flat indices into a piece's input become indices into all of `shape`. -1 stays."""
    inner, kept = math.prod(shape[piece.dim + 1 :]), len(piece.inputs)
    moved = torch.add(found, piece.inputs.start * inner, out=piece.of_output(indices))
    if piece.dim > 2:
        moved += found // (kept * inner) * ((shape[piece.dim] - kept) * inner)
    if found.min() < 0:
        moved.masked_fill_(found < 0, -1)
