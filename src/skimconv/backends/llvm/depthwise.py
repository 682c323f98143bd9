"""Launches the depthwise kernels: one input channel in each group, and any number of outputs.

Padding is zeros.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.llvm import depthwise_plan
from skimconv.backends.llvm.jit import threads
from skimconv.backends.llvm.jit.kernel import Launch, planned
from skimconv.backends.llvm.jit.target import current_target
from skimconv.backends.llvm.jit.types import TYPE_OF
from skimconv.backends.llvm.kernels.depthwise import depthwise, depthwise_backward
from skimconv.backends.llvm.rows import ActiveRows
from skimconv.geometry import Geometry
from skimconv.operands import allocate
from skimconv.operands.layout import Form, dense_form, form_of, is_channels_last

_MOST_STRIDE = 8
_MOST_SPAN = 1 << 16
_PLANAR_AHEAD = 128  # elements


def suits(geometry: Geometry, in_channels: int) -> bool:
    """Scratch holds whole stretches of lines, so taps and outputs must not lie far apart."""
    last = geometry.axes[-1]
    return (
        geometry.groups == in_channels
        and last.stride <= _MOST_STRIDE
        and last.window + last.before <= _MOST_SPAN
    )


def _describe(name: str, tensor: Form, made: depthwise_plan.Plan) -> dict[str, Any]:
    is_image = len(tensor.shape) > 3 and not tensor.is_planar
    return {
        f"{name}_sample": tensor.strides[0],
        f"{name}_channel": tensor.strides[1],
        f"{name}_pixel": tensor.strides[-1],
        f"{name}_repeat": made.arguments["channels"] // tensor.shape[1],
        f"{name}_ahead": tensor.strides[-2]
        if is_image
        else _PLANAR_AHEAD
        if tensor.is_planar
        else 16 * tensor.strides[-1],
        f"{name}_lane_offsets": made.block_channels,
    }


def _layouts(source: Form, target: Form) -> tuple[bool, bool]:
    return source.strides[-1] == 1, target.strides[-1] == 1


@planned
def _plan_forward(
    x: Form, out: Form, geometry: Geometry, masked: bool
) -> tuple[Launch, depthwise_plan.Plan]:
    made = depthwise_plan.make(x, out, out, geometry, masked, current_target(), threads.count())
    launch = depthwise(TYPE_OF[x.dtype], made.slide, _layouts(x, out)).prepare(
        biases=made.block_channels,
        mask_sample=math.prod(out.shape[2:]),
        **made.arguments,
        **_describe("source", x, made),
        **_describe("target", out, made),
    )
    return launch, made


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    active: ActiveRows | None,
    out: Tensor,
) -> None:
    """Write the active positions of `out`. No operand is empty."""
    launch, made = _plan_forward(form_of(x), form_of(out), geometry, active is not None)
    launch(
        made.tasks,
        source=x,
        target=out,
        weight=weight.contiguous(),
        bias=None if bias is None else bias.contiguous(),
        mask=None if active is None else active.flags,
    )


@planned
def _plan_backward(
    grad: Form, x: Form, grad_x: Form, geometry: Geometry
) -> tuple[Launch, depthwise_plan.Plan]:
    adjoint = geometry.adjoint()
    made = depthwise_plan.make(grad, grad_x, x, adjoint, False, current_target(), threads.count())
    launch = depthwise_backward(TYPE_OF[x.dtype], made.slide, _layouts(grad, x)).prepare(
        totals=made.block_channels * (geometry.taps + 1),
        **made.arguments,
        **_describe("source", grad, made),
        **_describe("target", grad_x, made),
        **_describe("partner", x, made),
    )
    return launch, made


def gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    active: ActiveRows | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those of `x`, `weight` and the bias that are wanted."""
    for_x, for_weight, for_bias = wanted
    channels, inputs = grad.shape[1], x.shape[1]
    if active is not None:
        grad = torch.where(active.flags, grad, 0)
    # With a multiplier each output channel first gets an input gradient of its own.
    shape, channels_last = (x.shape[0], channels, *x.shape[2:]), is_channels_last(x)
    grad_x = allocate.empty(x, shape, channels_last) if for_x else None
    target = dense_form(shape, channels_last, x.dtype) if grad_x is None else form_of(grad_x)
    launch, made = _plan_backward(form_of(grad), form_of(x), target, geometry)
    sums = None
    if for_weight or for_bias:
        sums = x.new_empty((made.parts, channels, geometry.taps + 1), dtype=allocate.wide_dtype(x))
    launch(
        made.tasks,
        source=grad,
        target=grad_x,
        partner=None if sums is None else x,
        weight=weight.contiguous(),
        sums=sums,
        for_bias=int(for_bias),
    )
    if grad_x is not None and channels != inputs:
        grad_x = grad_x.unflatten(1, (inputs, -1)).sum(2)
    grad_weight = grad_bias = None
    if sums is not None and for_weight:
        grad_weight = sums[:, :, :-1].sum(0).view(weight.shape).to(x.dtype)
    if sums is not None and for_bias:
        grad_bias = sums[:, :, -1].sum(0).to(x.dtype)
    return grad_x, grad_weight, grad_bias
