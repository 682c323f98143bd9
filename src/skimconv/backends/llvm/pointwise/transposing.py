"""Formulas and copies whose result has another innermost axis than their inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from skimconv.backends.adapters import Adapter
from skimconv.backends.llvm import rows
from skimconv.backends.llvm.plan import ApplyPlan, Work
from skimconv.backends.llvm.pointwise import Elementwise
from skimconv.backends.llvm.pointwise.kernel import transposing
from skimconv.backends.llvm.rows import Extent
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core import memory
from skimconv.core.cache import Cache, lazy
from skimconv.core.layout import dense_spec, in_layout, spec_of
from skimconv.core.machine import Machine
from skimconv.core.operations import COPY, Formula
from skimconv.core.plan import Cost
from skimconv.core.problem import Apply, Conv, ConvInputs
from skimconv.core.region import Region
from skimconv.jit.kernel import Launch
from skimconv.jit.target import current_machine
from skimconv.jit.types import TYPE_OF

_BLOCK = 128  # elements along each side, whose cache lines stay in L2
_SHARE = 0.9  # of the estimate of `Elementwise`, which goes lane by lane here
_COPY_SECONDS, _COPY_CYCLES = 55e-6, 2.5


def _sides(problem: Apply, machine: Machine) -> tuple[Extent, Extent, list[Extent], int] | None:
    """The axes that are innermost in the inputs and in the result, the others, and the lanes."""
    tensors = *problem.inputs, problem.out
    axes = sorted(rows.extents(problem.out.shape, tensors), key=lambda axis: -axis.strides[-1])
    *others, written = rows.merged(axes, len(tensors))
    read = next((axis for axis in others if max(axis.strides[:-1]) == 1), None)
    if read is None or written.strides[-1] != 1 or (shorter := min(read.size, written.size)) < 4:
        return None
    others.remove(read)
    return (
        read,
        written,
        others,
        min(machine.lanes(problem.out.dtype), 1 << shorter.bit_length() - 1),
    )


class Transposing(ApplyPlan):
    name, route, reason = "transposing", "per-pixel", "between two layouts"
    skips = False

    @staticmethod
    def estimate(problem: Apply, machine: Machine) -> Cost | None:
        if (plain := Elementwise.estimate(problem, machine)) is None or not _sides(
            problem, machine
        ):
            return None
        return Cost.flat(plain.whole * _SHARE).without_regions()

    @lazy
    def _launch(self) -> tuple[Launch, int]:
        problem, sides = self.problem, _sides(self.problem, self.machine)
        assert sides is not None
        assert isinstance(problem.operation, Formula)
        (read, written, others, lanes), count = sides, len(problem.inputs) + 1
        # Blocks are two more axes of rows, and two more tensors count where each starts.
        axes = [Extent(size, (*strides, 0, 0)) for size, strides in others]
        blocks = [
            Extent(ceil_div(read.size, _BLOCK), (*[0] * count, _BLOCK, 0)),
            Extent(ceil_div(written.size, _BLOCK), (*[0] * count, 0, _BLOCK)),
        ]
        axes += sorted(blocks, reverse=True)
        found = [rows.access(x, n, [read])[0] for n, x in enumerate(problem.inputs)]
        tasks, arguments = rows.in_chunks(
            rows.size_of(axes), rows.task_count(problem.elements, self.machine)
        )
        launch = transposing(
            problem.operation, (*found,), TYPE_OF[problem.out.dtype], lanes
        ).prepare(
            block=_BLOCK,
            columns=read.size,
            height=written.size,
            out_column=read.strides[-1],
            **{f"tensor{n}_step": 0 for n in range(count - 1)},
            **{f"tensor{n}_row": written.strides[n] for n in range(count - 1)},
            **rows.describe_rows(axes),
            **arguments,
        )
        return launch, tasks

    def work(self, inputs: Sequence[Tensor], out: Tensor, region: Region | None) -> Iterator[Work]:
        assert region is None
        yield *self._launch, {"out": out} | {f"tensor{n}": x for n, x in enumerate(inputs)}


_copies: Cache[object, Transposing | None] = Cache(256)


def channels_last(x: Tensor) -> Tensor:
    if (key := (spec := spec_of(x), machine := current_machine())) not in _copies:
        copying = Apply(COPY, (spec,), dense_spec(x.shape, True, x.dtype))
        _copies.put(key, Transposing(copying, machine) if _sides(copying, machine) else None)
    if (plan := _copies.get(key)) is None:
        return in_layout(x, channels_last=True)
    return plan.run([x], memory.empty(x, x.shape, channels_last=True), None)


class ChannelsLast(Adapter):
    """A planar input as a channels-last copy."""

    name, solves = "channels_last({0.name})", Conv

    @staticmethod
    def adapted(conv: Conv, machine: Machine) -> tuple[Conv, float] | None:
        if not conv.x.is_planar:
            return None
        seconds = _COPY_SECONDS + machine.seconds(_COPY_CYCLES * conv.x.elements)
        return replace(conv, x=dense_spec(conv.x.shape, True, conv.x.dtype)), seconds

    def run(self, inputs: ConvInputs, out: Tensor | None, region: Region | None) -> Tensor:
        y: Tensor = self.inner.run(ConvInputs(channels_last(inputs.x), *inputs[1:]), out, region)
        return y
