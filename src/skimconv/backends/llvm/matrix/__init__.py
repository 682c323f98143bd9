"""A model's 1 x 1 convolutions and linear layers, with the gate or activation before them."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from skimconv.backends.llvm import conv as direct
from skimconv.backends.llvm import plan, pointwise, rows, tiling
from skimconv.backends.llvm.matrix.kernel import matrix
from skimconv.backends.llvm.matrix.product import Matrix, is_pointwise, row_stride, wide_bytes
from skimconv.backends.llvm.plan import KernelPlan, Launches, Work
from skimconv.backends.llvm.tiles import unrolled
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core.cache import lazy
from skimconv.core.machine import Machine
from skimconv.core.operations import Formula
from skimconv.core.plan import Cost
from skimconv.core.problem import Apply, Conv, ConvInputs, Fused
from skimconv.core.region import Region
from skimconv.jit.kernel import CACHE_LINE, Launch
from skimconv.jit.types import TYPE_OF

_SLOWNESS, _WIDENING_SLOWNESS = 1.15, 1.8
_TASKS_PER_THREAD = 4
_ROWS_WORTH_WEIGHTS = 48  # for each thread, which then reads all weights and only its own rows


class _Work:
    """How a product is cut into tasks."""

    def __init__(self, conv: Conv, machine: Machine, x_row: int) -> None:
        self._conv, self._machine, self._x_row = conv, machine, x_row
        self._size = wide_bytes(conv.x.dtype)
        each = ceil_div(conv.positions, machine.threads)
        self.matrix = Matrix.of(
            conv, machine, each if self._by_rows(conv.positions) else conv.positions
        )

    def _by_rows(self, count: int) -> bool:
        """Whether threads share out the rows, and not the panels."""
        conv, machine, each = self._conv, self._machine, count // self._machine.threads
        is_narrow = conv.out.shape[1] < 4 * machine.threads * machine.lanes(conv.x.dtype)
        is_light = conv.weight.elements * self._size <= machine.l2_bytes // 2
        return each >= _ROWS_WORTH_WEIGHTS * (1 if is_light else 4) or (is_narrow and each >= 4)

    def split(self, count: int, is_prepared: bool) -> tuple[int, dict[str, int]]:
        """The tasks for `count` rows, and their arguments."""
        matrix, size, l2, threads = (
            self.matrix,
            self._size,
            self._machine.l2_bytes,
            self._machine.threads,
        )
        height, depth = matrix.shape.tile.rows, matrix.depth
        most = min(tiling.task_count(count * matrix.elements, threads), _TASKS_PER_THREAD * threads)
        tiles, steps = (
            ceil_div(count, height),
            2 * ceil_div(depth, unrolled(TYPE_OF[self._conv.x.dtype])),
        )
        is_long = count * (depth + matrix.outputs) * size > threads * l2 // 2
        fetches_rows = is_long and matrix.elements * size <= l2 // 4
        # Rows come back from L3 far more gently than weights, so the weights pass only once.
        room = l2 // 4 if is_prepared else 2 * l2
        room = self._machine.l1_bytes // 4 if fetches_rows else room
        fitting = max(room // (height * depth * size), 1 if fetches_rows else 8)
        sharers = min(threads, most) if self._by_rows(count) else 1
        block = ceil_div(tiles, sharers * ceil_div(tiles, sharers * fitting))
        blocks = ceil_div(tiles, block)
        chunk_blocks = ceil_div(blocks, most) if sharers > 1 else blocks
        chunks = ceil_div(blocks, chunk_blocks)
        slabs = min(matrix.panels, max((min(most, threads) if is_prepared else most) // chunks, 1))
        if fetches_rows:
            pace = ceil_div(
                height * self._x_row * self._conv.x.dtype.itemsize, steps * matrix.panels
            )
        else:
            panel = (1 + depth) * matrix.shape.tile.vectors * matrix.lanes * size
            pace = ceil_div(panel, steps * block) if panel <= l2 // 2 else 0
        return chunks * slabs, {
            "count": count,
            "chunk": block * height,
            "chunk_blocks": chunk_blocks,
            "slabs": slabs,
            "pace": min(pace, CACHE_LINE),
            "fetches_rows": int(fetches_rows),
        }

    def fixed(self) -> dict[str, Any]:
        strides = {"x_row": self._x_row, "out_row": row_stride(self._conv.out)}
        return strides | self.matrix.arguments("matrix")

    def of(
        self, launch: Launch, inputs: ConvInputs, out: Tensor, region: Region | None, **more: Any
    ) -> Work:
        count = self._conv.positions if region is None else region.count
        if not count:
            return launch, 0, {}
        tasks, arguments = self.split(count, bool(more))
        listed, weights = None if region is None else region.listed(), self.matrix.packed(inputs)
        tensors = {"x": inputs.x, "out": out, "residual": inputs.residual, "matrix": weights}
        return launch, tasks, arguments | tensors | more | {"rows": listed}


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
    def _prepared(self) -> tuple[_Work, Launch]:
        conv = self.problem
        work = _Work(conv, self.machine, row_stride(conv.x) or 0)
        variant = matrix(TYPE_OF[conv.x.dtype], work.matrix.shape)
        return work, variant.prepare(prepared=0, **work.fixed())

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        work, launch = self._prepared
        yield work.of(launch, inputs, out, region)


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
        if (
            own is None
            or row_stride(conv.out) is None
            or any(x.is_planar for x in first.inputs if x.shape)
        ):
            return None
        _, split = _Work(conv, machine, 0).split(conv.positions, is_prepared=True)
        cycles = _cycles(conv, machine, is_widened=False)
        cost = plan.cost(conv, machine, cycles, direct.weight_cycles(conv))
        more = own.variable * split["slabs"] / 2
        return Cost(cost.whole + more, cost.fixed, cost.variable + more)

    @lazy
    def _prepared(self) -> tuple[_Work, Launch]:
        (first, conv), machine = self.problem.parts, self.machine
        assert isinstance(first, Apply)
        assert isinstance(conv, Conv)
        assert isinstance(first.operation, Formula)
        lanes, (batch, channels, *spatial) = (
            machine.lanes(conv.x.dtype),
            rows.extents(conv.x.shape, first.inputs),
        )
        pitch = (
            ceil_div(channels.size, lanes) | 1
        ) * lanes  # which spreads rows over the cache's sets
        work = _Work(conv, machine, pitch)
        found = [rows.access(x, n, [channels]) for n, x in enumerate(first.inputs)]
        variant = matrix(
            TYPE_OF[conv.x.dtype],
            work.matrix.shape,
            first.operation,
            (*(each for each, _ in found),),
        )
        most = max(machine.l2_bytes // (4 * wide_bytes(conv.x.dtype) * channels.size), 64)
        return work, variant.prepare(
            prepared=most * pitch,
            **{f"tensor{n}_step": step for n, (_, step) in enumerate(found)},
            **rows.describe_rows(rows.merged([batch, *spatial], len(found))),
            **work.fixed(),
        )

    def work(self, inputs: Sequence[Any], out: Tensor, region: Region | None) -> Iterator[Work]:
        (work, launch), tensors = self._prepared, {f"tensor{n}": x for n, x in enumerate(inputs[0])}
        yield work.of(launch, inputs[1], out, region, **tensors)
