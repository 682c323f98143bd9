"""A pruned weight of one tap at so few positions that they fill no vector: a linear layer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm import plan, tiling
from skimconv.backends.llvm.matvec.kernel import BLOCK, SUMS, matvec
from skimconv.backends.llvm.plan import KernelPlan, Work
from skimconv.backends.torch.dense import delivered
from skimconv.core.cache import lazy
from skimconv.core.layout import TensorSpec
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost
from skimconv.core.problem import Conv, ConvInputs
from skimconv.core.region import Region
from skimconv.jit.kernel import Launch
from skimconv.jit.links import Link
from skimconv.jit.types import TYPE_OF
from skimconv.operands.pattern import Pattern

_MOST_POSITIONS = 16
_MOST_VECTORS = 4  # that share an expansion
_PRODUCT_CYCLES, _ROW_CYCLES = 2.2, 37.0
_EXPANSION_CYCLES, _BLOCK_CYCLES, _VALUE_CYCLES = 2.5, 1.1, 0.6


class _CompressedRows(NamedTuple):
    starts: Tensor
    columns: Tensor
    order: Tensor | None  # of the values, unless they are row-major


def _column_dtype(inputs: int) -> torch.dtype:
    return torch.int16 if inputs < 1 << 15 else torch.int32


def _compressed(pattern: Pattern) -> _CompressedRows:
    positions, (outputs, inputs), order = pattern.positions, pattern.shape[:2], None
    if not (np.diff(positions.numpy()) > 0).all():
        positions, order = positions.sort()
    starts = np.searchsorted(positions.numpy(), np.arange(outputs + 1) * inputs)
    return _CompressedRows(
        torch.from_numpy(starts), (positions % inputs).to(_column_dtype(inputs)), order
    )


def _bitmap(pattern: Pattern) -> Tensor:
    outputs, inputs = pattern.shape[:2]
    flags = np.zeros((outputs, inputs), bool)
    flags.reshape(-1)[pattern.positions.numpy()] = True
    whole = flags[:, : inputs - inputs % (BLOCK * SUMS)]
    return torch.from_numpy(np.packbits(whole, 1, "little"))


def _is_rows(spec: TensorSpec) -> bool:
    """Whether it lies as a dense [positions, channels]."""
    step = 1
    for dim in 1, *range(len(spec.shape) - 1, 1, -1), 0:
        if spec.shape[dim] > 1 and spec.strides[dim] != step:
            return False
        step *= spec.shape[dim]
    return True


class MatVec(KernelPlan):
    name, route, skips = "matvec", "pruned", False
    expands = False

    @staticmethod
    def product_cycles(conv: Conv, machine: Machine) -> float | None:
        return None if conv.nonzeros is None else _PRODUCT_CYCLES * conv.nonzeros * conv.positions

    @classmethod
    def estimate(cls, problem: Conv, machine: Machine) -> Cost | None:
        x, out, geometry = problem.x, problem.out, problem.geometry
        if (
            (cycles := cls.product_cycles(problem, machine)) is None
            or problem.has_residual
            or problem.positions > _MOST_POSITIONS
            or (geometry.groups, geometry.transposed) != (1, False)
            or any((a.kernel, a.stride, a.before, a.after) != (1, 1, 0, 0) for a in geometry.axes)
            or not (_is_rows(x) and _is_rows(out) and x.shape[1] < 1 << 31)
        ):
            return None
        return plan.cost(problem, machine, 0, cycles + _ROW_CYCLES * out.elements)

    @lazy
    def _launch(self) -> tuple[Launch, int]:
        conv, inputs, outputs = self.problem, self.problem.x.shape[1], self.problem.out.shape[1]
        products = 32 * conv.positions * (conv.nonzeros or 0)
        chunk = tiling.ceil_div(outputs, tiling.task_count(products, self.machine.threads))
        types = TYPE_OF[conv.x.dtype], TYPE_OF[_column_dtype(inputs)]
        sizes = {"vectors": conv.positions, "inputs": inputs, "outputs": outputs, "chunk": chunk}
        together = conv.positions if conv.positions < 3 else _MOST_VECTORS
        variant = matvec(*types, conv.activation, self.expands, together if self.expands else 1)
        launch = variant.prepare(**sizes)
        return launch, tiling.ceil_div(outputs, chunk)

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        x, values, bias, pattern, *_ = inputs
        assert pattern is not None
        kept = pattern.kept("matvec", 2)
        starts, columns, order = kept.obtain("rows", lambda: _compressed(pattern))
        values = values.contiguous() if order is None else values.index_select(0, order)
        tensors = {
            "x": x if x.itemsize > 2 else x.float(),
            "values": values,
            "bias": bias,
            "out": out,
        }
        bitmap = kept.obtain("bitmap", lambda: _bitmap(pattern)) if self.expands else None
        yield *self._launch, {**tensors, "starts": starts, "columns": columns, "bitmap": bitmap}

    def run(self, inputs: ConvInputs, out: Tensor | None, region: Region | None) -> Tensor:
        if region is None:
            return super().run(inputs, out, None)
        return delivered(super().run(inputs, None, None), self.problem, out, region)

    def launches(
        self, inputs: ConvInputs, out: Tensor, region: Region | None = None
    ) -> Sequence[Link] | None:
        is_copied = out.itemsize == 2 or region is not None
        return None if is_copied else super().launches(inputs, out)


class ExpandingMatVec(MatVec):
    """Its time hardly depends on the density, but it reads only the non-zeros and a bitmap."""

    name, expands = "expanding_matvec", True

    @staticmethod
    def product_cycles(conv: Conv, machine: Machine) -> float | None:
        if conv.nonzeros is None or conv.x.dtype == torch.float64 or not machine.expands:
            return None
        expansions = tiling.ceil_div(conv.positions, _MOST_VECTORS)
        each = _EXPANSION_CYCLES * expansions + _BLOCK_CYCLES * conv.positions
        return each * conv.weight.elements / BLOCK + _VALUE_CYCLES * conv.nonzeros
