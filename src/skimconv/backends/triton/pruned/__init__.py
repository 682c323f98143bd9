"""A pruned weight, as a list of non-zeros for each output channel."""

from typing import Any

import torch
from torch import Tensor

from skimconv.backends.adapters import ByAdjoint
from skimconv.backends.triton import tiles
from skimconv.backends.triton.arguments import (
    as_epilogue,
    as_map,
    as_phase,
    farthest,
    index_type,
    row_arguments,
)
from skimconv.backends.triton.launch import card_of, ceil_div, launch
from skimconv.backends.triton.pruned import kernel as kernels
from skimconv.backends.triton.pruned.kernel import Entries
from skimconv.core.layout import rows_of
from skimconv.core.machine import Machine
from skimconv.core.memory import wide_dtype
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Conv, ConvInputs, GradientInputs
from skimconv.core.region import Region
from skimconv.geometry import Geometry, Phase
from skimconv.operands.pattern import Pattern

_ROWS, ENTRIES = 128, 8
_UNTIMED_SECONDS = 1e6  # only timing can show that it beats a dense weight


def by_output(
    numbers: Tensor, outputs: Tensor, inputs: Tensor, taps: Tensor, count: int
) -> Entries:
    """The values of these `numbers`, sorted by their `count` output channels."""
    outputs, order = outputs.sort(stable=True)
    starts = torch.searchsorted(outputs, torch.arange(count + 1, device=outputs.device))
    return Entries(starts, numbers[order], outputs, inputs[order], taps[order])


def _entries(pattern: Pattern, geometry: Geometry, phase: Phase, out_channels: int) -> Entries:
    """Packed once for each pattern, whatever the size of the input."""
    key = __name__, geometry.groups, geometry.transposed, phase.kernel_coordinates
    if key not in pattern.cache:
        first, second, *kernel = pattern.indices()
        second = second + first // (pattern.shape[0] // geometry.groups) * pattern.shape[1]
        is_used, taps = first >= 0, torch.zeros_like(first)
        for at, own in zip(kernel, phase.kernel_coordinates, strict=True):
            is_used &= (at >= own.start) & ((at - own.start) % own.step == 0)
            taps = taps * len(own) + (at - own.start) // own.step
        (numbers,) = is_used.nonzero(as_tuple=True)
        outputs, inputs = (second, first) if geometry.transposed else (first, second)
        found = by_output(numbers, outputs[numbers], inputs[numbers], taps[numbers], out_channels)
        if first.is_cuda:
            torch.cuda.current_stream(first.device).synchronize()  # other streams may read it next
        pattern.cache[key] = found
    entries: Entries = pattern.cache[key]
    return entries


def _arguments(x: Tensor, out: Tensor, phase: Phase, region: Region | None) -> dict[str, Any]:
    return {
        "x": as_map(x, 1),
        "phase": as_phase(phase),
        "INDEX": index_type(x, out, farthest(phase), phase.taps),
        "ROWS": _ROWS,
        "ENTRIES": ENTRIES,
        **row_arguments(None if region is None else region.of(phase), len(x) * phase.rows),
    }


def _cost(conv: Conv) -> Cost | None:
    applies = conv.nonzeros is not None and conv.is_zero_padded
    return Cost.flat(_UNTIMED_SECONDS) if applies else None


class Pruned(Plan[Conv, ConvInputs, Tensor]):
    name, solves, route = "pruned", Conv, "pruned"

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        return _cost(problem)

    def run(self, inputs: ConvInputs, out: Tensor | None, region: Region | None) -> Tensor:
        (x, values, bias, pattern, residual, *_), geometry = inputs, self.problem.geometry
        assert pattern is not None
        out = self.problem.fresh(x, region is not None) if out is None else out
        x, outputs = _staged(x, region), out.shape[1]
        for phase in geometry.phases():
            needed = ceil_div(len(x) * phase.rows, _ROWS) * outputs
            added = None if residual is None else rows_of(residual, phase)
            launch(
                kernels.pruned,
                min(needed, 4 * card_of(x.device).programs),
                x.device,
                values=values.contiguous(),
                entries=_entries(pattern, geometry, phase, outputs),
                out=as_map(rows_of(out, phase), 1),
                epilogue=as_epilogue(bias, added, self.problem.activation),
                outputs=outputs,
                **_arguments(x, out, phase, region),
            )
        return out


def _staged(x: Tensor, region: Region | None) -> Tensor:
    """Threads run along positions, so where all are read, a planar copy pays."""
    return x.contiguous() if region is None and x.stride(1) == 1 else x


class PrunedGradients(ByAdjoint):
    name = "pruned"

    @staticmethod
    def estimate_weight(conv: Conv, machine: Machine) -> Cost | None:
        return _cost(conv)

    def of_weight(self, inputs: GradientInputs, region: Region | None) -> Tensor:
        grad, x = (_staged(each, region) for each in inputs[:2])
        pattern, geometry = inputs.pattern, self.problem.conv.geometry
        assert pattern is not None
        phases = geometry.phases()
        steps = ceil_div(len(x) * phases[0].rows, _ROWS)
        parts = tiles.parts(max(ceil_div(pattern.nnz, ENTRIES), 1), steps, card_of(x.device))
        partial = x.new_zeros((parts, pattern.nnz), dtype=wide_dtype(x))
        for phase in phases:
            entries = _entries(pattern, geometry, phase, grad.shape[1])
            launch(
                kernels.pruned_gradient,
                parts * ceil_div(len(entries.numbers), ENTRIES),
                x.device,
                grad=as_map(rows_of(grad, phase), 1),
                entries=entries,
                partial=partial,
                entry_count=len(entries.numbers),
                value_count=pattern.nnz,
                parts=parts,
                **_arguments(x, grad, phase, region),
            )
        return partial.sum(0).to(x.dtype)
