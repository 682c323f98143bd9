"""The pooling functions."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from skimconv.backends.torch import pool as torch_pool
from skimconv.core.checks import check_alike, check_memory, check_strided
from skimconv.core.failure import KernelError
from skimconv.core.layout import is_channels_last
from skimconv.geometry import Pooling
from skimconv.operands.reduce import check_reduce
from skimconv.operands.sparse import Map, SparseTensor
from skimconv.ops.arguments import Ints, Padding
from skimconv.ops.pool import operators
from skimconv.ops.pool.rules import (
    OutputSize,
    Windows,
    adaptive_windows,
    check_flags,
    checked_divisor,
    checked_pooling,
    sliding_windows,
)
from skimconv.ops.sparse import pool as sparse_pool
from skimconv.select import backend_argument, fall_back, is_transformed, selector_for


@overload
def max_pool(
    x: Map,
    kernel_size: Ints,
    stride: Ints | None = ...,
    padding: Padding = ...,
    dilation: Ints = ...,
    ceil_mode: bool = ...,
    return_indices: Literal[False] = ...,
    *,
    ndim: int | None = ...,
    sites: SparseTensor | None = ...,
) -> Map: ...
@overload
def max_pool(
    x: Map,
    kernel_size: Ints,
    stride: Ints | None = ...,
    padding: Padding = ...,
    dilation: Ints = ...,
    ceil_mode: bool = ...,
    return_indices: bool = ...,
    *,
    ndim: int | None = ...,
    sites: SparseTensor | None = ...,
) -> Map | tuple[Map, Tensor]: ...
def max_pool(
    x: Map,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    ndim: int | None = None,
    sites: SparseTensor | None = None,
) -> Map | tuple[Map, Tensor]:
    """The maximum of each window, in any number of dimensions. NaN beats every number.

    Args:
        x: `[N, C, *spatial]`, or `[C, *spatial]` if `ndim` or a tuple gives the rank. Of a
            `SparseTensor` only the active sites count.
        kernel_size: An int, or one for each axis.
        stride: An int, or one for each axis. By default, `kernel_size`.
        padding: Any form that `conv` takes. A window that lies wholly in it gives `-inf`.
        dilation: An int, or one for each axis.
        ceil_mode: Keep a last, partial window, unless it starts past the input's end.
        return_indices: Also return where each maximum lies, as an int64 index into the flattened
            spatial axes: the first of equal values, and -1 for a window wholly in padding.
        ndim: The number of spatial axes.
        sites: For sparse `x`, as in `conv`. A window without sites of `x` gives 0, at index -1.

    Returns:
        `[N, C, *out]`, channels-last if `x` is and otherwise contiguous.
    """
    check_flags(return_indices=return_indices)
    if isinstance(x, SparseTensor):
        options = kernel_size, stride, padding, dilation, ceil_mode, ndim
        return sparse_pool.max_pool(x, sites, options, return_indices)
    _check_no_sites(sites)
    windows = sliding_windows(_shape(x), kernel_size, stride, padding, dilation, ceil_mode, ndim)
    y, indices = _maxima(x, windows, return_indices)
    return y if indices is None else (y, indices)


def avg_pool(
    x: Map,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Ints = 1,
    ndim: int | None = None,
    sites: SparseTensor | None = None,
) -> Map:
    """The average of each window, in any number of dimensions.

    Each sum is divided by `divisor_override`, or else by the number of the window's cells that lie
    in the input or, with `count_include_pad`, in its padding. A window wholly in padding gives 0.
    A `SparseTensor` counts only its active sites. The other arguments are those of `max_pool`.
    """
    check_flags(count_include_pad=count_include_pad)
    if isinstance(x, SparseTensor):
        options = kernel_size, stride, padding, dilation, ceil_mode, ndim
        return sparse_pool.avg_pool(x, sites, options, checked_divisor(divisor_override))
    _check_no_sites(sites)
    windows = sliding_windows(_shape(x), kernel_size, stride, padding, dilation, ceil_mode, ndim)
    return _averages(x, windows, count_include_pad, checked_divisor(divisor_override))


def adaptive_max_pool(x: Tensor, output_size: OutputSize, *, ndim: int | None = None) -> Tensor:
    """The maxima of `output_size` windows that cover each axis evenly. `None` keeps an axis."""
    return _maxima(x, adaptive_windows(_shape(x), output_size, ndim), False)[0]


def adaptive_avg_pool(x: Tensor, output_size: OutputSize, *, ndim: int | None = None) -> Tensor:
    """The averages of `output_size` windows that cover each axis evenly. `None` keeps an axis."""
    return _averages(x, adaptive_windows(_shape(x), output_size, ndim), True, None)


def global_pool(x: Tensor | SparseTensor, reduce: str = "mean") -> Tensor:
    """The `"mean"`, `"max"` or `"sum"` of each map of `[N, C, *spatial]`, as `[N, C]`.

    A map without positions gives 0. Of a `SparseTensor` only the active sites count.
    """
    check_reduce(reduce)
    if isinstance(x, SparseTensor):
        return sparse_pool.global_pool(x, reduce)
    windows = adaptive_windows(_shape(x), 1, None)
    if any(size == 0 for size in x.shape[2:]):
        check_alike(x)
        return x.flatten(2).sum(2)
    if reduce == "max":
        return _maxima(x, windows, False)[0].flatten(1)
    return _averages(x, windows, True, 1 if reduce == "sum" else None).flatten(1)


def _check_no_sites(sites: SparseTensor | None) -> None:
    if sites is not None:
        raise ValueError("sites= is for a SparseTensor, but x is dense")


def _shape(x: Tensor) -> tuple[int, ...]:
    check_strided("x", x)
    return tuple(x.shape)


def _maxima(x: Tensor, windows: Windows, return_indices: bool) -> tuple[Tensor, Tensor | None]:
    if x.ndim == len(windows[0]) + 1:
        y, indices = _maxima(x[None], windows, return_indices)
        return y.squeeze(0), None if indices is None else indices.squeeze(0)
    if (pooling := _left_to_pytorch(x, windows, average=False)) is not None:
        y, indices = torch_pool.max_pool(x, pooling, is_channels_last(x), True)
    elif return_indices or _is_recorded(x):
        y, indices = operators.max_pool_with_indices(x, *windows, backend_argument())
    else:
        return operators.max_pool(x, *windows, backend_argument()), None
    return y, indices if return_indices else None


def _averages(x: Tensor, windows: Windows, counts_padding: bool, divisor: int | None) -> Tensor:
    if x.ndim == len(windows[0]) + 1:
        return _averages(x[None], windows, counts_padding, divisor).squeeze(0)
    settings = (*windows, counts_padding, divisor)
    if (pooling := _left_to_pytorch(x, settings, average=True)) is not None:
        return torch_pool.avg_pool(x, pooling, is_channels_last(x))
    return operators.avg_pool(x, *settings, backend_argument())


def _is_recorded(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _left_to_pytorch(x: Tensor, settings: Sequence[Any], average: bool) -> Pooling | None:
    """The pooling, if PyTorch is to differentiate it rather than the operators.

    Its transforms need that. And where "auto" would call its kernel anyway, its derivative saves
    two trips through Python, which cost more than a small pooling.
    """
    if is_transformed():
        return checked_pooling(x, x.shape, settings)
    if not _is_recorded(x) or torch.compiler.is_compiling() or type(x) is not Tensor:
        return None
    if x.is_meta or (selector := selector_for(x)).is_forced:
        return None
    pooling = checked_pooling(x, x.shape, settings)
    if x.itemsize == 2 and any(axis.overlap for axis in pooling.axes):
        return None  # it would add up the windows' shares in 16 bits
    check_memory(x=x)
    choice = selector.choice(operators.problem_of(x, pooling, average, training=True))
    try:
        plan, _ = choice.choose((x, None), None, None)
    except KernelError as error:  # choosing on a GPU runs the candidates
        fall_back(error)
        return None
    return pooling if type(plan) is torch_pool.NativePool else None
