"""Checks `mask=` and `out=`, and hands results over in memory that no later call touches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.graph import Value
from skimconv.compiler.program import Program
from skimconv.compiler.regions import is_empty
from skimconv.core import memory
from skimconv.core.checks import (
    as_flags,
    check_mask_shape,
    check_memory,
    check_shape,
    check_strided,
    check_writable,
)
from skimconv.core.layout import is_channels_last
from skimconv.core.region import Region
from skimconv.ops.library import standalone


def checked_flags(mask: Any, value: Value) -> Tensor | None:
    if mask is None:
        return None
    check_strided("mask", mask)
    if len(value.shape) < 3:
        raise ValueError(
            f"mask is given for an output of shape {list(value.shape)}, but only an output "
            "[N, C, *spatial] has positions: pass None for this one"
        )
    check_mask_shape(mask.shape, value.shape[0], value.shape[2:])
    if mask.device != value.device:
        raise ValueError(f"mask is on {mask.device}, but must be with its output on {value.device}")
    check_memory(mask=mask)
    return as_flags(mask, value.shape[0], value.shape[2:])


def check_outs(outs: Sequence[Any], values: Sequence[Value], read: Sequence[Tensor | None]) -> None:
    others = {f"input or mask {number}": each for number, each in enumerate(read)}
    for number, (out, value) in enumerate(zip(outs, values, strict=True)):
        if out is None:
            continue
        check_strided("out", out)
        check_shape("out", out, value.shape)
        if out.dtype != value.dtype:
            raise TypeError(f"out is {out.dtype}, but must have its output's dtype, {value.dtype}")
        if out.device != value.device:
            raise ValueError(f"out is on {out.device}, but must be on {value.device}")
        if out.requires_grad:
            raise ValueError("out requires a gradient, but these wrappers are for inference only")
        check_memory(out=out)
        check_writable("out", out, **others)
        others[f"out {number}"] = out


def suits_kernels(out: Tensor) -> bool:
    """Dense in one of the two layouts."""
    is_dense = out.is_contiguous() or (out.ndim > 1 and out.movedim(1, -1).is_contiguous())
    return is_dense and not out.is_neg()


def _is_last(value: Value, inputs: Sequence[Tensor]) -> bool:
    """A result is channels-last if the first input of its rank is, and otherwise contiguous."""
    for x in inputs:
        if x.ndim == len(value.shape) >= 3 and x.layout == torch.strided:
            return x.shape[1] > 1 and is_channels_last(x)
    return False


def fresh(value: Value, inputs: Sequence[Tensor], is_cleared: bool) -> Tensor:
    allocate = memory.zeros if is_cleared else memory.empty
    return allocate(value.stand_in, value.shape, _is_last(value, inputs))


def bind(
    program: Program,
    tensors: dict[Value, Any],
    outs: Sequence[Tensor | None],
    regions: Sequence[Region | None],
    inputs: Sequence[Tensor],
) -> list[Any]:
    """The tensors to return; None for one that a plan will make.

    Where a kernel can write one itself, it is put among `tensors`.
    """
    targets = []
    for value, given, region in zip(program.graph.outputs, outs, regions, strict=True):
        out = given
        if out is None and value in program.fresh and not is_empty(region):
            tensors[value] = program.fresh[value][_is_last(value, inputs)]
        else:
            out = fresh(value, inputs, region is not None) if out is None else out
            if value in program.direct:
                tensors[value] = out if suits_kernels(out) else fresh(value, inputs, False)
        targets.append(out)
    return targets


def deliver(result: Tensor, out: Tensor | None, region: Region | None = None) -> Tensor:
    """Bring the region of `result` into `out`, unless that is where it is."""
    if out is None:
        return standalone(result, ())
    if result is not out and region is None:
        out.copy_(result)
    elif result is not out and region is not None:
        if Value.like(out).suits_kernels and suits_kernels(out):
            region.copy(result.resolve_neg(), out)
        else:
            out.copy_(torch.where(region.flags, result, out))
    torch.autograd.graph.increment_version(out)  # which the kernels do not do
    return out
