"""`conv` and `conv_transpose`: from the arguments as users write them to the operators'."""

import torch
from torch import Tensor

from skimconv.ops import conv_operators, conv_routes
from skimconv.ops.arguments import Ints, Padding, check_rank, integer, padding_pairs, per_axis
from skimconv.ops.checks import check_is_tensor
from skimconv.ops.conv_rules import Settings, checked_problem
from skimconv.ops.library import backend_argument, is_transformed


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    mask: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Convolve in any number of dimensions, only where `mask` asks.

    Args:
        x: `[N, C, *spatial]`, or `[C, *spatial]`.
        weight: `[K, C / groups, *kernel]`. It gives the number of spatial axes.
        bias: `[K]`.
        stride: An int, or one for each axis.
        padding: An int; an int or a `(before, after)` pair for each axis; `"valid"`; `"full"`; or
            `"same"` at any stride, for `ceil(size / stride)` outputs with the odd cell at the end.
        dilation: An int, or one for each axis.
        groups: Splits input and output channels into this many separate convolutions.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        mask: The output positions to compute, non-zero where active: `[*out]`, `[N, *out]` or
            `[N, 1, *out]`, of any dtype. The result is 0 elsewhere.
        out: Receives the result and is returned. Outside `mask` it keeps its values.

    Returns:
        `[N, K, *out]`, channels-last if `x` is and otherwise contiguous.
    """
    rank = _rank(x, weight)
    steps = per_axis("stride", stride, rank, 1)
    gaps = per_axis("dilation", dilation, rank, 1)
    sizes, windows = x.shape[-rank:], _windows(weight, gaps)
    pairs = padding_pairs(padding, sizes, windows, steps)
    output = []
    for axis, (before, after) in enumerate(pairs):
        room = before + sizes[axis] + after - windows[axis]
        if room < 0:
            raise ValueError(
                f"on spatial axis {axis} the kernel spans {windows[axis]}, but x has size "
                f"{sizes[axis]} and padding ({before}, {after}): the kernel must fit"
            )
        output.append(room // steps[axis] + 1)
    if not isinstance(padding_mode, str):
        raise TypeError(f"padding_mode is {padding_mode!r}, but must be a string")
    starts, groups = [before for before, _ in pairs], integer("groups", groups, 1)
    return _apply(
        x, weight, bias, mask, out, (output, steps, starts, gaps, groups, False, padding_mode)
    )


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    mask: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The transpose of `conv`, in any number of dimensions, only where `mask` asks.

    `weight` is `[C, K / groups, *kernel]`. `padding` is cut from the output's ends, and `"same"`
    gives `size * stride` outputs. `output_padding` adds outputs at the far end, and must be
    smaller than the stride or the dilation. The other arguments are those of `conv`.
    """
    rank = _rank(x, weight)
    steps = per_axis("stride", stride, rank, 1)
    gaps = per_axis("dilation", dilation, rank, 1)
    extra = per_axis("output_padding", output_padding, rank, 0)
    sizes, windows = x.shape[-rank:], _windows(weight, gaps)
    upsampled = [size * step for size, step in zip(sizes, steps, strict=True)]
    pairs = padding_pairs(padding, upsampled, windows, steps)
    output = []
    for axis, (before, after) in enumerate(pairs):
        if extra[axis] >= max(steps[axis], gaps[axis]):
            raise ValueError(
                f"output_padding is {extra[axis]} on spatial axis {axis}, but must be smaller than "
                f"the stride, {steps[axis]}, or the dilation, {gaps[axis]}"
            )
        reached = (sizes[axis] - 1) * steps[axis] + windows[axis]
        size = (upsampled[axis] if padding == "same" else reached - before - after) + extra[axis]
        if size < 1:
            raise ValueError(
                f"on spatial axis {axis} x has size {sizes[axis]} and reaches {reached} outputs, "
                f"but padding ({before}, {after}) must leave at least one"
            )
        output.append(size)
    starts, groups = [before for before, _ in pairs], integer("groups", groups, 1)
    return _apply(x, weight, bias, mask, out, (output, steps, starts, gaps, groups, True, "zeros"))


def _rank(x: Tensor, weight: Tensor) -> int:
    check_is_tensor("x", x)
    check_is_tensor("weight", weight)
    rank = weight.ndim - 2
    if x.ndim - rank not in (1, 2) or rank < 1:
        raise ValueError(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}, but they must be "
            "[N, C, *spatial] (N is optional) and two channel axes followed by as many kernel axes"
        )
    return rank


def _windows(weight: Tensor, dilation: list[int]) -> list[int]:
    check_rank("weight", len(dilation))
    return [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilation, strict=True)]


def _apply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    out: Tensor | None,
    settings: Settings,
) -> Tensor:
    for name, optional in ("bias", bias), ("mask", mask), ("out", out):
        if optional is not None:
            check_is_tensor(name, optional)
    if x.ndim < weight.ndim:
        y = _apply(x[None], weight, bias, mask, None if out is None else out[None], settings)
        return y.squeeze(0) if out is None else out
    if torch._C._is_any_autocast_enabled():
        x, weight = _autocast(x), _autocast(weight)
        bias = None if bias is None else _autocast(bias)
    if out is not None:
        _check_no_gradient(x=x, weight=weight, bias=bias, out=out)
        conv_operators.conv_into(x, weight, bias, mask, out, *settings, backend_argument())
        return out
    if is_transformed():
        problem = checked_problem(x, weight, bias, mask, settings)
        return conv_routes.forward_in_torch(problem, x, weight, bias, mask)
    return conv_operators.conv(x, weight, bias, mask, *settings, backend_argument())


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_meta
    if eligible and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _check_no_gradient(**tensors: Tensor | None) -> None:
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if tensor is not None and tensor.requires_grad:
                raise ValueError(
                    f"{name} requires grad, but a call with out= records no gradient: "
                    "call it under torch.no_grad(), or leave out= away"
                )
