"""The rules that a pooling's operands must meet. Every operator checks them itself."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn

from skimconv.backends.torch.limits import MAX_POOLED_AXIS, check_pooled_axes
from skimconv.geometry import AdaptiveAxis, Pooling, SlidingAxis
from skimconv.ops.arguments import MAX_STEP, check_rank, check_result_size, integer
from skimconv.ops.checks import check_alike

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
