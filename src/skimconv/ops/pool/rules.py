"""The rules that a pooling's operands must meet. Every operator checks them itself."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn

from skimconv.core.checks import MAX_POOLED_AXIS, check_alike, check_pooled_axes
from skimconv.geometry import AdaptiveAxis, Pooling, SlidingAxis
from skimconv.ops.arguments import (
    MAX_STEP,
    Ints,
    Padding,
    check_rank,
    check_result_size,
    integer,
    padding_pairs,
    per_axis,
    remembered,
)

# The operators' arguments after the tensors. An adaptive pooling has only `output_size`.
Windows: TypeAlias = tuple[list[int], list[int], list[int], list[int], list[int], list[int]]
WINDOWS_SCHEMA = (
    "SymInt[] output_size, int[] kernel_size, int[] stride, int[] dilation, SymInt[] before, "
    "SymInt[] after"
)
AVERAGE_SCHEMA = f"{WINDOWS_SCHEMA}, bool count_include_pad, int? divisor_override"
_LISTS = 6
_CONCRETE = Tensor, nn.Parameter  # whose sizes are never symbolic


def checked_pooling(like: Tensor, shape: Sequence[int], settings: Sequence[Any]) -> Pooling:
    """The pooling of an input of `shape`, by the arguments of either schema."""
    check_alike(like)
    # Symbolic sizes, which only tensor subclasses have, cannot be hashed.
    describe = _remembered_pooling if type(like) is Tensor else _pooling
    pooling = describe(tuple(shape), tuple(map(tuple, settings[:_LISTS])), *settings[_LISTS:])
    check_result_size((*shape[:2], *settings[0]), like)
    # PyTorch's own operators could keep a long axis, or lengthen it by one, without any tables.
    if type(like) in _CONCRETE and max(settings[0]) > MAX_POOLED_AXIS:
        lengthens = any(axis.output > max(axis.input + 1, MAX_POOLED_AXIS) for axis in pooling.axes)
        if lengthens and like.numel() and not like.is_meta:
            check_pooled_axes(pooling)
    return pooling


def output_shape(shape: Sequence[int], pooling: Pooling) -> tuple[int, ...]:
    return (*shape[:2], *pooling.output_shape)


def checked_divisor(divisor: int | None) -> int | None:
    if divisor is None:
        return None
    if (number := integer("divisor_override", divisor, -MAX_STEP)) == 0:
        raise ValueError("divisor_override is 0, but must be another integer or None")
    return number


def _pooling(
    shape: Sequence[int],
    per_axis: tuple[Sequence[int], ...],
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Pooling:
    rank = len(shape) - 2
    check_rank("x", rank)
    output, *window = per_axis
    if len(output) != rank or {len(values) for values in window} not in ({0}, {rank}):
        raise ValueError(
            f"x has shape {list(shape)}, but output_size, kernel_size, stride, dilation and the "
            f"padding before and after are {per_axis}: they need one entry for each spatial axis"
        )
    axes: list[SlidingAxis | AdaptiveAxis] = []
    for number, size in enumerate(shape[2:]):
        where = f"on spatial axis {number}"
        if size < 1:
            raise ValueError(f"x has size {size} {where}, but pooling needs at least 1")
        if output[number] < 1:
            raise ValueError(f"output_size is {output[number]} {where}, but must be positive")
        if not window[0]:
            axes.append(AdaptiveAxis(size, output[number]))
            continue
        kernel, stride, dilation, before, after = (values[number] for values in window)
        for name, value in ("kernel_size", kernel), ("stride", stride), ("dilation", dilation):
            integer(f"{name} {where}", value, 1)
        for value in before, after:
            integer(f"padding {where}", value, 0)
        axes.append(
            SlidingAxis(
                size, output[number], kernel, stride, dilation, before, after, counts_padding
            )
        )
    return Pooling(tuple(axes), checked_divisor(divisor))


_remembered_pooling = functools.lru_cache(maxsize=1024)(_pooling)


OutputSize: TypeAlias = int | Sequence[int | None]


def check_flags(**flags: object) -> None:
    """Catches arguments in the wrong order: the pools differ in theirs, as PyTorch's do."""
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is {flag!r}, but must be True or False")


def _rank(x: Sequence[int], ndim: int | None, *arguments: object) -> int:
    if ndim is not None:
        rank = integer("ndim", ndim, 1)
    else:
        rank = max([0, *(len(each) for each in arguments if isinstance(each, (tuple, list)))])
        if rank <= 1:  # a single entry stands for every axis
            rank = max(len(x) - 2, rank)
    if rank < 1 or len(x) - rank not in (1, 2):
        given = f"the {rank} spatial axes that the arguments give" if rank else "a spatial axis"
        raise ValueError(
            f"x has shape {list(x)}, but must be [N, C, *spatial] with {given} "
            "(N is optional where ndim or a tuple gives the rank)"
        )
    check_rank("x", rank)
    return rank


@remembered
def sliding_windows(
    x: Sequence[int],
    kernel_size: Ints,
    stride: Ints | None,
    padding: Padding,
    dilation: Ints,
    ceil_mode: bool,
    ndim: int | None,
) -> Windows:
    check_flags(ceil_mode=ceil_mode)
    rank = _rank(x, ndim, kernel_size, stride, padding, dilation)
    sizes = x[-rank:]
    kernel = per_axis("kernel_size", kernel_size, rank, 1)
    # PyTorch's own graphs write the default stride as an empty list.
    is_empty = isinstance(stride, (tuple, list)) and not stride
    steps = kernel if stride is None or is_empty else per_axis("stride", stride, rank, 1)
    gaps = per_axis("dilation", dilation, rank, 1)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]
    pairs = padding_pairs(padding, sizes, spans, steps)
    output = []
    for axis, (before, after) in enumerate(pairs):
        room = before + sizes[axis] + after - spans[axis]
        if ceil_mode:
            room = max(room, min(room + steps[axis] - 1, before + sizes[axis] - 1))
        if room < 0:
            raise ValueError(
                f"on spatial axis {axis} the kernel spans {spans[axis]}, but x has size "
                f"{sizes[axis]} and padding ({before}, {after}): the kernel must fit"
            )
        output.append(room // steps[axis] + 1)
    return output, kernel, steps, gaps, [pair[0] for pair in pairs], [pair[1] for pair in pairs]


@remembered
def adaptive_windows(x: Sequence[int], output_size: OutputSize, ndim: int | None) -> Windows:
    rank = _rank(x, ndim, output_size)
    wanted: Any = output_size
    if isinstance(wanted, (tuple, list)) and len(wanted) == rank:
        sizes = zip(x[-rank:], wanted, strict=True)
        wanted = [size if entry is None else entry for size, entry in sizes]
    return per_axis("output_size", wanted, rank, 1), [], [], [], [], []
