"""`conv` and `conv_transpose`."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.torch import conv as torch_conv
from skimconv.backends.torch import pruned as torch_pruned
from skimconv.backends.torch.padding import pad
from skimconv.core import private
from skimconv.core.cache import Cache
from skimconv.core.checks import as_flags, check_strided
from skimconv.core.failure import KernelError
from skimconv.core.layout import in_layout, is_channels_last
from skimconv.operands.pattern import pattern_of
from skimconv.operands.pruned import PrunedWeight
from skimconv.operands.sparse import Map, SparseTensor
from skimconv.ops import sparse
from skimconv.ops.arguments import Ints, Padding, is_literal
from skimconv.ops.conv import operators
from skimconv.ops.conv.rules import Settings, Shapes, conv_settings, transpose_settings
from skimconv.ops.library import autocast, check_no_gradient, is_plain_call, standalone
from skimconv.select import backend_argument, fall_back, is_transformed, selector_for


def conv(
    x: Map,
    weight: Tensor | PrunedWeight,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    mask: Tensor | None = None,
    out: Tensor | None = None,
    sites: SparseTensor | None = None,
) -> Map:
    """Convolve in any number of dimensions, only where `mask` asks.

    Args:
        x: `[N, C, *spatial]`, `[C, *spatial]`, or a `SparseTensor`.
        weight: `[K, C / groups, *kernel]`, dense or pruned. It gives the number of spatial axes.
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
        sites: For sparse `x`, in place of `mask`: compute at the sites of this tensor, in its row
            order. By default, at every output whose window holds a site of `x`, ascending.

    Returns:
        `[N, K, *out]`, channels-last if `x` is and otherwise contiguous; sparse if `x` is.
    """
    options = stride, padding, dilation, groups, padding_mode
    if isinstance(x, SparseTensor):
        return sparse.conv(x, weight, bias, *options, sites, mask=mask, out=out)
    return _dense(x, weight, bias, mask, out, sites, conv_settings, options)


def conv_transpose(
    x: Map,
    weight: Tensor | PrunedWeight,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    mask: Tensor | None = None,
    out: Tensor | None = None,
    sites: SparseTensor | None = None,
) -> Map:
    """The transpose of `conv`, in any number of dimensions, only where `mask` asks.

    `weight` is `[C, K / groups, *kernel]`. `padding` is cut from the output's ends, and `"same"`
    gives `size * stride` outputs. `output_padding` adds outputs at the far end, and must be
    smaller than the stride or the dilation. With `sites` it follows from their grid. The other
    arguments are those of `conv`.
    """
    if isinstance(x, SparseTensor):
        ordered = stride, padding, output_padding, groups, dilation
        return sparse.conv_transpose(x, weight, bias, *ordered, sites, mask=mask, out=out)
    options = stride, padding, output_padding, dilation, groups
    return _dense(x, weight, bias, mask, out, sites, transpose_settings, options)


# Calls that went straight to their plan, by their arguments as the user wrote them.
_repeated: Cache[Hashable, operators.Prepared] = Cache(1024)


def _dense(
    x: Tensor,
    weight: Tensor | PrunedWeight,
    bias: Tensor | None,
    mask: Tensor | None,
    out: Tensor | None,
    sites: object,
    rule: Callable[..., Settings],
    options: tuple[Any, ...],
) -> Tensor:
    """Checking a call takes as long as a small convolution, so one like it is not checked again."""
    pattern, values = None, weight
    if isinstance(values, PrunedWeight):
        pattern, values = values.pattern, values.values
    tensors, key = (x, values, bias, mask), None
    if out is None and sites is None and x is not None and is_plain_call(tensors):
        selector = selector_for(x)
        shape = pattern and (pattern.shape, pattern.positions.shape, pattern.positions.device)
        key = rule, repr(options), selector, selector.machine(), shape, *operators.specs_of(tensors)
        if (known := _repeated.get(key)) is not None:
            pattern = pattern and pattern_of(pattern.positions, pattern.shape)
            try:
                return standalone(known.conv(x, values, bias, mask, pattern), tensors)
            except KernelError as error:  # of a plan that this mask is the first to need
                fall_back(error)
                key = None
    settings = rule(*_shapes(x, weight, sites), *options)
    y = _apply(x, weight, bias, mask, out, settings)
    if key is not None and x.ndim == weight.ndim and is_literal(repr(options)):
        _repeated.put(key, operators.prepared((*tensors, None), _rest(weight, settings)))
    return y


def _rest(weight: Tensor | PrunedWeight, settings: Settings) -> tuple[Any, ...]:
    if isinstance(weight, PrunedWeight):
        return weight.pattern.positions, weight.pattern.shape, *settings, backend_argument()
    return *settings, backend_argument()


def _shapes(
    x: Tensor, weight: Tensor | PrunedWeight, sites: object
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    check_strided("x", x)
    if sites is not None:
        raise ValueError("sites= is for a SparseTensor, but x is dense: use mask=")
    if isinstance(weight, PrunedWeight):
        return tuple(x.shape), weight.pattern.shape
    check_strided("weight", weight)
    return tuple(x.shape), tuple(weight.shape)


def _apply(
    x: Tensor,
    weight: Tensor | PrunedWeight,
    bias: Tensor | None,
    mask: Tensor | None,
    out: Tensor | None,
    settings: Settings,
) -> Tensor:
    for name, optional in ("bias", bias), ("mask", mask), ("out", out):
        if optional is not None:
            check_strided(name, optional)
    if x.ndim < weight.ndim:
        y = _apply(x[None], weight, bias, mask, None if out is None else out[None], settings)
        return y.squeeze(0) if out is None else out
    rest = _rest(weight, settings)
    if isinstance(weight, PrunedWeight):
        own, values = operators.PRUNED, weight.values
    else:
        own, values = operators.DENSE, weight
    if private.is_autocasting():
        x, values = autocast(x), autocast(values)
        bias = None if bias is None else autocast(bias)
    if out is not None:
        check_no_gradient(x=x, weight=values, bias=bias, out=out)
        if not torch.compiler.is_compiling() and out.is_neg():
            return out.copy_(_apply(x, weight, bias, mask, out.resolve_neg(), settings))
        own.conv_into(x, values, bias, mask, out, *rest)
        return out
    if is_transformed():
        shapes = operators.checked(x, values, bias, mask, rest)
        weight = weight.with_values(values) if isinstance(weight, PrunedWeight) else values
        y = _in_plain_torch(x, weight, bias, shapes)
        y = y if mask is None else y.masked_fill(~as_flags(mask, len(x), y.shape[2:]), 0)
        return in_layout(y, is_channels_last(x))
    return own.conv(x, values, bias, mask, *rest)


def _in_plain_torch(
    x: Tensor, weight: Tensor | PrunedWeight, bias: Tensor | None, shapes: Shapes
) -> Tensor:
    """Operations that PyTorch's transforms can see through."""
    geometry = shapes.geometry
    if 0 in x.shape or 0 in weight.shape:
        return torch_conv.of_nothing(x, bias, shapes.output)
    if not isinstance(weight, PrunedWeight):
        return torch_conv.conv(x, weight, bias, geometry)
    if not torch_pruned.is_huge(weight.shape, weight.nnz, geometry):
        return torch_conv.conv(x, weight.to_dense(), bias, geometry)
    if geometry.padding_mode != "zeros":
        x, geometry = pad(x, geometry), geometry.padded()
    return torch_pruned.conv(x, weight.values, weight.pattern, bias, geometry)
