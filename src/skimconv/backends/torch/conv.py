"""Dense convolution of any rank and padding from PyTorch's 1-D to 3-D operators."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from skimconv.backends.torch.padding import pad, unpad, window
from skimconv.core import private
from skimconv.core.layout import in_layout, is_channels_last
from skimconv.core.memory import wide_dtype
from skimconv.geometry import Axis, Geometry

NATIVE_RANK = 3
_WIDEST_VECTOR = 16  # of oneDNN, in channels

Gradients: TypeAlias = tuple[Tensor | None, Tensor | None]
Convolve: TypeAlias = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def convolver(geometry: Geometry, dtype: torch.dtype) -> Convolve:
    """`conv`, with all that follows from the geometry and dtype worked out once."""
    native = _native_arguments(geometry)
    may_widen = dtype.itemsize == 2 and (geometry.transposed or _has_short_axis(geometry))
    if native is None or may_widen:
        return lambda x, weight, bias: conv(x, weight, bias, geometry)
    return lambda x, weight, bias: torch.convolution(x, weight, bias, *native)


def of_nothing(x: Tensor, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    """The result where an operand is empty."""
    y = x.new_zeros(shape)
    return y if bias is None else y + bias.view(-1, *[1] * (len(shape) - 2))


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """The dense result, in whichever layout PyTorch leaves it."""
    if (native := _native_arguments(geometry)) is not None:
        if (
            _stores_partial_sums(x, weight, native)
            if geometry.transposed
            else weight.shape[1] == 1 and _may_read_unset_memory(x, geometry)
        ):
            wide_bias = None if bias is None else _widened(bias)
            return torch.convolution(_widened(x), _widened(weight), wide_bias, *native).to(x.dtype)
        return torch.convolution(x, weight, bias, *native)
    if geometry.padding_mode != "zeros" or (
        geometry.rank <= NATIVE_RANK and not geometry.transposed
    ):
        trimmed = _trimmed(geometry.padded())
        return conv(pad(x, geometry)[..., : trimmed.input_shape[-1]], weight, bias, trimmed)
    if geometry.rank <= NATIVE_RANK:
        whole = conv(x, weight, None, _uncropped(geometry))
        y = window(whole, [axis.before for axis in geometry.axes], geometry.output_shape)
    else:
        y = _conv_by_slices(_widened(x), _widened(weight), geometry)
    return (y if bias is None else y + bias.view(-1, *[1] * geometry.rank)).to(x.dtype)


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, for_x: bool, for_weight: bool
) -> Gradients:
    """The gradients of `x` and `weight` that are asked for. Padding must be zeros."""
    if not _is_shallow(geometry) and (native := _native_arguments(geometry)) is not None:
        if _stores_partial_sums(x, weight, native) or _may_read_unset_memory(x, geometry):
            return _wide_gradients(grad, x, weight, geometry, for_x, for_weight)
        if for_weight and _corrupts_weight_gradient(weight, geometry):
            grad_x = gradients(grad, x, weight, geometry, True, False)[0] if for_x else None
            return grad_x, _weight_gradient_at_stride_1(grad, x, weight, geometry)
        # An unusual stride on an axis of one makes PyTorch misread or refuse the layout.
        grad, x, weight = (in_layout(each, is_channels_last(each)) for each in (grad, x, weight))
        wanted = [for_x, for_weight, False]
        found = torch.ops.aten.convolution_backward(grad, x, weight, None, *native, wanted)
        return found[0] if for_x else None, found[1] if for_weight else None
    if geometry.rank > NATIVE_RANK:
        if x.dtype != wide_dtype(x):
            return _wide_gradients(grad, x, weight, geometry, for_x, for_weight)
        return _gradients_by_slices(grad, x, weight, geometry, for_x, for_weight)
    if geometry.transposed:
        whole = _uncropped(geometry)
        grad = window(grad, [-axis.before for axis in geometry.axes], whole.output_shape)
        return gradients(grad, x, weight, whole, for_x, for_weight)
    padded, trimmed = pad(x, geometry), _trimmed(geometry.padded())
    met = padded[..., : trimmed.input_shape[-1]]
    grad_x, grad_weight = gradients(grad, met, weight, trimmed, for_x, for_weight)
    if grad_x is not None:
        grad_x = unpad(window(grad_x, [0] * geometry.rank, padded.shape[2:]), geometry)
    return grad_x, grad_weight


def _trimmed(padded: Geometry) -> Geometry:
    """Without the inputs beyond a single column's window, so that it needs no stride."""
    *others, last = padded.axes
    if last.output > 1:
        return padded
    return padded._replace(axes=(*others, last._replace(input=last.window)))


def _native_arguments(geometry: Geometry) -> tuple[Any, ...] | None:
    """The arguments after `bias` of `torch.convolution`, if it can do this in one call."""
    if geometry.rank > NATIVE_RANK:
        return None
    left_over, stride = [], []
    for axis in geometry.untransposed_axes:
        left_over.append(axis.before - axis.after)
        # For one column it means nothing, and oneDNN errs with it on one channel, in any dtype.
        is_one_column = axis.output == 1 and len(left_over) == geometry.rank
        stride.append(1 if is_one_column else axis.stride)
        if not 0 <= left_over[-1] < stride[-1]:
            return None
        if geometry.padding_mode != "zeros" and axis.before:
            return None
        # oneDNN crashes on a dilated axis whose taps all read padding.
        if axis.dilation > 1 and not any(map(axis.outputs_inside, range(axis.kernel))):
            return None
    padding = tuple(axis.before for axis in geometry.axes)
    dilation = tuple(axis.dilation for axis in geometry.axes)
    output_padding = left_over if geometry.transposed else [0] * geometry.rank
    return stride, padding, dilation, geometry.transposed, output_padding, geometry.groups


def _stores_partial_sums(x: Tensor, weight: Tensor, native: tuple[Any, ...]) -> bool:
    """Whether PyTorch would round the gradients, or a transposed result, to 16 bits as it sums.

    Its own CPU kernels do, after each tap or sample. Those of oneDNN do not.
    """
    if x.itemsize > 2 or not x.is_cpu:
        return False
    if torch.compiler.is_compiling():
        return True
    # Asked this way round because oneDNN's transposed convolution has no name in Python.
    chosen: str = private.select_conv_backend(x, weight, None, *native).name
    return chosen.startswith("Slow")


def _has_short_axis(geometry: Geometry) -> bool:
    """One that is shorter than its stride, or no longer than a window of several taps."""
    axes = geometry.untransposed_axes
    return any(a.input < a.stride or (a.kernel > 1 and a.input <= a.window) for a in axes)


def _is_shallow(geometry: Geometry) -> bool:
    """oneDNN's weight gradient errs or crashes if it pads a depth with no room for two windows."""
    depth = geometry.untransposed_axes[0]
    is_padded = geometry.rank == NATIVE_RANK and depth.before > 0
    return is_padded and depth.input < depth.window + depth.stride


def _may_read_unset_memory(x: Tensor, geometry: Geometry) -> bool:
    """On short axes oneDNN's 16-bit kernels do: in weight gradients, and on a lone channel."""
    return x.itemsize == 2 and x.is_cpu and _has_short_axis(geometry)


def _corrupts_weight_gradient(weight: Tensor, geometry: Geometry) -> bool:
    """PyTorch 2.13 errs, hangs or aborts on a strided 1 x 1 layer with under a vector of channels.

    That takes channels-last, which PyTorch may infer from either operand, so layouts are not asked.
    """
    return (
        geometry.taps == 1
        and weight.is_cpu
        and weight.shape[1] < _WIDEST_VECTOR
        and any(axis.stride > 1 for axis in geometry.axes)
        and not any(axis.before for axis in geometry.axes)
    )


def _weight_gradient_at_stride_1(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry
) -> Tensor | None:
    """Of an unpadded kernel of one tap, from only the positions that it meets."""
    met = (slice(None),) * 2 + tuple(slice(None, None, axis.stride) for axis in geometry.axes)
    grad, x = (grad[met], x) if geometry.transposed else (grad, x[met])
    axes = tuple(Axis(size, size, 1, 1, 1, 0) for size in x.shape[2:])
    return gradients(grad, x, weight, geometry._replace(axes=axes), False, True)[1]


def _wide_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, for_x: bool, for_weight: bool
) -> Gradients:
    wide = _widened(grad), _widened(x), _widened(weight)
    grad_x, grad_weight = gradients(*wide, geometry, for_x, for_weight)
    return _like(grad_x, x), _like(grad_weight, x)


def _uncropped(geometry: Geometry) -> Geometry:
    """A transposed convolution with every output that an input reaches."""
    axes = tuple(
        axis._replace(output=(axis.input - 1) * axis.stride + axis.window, before=0)
        for axis in geometry.axes
    )
    return geometry._replace(axes=axes)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor))


def _like(tensor: Tensor | None, other: Tensor) -> Tensor | None:
    return None if tensor is None else tensor.to(other.dtype)


def _slices(geometry: Geometry) -> Iterator[tuple[int, slice, slice]]:
    """Each tap of the first axis, with the inputs and the outputs that it connects."""
    axis = geometry.untransposed_axes[0]
    for tap in range(axis.kernel):
        if rows := axis.outputs_inside(tap):
            start = rows.start * axis.stride + tap * axis.dilation - axis.before
            wide = slice(start, start + (len(rows) - 1) * axis.stride + 1, axis.stride)
            narrow = slice(rows.start, rows.stop)
            yield (tap, narrow, wide) if geometry.transposed else (tap, wide, narrow)


def _into_batch(x: Tensor, along: slice) -> Tensor:
    return x[:, :, along].transpose(1, 2).flatten(0, 1)


def _add_from_batch(total: Tensor, along: slice, part: Tensor) -> None:
    total[:, :, along] += part.unflatten(0, (len(total), -1)).transpose(1, 2)


def _conv_by_slices(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    rest = geometry._replace(axes=geometry.axes[1:])
    channels = weight.shape[1] * geometry.groups if geometry.transposed else weight.shape[0]
    y = x.new_zeros(len(x), channels, *geometry.output_shape)
    for tap, inputs, outputs in _slices(geometry):
        _add_from_batch(y, outputs, conv(_into_batch(x, inputs), weight[:, :, tap], None, rest))
    return y


def _gradients_by_slices(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, for_x: bool, for_weight: bool
) -> Gradients:
    rest = geometry._replace(axes=geometry.axes[1:])
    grad_x = x.new_zeros(x.shape) if for_x else None
    grad_weight = weight.new_zeros(weight.shape) if for_weight else None
    for tap, inputs, outputs in _slices(geometry):
        operands = _into_batch(grad, outputs), _into_batch(x, inputs), weight[:, :, tap]
        part_x, part_weight = gradients(*operands, rest, for_x, for_weight)
        if grad_x is not None and part_x is not None:
            _add_from_batch(grad_x, inputs, part_x)
        if grad_weight is not None and part_weight is not None:
            grad_weight[:, :, tap] = part_weight
    return grad_x, grad_weight
