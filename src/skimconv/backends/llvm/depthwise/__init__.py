"""Launches the depthwise kernels: one input channel in each group, and any number of outputs.

Padding is zeros.
"""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from skimconv.backends.llvm.depthwise import blocking
from skimconv.backends.llvm.depthwise.blocking import Operands, Plan
from skimconv.backends.llvm.depthwise.sliding_kernel import depthwise, depthwise_backward
from skimconv.backends.llvm.depthwise.stencil_kernel import (
    TOGETHER,
    depthwise_stencil,
    depthwise_stencil_backward,
)
from skimconv.backends.llvm.region import ActiveRows
from skimconv.core import memory
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.layout import TensorSpec, dense_spec, is_channels_last, spec_of
from skimconv.geometry import Geometry
from skimconv.jit import threads
from skimconv.jit.kernel import Launch
from skimconv.jit.plans import planned
from skimconv.jit.target import current_target
from skimconv.jit.types import TYPE_OF

_MOST_STRIDE = 8
_MOST_PADDING = 256  # or a few lines' worth
_PLANAR_AHEAD = 128  # elements


def suits(geometry: Geometry, in_channels: int) -> bool:
    """Scratch holds whole stretches of lines, so taps and outputs must not lie far apart."""
    last = geometry.axes[-1]
    return (
        geometry.groups == in_channels
        and last.stride <= _MOST_STRIDE
        and max(last.window, last.before) <= _MOST_PADDING + 4 * min(last.input, last.output)
    )


def _strides(name: str, tensor: TensorSpec) -> dict[str, Any]:
    return {f"{name}_sample": tensor.strides[0], f"{name}_pixel": tensor.strides[-1]}


def _lane_tensor(name: str, tensor: TensorSpec, made: Plan) -> dict[str, Any]:
    if tensor.is_planar:
        ahead = _PLANAR_AHEAD
    else:  # the next line
        ahead = tensor.strides[-2] if len(tensor.shape) > 3 else 16 * tensor.strides[-1]
    return {
        **_strides(name, tensor),
        f"{name}_channel": tensor.strides[1],
        f"{name}_repeat": made.arguments["channels"] // tensor.shape[1],
        f"{name}_ahead": ahead,
        f"{name}_lane_offsets": made.block_channels,
    }


def _operands(
    source: TensorSpec,
    target: TensorSpec,
    partner: TensorSpec,
    geometry: Geometry,
    masked: TensorSpec,
) -> Operands:
    lanes = current_target().lanes(TYPE_OF[source.dtype])
    return Operands(source, target, partner, geometry, lanes, masked.shape[2:])


@planned
def _plan_forward(
    x: TensorSpec, out: TensorSpec, geometry: Geometry, masked: bool, activation: Activation
) -> tuple[Launch, Plan]:
    dtype, operands = TYPE_OF[x.dtype], _operands(x, out, out, geometry, out)
    if blocking.suits_stencil(operands):
        stencil, made = blocking.stencil(operands, threads.count())
        variant = depthwise_stencil(dtype, stencil, activation)
        tensors = _strides("source", x) | _strides("target", out)
    else:
        slide, made = blocking.packed(operands, masked, current_target(), threads.count())
        variant = depthwise(dtype, slide, (x.strides[-1] == 1, out.strides[-1] == 1), activation)
        tensors = _lane_tensor("source", x, made) | _lane_tensor("target", out, made)
    fixed = {"grad_weight": None, "grad_bias": None}
    return variant.prepare(**fixed, **made.arguments, **tensors), made


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    active: ActiveRows | None,
    out: Tensor,
    activation: Activation = IDENTITY,
) -> None:
    """Write the active positions of `out`. No operand is empty."""
    launch, made = _plan_forward(spec_of(x), spec_of(out), geometry, active is not None, activation)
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
    grad: TensorSpec,
    x: TensorSpec,
    channels_last: bool,
    geometry: Geometry,
    masked: bool,
    for_x: bool,
    for_weight: bool,
) -> tuple[Launch, Plan, TensorSpec]:
    # With a multiplier each output channel first gets an input gradient of its own.
    grad_x = dense_spec((*grad.shape[:2], *x.shape[2:]), channels_last, x.dtype)
    dtype, operands = TYPE_OF[x.dtype], _operands(grad, grad_x, x, geometry.adjoint(), grad)
    forms = {"source": grad, "target": grad_x, "partner": x}
    if blocking.suits_stencil(operands):
        stencil, made = blocking.stencil(operands, threads.count())
        variant = depthwise_stencil_backward(dtype, stencil, for_x, for_weight)
        tensors = [_strides(*named) for named in forms.items()]
        tensors.append({"others": stencil.pixels * TOGETHER * operands.lanes})
    else:
        slide, made = blocking.packed(operands, masked, current_target(), threads.count())
        variant = depthwise_backward(dtype, slide, (grad.strides[-1] == 1, x.strides[-1] == 1))
        tensors = [_lane_tensor(*named, made) for named in forms.items()]
    return variant.prepare(bias=None, **ChainMap(made.arguments, *tensors)), made, grad_x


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
    if x.itemsize == 2 and for_x and grad.shape[1] != x.shape[1]:
        # The outputs of one input are added outside the kernel, and must not be rounded before.
        found = gradients(grad.float(), x.float(), weight.float(), geometry, active, wanted)
        of_x, of_weight, of_bias = (None if each is None else each.to(x.dtype) for each in found)
        return of_x, of_weight, of_bias
    channels_last, wide = is_channels_last(x), memory.wide_dtype(x)
    launch, made, result = _plan_backward(
        spec_of(grad), spec_of(x), channels_last, geometry, active is not None, for_x, for_weight
    )
    parts = (made.parts,) if made.parts > 1 else ()
    grad_x = memory.empty(x, result.shape, channels_last) if for_x else None
    grad_weight = x.new_empty(parts + weight.shape, dtype=wide) if for_weight else None
    grad_bias = x.new_empty(parts + grad.shape[1:2], dtype=wide) if for_bias else None
    launch(
        made.tasks,
        source=grad,
        target=grad_x,
        partner=x,
        mask=None if active is None else active.flags,
        weight=weight.contiguous(),
        grad_weight=grad_weight,
        grad_bias=grad_bias,
    )
    if grad_x is not None and result.shape != x.shape:
        grad_x = grad_x.unflatten(1, (x.shape[1], -1)).sum(2)

    def total(sums: Tensor | None) -> Tensor | None:
        return None if sums is None else (sums.sum(0) if parts else sums).to(x.dtype)

    return grad_x, total(grad_weight), total(grad_bias)
