"""Algorithms that turn a pooling into one that another algorithm takes, on any backend."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skimconv.backends.torch.pool import tables_outweigh
from skimconv.core import memory, operations
from skimconv.core.checks import check_pooled_axes
from skimconv.core.machine import Machine
from skimconv.core.plan import Algorithm, Cost, Plan, estimate
from skimconv.core.problem import Apply, Pool, Pooled
from skimconv.core.region import Region

_MOST_PIECES = 64  # since each may read the whole input where windows are dilated


class AsPool(Plan[Apply, Sequence[Tensor], Tensor]):
    """A model's pooling, by an algorithm of single calls."""

    name, solves, skips, allocates = "{0.name}", Apply, False, True
    route, reason = "pool", "always the whole map"

    @staticmethod
    def _pool(problem: Apply) -> Pool | None:
        x, pooled = problem.inputs[0], problem.operation
        if not (isinstance(pooled, operations.Pooled) and x.dtype.is_floating_point):
            return None
        return Pool(x.shape[:2], x.dtype, pooled.pooling, x.is_channels_last, pooled.average)

    @classmethod
    def estimate(cls, problem: Apply, machine: Machine, inner: Algorithm) -> Cost | None:
        return estimate(inner, cls._pool(problem), machine)

    def __init__(self, problem: Apply, machine: Machine, inner: Algorithm) -> None:
        super().__init__(problem, machine)
        self._inner = inner.prepare(self._pool(problem), machine)

    def run(self, inputs: Sequence[Tensor], out: Tensor | None, region: Region | None) -> Tensor:
        y: Tensor = self._inner.run((inputs[0], None), None, None)[0]
        return y if out is None else out.copy_(y)


class _Piece(NamedTuple):
    dim: int
    inputs: range
    outputs: range
    plan: Plan[Pool, Pooled, Pooled] | None  # None if its windows lie wholly in the padding

    def of_input(self, x: Tensor) -> Tensor:
        return x.narrow(self.dim, self.inputs.start, len(self.inputs))

    def of_output(self, y: Tensor) -> Tensor:
        return y.narrow(self.dim, self.outputs.start, len(self.outputs))


class InPieces(Plan[Pool, Pooled, Pooled]):
    """Pools a very long axis a piece at a time, where its tables would outweigh it."""

    name, solves, route, skips = "in_pieces({0.name})", Pool, "pool", False

    @staticmethod
    def estimate(problem: Pool, machine: Machine, inner: Algorithm) -> Cost | None:
        """Slower than whatever else applies."""
        return Cost.flat(math.inf) if tables_outweigh(problem) else None

    def __init__(self, problem: Pool, machine: Machine, inner: Algorithm) -> None:
        super().__init__(problem, machine)
        self._inner = inner

    def _pieces(self, dtype: torch.dtype) -> Iterator[_Piece]:
        pooling = self.problem.pooling
        number = [max(axis.input, axis.output) for axis in pooling.axes].index(pooling.longest_axis)
        axis = pooling.axes[number]
        axes: list[Any] = list(pooling.axes)  # a piece has all that the backends' tables need
        size = -(-axis.output // _MOST_PIECES)
        for start in range(0, axis.output, size):
            outputs, plan = range(start, min(start + size, axis.output)), None
            if inputs := axis.inputs_of(outputs):
                axes[number] = axis.piece(outputs)
                part = replace(self.problem, dtype=dtype, pooling=pooling._replace(axes=(*axes,)))
                plan = self._inner.prepare(part, self.machine)
            yield _Piece(2 + number, inputs, outputs, plan)

    def run(self, inputs: Pooled, out: Tensor | None, region: Region | None) -> Pooled:
        x, problem = inputs[0], self.problem
        if problem.backward:
            return self._spread(x), None
        check_pooled_axes(problem.pooling)
        y, indices = problem.fresh(x)
        for piece in self._pieces(x.dtype):
            if piece.plan is None:
                piece.of_output(y).fill_(0 if problem.average else -math.inf)
                if indices is not None:
                    piece.of_output(indices).fill_(-1)
                continue
            part, found = piece.plan.run((piece.of_input(x), None), None, None)
            piece.of_output(y).copy_(part)
            if indices is not None and found is not None:
                _write_indices(indices, found, piece, x.shape)
        return y, indices

    def _spread(self, grad: Tensor) -> Tensor:
        """The gradient of an average. That of a maximum has its indices, and needs no tables."""
        wide = memory.wide_dtype(grad)
        total = memory.zeros(grad, self.problem.shape, self.problem.channels_last, wide)
        for piece in self._pieces(wide):
            if piece.plan is not None:
                part = piece.of_output(grad).to(wide)
                piece.of_input(total).add_(piece.plan.run((part, None), None, None)[0])
        return total.to(grad.dtype)


def _write_indices(indices: Tensor, found: Tensor, piece: _Piece, shape: torch.Size) -> None:
    """Flat indices into a piece's input become indices into all of `shape`. -1 stays."""
    inner, kept = math.prod(shape[piece.dim + 1 :]), len(piece.inputs)
    moved = torch.add(found, piece.inputs.start * inner, out=piece.of_output(indices))
    if piece.dim > 2:
        moved += found // (kept * inner) * ((shape[piece.dim] - kept) * inner)
    if found.min() < 0:
        moved.masked_fill_(found < 0, -1)
