"""Checks `mask=` and `out=`, and hands results over in memory that no later call touches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.graph import Value
from skimconv.compiler.program import Program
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
    return not out.is_neg() and (out.is_contiguous() or out.movedim(1, -1).is_contiguous())


def fresh(value: Value, inputs: Sequence[Tensor], is_cleared: bool) -> Tensor:
    """Channels-last if the first input of its rank is, and otherwise contiguous."""
    alike = [x for x in inputs if x.ndim == len(value.shape) >= 3 and x.layout == torch.strided]
    is_last = bool(alike) and alike[0].shape[1] > 1 and is_channels_last(alike[0])
    like = torch.empty(0, dtype=value.dtype, device=value.device)
    return (memory.zeros if is_cleared else memory.empty)(like, value.shape, is_last)


def bind(
    program: Program,
    tensors: dict[Value, Any],
    outs: Sequence[Tensor | None],
    masks: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
) -> list[Tensor]:
    """The tensors to return. Where a kernel can write one itself, it is put among `tensors`."""
    targets = []
    for value, out, flags in zip(program.graph.outputs, outs, masks, strict=True):
        target = fresh(value, inputs, flags is not None) if out is None else out
        if value in program.direct:
            tensors[value] = target if suits_kernels(target) else fresh(value, inputs, False)
        targets.append(target)
    return targets


def deliver(result: Tensor, out: Tensor) -> None:
    """Bring `result` into `out`, unless that is where it is."""
    if result is not out:
        out.copy_(result)
    torch.autograd.graph.increment_version(out)  # which the kernels do not do


def deliver_region(result: Tensor, region: Region | None, out: Tensor) -> None:
    if result is out or region is None:
        deliver(result, out)
    elif Value.like(out).suits_kernels and suits_kernels(out):
        region.copy(result.resolve_neg(), out)
        deliver(out, out)
    else:
        deliver(torch.where(region.flags, result, out), out)
