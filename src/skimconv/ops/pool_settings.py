"""From a pooling's shape and arguments, as users write them, to the operators' settings."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from skimconv.ops.arguments import (
    Ints,
    Padding,
    check_rank,
    integer,
    padding_pairs,
    per_axis,
    remembered,
)
from skimconv.ops.pool_rules import Windows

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
