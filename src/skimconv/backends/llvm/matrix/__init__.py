"""A model's 1 x 1 convolutions and linear layers, with the gate or activation before them."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from skimconv.backends.llvm import conv as direct
from skimconv.backends.llvm import plan, pointwise, rows
from skimconv.backends.llvm.matrix.blocking import Blocking
from skimconv.backends.llvm.matrix.kernel import matrix
from skimconv.backends.llvm.matrix.product import Matrix, is_pointwise, row_stride
from skimconv.backends.llvm.plan import KernelPlan, Launches, Work
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core.cache import lazy
from skimconv.core.machine import Machine
from skimconv.core.operations import Formula
from skimconv.core.plan import Cost
from skimconv.core.problem import Apply, Conv, ConvInputs, Fused
from skimconv.core.region import Region
from skimconv.jit.kernel import Variant
from skimconv.jit.types import TYPE_OF

_SLOWNESS, _WIDENING_SLOWNESS = 1.15, 1.8


class _Prepared:
    def __init__(self, blocking: Blocking, variant: Variant, **fixed: Any) -> None:
        strides = {"x_row": blocking.x_row, "out_row": row_stride(blocking.conv.out)}
        self._blocking = blocking
        self._launch = variant.prepare(**strides, **blocking.matrix.arguments("matrix"), **fixed)

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None, **more: Tensor) -> Work:
        tasks, split = rows.over_rows(self._blocking.split, self._blocking.conv.positions, region)
        tensors = {
            "x": inputs.x,
            "out": out,
            "residual": inputs.residual,
            "matrix": self._blocking.matrix.packed(inputs),
        }
        return self._launch, tasks, split | tensors | more


def _cycles(conv: Conv, machine: Machine, is_widened: bool) -> float:
    cycles = Matrix.of(conv, machine, conv.positions).cycles(conv.positions) * _SLOWNESS
    cycles *= 2 / machine.fma_per_cycle * (_WIDENING_SLOWNESS if is_widened else 1)
    return cycles + direct.memory_cycles(conv) / 2


class MatrixProduct(KernelPlan):
    name, route, reason = "matrix", "gather", "dense weight"
    prefers_planar = False

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        if not is_pointwise(problem) or None in map(row_stride, (problem.x, problem.out)):
            return None
        cycles = _cycles(problem, machine, problem.x.dtype.itemsize == 2)
        return plan.cost(problem, machine, cycles, direct.weight_cycles(problem))

    @lazy
    def _prepared(self) -> _Prepared:
        conv = self.problem
        blocking = Blocking(conv, self.machine, row_stride(conv.x) or 0, is_prepared=False)
        return _Prepared(blocking, matrix(TYPE_OF[conv.x.dtype], blocking.matrix.shape), prepared=0)

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        yield self._prepared.work(inputs, out, region)


class FormulaAndMatrix(Launches[Fused, Sequence[Any]]):
    """The formula's result never leaves the cache."""

    name, solves, route, reason = "formula_and_matrix", Fused, "gather", "dense weight"
    prefers_planar = False

    @staticmethod
    def estimate(problem: Fused, machine: Machine) -> Cost | None:
        first, conv, *rest = problem.parts
        if rest or not (isinstance(first, Apply) and isinstance(conv, Conv) and is_pointwise(conv)):
            return None
        own = pointwise.Elementwise.estimate(first, machine)
        is_planar = any(x.is_planar for x in first.inputs if x.shape)
        if own is None or is_planar or row_stride(conv.out) is None:
            return None
        _, split = Blocking(conv, machine, 0, is_prepared=True).split(conv.positions)
        cycles = _cycles(conv, machine, is_widened=False)
        cost = plan.cost(conv, machine, cycles, direct.weight_cycles(conv))
        more = own.variable * split["slabs"] / 2  # it is neither stored to memory nor read back
        return Cost(cost.whole + more, cost.fixed, cost.variable + more)

    @lazy
    def _prepared(self) -> _Prepared:
        first, conv = self.problem.parts
        assert isinstance(first, Apply)
        assert isinstance(conv, Conv)
        assert isinstance(first.operation, Formula)
        batch, channels, *spatial = rows.extents(conv.x.shape, first.inputs)
        lanes = self.machine.lanes(conv.x.dtype)
        # An odd number of vectors spreads the rows over the cache's sets.
        pitch = (ceil_div(channels.size, lanes) | 1) * lanes
        blocking = Blocking(conv, self.machine, pitch, is_prepared=True)
        found = [rows.access(x, n, [channels]) for n, x in enumerate(first.inputs)]
        accesses = tuple(each for each, _ in found)
        return _Prepared(
            blocking,
            matrix(TYPE_OF[conv.x.dtype], blocking.matrix.shape, first.operation, accesses),
            prepared=blocking.most_rows() * pitch,
            **{f"tensor{n}_step": step for n, (_, step) in enumerate(found)},
            **rows.describe_rows(rows.merged([batch, *spatial], len(found))),
        )

    def work(self, inputs: Sequence[Any], out: Tensor, region: Region | None) -> Iterator[Work]:
        tensors = {f"tensor{n}": x for n, x in enumerate(inputs[0])}
        yield self._prepared.work(inputs[1], out, region, **tensors)
