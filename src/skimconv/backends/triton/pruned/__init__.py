"""Launches the kernels for a pruned weight. Padding is zeros; input and output are not empty."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.triton import tiles
from skimconv.backends.triton.arguments import as_epilogue, as_map, as_phase, farthest, index_type
from skimconv.backends.triton.backward import Gradients, gradients_by
from skimconv.backends.triton.launch import card_of, ceil_div, launch
from skimconv.backends.triton.pruned import kernel as kernels
from skimconv.backends.triton.pruned.kernel import Entries
from skimconv.backends.triton.region import ActiveRows, row_arguments
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.layout import rows_of
from skimconv.core.memory import wide_dtype
from skimconv.geometry import Geometry, Phase
from skimconv.operands.pattern import Pattern

_ROWS, ENTRIES = 128, 8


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


def _arguments(x: Tensor, out: Tensor, phase: Phase, active: ActiveRows | None) -> dict[str, Any]:
    return {
        "x": as_map(x, 1),
        "phase": as_phase(phase),
        "INDEX": index_type(x, out, farthest(phase), phase.taps),
        "ROWS": _ROWS,
        "ENTRIES": ENTRIES,
        **row_arguments(None if active is None else active.of(phase), len(x) * phase.rows),
    }


def conv(
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    bias: Tensor | None,
    geometry: Geometry,
    active: ActiveRows | None,
    out: Tensor,
    activation: Activation = IDENTITY,
    residual: Tensor | None = None,
) -> None:
    """Write the active positions of `out`. The rest is as in the dense `conv`."""
    x, outputs = _staged(x, active), out.shape[1]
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
            epilogue=as_epilogue(bias, added, activation),
            outputs=outputs,
            **_arguments(x, out, phase, active),
        )


def _staged(x: Tensor, active: ActiveRows | None) -> Tensor:
    """Threads run along positions, so where all are read, a planar copy pays."""
    return x.contiguous() if active is None and x.stride(1) == 1 else x


def gradients(
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    geometry: Geometry,
    active: ActiveRows | None,
    wanted: Sequence[bool],
) -> Gradients:
    return gradients_by(
        lambda grad, *rest: conv(grad, values, pattern, None, *rest),
        lambda grad: _of_values(
            _staged(grad, active), _staged(x, active), pattern, geometry, active
        ),
        *(grad, x, geometry, active, wanted),
    )


def _of_values(
    grad: Tensor, x: Tensor, pattern: Pattern, geometry: Geometry, active: ActiveRows | None
) -> Tensor:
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
            **_arguments(x, grad, phase, active),
        )
    return partial.sum(0).to(x.dtype)
